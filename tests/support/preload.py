"""What the fork server imports once, so that no test process has to."""

import gc

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
import torchmetrics  # noqa: F401

import structlit.engine  # noqa: F401

gc.freeze()
