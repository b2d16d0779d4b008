"""The legal layouts of a job on some GPUs, each with its estimates."""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from torchtitan_like.config import Config, load_config
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import Memory, usable_memory, worst_memory
from torchtitan_like.estimate.advice import Changes, changed
from torchtitan_like.estimate.auto import with_largest_batch
from torchtitan_like.estimate.rank_plan import gpu_itemsize
from torchtitan_like.tools.plan.cluster import Cluster
from torchtitan_like.tools.plan.speed import Timing, passes_seconds, step_time

REPLICATE = "parallelism.data_parallel_replicate_degree"
SHARD = "parallelism.data_parallel_shard_degree"
TP = "parallelism.tensor_parallel_degree"
CP = "parallelism.context_parallel_degree"
PP = "parallelism.pipeline_parallel_degree"
EP = "parallelism.expert_parallel_degree"
ASYNC_TP = "parallelism.enable_async_tensor_parallel"
SCHEDULE = "parallelism.pipeline_parallel_schedule"
MICROBATCH = "parallelism.pipeline_parallel_microbatch_size"
LOCAL_BATCH = "training.local_batch_size"
RECOMPUTE = "activation_checkpoint.mode"
RECOMPUTE_OPTION = "activation_checkpoint.selective_ac_option"
OFFLOAD, PREFETCH = "optimizer.offload", "optimizer.offload_prefetch"
# These cut the model for one pipeline, and mean nothing to another.
_OWN_STAGES = {
    "pipeline_parallel_layers_per_stage": None,
    "pipeline_parallel_split_points": (),
    "module_fqns_per_model_part": (),
}

# Bounds of the search. A key that the command line gives is not bound by them.
MIN_CONTEXT_TOKENS = 2048  # of a sample, on a context-parallel rank
MAX_MICROBATCH_TOKENS = 2**16  # more are no faster
TIE = 1e-6  # times that differ by less than this share are equal


class Measured(NamedTuple):
    """On one GPU, with emulated links."""

    step_seconds: float
    peak_memory_gib: float
    seconds_by_part: dict[str, float]


@dataclass(frozen=True)
class Layout:
    changes: Changes  # empty for the config's own layout
    config: Config
    memory: Memory  # of the rank that needs the most
    excess: float  # bytes by which that is over what a GPU has to give; it fits at 0
    host_excess: float  # the same for a node's own memory
    cluster: Cluster
    measured: Measured | None = None
    failure: str = ""  # why it could not be measured

    @cached_property
    def timing(self) -> Timing:
        return step_time(self.config, self.cluster)

    @property
    def techniques(self) -> int:
        """How many it uses, besides data parallelism along one axis."""
        changes, hybrid = self.changes, min(self.changes[REPLICATE], self.changes[SHARD]) > 1
        splits = sum(changes.get(degree, 1) > 1 for degree in (TP, CP, PP, EP))
        return hybrid + splits + (changes[RECOMPUTE] != "none") + (changes[OFFLOAD] != "none")

    @property
    def fits(self) -> bool:
        return not (self.excess or self.host_excess)


@dataclass(frozen=True)
class Search:
    job: Config  # for its model, global batch and all else that is not searched
    gpus: int
    cluster: Cluster
    host_memory: float  # bytes of a node
    held: Changes  # keys that keep these values


def find_layouts(search: Search, fastest: int | None = None) -> list[Layout]:
    """List the layouts that fit, fastest first, and then the others by their excess.

    With `fastest`, the search ends as soon as no other layout can be among that many.
    """
    candidates = [
        degrees | batch for degrees in _degrees(search) for batch in _batches(search, degrees)
    ]
    passes: dict[tuple, float] = {}
    bounds = [least_seconds(search, each, passes) if fastest else 0.0 for each in candidates]
    layouts: list[Layout] = []
    times: list[float] = []  # of those that fit, in order
    refusals: Counter[str] = Counter()
    for bound, changes in sorted(zip(bounds, candidates, strict=True), key=lambda pair: pair[0]):
        if fastest and len(times) >= fastest and bound > times[fastest - 1] * (1 + TIE):
            break
        try:
            ways = _ways_to_save_memory(search, changes)
        except UserError as error:
            refusals[str(error)] += 1
            continue
        layouts += ways
        for layout in (way for way in ways if way.fits):
            insort(times, layout.timing.total)
    if not layouts:
        batch_size = search.job.training.global_batch_size
        why = f" Most often: {refusals.most_common(1)[0][0]}" if refusals else ""
        raise UserError(
            f"No layout of {search.gpus} GPU(s) is legal for this model and a global batch of "
            f"{batch_size}. The degrees must multiply to --gpus, and the data-parallel ones divide "
            f"training.global_batch_size. Change one of those, or hold fewer keys.{why}"
        )
    return _ranked([x for x in layouts if x.fits]) + sorted(
        (x for x in layouts if not x.fits), key=lambda x: x.excess + x.host_excess
    )


def own_layout(search: Search, words: list[str]) -> Layout | None:
    """Estimate the config as it is written, if its layout is legal on these GPUs."""
    try:
        config = load_config(words, search.gpus, resume=False)
        room = search.cluster.gpu.memory
        return _estimate(search, {}, with_largest_batch(config, gpu_itemsize(config), room))
    except UserError:
        return None


def least_seconds(search: Search, changes: Changes, passes: dict[tuple, float]) -> float:
    """Give a time that a step with these degrees and this batch cannot beat. `passes` is a cache.

    It counts only the passes, spread evenly over the stages, and the filling of the pipeline.
    """
    pp, size = changes[PP], changes[MICROBATCH if MICROBATCH in changes else LOCAL_BATCH]
    key = (changes[TP], changes[CP], changes.get(EP, 1), size)
    if key not in passes:
        passes[key] = _least_passes_seconds(search, *key)
    samples = search.job.training.global_batch_size // (changes[REPLICATE] * changes[SHARD])
    filling = 0.0
    if pp > 1 and not any(f"parallelism.{name}" in search.held for name in _OWN_STAGES):
        stages = 1 if changes[SCHEDULE] in ("1F1B", "GPipe") else 2
        filling = (pp - 1) / stages / (3 if "ZeroBubble" in changes[SCHEDULE] else 1)
    return passes[key] * samples / size / pp * (1 + filling * size / changes[LOCAL_BATCH])


def _least_passes_seconds(search: Search, tp: int, cp: int, ep: int, size: int) -> float:
    """Time a microbatch on the fewest ranks with these degrees, or give 0 if that is illegal."""
    gpus = math.lcm(tp * cp, ep)
    plain: Changes = {REPLICATE: 1, SHARD: -1, TP: tp, CP: cp, PP: 1, EP: ep, LOCAL_BATCH: size}
    plain |= {"training.global_batch_size": size * gpus // (tp * cp), RECOMPUTE: "none"}
    for is_async in (tp > 1, False):
        with suppress(UserError):
            config = changed(search.job, plain | {ASYNC_TP: is_async}, gpus)
            return passes_seconds(config, search.cluster)
    return 0.0


def _ranked(layouts: list[Layout]) -> list[Layout]:
    """Sort by time. Of those that tie, the simpler comes first, and then the smaller."""
    ties: list[list[Layout]] = []
    for layout in sorted(layouts, key=lambda x: x.timing.total):
        if not ties or layout.timing.total > ties[-1][0].timing.total * (1 + TIE):
            ties.append([])
        ties[-1].append(layout)
    return [x for tie in ties for x in sorted(tie, key=lambda x: (x.techniques, x.memory.total))]


def _degrees(search: Search) -> Iterator[Changes]:
    job, gpus, node = search.job, search.gpus, search.cluster.node_size
    divisors = _divisors(gpus)
    longest = max(job.training.seq_len // MIN_CONTEXT_TOKENS, 1)
    for tp, cp, pp in product(
        _choices(search, TP, [n for n in divisors if n <= node]),
        _choices(search, CP, [n for n in divisors if n <= longest]),
        _choices(search, PP, [n for n in divisors if n <= job.model.n_layers]),
    ):
        data, left = divmod(gpus, tp * cp * pp)
        if left or job.training.global_batch_size % data:
            continue
        # Shard over all data-parallel ranks, over none, or over one node or 16.
        groups = [data, 1, *(math.gcd(data, nodes * node // (tp * cp)) for nodes in (1, 16))]
        if search.held.get(SHARD, -1) != -1:
            groups = [search.held[SHARD]]
        for replicas in _choices(search, REPLICATE, [data // n for n in groups if n]):
            if replicas and data % replicas == 0:
                shards = data // replicas
                if search.held.get(SHARD, -1) in (-1, shards):
                    degrees = {REPLICATE: replicas, SHARD: shards, TP: tp, CP: cp, PP: pp}
                    yield from (degrees | ep for ep in _expert_degrees(search, shards * cp * tp))


def _expert_degrees(search: Search, ranks: int) -> list[Changes]:
    experts = search.job.model.n_experts
    degrees = _choices(search, EP, _divisors(math.gcd(experts, ranks)))
    return [{EP: degree} for degree in degrees] if experts else [{}]


def _batches(search: Search, degrees: Changes) -> Iterator[Changes]:
    job, pp = search.job, degrees[PP]
    samples = job.training.global_batch_size // (degrees[REPLICATE] * degrees[SHARD])
    most = max(MAX_MICROBATCH_TOKENS * degrees[CP] // job.training.seq_len, 1)
    sizes = [n for n in _divisors(samples) if n <= most]
    if pp == 1:
        yield from ({LOCAL_BATCH: n} for n in _choices(search, LOCAL_BATCH, sizes))
        return
    # Compiled, the zero-bubble schedules cannot split a backward, and so gain nothing.
    schedules = ["1F1B", "Interleaved1F1B"]
    if not job.compile.covers("model"):
        schedules += ["InterleavedZeroBubble", "ZBVZeroBubble"]
    for size in _choices(search, MICROBATCH, [n for n in sizes if n == 1 or samples >= n * pp]):
        # All samples in one run of the schedule, or shorter runs, which need fewer buffers.
        short = [n for n in _divisors(samples) if n % size == 0 and n >= 4 * pp * size][:1]
        for local in _choices(search, LOCAL_BATCH, [samples, *short]):
            # GPipe has the bubble of 1F1B and needs more memory, but takes any batch.
            usable = schedules if local >= size * pp else ["GPipe", *schedules[1:]]
            for schedule in _choices(search, SCHEDULE, usable):
                yield {LOCAL_BATCH: local, MICROBATCH: size, SCHEDULE: schedule}


def _ways_to_save_memory(search: Search, changes: Changes) -> list[Layout]:
    """Try a layout with each kind of recompute, and with offload if it does not fit without."""
    job = search.job
    fuses = changes[TP] > 1 and search.cluster.node_size % changes[TP] == 0
    changes = changes | {"training.global_batch_size": job.training.global_batch_size}
    if changes[PP] > 1:
        changes |= {
            f"parallelism.{name}": unset
            for name, unset in _OWN_STAGES.items()
            if getattr(job.parallelism, name) and f"parallelism.{name}" not in search.held
        }
    offloads = ["cpu"] if search.held.get(PREFETCH) else ["none", "auto"]
    offload, *more_offload = _choices(search, OFFLOAD, offloads)
    can_prefetch = offload == "cpu" and changes[PP] == 1
    if PREFETCH in search.held or (job.optimizer.offload_prefetch and not can_prefetch):
        changes |= {PREFETCH: search.held.get(PREFETCH, 0)}
    recomputes: list[Changes] = []
    for mode in _choices(search, RECOMPUTE, ["none", "selective", "full"]):
        options = _choices(search, RECOMPUTE_OPTION, ["op", "2"]) if mode == "selective" else []
        recomputes += [{RECOMPUTE: mode, RECOMPUTE_OPTION: x} for x in options] or [
            {RECOMPUTE: mode}
        ]

    # Async-TP is on wherever the rules allow it. If they allow neither, the layout is illegal.
    *preferred, last = _choices(search, ASYNC_TP, [True, False] if fuses else [False])
    most = changes | recomputes[-1] | {OFFLOAD: offload}
    on = next((x for x in preferred if _legal(search, most | {ASYNC_TP: x})), last)
    if on == last:
        changed(job, most | {ASYNC_TP: on}, search.gpus)

    layouts: list[Layout] = []
    for recompute in reversed(recomputes):  # the most first
        these = changes | {ASYNC_TP: on} | recompute | {OFFLOAD: offload}
        if (config := _legal(search, these)) is None:
            continue
        ways = [layout := _estimate(search, these, config)]
        # With the most recompute it is tried anyway, to say how near the job can come.
        is_most = recompute is recomputes[-1]
        if layout.excess and more_offload and (is_most or layout.excess < layout.memory.optimizer):
            these = these | {OFFLOAD: more_offload[0]}
            if config := _legal(search, these):
                ways.append(_estimate(search, these, config))
        layouts = ways + layouts
        if is_most and all(way.excess for way in ways):
            break  # less recompute needs more memory still
    return layouts


def _legal(search: Search, changes: Changes) -> Config | None:
    try:
        return changed(search.job, changes, search.gpus)
    except UserError:
        return None


def _estimate(search: Search, changes: Changes, config: Config) -> Layout:
    cluster = search.cluster
    memory = worst_memory(config, gpu_itemsize(config), cluster.gpu.memory)
    return Layout(
        changes,
        config,
        memory,
        excess=max(memory.total - usable_memory(config, cluster.gpu.memory), 0),
        host_excess=max(memory.host * min(cluster.node_size, search.gpus) - search.host_memory, 0),
        cluster=cluster,
    )


def _choices(search: Search, key: str, values: list[Any]) -> list[Any]:
    return [search.held[key]] if key in search.held else list(dict.fromkeys(values))


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})
