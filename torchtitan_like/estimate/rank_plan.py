"""A job's sizes: the model's parameters and FLOPs, and what one rank holds and computes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from torchtitan_like.config import Config
from torchtitan_like.config.schema import (
    PLAIN,
    ActivationCheckpoint,
    Fp8,
    Model,
    Parallelism,
    Tuning,
)
from torchtitan_like.model.description import BlockSpec, describe
from torchtitan_like.model.weights import MUON_KINDS, WeightSpec
from torchtitan_like.parallel.stages import Stage, plan_stages

_MATMULS = ("matrix", "router")  # the kinds of weight that multiply every token of a block


def parameter_count(model: Model, stage: Stage | None = None, tp: int = 1) -> int:
    """Count the model's parameters, or one stage's, on one of `tp` tensor-parallel ranks."""
    stage = stage or Stage(0, 0, range(model.n_layers), first=True, last=True)
    return sum(count * weight.size(tp) for weight, count in _weights_of(model, PLAIN, stage))


def _weights_of(model: Model, tuning: Tuning, stage: Stage) -> list[tuple[WeightSpec, int]]:
    """List a stage's parameters, each with the number of layers that have one like it."""
    description = describe(model, tuning)
    blocks = Counter(description.blocks[layer] for layer in stage.layers)
    in_blocks = [(weight, count) for block, count in blocks.items() for weight in block.weights]
    return in_blocks + [(weight, 1) for weight in description.ends(stage.first, stage.last)]


def expert_parameters(model: Model, tuning: Tuning = PLAIN) -> int:
    """Count the parameters of one routed expert."""
    sizes = (block.size(("expert",)) for block in describe(model, tuning).block_counts)
    return max(sizes) // (model.n_experts or 1)


def muon_matrices(config: Config, layers: Iterable[int]) -> Counter[tuple[int, ...]]:
    """Count the whole matrices that Muon orthogonalises in these layers, by shape."""
    model = config.model
    blocks, shapes = describe(model, config.tuning).blocks, Counter[tuple[int, ...]]()
    for block, count in Counter(blocks[layer] for layer in layers).items():
        for weight in block.weights:
            if weight.trainable and weight.kind in MUON_KINDS:
                stacked = model.n_experts if weight.kind == "expert" else 1
                shapes[weight.shape[0] // stacked, weight.shape[1]] += count * stacked
    return shapes


def flops_per_token(model: Model, seq_len: int, tuning: Tuning = PLAIN) -> int:
    """Count a token's FLOPs in a sample that is one document."""
    return document_flops(model, [seq_len], tuning) // seq_len


def document_flops(model: Model, lengths: Iterable[int], tuning: Tuning = PLAIN) -> int:
    """Count the FLOPs of a forward and backward over these documents, without recomputation.

    Each matrix counts once for each token: the output layer too, tied or not, but not the
    embedding's lookup. Of the experts, only a token's own count. Each mixer states its own FLOPs.
    """
    description = describe(model, tuning)
    return sum(description.matmul_flops * n + description.mixing_flops(n) for n in lengths)


class BlockKind(NamedTuple):
    block: BlockSpec
    recomputed: bool
    fp8: bool
    kept: bool  # FSDP keeps its weights gathered for the whole step

    @property
    def sparse(self) -> bool:
        return self.block.sparse


class StagePlan(NamedTuple):
    """A stage, with how many blocks it has of each kind."""

    stage: Stage
    blocks: tuple[tuple[BlockKind, int], ...]


@dataclass(frozen=True)
class RankPlan:
    """One rank's share of a job.

    Widths are values for each token, and parameters are counted before FSDP shards them.
    """

    config: Config
    rank: int  # along the pipeline axis
    parts: tuple[StagePlan, ...]
    itemsize: int  # bytes of a value in the compute precision
    tokens: int  # of a microbatch
    microbatches: int  # in a local batch
    runs: int  # local batches in a step
    fsdp: bool  # false where there is nothing to shard or replicate
    shards: int
    stream: float  # the residual stream's width, divided by the sequence-parallel degree
    q: int
    kv: int
    ffn: int
    vocab: int
    block: int  # parameters in a block's matrices
    table: int  # and in the embedding, or the output layer
    parameters: int  # in all of its stages
    fp8_parameters: int  # those of them that are held in FP8
    compiled: bool  # whether the blocks are compiled
    te: bool
    experts: int  # parameters of a layer's routed experts, which none of the above include
    sparse_layers: int
    muon_parameters: float  # those of the `held` ones that Muon updates
    frozen_parameters: float  # and those that nothing updates
    frozen_in_fp8: float  # those of the frozen ones that are held in FP8
    trained_share: float  # of the blocks' parameters
    trains_output: bool
    trained_table: int  # `table` if the rank trains an embedding or output layer, and otherwise 0

    def of(self, kind: BlockKind) -> "RankPlan":
        """Return the plan as it is for one kind of block, in which `ffn` and `block` differ."""
        model, tp = self.config.model, self.config.parallelism.tensor_parallel_degree
        block = kind.block.size(_MATMULS, tp)
        if kind.sparse:
            return replace(self, ffn=model.shared_dim // tp, block=block)
        if self.experts or block != self.block:
            return replace(self, experts=0, block=block)
        return self

    @property
    def rows(self) -> float:
        """The rows that this rank's experts get for each token, if the load is even."""
        tp = self.config.parallelism.tensor_parallel_degree
        return self.config.model.experts_per_token / tp if self.experts else 0

    @property
    def gathered(self) -> int:
        """The parameters of all its stages, with their experts."""
        return self.parameters + self.sparse_layers * self.experts

    @property
    def held(self) -> float:
        """The parameters that are left to it when FSDP has sharded those."""
        experts = self.sparse_layers * self.experts / self.config.parallelism.expert_shards
        return self.parameters / self.shards + experts

    @property
    def trained(self) -> float:
        """The `gathered` parameters that get a gradient."""
        return self.gathered * max(1 - self.frozen_parameters / self.held, 0)

    @property
    def reduces_once(self) -> bool:
        """Whether FSDP sums whole gradients over several microbatches before it reduces them."""
        layout = self.config.parallelism
        asked = layout.fsdp_reduce_scatter == "step" and self.config.accumulates
        return self.fsdp and (asked or layout.pipeline_parallel_degree > 1)

    @property
    def stacks(self) -> bool:
        """Whether a TE block copies its matrices to stack them, as it must if they are sharded."""
        return self.te and (self.fsdp or self.config.parallelism.tensor_parallel_degree > 1)


def plan_rank(config: Config, itemsize: int, rank: int) -> RankPlan:
    model, layout, training = config.model, config.parallelism, config.training
    tp, cp = layout.tensor_parallel_degree, layout.context_parallel_degree
    tuning = config.tuning
    parts, description = _parts(config)[rank], describe(model, tuning)
    dense = next((each for each in description.block_counts if not each.sparse), None)
    kinds = [(kind, count) for part in parts for kind, count in part.blocks]
    in_fp8 = sum(count * kind.block.size(_MATMULS, tp) for kind, count in kinds if kind.fp8)
    replicas = config.data_parallel_degree
    experts = model.n_experts * expert_parameters(model, tuning)
    shards_experts = experts > 0 and layout.expert_shards > 1
    counts = [_count_stage(model, tuning, part.stage, tp) for part in parts]
    trains_table = any(each["tables", False] for each in counts)

    def held(group: str) -> float:
        expert_ranks = layout.expert_parallel_degree * layout.expert_shards
        return sum(
            x[group, False] / layout.fsdp_shards + x[group, True] / expert_ranks for x in counts
        )

    return RankPlan(
        config=config,
        rank=rank,
        parts=parts,
        itemsize=itemsize,
        tokens=config.microbatch_size * training.seq_len // cp,
        microbatches=training.local_batch_size // config.microbatch_size,
        runs=training.global_batch_size // (training.local_batch_size * replicas),
        fsdp=replicas * cp > 1 or shards_experts or training.enable_cpu_offload,
        shards=layout.fsdp_shards,
        stream=model.dim / layout.token_shards,
        q=model.q_dim // tp,
        kv=model.kv_dim // tp,
        ffn=model.ffn_dim // tp,
        vocab=description.output.local_shape(tp)[0],
        block=(dense or description.blocks[0]).size(_MATMULS, tp),
        table=description.output.size(tp),
        parameters=sum(each["all", False] for each in counts),
        fp8_parameters=in_fp8 if config.fp8.params else 0,
        compiled=config.compiles_blocks,
        te=model.block != "native",
        experts=experts // layout.expert_parallel_degree,
        sparse_layers=sum(count for kind, count in kinds if kind.sparse),
        muon_parameters=held("matrices") if config.optimizer.name == "Muon" else 0,
        frozen_parameters=held("frozen"),
        frozen_in_fp8=held("in FP8"),
        trained_share=description.trained_share,
        trains_output=description.output.trainable,
        trained_table=description.output.size(tp) if trains_table else 0,
    )


@lru_cache(maxsize=4096)
def _count_stage(model: Model, tuning: Tuning, stage: Stage, tp: int) -> Counter[tuple[str, bool]]:
    """Count a stage's parameters by group, and by whether they are routed experts."""
    counts = Counter[tuple[str, bool]]()
    for weight, count in _weights_of(model, tuning, stage):
        size, is_expert = count * weight.size(tp), weight.kind == "expert"
        counts["all", is_expert] += size
        if weight.in_fp8:
            counts["in FP8", is_expert] += size
        if not weight.trainable:
            counts["frozen", is_expert] += size
        elif weight.kind in MUON_KINDS:
            counts["matrices", is_expert] += size
        elif weight.kind in ("embedding", "output"):
            counts["tables", is_expert] += size
    return counts


def gpu_itemsize(config: Config) -> int:
    return 4 if config.training.mixed_precision_param == "float32" else 2


def distinct_ranks(config: Config) -> list[int]:
    """List the first of each set of alike pipeline ranks: it has most microbatches in flight."""
    firsts: dict[tuple, int] = {}
    for rank, parts in enumerate(_parts(config)):
        firsts.setdefault(tuple((s.first, s.last, blocks) for s, blocks in parts), rank)
    return list(firsts.values())


_STAGE_KEYS = [name for name in vars(Parallelism()) if "pipeline" in name or "fqns" in name]
_STAGE_KEYS += ["fsdp_kept_blocks"]


def _parts(config: Config) -> tuple[tuple[StagePlan, ...], ...]:
    """Give each pipeline rank's stages, cached: a search meets them in thousands of layouts."""
    layout = tuple([getattr(config.parallelism, name) for name in _STAGE_KEYS])
    recompute = config.activation_checkpoint
    return _cached_parts(
        config.model, config.tuning, layout, config.training.seq_len, recompute, config.fp8
    )


@lru_cache(maxsize=1024)
def _cached_parts(
    model: Model,
    tuning: Tuning,
    values: tuple,
    seq_len: int,
    recompute: ActivationCheckpoint,
    fp8: Fp8,
) -> tuple[tuple[StagePlan, ...], ...]:
    layout = Parallelism(**dict(zip(_STAGE_KEYS, values, strict=True)))
    ranks: list[list[StagePlan]] = [[] for _ in range(layout.pipeline_parallel_degree)]
    blocks = describe(model, tuning).blocks
    for stage in plan_stages(model, layout, seq_len):
        kinds = Counter(
            BlockKind(
                blocks[layer],
                recompute.covers(layer),
                fp8.covers(layer, model.n_layers),
                kept=layer < layout.fsdp_kept_blocks,
            )
            for layer in stage.layers
        )
        in_order = sorted(
            kinds.items(), key=lambda x: (x[0].recomputed, x[0].fp8, x[0].block.layer)
        )
        ranks[stage.rank].append(StagePlan(stage, tuple(in_order)))
    return tuple(map(tuple, ranks))
