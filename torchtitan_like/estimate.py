"""What a job costs, by arithmetic alone: parameters, FLOPs and memory."""

from dataclasses import dataclass

from torchtitan_like.config import Config
from torchtitan_like.config.schema import Model
from torchtitan_like.config.stages import Stage, plan_stages

GIB = 2**30
STATE_BYTES = 12  # of a parameter: an fp32 master and two moments
# Offloaded state streams through this many buffers on the GPU, each for this many parameters.
OFFLOAD_BUFFERS, OFFLOAD_CHUNK_VALUES = 4, 2**24

# Dense BF16 FLOP/s from NVIDIA's datasheets, by words in the GPU's name. The first match counts.
_PEAK_FLOPS = {
    "H100 NVL": 835e12,
    "H100 PCIe": 756e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "GH200": 989e12,
    "A100": 312e12,
    "GB200": 2500e12,
    "B200": 2250e12,
    "L40S": 362e12,
}


def peak_flops(gpu_name: str) -> float | None:
    words = set(gpu_name.replace("-", " ").split())
    return next((peak for name, peak in _PEAK_FLOPS.items() if words >= set(name.split())), None)


def block_matmul_parameters(model: Model) -> int:
    attention = 2 * model.dim * model.head_dim * (model.n_heads + model.n_kv_heads)
    return attention + 3 * model.dim * model.ffn_dim


def parameter_count(model: Model, stage: Stage | None = None) -> int:
    """Of the whole model, or of one stage."""
    layers, first, last = model.n_layers, True, True
    if stage is not None:
        layers, first, last = len(stage.layers), stage.first, stage.last
    tables = (first or last) if model.tie_embeddings else first + last
    blocks = layers * (block_matmul_parameters(model) + 2 * model.dim)
    return blocks + tables * model.vocab_size * model.dim + last * model.dim


def flops_per_token(model: Model, seq_len: int) -> int:
    """Forward and backward, without recomputation.

    The output layer counts, tied or not, and the embedding's lookup does not. Attention counts in
    full although it is causal, which is the convention that published MFUs follow.
    """
    matmuls = model.n_layers * block_matmul_parameters(model) + model.vocab_size * model.dim
    return 6 * matmuls + 12 * model.n_layers * model.n_heads * model.head_dim * seq_len


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank. A floor: buffers and the allocator's slack come on top."""

    weights: float  # what the model computes with, or FSDP's shards
    optimizer: float  # the moments, and masters that are not the weights themselves
    gradients: float
    activations: float
    host: float  # what is offloaded; not part of the total
    accumulates: bool

    @property
    def total(self) -> float:
        # With one microbatch, gradients appear only as the activations go.
        both = (self.gradients, self.activations)
        return self.weights + self.optimizer + (sum(both) if self.accumulates else max(both))


def offload_share(config: Config, compute_bytes: int, pipeline_rank: int, room: float) -> float:
    """How much of a rank's optimizer state goes to the host, on a GPU with `room` bytes."""
    if config.optimizer.offload != "auto":
        return float(config.optimizer.offload == "cpu")
    none, whole = (memory_floor(config, compute_bytes, pipeline_rank, share) for share in (0, 1))
    excess = none.total + 0.25 * none.activations + 8 * GIB - room
    return min(max(excess / (none.total - whole.total), 0), 1)


def memory_floor(
    config: Config, compute_bytes: int, pipeline_rank: int, offloaded: float | None = None
) -> Memory:
    """`offloaded` is the share of the state on the host; by default, the most that may be."""
    model, layout, training = config.model, config.parallelism, config.training
    if offloaded is None:
        offloaded = float(config.optimizer.offload != "none")
    tp, cp = layout.tensor_parallel_degree, layout.context_parallel_degree
    plan = plan_stages(model, layout, training.seq_len)
    stages = [stage for stage in plan if stage.rank == pipeline_rank]
    shards = layout.data_parallel_shard_degree * cp
    held = sum(parameter_count(model, stage) for stage in stages) / tp / shards
    weight_bytes = gradient_bytes = 4 if training.gradient_dtype == "float32" else 2
    if config.data_parallel_degree * cp == 1 and not training.enable_cpu_offload:  # no FSDP
        weight_bytes = compute_bytes
        gradient_bytes = gradient_bytes if config.accumulates else compute_bytes
    resident_bytes = STATE_BYTES - 4 * (weight_bytes == 4)

    # What a block's backward needs even when compiled: its input and the stream after attention,
    # queries, keys, values, attention's result and the feed-forward layer's two products.
    stream = model.dim / (tp if layout.sequence_parallel else 1)
    inner = (2 * model.head_dim * (model.n_heads + model.n_kv_heads) + 2 * model.ffn_dim) / tp
    per_token = sum(
        stream if config.activation_checkpoint.covers(layer) else 2 * stream + inner
        for stage in stages
        for layer in stage.layers
    )
    activations = per_token * config.microbatch_size * training.seq_len / cp * compute_bytes
    if training.enable_cpu_offload:
        everything = held * (weight_bytes + resident_bytes + gradient_bytes)
        return Memory(0, 0, 0, activations, everything, config.accumulates)
    return Memory(
        weights=held * weight_bytes,
        optimizer=held * resident_bytes * (1 - offloaded),
        gradients=held * gradient_bytes,
        activations=activations,
        host=held * STATE_BYTES * offloaded,
        accumulates=config.accumulates,
    )
