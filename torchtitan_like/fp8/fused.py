"""Which of Llama's parameters make up each of TE's. No TE is needed here."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.config import Config
from torchtitan_like.config.weights import BLOCK, BLOCK_MATRICES, block_weights
from torchtitan_like.fp8.fp8_bytes import Fp8Bytes

# Rows are stacked on each rank, after the tensor-parallel split, which is how TE expects them:
# a rank's fc1 is its w1 on top of its w3, and not a slice of the whole w1 on the whole w3.
MATRICES = {
    str(group): tuple(spec.name for spec in BLOCK_MATRICES if spec.te_group == group)
    for group in dict.fromkeys(spec.te_group for spec in BLOCK_MATRICES)
}
NORMS = {spec.te_group: spec.name for spec in BLOCK if spec.kind == "norm" and spec.te_group}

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


def vector_groups(config: Config) -> dict[str, tuple[tuple[str, ...], bool]]:
    """List each group of norms or biases, and whether a rank gets only a part of its gradient."""
    layout, groups = config.parallelism, {}
    specs = [spec for spec in block_weights(config.model) if spec.kind != "matrix"]
    for spec in specs:
        # Between the matmuls a rank may have only some tokens, and inside attention some heads.
        parts = layout.token_shards if spec.dims == ("dim",) else layout.tensor_parallel_degree
        names = tuple(each.name for each in specs if each.te_group == spec.te_group)
        groups[str(spec.te_group)] = names, spec.tp_dim is None and parts > 1
    return groups


def stack_rows(parts: list[Tensor]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    return _Stacked.apply(*parts) if _adjacent(parts) else torch.cat(parts)


def store_stacked(block: nn.Module) -> None:
    """Put each matrix's parts next to each other in memory, so that stacking them copies nothing.

    Only whole parameters can move: FSDP and DTensor own the memory of sharded ones.
    """
    for names in MATRICES.values():
        parts = [block.get_parameter(name) for name in names]
        if len(parts) > 1 and not isinstance(parts[0], DTensor):
            field = "bytes" if isinstance(parts[0], Fp8Bytes) else "data"
            whole = torch.cat([getattr(part, field) for part in parts])
            for part, rows in zip(parts, whole.split([len(part) for part in parts]), strict=True):
                setattr(part, field, rows)


def _adjacent(parts: list[Tensor]) -> bool:
    # Neighbours in the allocator are not enough: a view cannot leave its storage.
    return all(part.is_contiguous() for part in parts) and all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.storage_offset() + a.numel() == b.storage_offset()
        for a, b in pairwise(parts)
    )


class _Stacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.rows = [len(part) for part in parts]
        return parts[0].data.as_strided((sum(ctx.rows), parts[0].shape[1]), parts[0].stride()).data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return grad.split(ctx.rows)
