"""An export is run by `transformers`' Llama, so check that model.py still computes the same."""

import torch
import torch.nn.functional as F

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.fp8.te_maths import block_difference, narrow_model


def check_is_llama(shape: Model, seq_len: int) -> None:
    if difference := block_difference(shape, seq_len) or _ends_difference(shape):
        raise UserError(
            f"transformers would run the export as a Llama, and this model's {difference}. Make "
            "tools/export_hf write an architecture that matches, and drop this check there."
        )


def _ends_difference(shape: Model) -> str | None:
    with narrow_model(shape) as model:
        model.layers.clear()
        ids = torch.arange(model.shape.vocab_size)[None]
        # The norm hides the embedding's scale from the logits.
        seen: list[torch.Tensor] = []
        model.norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        logits, embedded = model(ids, ids), model.tok_embeddings.weight[None]
    if not torch.allclose(seen[0], embedded, atol=1e-5):
        return "embedding differs"
    output = model.tok_embeddings if shape.tie_embeddings else model.output
    hidden = F.rms_norm(embedded, [model.shape.dim], model.norm.weight, shape.norm_eps)
    return None if torch.allclose(logits, hidden @ output.weight.T, atol=1e-5) else "logits differ"
