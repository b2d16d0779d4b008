"""An estimate of a step's time: compute, the communication that it cannot hide, and the bubble."""

from dataclasses import dataclass

from torchtitan_like.config import Config
from torchtitan_like.estimate.constants import Gpu
from torchtitan_like.estimate.memory import (
    STATE_BYTES,
    chunk_bytes,
    fit_memory,
    offload_share,
    state_bytes,
)
from torchtitan_like.estimate.rank_plan import (
    BlockKind,
    RankPlan,
    distinct_ranks,
    expert_parameters,
    gpu_itemsize,
    muon_matrices,
    plan_rank,
)
from torchtitan_like.optim.muon import newton_schulz_cost
from torchtitan_like.tools.plan import constants
from torchtitan_like.tools.plan.cluster import Cluster
from torchtitan_like.tools.plan.traffic import AXES, Transfer, bytes_by_axis, traffic


@dataclass(frozen=True)
class Timing:
    """Seconds of a step, on the slowest rank."""

    compute: float
    communication: float  # only what compute does not hide
    bubble: float
    update: float
    traffic: dict[str, float]  # bytes by axis, each on the rank that moves the most

    @property
    def by_kind(self) -> dict[str, float]:
        return {kind: seconds for kind, seconds in vars(self).items() if kind != "traffic"}

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble + self.update


def step_time(config: Config, cluster: Cluster) -> Timing:
    config = fit_memory(config, gpu_itemsize(config), cluster.gpu.memory)
    moved, ranks = dict.fromkeys(AXES, 0.0), []
    for rank in distinct_ranks(config):
        share = plan_rank(config, gpu_itemsize(config), rank)
        transfers = traffic(share)
        for axis, size in bytes_by_axis(transfers).items():
            moved[axis] = max(moved[axis], size)
        ranks.append(_rank_time(share, transfers, cluster))
    return Timing(*max(ranks, key=sum), traffic=moved)


def passes_seconds(config: Config, cluster: Cluster) -> float:
    """Time one microbatch's passes on a layout without a pipeline, leaving data parallelism out.

    However the same passes are dealt to stages and replicas, they take no less than this.
    """
    share = plan_rank(config, gpu_itemsize(config), 0)
    in_line = _in_line(share, _on_wire(traffic(share), config, cluster), cluster.gpu)
    return _microbatch_seconds(share, cluster.gpu) + in_line / share.runs


def likely_range(config: Config, seconds: float) -> tuple[float, float]:
    """Widen an estimated step by the largest known error of what its layout uses."""
    blocks = config.model.n_layers / config.parallelism.pipeline_parallel_degree
    passes = blocks * config.training.global_batch_size / config.data_parallel_degree
    passes /= config.microbatch_size
    uses = {
        "host": seconds / passes < constants.SHORT_BLOCK_SECONDS,
        "compute": True,
        "links": max(config.parallelism.mesh_shape) > 1,
        "async_tp": config.parallelism.enable_async_tensor_parallel,
        "experts": config.parallelism.expert_parallel_degree > 1,
        "offload": config.optimizer.offload != "none" or config.training.enable_cpu_offload,
    }
    shorter, longer = zip(*(constants.ERRORS[name] for name in uses if uses[name]), strict=True)
    return seconds * (1 - max(shorter)), seconds * (1 + max(longer))


def _on_wire(transfers: list[Transfer], config: Config, cluster: Cluster) -> dict[str, float]:
    wire = dict.fromkeys(AXES, 0.0)
    for axis, op, calls, size in transfers:
        wire[axis] += calls * cluster.cost(axis, op, size, config.parallelism).seconds
    return wire


def _in_line(share: RankPlan, wire: dict[str, float], gpu: Gpu) -> float:
    """Sum the time for which the passes stand still for their own collectives."""
    hidden = (
        constants.ASYNC_TP_HIDES if share.config.parallelism.enable_async_tensor_parallel else 0
    )
    beside_attention = 0.0
    if share.te or share.compiled:  # TE's ring, or a compiled block's gathers. Others wait.
        layers = sum(len(part.stage.layers) for part in share.parts)
        beside_attention = share.runs * share.microbatches * layers * _attention(share, gpu)
    on_context = _exposed(wire["cp"], max(wire["cp"] - beside_attention, 0))
    in_blocks = wire["tp"] * (1 - hidden) + wire["ep"]
    waited = in_blocks * constants.OVERLAP_WAITS[share.config.overlap]
    return _exposed(in_blocks, waited) + wire["pp"] + on_context


def _exposed(on_wire: float, waited: float) -> float:
    return waited + constants.OVERLAP_COST * (on_wire - waited)


def _rank_time(
    share: RankPlan, transfers: list[Transfer], cluster: Cluster
) -> tuple[float, float, float, float]:
    config, gpu = share.config, cluster.gpu
    passes = share.runs * share.microbatches
    compute = passes * (_microbatch_seconds(share, gpu) + _copying_seconds(share, gpu))
    wire = _on_wire(transfers, config, cluster)
    in_line = _in_line(share, wire, gpu)
    busy = compute + in_line
    sharding = wire["fsdp"] + wire["expert_fsdp"]
    if config.parallelism.pipeline_parallel_degree > 1:
        around = sharding + wire["replicate"]  # before and after the schedule, beside nothing
    else:
        gathers = _on_wire([x for x in transfers if x.op == "all_gather"], config, cluster)
        gathering = gathers["fsdp"] + gathers["expert_fsdp"]
        # Each block's transfers run beside its neighbour's compute, but for those at the ends.
        ends = max(share.table, share.block + share.experts) / share.gathered
        waited = max(
            _wait_for_shards(share, busy, gathering, sharding - gathering), sharding * ends
        )
        waited += max(wire["replicate"] - busy / passes * 2 / 3, wire["replicate"] * ends)
        around = _exposed(sharding + wire["replicate"], waited)
    return compute, in_line + around, busy * _bubble(share), _update(share, cluster, busy / passes)


def _wait_for_shards(share: RankPlan, busy: float, gathering: float, reducing: float) -> float:
    """Sum what FSDP's collectives outlast the passes by. A forward is a third of a pass."""
    passes = share.runs
    forward, backward = busy / passes / 3, busy / passes * 2 / 3
    gather = gathering / passes / (2 if share.config.parallelism.reshards else 1)
    gather_again = gathering / passes - gather
    reductions = 1 if share.reduces_once else passes
    return (
        passes * max(gather - forward, 0)
        + reductions * max(gather_again + reducing / reductions - backward, 0)
        + (passes - reductions) * max(gather_again - backward, 0)
    )


def _microbatch_seconds(share: RankPlan, gpu: Gpu) -> float:
    config, size = share.config, share.itemsize
    bandwidth = gpu.bandwidth * constants.MEMORY_EFFICIENCY
    seconds = 0.0
    for stage, blocks in share.parts:
        seconds += sum(count * _block_seconds(share, kind, gpu) for kind, count in blocks)
        if stage.last:
            fp8 = config.fp8.enable and config.fp8.output
            flops = 6 if share.trains_output else 4  # for each token and weight
            seconds += flops * share.tokens * share.table / _matmul_rate(share, fp8, gpu)
            each = (3 * size if config.compile.covers("loss") else 90) + fp8
            chunks = -(-share.tokens // config.training.loss_chunk_tokens)
            summed = 4 * chunks if share.trains_output else 0
            sums = (7 if fp8 else summed) * share.table  # the weight's casts, or its gradient
            seconds += (each * share.tokens * share.vocab + sums) / bandwidth
    return seconds


def _copying_seconds(share: RankPlan, gpu: Gpu) -> float:
    """Time a microbatch's passes over the parameters: FSDP's copies, or a sum of gradients."""
    config, size = share.config, share.itemsize
    weights = gradients = 0.0  # bytes moved for each of them
    if share.fsdp and config.parallelism.pipeline_parallel_degree == 1:
        kept = min(config.parallelism.fsdp_kept_blocks / config.model.n_layers, 1)
        gathers = (1 - kept) * (1 + config.parallelism.reshards) + kept / share.runs
        weights = 2 * size * gathers
        gradients = size + 4 + 4 * share.reduces_once
    elif config.accumulates:
        gradients = 3 * size if config.training.gradient_dtype == "bfloat16" else size + 8
    moved = weights * share.gathered + gradients * share.trained
    return moved / (gpu.bandwidth * constants.MEMORY_EFFICIENCY)


def _block_seconds(share: RankPlan, kind: BlockKind, gpu: Gpu) -> float:
    config, share = share.config, share.of(kind)
    if share.te:
        name = config.fp8.recipe.replace("mxfp8", "block") if kind.fp8 else "te"
    elif kind.fp8:
        name = "torchao" if share.compiled else "torchao-eager"
    else:
        name = "compiled" if share.compiled else "eager"
    values = share.tokens * (4 * share.stream + 2 * share.q + 2 * share.kv + 3 * share.ffn)
    moved = constants.PASSES[name] * values * share.itemsize
    if (cp := config.parallelism.context_parallel_degree) > 1 and not share.te:
        seen = share.tokens * (share.q + share.kv * cp)
        moved += constants.CONTEXT_PASSES * seen * share.itemsize
    rows = share.tokens * share.rows
    passes = constants.ROUTED_PASSES * (1 if share.compiled else 2)
    moved += passes * rows * config.model.dim * share.itemsize
    if share.stacks and not (kind.fp8 and config.fp8.params):
        moved += 1.5 * share.itemsize * share.block  # stacking three quarters of the weights
    if config.lora.rank:
        moved += constants.ADAPTER_PASSES * values * share.itemsize
    if share.frozen_in_fp8:  # a transpose for the backward, or a widened copy for each pass
        moved += (2 if kind.fp8 else 2 * (1 + 3 * share.itemsize)) * (share.block + share.experts)
    rest = moved / (gpu.bandwidth * constants.MEMORY_EFFICIENCY)
    matmuls = 6 * share.tokens * share.block / _matmul_rate(share, kind.fp8, gpu)
    attention = _attention(share, gpu)
    grouped = constants.GROUPED_MATMUL * _matmul_rate(share, False, gpu)
    routed = 6 * rows * expert_parameters(config.model) / grouped

    # A frozen weight has two matmuls of the three.
    seconds = (matmuls + routed) * (2 + share.trained_share) / 3 + attention + rest
    if kind.recomputed:
        by_op = config.activation_checkpoint.by_op
        again = 1.0
        if not share.te:  # it stops before w2; by op, it also keeps half
            again = (1 if by_op else 2) * (share.kv + share.q + share.ffn) * config.model.dim
            again /= share.block
        seconds += (again * matmuls + routed * 2 / 3 + rest + (0 if by_op else attention)) / 3
    exchanges = kind.sparse and config.parallelism.expert_parallel_degree > 1
    on_host = constants.EXPERT_LAUNCH_SECONDS if exchanges else constants.BLOCK_LAUNCH_SECONDS
    return max(seconds, on_host * (4 / 3 if kind.recomputed else 1))


def _matmul_rate(share: RankPlan, fp8: bool, gpu: Gpu) -> float:
    if share.itemsize == 4:
        return gpu.flops * constants.FP32_MATMUL
    return gpu.flops * (constants.FP8_MATMUL if fp8 else constants.BF16_MATMUL)


def _attention(share: RankPlan, gpu: Gpu) -> float:
    config = share.config
    rate = constants.FP32_MATMUL if share.itemsize == 4 else constants.ATTENTION
    return 6 * share.tokens * share.q * config.training.seq_len / (gpu.flops * rate)


def _bubble(share: RankPlan) -> float:
    """Give the bubble as a share of the busy time, if the other ranks were as slow as this one."""
    layout, count, stages = share.config.parallelism, share.microbatches, len(share.parts)
    degree = layout.pipeline_parallel_degree
    filling = (degree - 1) / stages
    # The weights' backwards fill the rest, but a compiled block does not put them off.
    if layout.zero_bubble and count >= degree and not share.compiled:
        filling /= 3
    # Too few microbatches to go round: the first still has to pass through every stage.
    return max(filling, degree + (count - 1) / stages - count) / count


def _update(share: RankPlan, cluster: Cluster, microbatch_seconds: float) -> float:
    config, gpu = share.config, cluster.gpu
    held = share.held - share.frozen_parameters
    if config.training.enable_cpu_offload:  # fp32 weights go up twice, and gradients down
        moving = (
            (12 * held + 2 * share.itemsize * share.frozen_parameters)
            * share.runs
            / cluster.host_link
        )
        return moving + held * cluster.node_size / constants.HOST_ADAM
    # The norm reads the gradients. The update reads them again, and rewrites the state.
    each = 2 * STATE_BYTES + (8 if config.compile.covers("optimizer") else 24)
    seconds = each * held / (gpu.bandwidth * constants.MEMORY_EFFICIENCY)
    offloaded = offload_share(config, share.itemsize, share.rank, gpu.memory)
    streaming = offloaded * state_bytes(share) / cluster.host_link
    if config.parallelism.pipeline_parallel_degree == 1:
        early = config.optimizer.offload_prefetch * chunk_bytes(share) / cluster.host_link
        streaming -= min(early, microbatch_seconds / 3)  # in half of the last backward
        streaming = max(streaming - microbatch_seconds / 3, 0)  # beside the next forward
    return seconds * (1 - offloaded) + streaming + _orthogonalising(share, gpu)


def _orthogonalising(share: RankPlan, gpu: Gpu) -> float:
    """Time Muon's iterations on the busiest rank. Its exchanges are taken to be hidden."""
    if not share.muon_parameters:
        return 0
    config, layers = share.config, (layer for part in share.parts for layer in part.stage.layers)
    shapes, layout = muon_matrices(config, layers), config.parallelism
    flops = {x: 2 * newton_schulz_cost(x, config.optimizer.newton_schulz == "gram") for x in shapes}
    ranks = share.shards * layout.data_parallel_replicate_degree * layout.tensor_parallel_degree
    even = sum(flops[shape] * count for shape, count in shapes.items()) / ranks
    return max([even, *flops.values()]) / _matmul_rate(share, False, gpu)
