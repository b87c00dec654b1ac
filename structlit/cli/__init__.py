"""The `structlit` command. Only the modules that train or export import torch."""
