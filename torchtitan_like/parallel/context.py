"""Context parallelism: a rank keeps some of each sample's tokens, and gathers all keys and values.

A sample is cut into 2 x degree pieces. Rank r takes piece r and its mirror from the end, so under
a causal mask every rank has the same work.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.collectives import GatherForParts, Group
from torchtitan_like.model import Attention, Llama

_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's name for our mask


def _pieces_of(rank: int, degree: int) -> tuple[int, int]:
    return rank, 2 * degree - 1 - rank


def own_tokens(x: Tensor, rank: int, degree: int) -> Tensor:
    """[batch, seq] -> [batch, seq / degree]"""
    if degree == 1:
        return x
    pieces = x.chunk(2 * degree, dim=1)
    return torch.cat([pieces[index] for index in _pieces_of(rank, degree)], dim=1)


def apply_context_parallel(model: Llama, mesh: DeviceMesh) -> None:
    if mesh.size() > 1:
        for module in model.modules():
            if isinstance(module, Attention):
                module.attend = partial(_attend, Group.of(mesh))


def _attend(group: Group, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    # [ranks, k or v, batch, seq / ranks, heads, head_dim], in one collective
    gathered = GatherForParts.apply(torch.stack([k, v])[None], 0, group)
    early, late = zip(*(own.chunk(2, dim=2) for own in gathered.unbind()), strict=True)
    keys, values = torch.cat([*early, *reversed(late)], dim=2).unbind()  # in the text's order
    outputs = []
    for queries, index in zip(q.chunk(2, dim=1), _pieces_of(group.rank, group.size), strict=True):
        end = (index + 1) * queries.shape[1]
        outputs.append(_attend_last(queries, keys[:, :end], values[:, :end]))
    return torch.cat(outputs, dim=1)


def _attend_last(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention where the queries are the last of the keys' tokens.

    `scaled_dot_product_attention` lines the first query up with the first key instead, and its
    `causal_lower_right` bias cannot be made in a compiled block. So this calls the kernels.
    """
    if q.is_cuda and q.dtype == torch.float32:
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        return torch.ops.aten._efficient_attention_forward(
            q, k, v, None, None, None, None, None, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True
        )[0]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.is_cuda:
        out = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True)[0]
    else:
        queries, keys = q.shape[2], k.shape[2]
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    return out.transpose(1, 2)
