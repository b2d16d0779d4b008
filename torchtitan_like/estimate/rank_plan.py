"""A job's sizes: the model's parameters and FLOPs, and what one rank holds and computes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from torchtitan_like.config import Config
from torchtitan_like.config.schema import ActivationCheckpoint, Fp8, Model, Parallelism
from torchtitan_like.config.stages import Stage, plan_stages
from torchtitan_like.config.weights import (
    OUTPUT,
    active_matmul_parameters,
    block_matmul_parameters,
    block_weights,
    end_weights,
    expert_parameters,
)


def parameter_count(model: Model, stage: Stage | None = None, tp: int = 1) -> int:
    """Count the model's parameters, or one stage's, on one of `tp` tensor-parallel ranks."""
    layers = Counter(map(model.is_sparse, stage.layers if stage else range(model.n_layers)))
    ends = end_weights(model, stage.first, stage.last) if stage else end_weights(model)
    rows = [(n, spec) for sparse, n in layers.items() for spec in block_weights(model, sparse)]
    return sum(n * spec.size(model, tp) for n, spec in rows + [(1, spec) for spec in ends])


def flops_per_token(model: Model, seq_len: int) -> int:
    """Count a token's FLOPs in a sample that is one document."""
    return document_flops(model, [seq_len]) // seq_len


def document_flops(model: Model, lengths: Iterable[int]) -> int:
    """Count the FLOPs of a forward and backward over these documents, without recomputation.

    The output layer counts, tied or not, and the embedding's lookup does not. Of the experts, only
    a token's own count. Attention counts as if it looked both ways, which is the convention that
    published MFUs follow.
    """
    matmuls = active_matmul_parameters(model) + OUTPUT.size(model)
    windows, total = Counter(map(model.window, range(model.n_layers))), 0
    for length in lengths:
        total += 6 * matmuls * length
        for window, layers in windows.items():
            beyond = max(length - window, 0) if window else 0  # tokens that miss the first one
            total += 12 * layers * model.q_dim * (length**2 - beyond * (beyond + 1))
    return total


class BlockKind(NamedTuple):
    recomputed: bool
    fp8: bool
    sparse: bool = False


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
    experts: int = 0  # parameters of a layer's routed experts, which none of the above include
    sparse_layers: int = 0

    def of(self, kind: BlockKind) -> "RankPlan":
        """Return the plan as it is for one kind of block, in which `ffn` and `block` differ."""
        if not kind.sparse:
            return replace(self, experts=0) if self.experts else self
        model, tp = self.config.model, self.config.parallelism.tensor_parallel_degree
        block = block_matmul_parameters(model, tp, sparse=True)
        return replace(self, ffn=model.shared_dim // tp, block=block)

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
    def muon_parameters(self) -> float:
        """Those of the held ones that Muon updates."""
        if self.config.optimizer.name != "Muon":
            return 0
        model, tp = self.config.model, self.config.parallelism.tensor_parallel_degree
        matrices = sum(
            count * spec.size(model, tp)
            for part in self.parts
            for kind, count in part.blocks
            for spec in block_weights(model, kind.sparse)
            if spec.kind == "matrix"
        )
        return self.held - (self.parameters - matrices) / self.shards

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
    parts = _parts(config)[rank]
    block = block_matmul_parameters(model, tp)
    in_fp8 = sum(count for part in parts for kind, count in part.blocks if kind.fp8)
    replicas, experts = config.data_parallel_degree, model.n_experts * expert_parameters(model)
    sparse = sum(count for part in parts for kind, count in part.blocks if kind.sparse)
    everything = sum(parameter_count(model, part.stage, tp) for part in parts)
    shards_experts = experts > 0 and layout.expert_shards > 1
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
        vocab=OUTPUT.shape(model, tp)[0],
        block=block,
        table=OUTPUT.size(model, tp),
        parameters=everything - sparse * experts,
        fp8_parameters=block * in_fp8 if config.fp8.params else 0,
        compiled=config.compiles_blocks,
        te=model.block != "native",
        experts=experts // layout.expert_parallel_degree,
        sparse_layers=sparse,
    )


def gpu_itemsize(config: Config) -> int:
    return 4 if config.training.mixed_precision_param == "float32" else 2


def distinct_ranks(config: Config) -> list[int]:
    """List the first of each set of alike pipeline ranks: it has most microbatches in flight."""
    firsts: dict[tuple, int] = {}
    for rank, parts in enumerate(_parts(config)):
        firsts.setdefault(tuple((s.first, s.last, blocks) for s, blocks in parts), rank)
    return list(firsts.values())


_STAGE_KEYS = [name for name in vars(Parallelism()) if "pipeline" in name or "fqns" in name]


def _parts(config: Config) -> tuple[tuple[StagePlan, ...], ...]:
    """Give each pipeline rank's stages, cached: a search meets them in thousands of layouts."""
    layout = tuple([getattr(config.parallelism, name) for name in _STAGE_KEYS])
    recompute = config.activation_checkpoint
    return _cached_parts(config.model, layout, config.training.seq_len, recompute, config.fp8)


@lru_cache(maxsize=1024)
def _cached_parts(
    model: Model, values: tuple, seq_len: int, recompute: ActivationCheckpoint, fp8: Fp8
) -> tuple[tuple[StagePlan, ...], ...]:
    layout = Parallelism(**dict(zip(_STAGE_KEYS, values, strict=True)))
    ranks: list[list[StagePlan]] = [[] for _ in range(layout.pipeline_parallel_degree)]
    for stage in plan_stages(model, layout, seq_len):
        kinds = Counter(
            BlockKind(
                recompute.covers(layer), fp8.covers(layer, model.n_layers), model.is_sparse(layer)
            )
            for layer in stage.layers
        )
        ranks[stage.rank].append(StagePlan(stage, tuple(sorted(kinds.items()))))
    return tuple(map(tuple, ranks))
