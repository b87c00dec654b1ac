"""The parts of the FSDP strategy. They import torch's FSDP on use, because that takes most of a second."""
