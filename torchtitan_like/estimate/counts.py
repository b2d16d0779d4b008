"""Parameters and FLOPs of a model."""

from torchtitan_like.config.schema import Model
from torchtitan_like.config.stages import Stage, block_matmul_parameters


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
