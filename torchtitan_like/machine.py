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
from torchtitan_like.estimate.advice import ways_to_fit
from torchtitan_like.log import log
from torchtitan_like.world import World

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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


def fit_recompute(config: Config, world: World) -> Config:
    """`config` with the blocks chosen that activation_checkpoint.mode = auto recomputes."""
    if config.activation_checkpoint.mode != "auto":
        return config
    itemsize = compute_dtype(config.training, world.device).itemsize
    # Ranks that share a block have to repeat its collectives together, even on unlike GPUs.
    return estimate.fit_recompute(config, itemsize, min(world.gather(_room(world))))


def offload_share(config: Config, world: World) -> float:
    """How much of this rank's optimizer state lives on the host."""
    if world.device.type != "cuda":  # there is nowhere else to put it, so `auto` gains nothing
        return float(config.optimizer.offload == "cpu")
    itemsize = compute_dtype(config.training, world.device).itemsize
    return estimate.offload_share(config, itemsize, world.pp.get_local_rank(), _room(world))


def check_memory(config: Config, world: World) -> None:
    """Refuse a job that surely cannot fit, and warn of one that is estimated not to."""
    asked, config = config.activation_checkpoint.mode, fit_recompute(config, world)
    itemsize = compute_dtype(config.training, world.device).itemsize
    share, room = offload_share(config, world), _room(world)
    floor = estimate.memory_floor(config, itemsize, world.pp.get_local_rank(), share)
    peak = estimate.peak_memory(config, itemsize, world.pp.get_local_rank(), share)
    if world.device.type == "cuda":
        least, usable = floor.total, estimate.usable_memory(config, room)
        # Of any rank, since only the first one's warnings are shown.
        likely = estimate.worst_memory(config, itemsize, room).total
        where = f"the {device_name(world.device)} has"
    else:
        least, likely, usable = floor.total + floor.host, peak.total + peak.host, room
        where = "there is no GPU, and a rank's share of this machine's memory is"
    if least > room:
        raise UserError(
            f"This job needs at least {least / GIB:.1f} GiB on each of its {world.size} "
            f"rank(s), but {where} {room / GIB:.1f} GiB. It has "
            f"{estimate.parameter_count(config.model) / 1e9:.2f} billion parameters, and a rank's "
            f"estimated peak is {peak}. {_ways_to_fit(config, world)}"
        )
    free = min(host_memory(), psutil.virtual_memory().available)
    if floor.host * ranks_here() > free:
        raise UserError(
            f"Offload needs {floor.host * ranks_here() / GIB:.1f} GiB of host memory for this "
            f"node's {ranks_here()} rank(s), but {free / GIB:.1f} GiB is free, within any limit "
            'on the container. Free some, use more nodes, or set optimizer.offload = "auto".'
        )
    if likely > usable:
        log.warning(
            f"This job will probably run out of memory: a rank needs an estimated "
            f"{likely / GIB:.1f} GiB, and can use {usable / GIB:.1f}. {_ways_to_fit(config, world)}"
        )
    if asked == "auto":
        count = sum(map(config.activation_checkpoint.covers, range(config.model.n_layers)))
        log.info(f"recomputing {count} of {config.model.n_layers} blocks")
    if config.optimizer.offload != "none":
        log.info(
            f"offloading {share:.0%} of the optimizer's state: {floor.host / GIB:.1f} GiB a rank"
        )


def after_out_of_memory(config: Config, world: World) -> str:
    """What to do about it. Whatever the estimate said, the advice needs less than this job."""
    itemsize = compute_dtype(config.training, world.device).itemsize
    room = _room(world)
    need = estimate.worst_memory(config, itemsize, room).total
    scale = max(1, estimate.usable_memory(config, room) / (0.9 * need))
    said = f"The estimate for this job was {need / GIB:.1f} of {room / GIB:.1f} GiB"
    if need < 0.7 * room:
        said += ", so look for another process on the device"
    return f"{said}. {_ways_to_fit(config, world, scale)}"


def _ways_to_fit(config: Config, world: World, scale: float = 1) -> str:
    return ways_to_fit(
        config,
        compute_dtype(config.training, world.device).itemsize,
        _room(world),
        on_gpu=world.device.type == "cuda",
        host_room=host_memory() / ranks_here(),
        scale=scale,
    )


def _room(world: World) -> int:
    """Bytes of this rank's GPU, or of its share of the machine if it has none."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return host_memory() // ranks_here()


def ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
