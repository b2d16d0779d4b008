"""Which of Llama's parameters make up each of TE's. No TE is needed here."""

import torch
from torch import Tensor

# Rows are stacked on each rank, after the tensor-parallel split, which is how TE expects them:
# a rank's fc1 is its w1 on top of its w3, and not a slice of the whole w1 on the whole w3.
MATRICES = {
    "qkv": ("attention.wq.weight", "attention.wk.weight", "attention.wv.weight"),
    "proj": ("attention.wo.weight",),
    "fc1": ("feed_forward.w1.weight", "feed_forward.w3.weight"),
    "fc2": ("feed_forward.w2.weight",),
}
NORMS = {"attention_norm": "attention_norm.weight", "ffn_norm": "ffn_norm.weight"}

_ATTENTION = {
    "layernorm_qkv.layer_norm_weight": "attention_norm",
    "layernorm_qkv.weight": "qkv",
    "proj.weight": "proj",
}
_FEED_FORWARD = {
    "layernorm_mlp.layer_norm_weight": "ffn_norm",
    "layernorm_mlp.fc1_weight": "fc1",
    "layernorm_mlp.fc2_weight": "fc2",
}
# model.block -> a parameter's name in that TE module -> its key above
TE_NAMES = {
    "te_modules": _ATTENTION | _FEED_FORWARD,
    "te_layer": {f"self_attention.{name}": key for name, key in _ATTENTION.items()} | _FEED_FORWARD,
}


def stack_rows(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
