"""The nearest settings that fit, for a job that does not. They all train the same model."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from torchtitan_like.config import Config, rules
from torchtitan_like.config.load import as_flags
from torchtitan_like.config.resolve import resolve
from torchtitan_like.config.schema import OFFLOAD_BUFFERS
from torchtitan_like.errors import UserError
from torchtitan_like.estimate.constants import GIB
from torchtitan_like.estimate.memory import Memory, usable_memory, worst_memory

Changes = dict[str, Any]  # values under dotted keys


def changed(config: Config, changes: Changes, world_size: int) -> Config:
    """Return `config` with other settings, or raise the UserError that the trainer would."""
    sections: dict[str, Changes] = {}
    for name, value in changes.items():
        section, _, key = name.partition(".")
        sections.setdefault(section, {})[key] = value
    new = {name: replace(getattr(config, name), **values) for name, values in sections.items()}
    config = resolve(replace(config, **new), world_size)
    rules.check(config)
    return config


def ways_to_fit(
    config: Config,
    compute_bytes: int,
    room: float,
    *,
    on_gpu: bool = True,
    host_room: float = float("inf"),
    scale: float = 1,
) -> str:
    """Word the advice that ends a message. `scale` corrects an estimate known to fall short."""
    usable = usable_memory(config, room) if on_gpu else room

    def need(other: Config) -> Memory | None:
        memory = worst_memory(other, compute_bytes, room)
        fits = scale * memory.total + (0 if on_gpu else memory.host) <= usable
        return memory if fits and memory.host <= host_room else None

    found = nearest(config, need, offload=on_gpu)
    if not found:
        return (
            "No smaller microbatch, recompute, offload or tensor parallelism is estimated to fit. "
            "Use more GPUs, a smaller model or a lower training.seq_len; scripts/plan.py also "
            "tries the other layouts."
        )
    ways = (f"{shlex.join(as_flags(way))} ({memory.total / GIB:.1f} GiB)" for way, memory in found)
    return f"Estimated to fit, with the same global batch: {'; or '.join(ways)}."


def nearest(
    config: Config, need: Callable[[Config], Memory | None], offload: bool
) -> list[tuple[Changes, Memory]]:
    """Find up to three sets of changes for which `need` gives a memory, fewest changes first."""
    layout = config.parallelism
    ranks = config.data_parallel_degree * layout.tensor_parallel_degree
    ranks *= layout.context_parallel_degree * layout.pipeline_parallel_degree
    knobs = [[{}, *knob] for knob in _knobs(config, offload)]
    tries = sorted(product(*knobs), key=lambda picks: sum(map(bool, picks)))
    found: list[tuple[Changes, Memory]] = []
    turned: list[set[int]] = []
    for picks in tries[1:]:
        these = {index for index, pick in enumerate(picks) if pick}
        if any(earlier <= these for earlier in turned):  # a milder way with these knobs is known
            continue
        changes = {name: value for pick in picks for name, value in pick.items()}
        try:
            memory = need(changed(config, changes, ranks))
        except UserError:
            continue
        if memory is not None:
            found.append((changes, memory))
            turned.append(these)
        if len(found) == 3:
            break
    return [(changes | _pinned_batch(config, changes), memory) for changes, memory in found]


def _pinned_batch(config: Config, changes: Changes) -> Changes:
    """Pin the global batch, whose default would otherwise follow the changed layout."""
    moves = any("batch" in name or "degree" in name for name in changes)
    return {"training.global_batch_size": config.training.global_batch_size} if moves else {}


def _knobs(config: Config, offload: bool) -> Iterator[list[Changes]]:
    """Yield each knob's settings, the mildest first. A later knob costs less speed."""
    layout, training = config.parallelism, config.training
    tp, recompute = layout.tensor_parallel_degree, config.activation_checkpoint
    if config.optimizer.offload_prefetch > OFFLOAD_BUFFERS:
        yield [{"optimizer.offload_prefetch": OFFLOAD_BUFFERS}]
    if offload and config.optimizer.offload != "cpu" and not training.enable_cpu_offload:
        modes = ["cpu"] if config.optimizer.offload == "auto" else ["auto", "cpu"]
        yield [{"optimizer.offload": mode} for mode in modes]
    rest = {"parallelism.data_parallel_shard_degree": -1}
    yield [{"parallelism.tensor_parallel_degree": n} | rest for n in (2, 4, 8) if n > tp]
    half = {
        "activation_checkpoint.mode": "selective",
        "activation_checkpoint.selective_ac_option": "2",
    }
    full = {"activation_checkpoint.mode": "full"}
    yield {"selective": [full], "full": []}.get(recompute.mode, [half, full])
    if layout.data_parallel_replicate_degree > 1:
        yield [{"parallelism.data_parallel_replicate_degree": 1} | rest]
    if layout.fsdp_kept_blocks:
        yield [{"parallelism.fsdp_kept_blocks": 0}]
    if layout.fsdp_reduce_scatter != "microbatch":
        yield [{"parallelism.fsdp_reduce_scatter": "microbatch"}]
    if training.loss_chunk_tokens > 1024:
        yield [{"training.loss_chunk_tokens": 1024}]
    size = config.microbatch_size
    name = "training.local_batch_size"
    if layout.pipeline_parallel_degree > 1:
        name = "parallelism.pipeline_parallel_microbatch_size"
    yield [{name: n} for n in range(min(size - 1, 64), 0, -1) if size % n == 0]
