"""Fills in the settings whose -1 or `auto` follows from the others and the number of ranks."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

from torchtitan_like.config import fp8_rules, rules
from torchtitan_like.config.data import is_same_path
from torchtitan_like.config.keys import Auto
from torchtitan_like.config.schema import Config
from torchtitan_like.errors import UserError


def fit_local_batch(config: Config, world_size: int) -> Config:
    """Lower the local batch until it divides a data-parallel rank's share of the global batch."""
    layout, training = config.parallelism, config.training
    copy_size = layout.pipeline_parallel_degree * layout.context_parallel_degree
    ranks = max(1, world_size // (copy_size * layout.tensor_parallel_degree))
    share, spare = divmod(training.global_batch_size, ranks)
    if share < 1 or spare:  # it is -1, or a rule refuses it
        return config
    if isinstance(training.local_batch_size, Auto):
        return config
    size = max(n for n in range(1, min(training.local_batch_size, share) + 1) if share % n == 0)
    return replace(config, training=replace(training, local_batch_size=size))


def resolve(config: Config, world_size: int) -> Config:
    """Fill in the two settings whose -1 depends on the number of ranks, and each `auto`."""
    layout, training = config.parallelism, config.training
    degrees = {
        "data_parallel_replicate_degree": layout.data_parallel_replicate_degree,
        "context_parallel_degree": layout.context_parallel_degree,
        "tensor_parallel_degree": layout.tensor_parallel_degree,
        "pipeline_parallel_degree": layout.pipeline_parallel_degree,
    }
    others = math.prod(degrees.values())
    shard = layout.data_parallel_shard_degree
    if shard == -1:
        shard = max(world_size // others, 1)
    if shard * others != world_size:
        degrees["data_parallel_shard_degree"] = shard
        product = " x ".join(f"parallelism.{name} ({n})" for name, n in degrees.items() if n != 1)
        raise UserError(
            f"The world size is {world_size}, but the degrees multiply to {shard * others}: "
            f"{product or 'parallelism.data_parallel_shard_degree (1)'}. Change the degrees or the "
            "number of ranks; parallelism.data_parallel_shard_degree = -1 takes what is left."
        )
    config = replace(config, parallelism=replace(layout, data_parallel_shard_degree=shard))
    config = _with_legal_autos(config)
    if training.global_batch_size == -1:
        samples = training.local_batch_size * config.data_parallel_degree
        config = replace(config, training=replace(training, global_batch_size=samples))
    config = fp8_rules.resolve(_with_holdout(config))
    is_possible = config.compile.enable and not rules.not_captured(config)
    if config.compile.cuda_graphs == "auto" and not is_possible:
        config = replace(config, compile=replace(config.compile, cuda_graphs=False))
    return config


def _with_legal_autos(config: Config) -> Config:
    """Give each `auto` that the machine will decide a value that the other settings allow."""
    training, settings = config.training, config.compile
    if isinstance(training.local_batch_size, Auto):
        if training.global_batch_size == -1:
            raise UserError(
                'training.local_batch_size is "auto", so with training.global_batch_size = -1 the '
                "device's memory would decide what is trained. Give the global batch a size."
            )
        if config.parallelism.pipeline_parallel_degree > 1 and training.local_batch_size == 1:
            share = max(training.global_batch_size // config.data_parallel_degree, 1)
            training = replace(training, local_batch_size=Auto(share))
    can_compile = not settings.covers("optimizer") or config.optimizer.implementation == "fused"
    if isinstance(settings.enable, Auto) and not (can_compile and settings.components):
        settings = replace(settings, enable=Auto(False))
    return replace(config, training=training, compile=settings)


def _with_holdout(config: Config) -> Config:
    """Hold data out only if the run validates on it."""
    data, validation = config.data, config.validation
    if data.holdout != "auto":
        return config
    trained = data.mixture or [config.training.dataset_path or config.training.dataset or ""]
    paths = validation.paths.values()
    is_shared = not paths or any(is_same_path(*pair) for pair in product(paths, trained))
    holdout: Any = "spread" if validation.enable and is_shared else "none"
    return replace(config, data=replace(data, holdout=holdout))
