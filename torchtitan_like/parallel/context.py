"""Context parallelism: a rank keeps some of each sample's tokens, and gathers all keys and values.

A sample is cut into 2 x degree pieces. Rank r takes piece r and its mirror from the end, so under
a causal mask every rank has the same work. `recompute.py` has the backward gather again.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.cluster.collectives import AllGatherToRegion, Group
from torchtitan_like.model import Attention, Llama
from torchtitan_like.model.attention import document_mask


def _pieces_of(rank: int, degree: int) -> tuple[int, int]:
    return rank, 2 * degree - 1 - rank


def own_tokens(x: Tensor, rank: int, degree: int) -> Tensor:
    """Keep this rank's two pieces: [batch, seq] -> [batch, seq / degree]."""
    if degree == 1:
        return x
    pieces = x.chunk(2 * degree, dim=1)
    return torch.cat([pieces[index] for index in _pieces_of(rank, degree)], dim=1)


def apply_context_parallel(model: Llama, mesh: DeviceMesh) -> None:
    if mesh.size() > 1:
        model.make_mask = partial(_mask_of_pieces, Group.of(mesh))
        for module in model.modules():
            if isinstance(module, Attention):
                module.attend = partial(_attend, Group.of(mesh), module.attend)


def _mask_of_pieces(group: Group, positions: Tensor, documents: int) -> tuple[Tensor, ...]:
    """Give the early piece's mask and then the late one's. No other rank's positions are needed."""
    pieces = zip(positions.chunk(2, dim=1), _pieces_of(group.rank, group.size), strict=True)
    early, late = (document_mask(at, documents, (index + 1) * at.shape[1]) for at, index in pieces)
    return *early, *late


def _attend(
    group: Group, attend: Callable, q: Tensor, k: Tensor, v: Tensor, *mask: Tensor
) -> Tensor:
    """Attend piece by piece. The early one needs only early pieces, so the late ones can travel."""
    own = torch.stack([k, v])[None].chunk(2, dim=3)
    # Each is [ranks, k or v, batch, piece, heads, head_dim].
    early, late = (AllGatherToRegion.apply(x, 0, group) for x in own)
    pieces = [*early.unbind(), *reversed(late.unbind())]  # in the text's order
    outputs, indices = [], _pieces_of(group.rank, group.size)
    for queries, index, its in zip(q.chunk(2, dim=1), indices, (mask[:2], mask[2:]), strict=True):
        outputs.append(attend(queries, *torch.cat(pieces[: index + 1], dim=2).unbind(), *its))
    return torch.cat(outputs, dim=1)
