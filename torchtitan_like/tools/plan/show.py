"""Layouts as a table and as JSON."""

import shlex
from collections.abc import Iterator
from typing import Any

from torchtitan_like.config.load import as_flags
from torchtitan_like.config.sources import read_flags
from torchtitan_like.estimate import GIB, flops_per_token
from torchtitan_like.formats.torchtitan import present_name
from torchtitan_like.tools.plan.search import Layout, Search
from torchtitan_like.tools.plan.speed import likely_range
from torchtitan_like.tools.plan.traffic import AXES, DENSE_AXES
from torchtitan_like.tools.tables import as_columns, size_text


def as_json(layout: Layout, search: Search, given: list[str], own: Layout | None) -> dict[str, Any]:
    timing, kinds = layout.timing, dict(vars(layout.memory))
    figures = {
        "overrides": overrides(layout, given),
        "memory_gib": layout.memory.total / GIB,
        "step_seconds": timing.total,
        "step_seconds_range": likely_range(layout.config, timing.total),
        "tokens_per_second": _speed(layout, search),
        "mfu": _mfu(layout, search),
        "run_seconds": _run_seconds(layout),
        "host_memory_gib": kinds.pop("host") / GIB,
        "memory_gib_by_kind": {kind: size / GIB for kind, size in kinds.items()},
        "seconds_by_kind": timing.by_kind,
        "bubble": timing.bubble / timing.total,
        "bytes_by_axis": {axis: round(timing.traffic[axis]) for axis in _axes(search)},
        "emulated": layout.measured._asdict() if layout.measured else None,
        "emulation_failure": layout.failure or None,
    }
    if layout.changes:
        figures["own_layout"] = as_json(own, search, given, None) if own else None
    return figures


def overrides(layout: Layout, given: list[str]) -> list[str]:
    """Words for train.py, after its config file: those that `plan` was given, and the layout's."""
    replaced, kept, keeping = {"job.config_file", *layout.changes}, [], True
    for word in given:
        if word.startswith("--"):
            keeping = replaced.isdisjoint(map(present_name, read_flags([word])))
        if keeping:
            kept.append(word)
    return [*kept, *as_flags(layout.changes)]


def tables(layouts: list[Layout], search: Search) -> str:
    """The config's own layout comes last, if it is among them."""
    axes = _axes(search)
    speeds = [["#", *_summary(layouts[0], search)]]
    times = [["#", *layouts[0].timing.by_kind]]
    sizes = [["#", *vars(layouts[0].memory), *axes]]
    for label, layout in _labelled(layouts):
        timing = layout.timing
        speeds.append([label, *map(str, _summary(layout, search).values())])
        times.append([label, *(f"{x / timing.total:.0%}" for x in timing.by_kind.values())])
        memory = [f"{each / GIB:,.1f}" for each in vars(layout.memory).values()]
        sizes.append([label, *memory, *(size_text(timing.traffic[axis]) for axis in axes)])
    return (
        f"{as_columns(speeds)}\n\n"
        "Where a step's time goes. Communication is only what compute does not hide:\n\n"
        f"{as_columns(times)}\n\n"
        "The worst rank's GiB at its peak, and a rank's bytes on each axis in a step:\n\n"
        f"{as_columns(sizes)}"
    )


def _summary(layout: Layout, search: Search) -> dict[str, Any]:
    config, seconds = layout.config, layout.timing.total
    degrees, recompute = config.parallelism, config.activation_checkpoint
    piped, size = degrees.pipeline_parallel_degree > 1, config.microbatch_size
    row: dict[str, Any] = {
        "PP": degrees.pipeline_parallel_degree,
        "replicas": degrees.data_parallel_replicate_degree,
        "FSDP": degrees.data_parallel_shard_degree,
        "CP": degrees.context_parallel_degree,
        "TP": degrees.tensor_parallel_degree,
    }
    if degrees.enable_async_tensor_parallel:
        row["TP"] = f"{row['TP']} async"
    if config.model.n_experts:
        row["EP"] = degrees.expert_parallel_degree
    option, speed = recompute.selective_ac_option, _speed(layout, search)
    fastest, slowest = (speed * seconds / each for each in likely_range(config, seconds))
    return row | {
        "schedule": degrees.pipeline_parallel_schedule if piped else "-",
        "batch": f"{config.training.local_batch_size // size} x {size}" if piped else size,
        "recompute": f"selective {option}" if recompute.mode == "selective" else recompute.mode,
        "offload": config.optimizer.offload,
        "GiB": f"{layout.memory.total / GIB:,.1f}",
        "step s": f"{seconds:,.3f}",
        "tokens/s": f"{speed:,.0f}",
        "range": f"{slowest:,.0f}-{fastest:,.0f}",
        "MFU": f"{_mfu(layout, search):.0%}",
        "whole run": _duration(_run_seconds(layout)),
    }


def measurements(layouts: list[Layout], search: Search, gpu_name: str) -> str:
    rows, failures = [["#", "GiB", "step s", "tokens/s", "estimate off by"]], []
    for label, layout in _labelled(layouts):
        if layout.measured:
            seconds, memory, _ = layout.measured
            estimated = layout.timing.total
            speed = _speed(layout, search) * estimated / seconds
            figures = f"{memory:,.1f}", f"{seconds:,.3f}", f"{speed:,.0f}"
            rows.append([label, *figures, f"{estimated / seconds - 1:+.0%}"])
        elif layout.failure:
            failures.append(f"{label} did not run: {layout.failure}")
    heading = (
        f"Emulated as one rank on this {gpu_name}, which decides the order of these layouts. It "
        "cannot see stragglers, congestion or NCCL's faults:"
    )
    return "\n\n".join([heading, as_columns(rows), *failures])


def _labelled(layouts: list[Layout]) -> Iterator[tuple[str, Layout]]:
    for number, layout in enumerate(layouts, start=1):
        yield str(number) if layout.changes else "own", layout


def flags_to_paste(layouts: list[Layout], config_file: str | None, given: list[str]) -> str:
    start = [f"--job.config_file={config_file}"] if config_file else []
    return "\n\n".join(
        f"Flags for {number}:\n  {shlex.join([*start, *overrides(layout, given)])}"
        for number, layout in enumerate(layouts, start=1)
    )


def _speed(layout: Layout, search: Search) -> float:
    training = layout.config.training
    return training.global_batch_size * training.seq_len / search.gpus / layout.timing.total


def _mfu(layout: Layout, search: Search) -> float:
    config = layout.config
    flops = flops_per_token(config.model, config.training.seq_len, config.tuning)
    return _speed(layout, search) * flops / search.cluster.gpu.flops


def _run_seconds(layout: Layout) -> float | None:
    """Return the time of all steps, or None where only the data can say how many there are."""
    training = layout.config.training
    return None if training.epochs else training.steps * layout.timing.total


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    units = ((86400, "days"), (3600, "h"), (60, "min"))
    size, name = next((unit for unit in units if seconds >= 2 * unit[0]), (1, "s"))
    return f"{seconds / size:,.1f} {name}"


def _axes(search: Search) -> tuple[str, ...]:
    return AXES if search.job.model.n_experts else DENSE_AXES
