"""What this machine has, and whether the job fits on it."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from torchtitan_like import estimate
from torchtitan_like.config import Config
from torchtitan_like.config.schema import Training
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import GIB
from torchtitan_like.log import log
from torchtitan_like.world import World

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

WAYS_TO_FIT = (
    "Use more GPUs or a smaller model, lower training.local_batch_size or training.seq_len, or "
    'set activation_checkpoint.mode = "full" or optimizer.offload = "auto".'
)


def compute_dtype(training: Training, device: torch.device) -> torch.dtype:
    if training.mixed_precision_param != "auto":
        return getattr(torch, training.mixed_precision_param)
    if training.gradient_dtype == "bfloat16":
        return torch.bfloat16
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float32


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def host_memory() -> int:
    """Bytes of the machine, or of the container if that has fewer."""
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def peak_memory(device: torch.device) -> int:
    """The most bytes held so far: by the GPU's allocator, or by the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def offload_share(config: Config, world: World) -> float:
    """How much of this rank's optimizer state lives on the host."""
    if (
        world.device.type != "cuda"
    ):  # there is nowhere else to put it, so `auto` has nothing to gain
        return float(config.optimizer.offload == "cpu")
    itemsize = compute_dtype(config.training, world.device).itemsize
    room = torch.cuda.get_device_properties(world.device).total_memory
    return estimate.offload_share(config, itemsize, world.pp.get_local_rank(), room)


def check_memory(config: Config, world: World) -> None:
    """Refuse a job that cannot fit, before any time is spent on it."""
    itemsize = compute_dtype(config.training, world.device).itemsize
    share = offload_share(config, world)
    need = estimate.memory_floor(config, itemsize, world.pp.get_local_rank(), share)
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if world.device.type == "cuda":
        total, room = need.total, torch.cuda.get_device_properties(world.device).total_memory
        where = f"the {device_name(world.device)} has"
    else:
        total, room = need.total + need.host, host_memory() // ranks_here
        where = "there is no GPU, and a rank's share of this machine's memory is"
    if total > room:
        raise UserError(
            f"This job needs at least {total / GIB:.1f} GiB on each of its {world.size} "
            f"rank(s), but {where} {room / GIB:.1f} GiB. Its "
            f"{estimate.parameter_count(config.model) / 1e9:.2f} billion parameters take "
            f"{need.weights / GIB:.1f} GiB of a rank for weights, {need.optimizer / GIB:.1f} for "
            f"the optimizer and {need.gradients / GIB:.1f} for gradients; activations take "
            f"{need.activations / GIB:.1f}. {WAYS_TO_FIT}"
        )
    free = min(host_memory(), psutil.virtual_memory().available)
    if need.host * ranks_here > free:
        raise UserError(
            f"Offload needs {need.host * ranks_here / GIB:.1f} GiB of host memory for this node's "
            f"{ranks_here} rank(s), but {free / GIB:.1f} GiB is free, within any limit on the "
            'container. Free some, use more nodes, or set optimizer.offload = "auto".'
        )
    if config.optimizer.offload != "none":
        log.info(
            f"offloading {share:.0%} of the optimizer's state: {need.host / GIB:.1f} GiB a rank"
        )
