"""A rank's memory: a lower bound, and an estimate of its peak.

In the functions here, `room` is the device's capacity and `compute_bytes` the size of a value in
the compute precision.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torchtitan_like.config import Config
from torchtitan_like.config.keys import Auto
from torchtitan_like.config.schema import (
    MUON_BATCH_VALUES,
    OFFLOAD_BUFFERS,
    OFFLOAD_CHUNK_VALUES,
    ActivationCheckpoint,
)
from torchtitan_like.estimate import activations, constants
from torchtitan_like.estimate.rank_plan import RankPlan, distinct_ranks, muon_matrices, plan_rank

STATE_BYTES = 12  # of a parameter: an fp32 master and two moments


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank, at the moment of a step when they add up to the most."""

    weights: float  # what the model computes with, or FSDP's shards
    optimizer: float  # the moments, and masters that are not the weights themselves
    gradients: float
    activations: float  # with the loss's logits
    buffers: float  # FSDP's gathered weights, and what collectives, pipelines and offload move
    overhead: float  # libraries' workspaces and the allocator's slack
    host: float  # what is offloaded; not part of the total

    @property
    def total(self) -> float:
        state = self.weights + self.optimizer + self.gradients
        return state + self.activations + self.buffers + self.overhead

    def __str__(self) -> str:
        kinds = (f"{k} {v / constants.GIB:,.1f}" for k, v in vars(self).items() if k != "host")
        return f"{self.total / constants.GIB:,.1f} GiB ({', '.join(kinds)})"


def usable_memory(config: Config, capacity: float) -> float:
    """Return the bytes that torch's allocator can use of a GPU with `capacity` bytes."""
    layout = config.parallelism
    others = layout.tensor_parallel_degree * layout.context_parallel_degree
    alone = config.data_parallel_degree * others * layout.pipeline_parallel_degree == 1
    return capacity - constants.CUDA_CONTEXT - (0 if alone else constants.NCCL_BUFFERS)


def _target(config: Config, room: float) -> float:
    return usable_memory(config, room) - constants.AUTO_MARGIN * room


def fit_memory(config: Config, compute_bytes: int, room: float) -> Config:
    """Resolve the settings that spend free memory on speed, the same way on all ranks.

    Memory goes first to what should gain most for each byte: less recompute, then CUDA graphs,
    then gathered weights, then whole gradients. None of the last three is worth any offload.
    Where offload is not `auto`, as for LoRA, graphs are taken whenever some recompute fits them.
    """

    def fits(job: Config) -> bool:
        peak = peak_memory(job, compute_bytes, 0, float(job.optimizer.offload == "cpu"))
        return peak.total <= _target(job, room)

    if config.compile.cuda_graphs == "auto":
        plain = replace(config, compile=replace(config.compile, cuda_graphs=False))
        plain = fit_recompute(plain, compute_bytes, room)
        if config.optimizer.offload == "auto":  # graphs rule offload out
            optimizer = replace(config.optimizer, offload="none")
            graphed = replace(plain, compile=config.compile, optimizer=optimizer)
        else:
            graphed = fit_recompute(config, compute_bytes, room)
        config = graphed if fits(graphed) else plain
    config = fit_recompute(config, compute_bytes, room)
    return _fit_reduce_scatter(_fit_kept_blocks(config, fits), fits)


def _with_layout(config: Config, **changes: Any) -> Config:
    return replace(config, parallelism=replace(config.parallelism, **changes))


def _fit_kept_blocks(config: Config, fits: Callable[[Config], bool]) -> Config:
    layout = config.parallelism
    if not isinstance(layout.fsdp_kept_blocks, Auto):
        return config
    gains = layout.fsdp_shards > 1 and layout.pipeline_parallel_degree == 1
    gains = gains and layout.fsdp_reshard_after_forward != "always"  # which asks for the opposite
    counts = range(1, config.model.n_layers + 1 if gains else 1)
    most = bisect_left(
        counts, True, key=lambda n: not fits(_with_layout(config, fsdp_kept_blocks=n))
    )
    return _with_layout(config, fsdp_kept_blocks=Auto(most))


def _fit_reduce_scatter(config: Config, fits: Callable[[Config], bool]) -> Config:
    layout = config.parallelism
    if layout.fsdp_reduce_scatter != "auto":
        return config
    once = _with_layout(config, fsdp_reduce_scatter="step")
    gains = layout.fsdp_shards > 1 and config.accumulates and layout.pipeline_parallel_degree == 1
    sums_in_fp32 = config.training.mixed_precision_reduce == "float32"
    if gains and sums_in_fp32 and fits(once):
        return once
    return _with_layout(config, fsdp_reduce_scatter="microbatch")


def fits_as_it_is(config: Config, compute_bytes: int, room: float) -> bool:
    """Tell whether a job fits where `auto` recomputes nothing and offloads nothing."""
    if config.activation_checkpoint.mode == "auto":
        config = replace(config, activation_checkpoint=ActivationCheckpoint())
    offloaded = float(config.optimizer.offload == "cpu")
    peaks = (peak_memory(config, compute_bytes, rank, offloaded) for rank in distinct_ranks(config))
    return all(peak.total <= _target(config, room) for peak in peaks)


def fit_recompute(config: Config, compute_bytes: int, room: float) -> Config:
    """Resolve activation_checkpoint.mode = auto, the same way on all ranks.

    Offload costs time once a step, and recompute in every microbatch, so offload goes first.
    """
    if config.activation_checkpoint.mode != "auto":
        return config
    layers, offloaded = config.model.n_layers, float(config.optimizer.offload != "none")

    def recomputing(count: int) -> Config:
        some = ActivationCheckpoint(mode="selective", selective_ac_option=f"{count}/{layers}")
        return replace(config, activation_checkpoint=some if count else ActivationCheckpoint())

    def fits(count: int) -> bool:
        job = recomputing(count)
        peaks = (peak_memory(job, compute_bytes, rank, offloaded) for rank in distinct_ranks(job))
        return all(peak.total <= _target(config, room) for peak in peaks)

    return recomputing(0 if fits(0) else bisect_left(range(layers), True, key=fits))


def offload_share(config: Config, compute_bytes: int, pipeline_rank: int, room: float) -> float:
    """Return the fraction of a rank's optimizer state that goes to the host."""
    if config.optimizer.offload != "auto":
        return float(config.optimizer.offload == "cpu")
    target = _target(config, room)
    if peak_memory(config, compute_bytes, pipeline_rank, 0).total <= target:
        return 0.0
    whole = peak_memory(config, compute_bytes, pipeline_rank, 1)
    state = _state(plan_rank(config, compute_bytes, pipeline_rank), 0)[1]
    stays = (target - whole.total) / (state * (1 + constants.ALLOCATOR_SLACK))
    return 1 - min(max(stays, 0), 1)


def worst_memory(config: Config, compute_bytes: int, room: float) -> Memory:
    """Estimate the peak of the rank that needs the most."""
    config = fit_memory(config, compute_bytes, room)
    ranks = (
        peak_memory(config, compute_bytes, rank, offload_share(config, compute_bytes, rank, room))
        for rank in distinct_ranks(config)
    )
    return max(ranks, key=lambda memory: memory.total)


def memory_floor(
    config: Config, compute_bytes: int, pipeline_rank: int, offloaded: float | None = None
) -> Memory:
    """Return a lower bound. By default, as much of the state is `offloaded` as may be."""
    if offloaded is None:
        offloaded = float(config.optimizer.offload != "none")
    share = plan_rank(config, compute_bytes, pipeline_rank)
    weights, optimizer, gradients, host = _state(share, offloaded)
    stream = compute_bytes * share.stream
    kept = share.tokens * sum(
        count * (stream if kind.recomputed else activations.measured(share, kind).essential)
        for part in share.parts
        for kind, count in part.blocks
    )
    if not config.accumulates:  # gradients appear only as the activations go
        gradients, kept = (gradients, 0) if gradients > kept else (0, kept)
    return Memory(weights, optimizer, gradients, kept, 0, 0, host)


def peak_memory(config: Config, compute_bytes: int, pipeline_rank: int, offloaded: float) -> Memory:
    """Estimate what the allocator reserves, which is what `peak_memory_gib` reports."""
    share = plan_rank(config, compute_bytes, pipeline_rank)
    weights, optimizer, gradients, host = _state(share, offloaded)
    gradients, kept, buffers = max(_peak_candidates(share, gradients), key=sum)
    buffers += _standing_buffers(share)
    if config.compile.cuda_graphs and config.validation.enable:
        buffers += _validation_bytes(share)  # which cannot use the graphs' memory
    if offloaded:
        buffers += max(OFFLOAD_BUFFERS, config.optimizer.offload_prefetch) * chunk_bytes(share)
        if share.fp8_parameters:
            buffers += 4 * share.block / share.shards  # one block's masters, for their cast
    tensors = weights + optimizer + gradients + kept + buffers
    overhead = constants.WORKSPACES + constants.ALLOCATOR_SLACK * tensors
    return Memory(weights, optimizer, gradients, kept, buffers, overhead, host)


def state_bytes(share: RankPlan) -> float:
    """Count the rank's masters and moments. Muon keeps one moment, and a frozen weight none."""
    return STATE_BYTES * (share.held - share.frozen_parameters) - 4 * share.muon_parameters


def _state(share: RankPlan, offloaded: float) -> tuple[float, float, float, float]:
    """Count the bytes of weights, optimizer state and gradients on the device, and of the host."""
    config = share.config
    trained, in_fp8 = share.held - share.frozen_parameters, share.fp8_parameters / share.shards
    weight_bytes = gradient_bytes = 4 if config.training.gradient_dtype == "float32" else 2
    if not share.fsdp:
        weight_bytes = share.itemsize
        gradient_bytes = gradient_bytes if config.accumulates else share.itemsize
    weights = (trained - in_fp8) * weight_bytes + in_fp8 + share.frozen_in_fp8
    weights += (share.frozen_parameters - share.frozen_in_fp8) * share.itemsize
    own_masters = trained - in_fp8 if weight_bytes == 4 else 0
    optimizer = state_bytes(share) - 4 * own_masters
    gradients = trained * gradient_bytes
    if config.training.enable_cpu_offload:
        return 0, 0, 0, weights + optimizer + gradients
    return weights, optimizer * (1 - offloaded), gradients, state_bytes(share) * offloaded


def _peak_candidates(share: RankPlan, gradients: float) -> list[tuple[float, float, float]]:
    """List (gradients, activations, buffers) at each point of a step where the peak can be."""
    config, size = share.config, share.itemsize
    kept = rebuilt = first_block = working = 0.0
    loss_kept, loss_work = activations.loss_bytes(share)
    losses = 0.0
    for (stage, blocks), in_flight in zip(share.parts, activations.in_flight(share), strict=True):
        kept += in_flight * share.tokens * 4 * config.model.head_dim  # RoPE's tables
        losses += in_flight * stage.last
        for kind, count in blocks:
            kept += in_flight * count * activations.kept_bytes(share, kind)
            first_block = max(first_block, activations.block_bytes(share, kind))
            working = max(working, activations.backward_bytes(share, kind))
            rebuilt = first_block if kind.recomputed else rebuilt

    # FSDP makes its shards of the gradients on a stream of its own, whose memory the activations
    # cannot use. So the allocator holds both, even when they are not alive together.
    early = gradients if config.accumulates or share.fsdp else 0
    table = share.trained_table
    # A new gradient, before it is added to the sum or reduced; and FSDP's weights of the moment.
    widens = config.model.tie_embeddings or config.parallelism.pipeline_parallel_degree > 1
    wide = 4 if share.fsdp or (widens and config.accumulates and size < 4) else 0
    fresh = size * (config.accumulates or share.fsdp)
    gathers = share.fsdp and config.parallelism.pipeline_parallel_degree == 1
    gathered = size * (gathers and config.parallelism.reshards)
    tied = size * table * config.model.tie_embeddings  # its gradient waits for the embedding's
    after_loss = max(losses - 1, 0) * loss_kept
    block = _largest_block(share)
    trained = block * share.trained_share
    in_block = fresh * trained + gathered * block + tied + gathers * 4 * max(table, trained)
    if share.frozen_in_fp8:  # one matrix at a time is widened or transposed
        in_block += size * max(share.ffn * config.model.dim, share.experts / 3)
    candidates: list[tuple[float, float, float]] = [
        (early or size * table, kept + after_loss + rebuilt + working, in_block),
        (early or max(gradients - size * table, 0), first_block + working, in_block),
        (gradients, 0, (fresh + wide) * table + tied),
    ]
    if losses:
        in_loss = kept + after_loss + loss_kept + loss_work
        is_kept = config.parallelism.fsdp_kept_blocks > 0
        candidates.append((early, in_loss, 0 if is_kept else gathered * share.table))
    if size < 4 and not (share.fsdp or config.accumulates or config.compile.covers("optimizer")):
        candidates.append((gradients, 0, 4 * _largest(share)))  # the update widens each gradient
    if share.muon_parameters:
        largest = max(
            map(math.prod, muon_matrices(config, range(config.model.n_layers))), default=0
        )
        batch = min(max(MUON_BATCH_VALUES, largest), max(share.muon_parameters, largest))
        # Four in an iteration, and the rounds before and after it, with their packed copies.
        candidates.append((gradients, 0, (9 if share.fsdp else 6) * size * batch))
    return candidates


def _standing_buffers(share: RankPlan) -> float:
    config, size = share.config, share.itemsize
    layout, total = config.parallelism, 0.0
    pipeline = layout.pipeline_parallel_degree > 1
    if share.fsdp:
        total += _whole_weights(share)
        block = _largest_block(share)
        unit = max(block, share.table * any(s.first or s.last for s, _ in share.parts))
        if share.reduces_once:  # whole gradients are summed until then
            reduce_bytes = 4 if config.training.mixed_precision_reduce == "float32" else 2
            total += reduce_bytes * share.trained
        if share.held < share.gathered:  # two all-gathers in flight, and a reduce-scatter's result
            reduced = max(block * share.trained_share, share.trained_table) / share.shards
            total += size * (unit + block) + 4 * reduced * config.accumulates
    if pipeline:
        # torch gives each microbatch a buffer of its own to receive into, in both directions.
        # All schedules but 1F1B also hold what they have sent, until they end.
        borders = sum(2 - stage.first - stage.last for stage, _ in share.parts)
        copies = 1 if layout.pipeline_parallel_schedule == "1F1B" else 2
        total += copies * borders * share.microbatches * share.tokens * share.stream * size
    return total


def _whole_weights(share: RankPlan) -> float:
    """Count the bytes of the weights that stay gathered while other blocks run."""
    config, layout = share.config, share.config.parallelism
    everything = share.itemsize * (share.gathered - share.fp8_parameters) + share.fp8_parameters
    if not layout.reshards or layout.pipeline_parallel_degree > 1:
        return everything
    if not layout.fsdp_kept_blocks:
        return 0
    for kind, count in share.parts[0].blocks:
        if not kind.kept:
            size = 1 if kind.fp8 and config.fp8.params else share.itemsize
            everything -= count * (
                size * share.of(kind).block + share.itemsize * share.of(kind).experts
            )
    return everything


def _validation_bytes(share: RankPlan) -> float:
    """Count what a validation's forward holds. Its batch is taken to be at least a microbatch."""
    config = share.config
    tokens = config.validation_local_batch_size * config.validation_seq_len
    growth = max(tokens / (config.microbatch_size * config.training.seq_len), 1)
    kinds = (kind for part in share.parts for kind, _ in part.blocks)
    in_block = max((activations.block_bytes(share, kind) for kind in kinds), default=0)
    total = max(growth * in_block, activations.loss_bytes(share)[1])
    if share.fsdp:  # one unit's weights and the next one's, each in two copies
        total += _whole_weights(share) + 2 * share.itemsize * (share.table + _largest_block(share))
    return total


def chunk_bytes(share: RankPlan) -> float:
    """Return the size of one chunk of offloaded state."""
    return STATE_BYTES * min(OFFLOAD_CHUNK_VALUES, _largest(share))


def _largest(share: RankPlan) -> float:
    """Count the values in the rank's largest shard of a trained parameter."""
    dense = share.ffn * share.config.model.dim / share.shards
    matrix = max(dense, share.experts / 3 / share.config.parallelism.expert_shards)
    return max(share.trained_table / share.shards, matrix * share.trained_share)


def _largest_block(share: RankPlan) -> int:
    """Count the parameters of the rank's largest block, once FSDP has gathered them."""
    kinds = (share.of(kind) for part in share.parts for kind, _ in part.blocks)
    return max((each.block + each.experts for each in kinds), default=share.block)
