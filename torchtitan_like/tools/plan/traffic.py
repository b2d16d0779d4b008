"""The collectives of one rank's step, by mesh axis."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torchtitan_like.estimate.rank_plan import BlockKind, RankPlan
from torchtitan_like.model.description import describe
from torchtitan_like.model.weights import WeightSpec

DENSE_AXES = ("fsdp", "replicate", "tp", "cp", "pp")
EXPERT_AXES = ("ep", "expert_fsdp")
AXES = DENSE_AXES + EXPERT_AXES


class Transfer(NamedTuple):
    """`size` is of the whole tensor: an all-gather's result, or a reduce-scatter's input."""

    axis: str
    op: str  # all_gather, reduce_scatter, all_reduce, all_to_all or send
    calls: int
    size: float  # bytes, for each call


def traffic(share: RankPlan) -> list[Transfer]:
    """List a step's transfers, but for the few scalars that it sums over all ranks."""
    transfers = (*_data(share), *_tensor(share), *_context(share), *_pipeline(share))
    return [transfer for transfer in (*transfers, *_experts(share)) if transfer.calls]


def bytes_by_axis(transfers: list[Transfer]) -> dict[str, float]:
    totals = dict.fromkeys(AXES, 0.0)
    for transfer in transfers:
        totals[transfer.axis] += transfer.calls * transfer.size
    return totals


def _data(share: RankPlan) -> Iterator[Transfer]:
    config, shards, size = share.config, share.shards, share.itemsize
    layout = config.parallelism
    if not share.fsdp:
        return

    tp, ep = layout.tensor_parallel_degree, layout.expert_parallel_degree
    ranks = {"fsdp": shards, "expert_fsdp": layout.expert_shards}

    def axis_of(spec: WeightSpec) -> str:
        return "expert_fsdp" if spec.kind == "expert" and tp * ep > 1 else "fsdp"

    def padded(spec: WeightSpec) -> int:  # FSDP gives each rank the same number of rows
        (rows, *columns), count = spec.local_shape(tp), ranks[axis_of(spec)]
        rows //= ep if spec.kind == "expert" else 1
        return -(-rows // count) * count * math.prod(columns)

    def trained(*specs: WeightSpec) -> int:
        return sum(padded(spec) for spec in specs if spec.trainable)

    description = describe(config.model, config.tuning)
    table, embedding = padded(description.output), description.weights["tok_embeddings.weight"]
    pipeline = layout.pipeline_parallel_degree > 1
    # A pipeline gathers once for each run of its schedule, unless it is told to reshard.
    again = share.microbatches if layout.reshards else 0

    def in_a_step(gathers: int, kept: bool = layout.fsdp_kept_blocks > 0) -> int:
        return 1 if kept else gathers * share.runs

    units = []  # (axis, how many, trained values, bytes when gathered, gathers in a step)
    for stage, blocks in share.parts:
        for kind, count in blocks:
            saved = size - 1 if kind.fp8 and config.fp8.params else 0
            for axis in ranks:
                own = [x for x in kind.block.weights if axis_of(x) == axis]
                gathered = size * sum(map(padded, own))
                gathered -= saved * sum(padded(x) for x in own if x.kind == "matrix")
                gathers = in_a_step(1 + again, kind.kept)
                units.append((axis, count * bool(own), trained(*own), gathered, gathers))
        ends = description.ends(stage.first, stage.last)
        rest = [x for x in ends if x.kind not in ("embedding", "output")]
        if config.model.tie_embeddings:
            rest += [embedding] if stage.first or stage.last else []
        else:
            always = layout.fsdp_reshard_after_forward == "always"
            # A plain lookup's backward needs no gather.
            gathers = in_a_step(1 + again if tp > 1 else max(again, 1))
            units.append(("fsdp", int(stage.first), trained(embedding), size * table, gathers))
            output, gathers = trained(description.output), in_a_step(1 + again * always)
            units.append(("fsdp", int(stage.last), output, size * table, gathers))
        gathered = size * sum(map(padded, rest))
        units.append(("fsdp", int(bool(rest)), trained(*rest), gathered, in_a_step(1)))

    reduce_bytes = 4 if config.training.mixed_precision_reduce == "float32" else 2
    for axis, count, values, gathered, gathers in units:
        if ranks[axis] > 1:
            yield Transfer(axis, "all_gather", count * gathers, gathered)
        if ranks[axis] > 1 and values:
            calls = count * (1 if share.reduces_once and not pipeline else share.runs)
            yield Transfer(axis, "reduce_scatter", calls, reduce_bytes * values)
        if layout.data_parallel_replicate_degree > 1 and values:
            calls = count * (share.runs if pipeline else 1)
            yield Transfer("replicate", "all_reduce", calls, reduce_bytes * values / ranks[axis])


def _tensor(share: RankPlan) -> Iterator[Transfer]:
    config, size = share.config, share.itemsize
    layout, dim = config.parallelism, config.model.dim
    tp, passes = layout.tensor_parallel_degree, share.runs * share.microbatches
    if tp == 1:
        return
    whole, pieces = share.tokens * dim * size, layout.microbatch_pieces

    def has_partial_gradient(spec: WeightSpec) -> bool:
        is_replicated = spec.split_dim is None and spec.kind != "expert" and spec.trainable
        return is_replicated and (layout.sequence_parallel or spec.in_region)

    for stage, blocks in share.parts:
        for kind, count in blocks:
            runs = passes * count * pieces
            for op, calls, each in _block_collectives(share, kind):
                yield Transfer("tp", op, runs * calls, share.tokens / pieces * dim * each)
            for spec in filter(has_partial_gradient, kind.block.weights):
                yield Transfer("tp", "all_reduce", runs, spec.size() * size)
        ends = passes * (stage.first + stage.last)
        if layout.sequence_parallel:
            weights = describe(config.model, config.tuning).weights
            gathers = ends if weights["tok_embeddings.weight"].trainable else passes * stage.last
            yield Transfer("tp", "all_gather", gathers * pieces, whole / pieces)
            yield Transfer("tp", "reduce_scatter", ends * pieces, whole / pieces)
            if weights["norm.weight"].trainable:
                yield Transfer("tp", "all_reduce", passes * stage.last, dim * size)
        else:
            yield Transfer("tp", "all_reduce", ends, whole)
        if stage.last:
            chunks = -(-share.tokens // config.training.loss_chunk_tokens)
            calls, tokens = passes * chunks, share.tokens / chunks
            if layout.disable_loss_parallel:
                yield Transfer("tp", "all_gather", calls, tokens * share.vocab * tp * size)
            else:
                yield Transfer("tp", "all_gather", calls, tokens * tp * 4)
                yield Transfer("tp", "all_reduce", calls, tokens * 4)


def _block_collectives(share: RankPlan, kind: BlockKind) -> list[tuple[str, int, int]]:
    """List a block's collectives for one microbatch, as (op, calls, bytes of a value)."""
    config, size = share.config, share.itemsize
    # torch's recomputation stops at the last tensor that the backward needs, before the last sum.
    sums_again = kind.recomputed * (2 if share.te else 1)
    if not config.parallelism.sequence_parallel:
        return [("all_reduce", 4 + sums_again, size)]
    if config.activation_checkpoint.by_op:
        sums_again = 0
    regions = 2 if share.of(kind).ffn else 1  # routed experts are not in one
    again = kind.recomputed or config.regathers_inputs(kind.fp8)
    inputs = regions * (1 + again + share.te)  # TE always gathers them again for its backward
    in_fp8 = kind.fp8 and config.fp8.recipe in ("current", "delayed")
    return [
        ("all_gather", inputs, 1 if in_fp8 else size),
        ("all_gather", regions, 1 if in_fp8 and share.te else size),
        ("reduce_scatter", 2 * regions + sums_again, size),
    ]


def _context(share: RankPlan) -> Iterator[Transfer]:
    cp = share.config.parallelism.context_parallel_degree
    if cp == 1:
        return
    # The early pieces travel apart from the late ones.
    pieces = share.config.parallelism.microbatch_pieces
    half = share.kv * share.tokens / pieces * cp * share.itemsize
    calls = 2 * pieces * share.runs * share.microbatches
    for part in share.parts:
        for kind, count in part.blocks:
            traded = [size for mixer in kind.block.mixers for size in mixer.traded_features]
            for size in traded:  # in the forward, the backward and a recomputation
                each = size / share.config.parallelism.tensor_parallel_degree * share.tokens
                passes = (2 + kind.recomputed) * share.runs * share.microbatches
                yield Transfer("cp", "all_to_all", passes * count, each * share.itemsize)
            if traded:
                continue
            # TE's ring passes keys and values round again in its backward.
            gathers = 1 + (share.te and not share.config.needs_varlen)
            gathers += kind.recomputed or share.config.regathers
            yield Transfer("cp", "all_gather", calls * count * gathers, half)
            yield Transfer("cp", "reduce_scatter", calls * count, half)


def _experts(share: RankPlan) -> Iterator[Transfer]:
    """List the all-to-alls, for an even load, and the sums of each sample's counts."""
    model, layout = share.config.model, share.config.parallelism
    passes = share.runs * share.microbatches
    degrees = {"tp": layout.tensor_parallel_degree, "cp": layout.context_parallel_degree}
    for part in share.parts:
        sparse = [(kind, count) for kind, count in part.blocks if kind.sparse]
        for kind, count in sparse if layout.expert_parallel_degree > 1 else ():
            for op, calls, size in _dispatch_collectives(share, kind):
                yield Transfer("ep", op, passes * count * layout.microbatch_pieces * calls, size)
        counts = sum(count for _, count in sparse) * share.config.microbatch_size * model.n_experts
        for axis, degree in degrees.items():
            if counts and degree > 1 and model.balance == "aux_loss":
                yield Transfer(axis, "all_reduce", passes, 4 * counts)


def _dispatch_collectives(share: RankPlan, kind: BlockKind) -> list[tuple[str, int, float]]:
    """List a sparse block's collectives for one piece of a microbatch, as (op, calls, bytes)."""
    model, layout, size = share.config.model, share.config.parallelism, share.itemsize
    ranks, k = layout.expert_parallel_degree, model.experts_per_token
    rows = share.tokens * share.rows / layout.microbatch_pieces
    # The compiler sees that no backward needs the rows that came back.
    again = kind.recomputed * (1 if share.compiled else 2)
    if share.config.overlap == "none":
        return [
            ("all_to_all", 1, 4 * model.n_experts),
            ("all_to_all", 4 + again, rows * model.dim * size),
            ("all_to_all", 2 + kind.recomputed, rows * size),
        ]
    elsewhere = model.n_experts - model.n_experts // ranks
    ranks_reached = ranks * (1 - math.comb(elsewhere, k) / math.comb(model.n_experts, k))
    return [
        ("all_to_all", 1, 2 * ranks * rows),  # the picks
        ("all_to_all", 4 + again, rows / k * ranks_reached * model.dim * size),
        ("all_gather", 1 + kind.recomputed, 4 * ranks * rows),  # the gates
        ("reduce_scatter", 1, 4 * ranks * rows),
    ]


def _pipeline(share: RankPlan) -> Iterator[Transfer]:
    stages = [part.stage for part in share.parts]
    ours = {stage.index for stage in stages}
    borders = sum(
        (not stage.first and stage.index - 1 not in ours)
        + (not stage.last and stage.index + 1 not in ours)
        for stage in stages
    )
    hidden = share.tokens * share.stream * share.itemsize
    yield Transfer("pp", "send", borders * share.runs * share.microbatches, hidden)
    if share.config.model.tie_embeddings and sum(s.first + s.last for s in stages) == 1:
        each = 4 if share.config.training.gradient_dtype == "float32" else 2
        rows = -(-share.vocab // share.shards)
        yield Transfer("pp", "send", 1, rows * share.config.model.dim * each)
