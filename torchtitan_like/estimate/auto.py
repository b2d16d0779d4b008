"""Chooses the `auto` of the local batch and of compile. Neither changes what is trained."""

from contextlib import suppress
from dataclasses import replace

from torchtitan_like.config import Config, rules
from torchtitan_like.config.keys import Auto
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import constants
from torchtitan_like.estimate.memory import fits_as_it_is
from torchtitan_like.estimate.rank_plan import flops_per_token


def with_largest_batch(config: Config, compute_bytes: int, room: float) -> Config:
    """Take the largest local batch that fits without the help of `auto` recompute or offload.

    If none does, it is the smallest that is legal, since either costs more than a batch gains.
    """
    if not isinstance(config.training.local_batch_size, Auto):
        return config
    share = config.training.global_batch_size // config.data_parallel_degree
    smallest = config
    for size in (size for size in range(share, 0, -1) if share % size == 0):
        job = replace(config, training=replace(config.training, local_batch_size=Auto(size)))
        with suppress(UserError):  # a layout may need some number of microbatches or tokens
            rules.check_batch(job)
            if fits_as_it_is(job, compute_bytes, room):
                return job
            smallest = job
    return smallest


def repays_compiling(config: Config, gpu_name: str, ranks: int) -> bool:
    """Estimate whether compiling saves the whole run more time than it takes."""
    training = config.training
    steps = config.lr_scheduler.total_steps or training.steps
    tokens = steps * training.global_batch_size * training.seq_len
    flops = tokens * flops_per_token(config.model, training.seq_len, config.tuning)
    peak = ranks * (constants.peak_flops(gpu_name) or constants.UNKNOWN_GPU_FLOPS)
    saved = flops / peak * (1 / constants.EAGER_MFU - 1 / constants.COMPILED_MFU)
    return saved > constants.COMPILE_SECONDS
