"""A rank's memory: what it has and takes, whether the job fits, and the `auto` settings."""

import resource
import sys

import torch

from torchtitan_like import estimate
from torchtitan_like.cluster import machine
from torchtitan_like.cluster.machine import compute_dtype, device_name, free_host_memory
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.keys import Auto
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import GIB
from torchtitan_like.launcher import ranks_here
from torchtitan_like.log import log


def fit_memory(config: Config, world: World) -> Config:
    """Resolve the settings that depend on the device's memory."""
    layout = config.parallelism
    modes = (
        config.activation_checkpoint.mode,
        layout.fsdp_reduce_scatter,
        config.compile.cuda_graphs,
    )
    if "auto" not in modes and not isinstance(layout.fsdp_kept_blocks, Auto):
        return config
    itemsize = compute_dtype(config.training, world.device).itemsize
    # Ranks that share a block have to repeat its collectives together, even on unlike GPUs.
    return estimate.fit_memory(config, itemsize, min(world.gather(device_capacity(world.device))))


def offload_share(config: Config, world: World) -> float:
    """Return the fraction of this rank's optimizer state that lives on the host."""
    if world.device.type != "cuda":  # there is nowhere else to put it, so `auto` gains nothing
        return float(config.optimizer.offload == "cpu")
    itemsize = compute_dtype(config.training, world.device).itemsize
    return estimate.offload_share(
        config, itemsize, world.pp.get_local_rank(), device_capacity(world.device)
    )


def device_capacity(device: torch.device) -> int:
    """Return the bytes of this rank's GPU, or of its share of the machine if it has none."""
    if device.type == "cuda":
        allowed = torch.cuda.get_per_process_memory_fraction(device)  # 1, unless there is a cap
        return int(allowed * torch.cuda.get_device_properties(device).total_memory)
    return machine.host_memory() // ranks_here()


def peak_memory(device: torch.device) -> int:
    """Return the most bytes held so far: by the GPU's allocator, or by the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def check_memory(config: Config, world: World) -> None:
    """Refuse a job that surely cannot fit."""
    config = fit_memory(config, world)
    itemsize = compute_dtype(config.training, world.device).itemsize
    share, capacity = offload_share(config, world), device_capacity(world.device)
    bound = estimate.memory_floor(config, itemsize, world.pp.get_local_rank(), share)
    peak = estimate.peak_memory(config, itemsize, world.pp.get_local_rank(), share)
    if world.device.type == "cuda":
        least, where = bound.total, f"the {device_name(world.device)} has"
    else:
        least = bound.total + bound.host
        where = "there is no GPU, and a rank's share of this machine's memory is"
    if least > capacity:
        raise UserError(
            f"This job needs at least {least / GIB:.1f} GiB on each of its {world.size} "
            f"rank(s), but {where} {capacity / GIB:.1f} GiB. It has "
            f"{estimate.parameter_count(config.model) / 1e9:.2f} billion parameters, and a rank's "
            f"estimated peak is {peak}. {_ways_to_fit(config, world)}"
        )
    free = free_host_memory()
    if bound.host * ranks_here() > free:
        raise UserError(
            f"Offload needs {bound.host * ranks_here() / GIB:.1f} GiB of host memory for this "
            f"node's {ranks_here()} rank(s), but {free / GIB:.1f} GiB is free, within any limit "
            'on the job. Free some, use more nodes, or set optimizer.offload = "auto".'
        )


def report_memory(config: Config, world: World) -> None:
    """Warn of a job that is estimated not to fit, and say what `auto` does to make it fit."""
    asked, config = config, fit_memory(config, world)
    itemsize = compute_dtype(config.training, world.device).itemsize
    share, capacity = offload_share(config, world), device_capacity(world.device)
    peak = estimate.peak_memory(config, itemsize, world.pp.get_local_rank(), share)
    likely, usable = peak.total + peak.host, float(capacity)
    if world.device.type == "cuda":
        # Of any rank, since only the first one's warnings are shown.
        likely = estimate.worst_memory(config, itemsize, capacity).total
        usable = estimate.usable_memory(config, capacity)
    if likely > usable:
        log.warning(
            f"This job will probably run out of memory: a rank needs an estimated "
            f"{likely / GIB:.1f} GiB, and can use {usable / GIB:.1f}. {_ways_to_fit(config, world)}"
        )
    layout = config.parallelism
    if isinstance(layout.fsdp_kept_blocks, Auto) and layout.fsdp_kept_blocks:
        log.info(
            f"gathering {layout.fsdp_kept_blocks} of {config.model.n_layers} blocks once a step"
        )
    if asked.parallelism.fsdp_reduce_scatter == "auto" and layout.fsdp_reduce_scatter == "step":
        log.info("reducing gradients once a step")
    if asked.activation_checkpoint.mode == "auto":
        count = sum(map(config.activation_checkpoint.covers, range(config.model.n_layers)))
        log.info(f"recomputing {count} of {config.model.n_layers} blocks")
    if config.optimizer.offload != "none":
        log.info(
            f"offloading {share:.0%} of the optimizer's state: {peak.host / GIB:.1f} GiB a rank"
        )


def after_out_of_memory(config: Config, world: World) -> str:
    """Advise settings that need less memory than this job, even if it was estimated to fit."""
    itemsize = compute_dtype(config.training, world.device).itemsize
    capacity = device_capacity(world.device)
    need = estimate.worst_memory(config, itemsize, capacity).total
    scale = max(1, estimate.usable_memory(config, capacity) / (0.9 * need))
    said = f"The estimate for this job was {need / GIB:.1f} of {capacity / GIB:.1f} GiB"
    if need < 0.7 * capacity:
        said += ", so look for another process on the device"
    return f"{said}. {_ways_to_fit(config, world, scale)}"


def _ways_to_fit(config: Config, world: World, scale: float = 1) -> str:
    from torchtitan_like.estimate.advice import ways_to_fit  # a job that fits never needs it

    return ways_to_fit(
        config,
        compute_dtype(config.training, world.device).itemsize,
        device_capacity(world.device),
        on_gpu=world.device.type == "cuda",
        host_room=machine.host_memory() / ranks_here(),
        scale=scale,
    )
