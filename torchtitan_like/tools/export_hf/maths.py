"""An export is run by `transformers`' Llama, so check that model.py still computes the same."""

import torch
import torch.nn.functional as F

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.fp8.te_maths import block_difference, narrow_model
from torchtitan_like.model import rope_angles


def check_is_llama(shape: Model, seq_len: int) -> None:
    if difference := block_difference(shape, seq_len) or _difference_outside(shape):
        raise UserError(
            f"transformers would run the export as a Llama, and this model's {difference}. Make "
            "tools/export_hf write an architecture that matches, and drop this check there."
        )


@torch.no_grad()
def _difference_outside(shape: Model) -> str | None:
    """With the model's own blocks, which have been checked."""
    with narrow_model(shape) as model:
        ids = positions = torch.arange(model.shape.vocab_size)[None]
        logits = model(ids, positions)
    x, angles = model.tok_embeddings.weight[ids], rope_angles(shape, positions)[:, :, None]
    for block in model.layers.values():
        x = block(x, angles.cos(), angles.sin())
    x = F.rms_norm(x, [model.shape.dim], model.norm.weight, shape.norm_eps)
    output = model.tok_embeddings if shape.tie_embeddings else model.output
    same = torch.allclose(logits, F.linear(x, output.weight), atol=1e-4)
    return None if same else "forward differs outside its blocks"
