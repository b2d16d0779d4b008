"""What the server of `warm.py` does once, for all the processes that it forks."""

import gc
import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
gc.disable()

import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.launcher.api
import torch.distributed.pipelining
import torchdata.nodes  # noqa: F401

# The first compilation in a process spends seconds on imports and on tables of torch's functions.
# In a build for GPUs, a backward starts threads that do not survive a fork.
example = torch.ones(1, requires_grad=torch.version.cuda is None)
torch.compile(lambda x: x.sin(), backend="aot_eager")(example)
torch.compiler.reset()
torch._dynamo.utils.counters.clear()

gc.freeze()  # or each fork's collections would go through all of torch, and copy its pages
gc.enable()
