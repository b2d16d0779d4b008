"""Resolves the `auto` of compile and of the local batch, for this machine and this run's length."""

import os
import shutil
import sysconfig
from dataclasses import replace
from typing import Any

from torch.utils._triton import has_triton

from torchtitan_like import estimate
from torchtitan_like.cluster.machine import compute_dtype, device_name
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.keys import Auto
from torchtitan_like.estimate.auto import repays_compiling, with_largest_batch
from torchtitan_like.log import log
from torchtitan_like.runtime.memory import device_capacity

_SHARE_OF_HOST = 0.25  # that a batch may fill on a CPU, where other programs need memory too


def with_auto_settings(config: Config, world: World) -> Config:
    """All ranks call this, and get the same settings, even on unlike GPUs."""
    itemsize = compute_dtype(config.training, world.device).itemsize
    room: float = min(world.gather(device_capacity(world.device)))
    if isinstance(config.compile.enable, Auto) and config.compile.enable:
        reason = next(filter(None, world.gather(_why_eager(config, world, itemsize, room))), None)
        log.info(f"not compiling, since {reason}" if reason else "compiling, which the run repays")
        config = _eager(config) if reason else config
    if isinstance(config.training.local_batch_size, Auto):
        room *= 1 if world.device.type == "cuda" else _SHARE_OF_HOST
        config = with_largest_batch(config, itemsize, room)
        log.info(f"a local batch of {config.training.local_batch_size} sample(s)")
    return config


def _why_eager(config: Config, world: World, itemsize: int, room: float) -> str | None:
    if config.parallelism.needs_compiled_blocks:
        return None
    if world.device.type != "cuda":
        return "there is no GPU"
    if not _has_toolchain():
        return "that needs Triton, a C compiler and Python's headers"
    if repays_compiling(config, device_name(world.device), world.size):
        return None
    eager = estimate.worst_memory(_eager(config), itemsize, room)
    if eager.total > estimate.usable_memory(config, room):  # compiled kernels keep less
        return None
    return "the run is too short to repay it"


def _has_toolchain() -> bool:
    """Tell whether Triton can build its launchers, which many container images do not allow."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    return has_triton() and bool(compiler) and headers


def _eager(config: Config) -> Config:
    off: Any = Auto(False)
    graphs = config.compile.cuda_graphs is True  # its own auto needs a compiled job
    return replace(config, compile=replace(config.compile, enable=off, cuda_graphs=graphs))
