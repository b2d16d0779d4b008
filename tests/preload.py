"""What the server of `warm.py` does once, for all the processes that it forks."""

import gc
import inspect
import os
import sys
from contextlib import suppress

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA does not survive a fork
gc.disable()

import numpy.ma  # noqa: F401
import psutil  # noqa: F401
import pydantic
import pytest  # noqa: F401
import torch
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.launcher.api
import torch.distributed.pipelining
from torch.distributed.elastic.rendezvous import dynamic_rendezvous
from torchdata.nodes import _populate_queue

with suppress(ImportError):  # this is most of s3fs, which is optional
    import aiobotocore.session  # noqa: F401

pydantic.TypeAdapter(int)  # pydantic imports most of itself on first use
_populate_queue.QUEUE_TIMEOUT = 0.02  # each run ends with a wait of this long for the prefetcher

# torchrun labels each event with its caller's name, which it finds by searching all modules for the
# source of every frame. That takes longer than the rest of its work.
dynamic_rendezvous.get_method_name = lambda depth=2: sys._getframe(depth).f_code.co_name

# The first compilation in a process spends seconds on imports and on tables of torch's functions.
# In a build for GPUs, a backward starts threads that do not survive a fork.
example = torch.ones(1, requires_grad=torch.version.cuda is None)
torch.compile(lambda x: x.sin(), backend="aot_eager")(example)
torch.compiler.reset()
torch._dynamo.utils.counters.clear()

inspect.stack()  # fills the table of modules' files, which registering a custom op reads

gc.freeze()  # or each fork's collections would go through all of torch, and copy its pages
gc.set_threshold(50_000)  # at the default of 700, the collector runs far more often
gc.enable()
