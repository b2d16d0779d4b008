"""One rank's share of a job: its sizes, its stages, and the kinds of block in them."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from torchtitan_like.config import Config
from torchtitan_like.config.fp8 import Fp8
from torchtitan_like.config.schema import ActivationCheckpoint, Model, Parallelism
from torchtitan_like.config.stages import Stage, plan_stages


class BlockKind(NamedTuple):
    recomputed: bool
    fp8: bool


class Part(NamedTuple):
    """A stage, with how many blocks it has of each kind."""

    stage: Stage
    blocks: tuple[tuple[BlockKind, int], ...]


@dataclass(frozen=True)
class Share:
    """Widths are values for each token, and parameters are counted before FSDP shards them."""

    config: Config
    rank: int  # along the pipeline axis
    parts: tuple[Part, ...]
    itemsize: int  # bytes of a value in the compute precision
    tokens: int  # of a microbatch
    microbatches: int  # in a local batch
    runs: int  # local batches in a step
    fsdp: bool  # false where there is nothing to shard or replicate
    shards: int
    stream: float  # the residual stream's width, less by what sequence parallelism splits
    q: int
    kv: int
    ffn: int
    vocab: int
    block: int  # parameters in a block's matrices
    table: int  # and in the embedding, or the output layer
    parameters: int  # in all of its stages
    fp8_parameters: int  # those of them that are held in FP8
    compiled: bool  # the blocks are
    te: bool

    @property
    def stacks(self) -> bool:
        """A TE block copies its matrices to stack them, unless they are whole."""
        return self.te and (self.fsdp or self.config.parallelism.tensor_parallel_degree > 1)


def share_of(config: Config, itemsize: int, rank: int) -> Share:
    model, layout, training = config.model, config.parallelism, config.training
    tp, cp = layout.tensor_parallel_degree, layout.context_parallel_degree
    parts = _parts(config)[rank]
    q, kv = (heads * model.head_dim // tp for heads in (model.n_heads, model.n_kv_heads))
    ffn, vocab = model.ffn_dim // tp, -(-model.vocab_size // tp)
    block, table = model.dim * (2 * q + 2 * kv + 3 * ffn), model.dim * vocab
    parameters = in_fp8 = 0
    for stage, blocks in parts:
        tables = (stage.first or stage.last) if model.tie_embeddings else stage.first + stage.last
        parameters += len(stage.layers) * (block + 2 * model.dim)
        parameters += tables * table + stage.last * model.dim
        if config.fp8.params:
            in_fp8 += block * sum(count for kind, count in blocks if kind.fp8)
    replicas = config.data_parallel_degree
    return Share(
        config=config,
        rank=rank,
        parts=parts,
        itemsize=itemsize,
        tokens=config.microbatch_size * training.seq_len // cp,
        microbatches=training.local_batch_size // config.microbatch_size,
        runs=training.global_batch_size // (training.local_batch_size * replicas),
        fsdp=replicas * cp > 1 or training.enable_cpu_offload,
        shards=layout.data_parallel_shard_degree * cp,
        stream=model.dim / (tp if layout.sequence_parallel else 1),
        q=q,
        kv=kv,
        ffn=ffn,
        vocab=vocab,
        block=block,
        table=table,
        parameters=parameters,
        fp8_parameters=in_fp8,
        compiled=config.compile.covers("model") and model.block == "native",
        te=model.block != "native",
    )


def gpu_itemsize(config: Config) -> int:
    return 4 if config.training.mixed_precision_param == "float32" else 2


def distinct_ranks(config: Config) -> list[int]:
    """Of pipeline ranks that hold the same, the first: it has the most microbatches in flight."""
    firsts: dict[tuple, int] = {}
    for rank, parts in enumerate(_parts(config)):
        firsts.setdefault(tuple((s.first, s.last, blocks) for s, blocks in parts), rank)
    return list(firsts.values())


def reshards(layout: Parallelism) -> bool:
    """Whether FSDP frees a module's gathered weights between its forward and its backward."""
    default = layout.pipeline_parallel_degree == 1  # or it would gather again for each microbatch
    return {"always": True, "never": False}.get(layout.fsdp_reshard_after_forward, default)


_STAGE_KEYS = [name for name in vars(Parallelism()) if "pipeline" in name or "fqns" in name]


def _parts(config: Config) -> tuple[tuple[Part, ...], ...]:
    """By pipeline rank. A search meets the same stages under thousands of layouts."""
    layout = tuple([getattr(config.parallelism, name) for name in _STAGE_KEYS])
    recompute = config.activation_checkpoint
    return _cached_parts(config.model, layout, config.training.seq_len, recompute, config.fp8)


@lru_cache(maxsize=1024)
def _cached_parts(
    model: Model, values: tuple, seq_len: int, recompute: ActivationCheckpoint, fp8: Fp8
) -> tuple[tuple[Part, ...], ...]:
    layout = Parallelism(**dict(zip(_STAGE_KEYS, values, strict=True)))
    ranks: list[list[Part]] = [[] for _ in range(layout.pipeline_parallel_degree)]
    for stage in plan_stages(model, layout, seq_len):
        kinds = Counter(
            BlockKind(recompute.covers(layer), fp8.covers(layer, model.n_layers))
            for layer in stage.layers
        )
        ranks[stage.rank].append(Part(stage, tuple(sorted(kinds.items()))))
    return tuple(map(tuple, ranks))
