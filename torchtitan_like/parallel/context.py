"""Context parallelism: a rank keeps some of each sample's tokens, and the mixers gather the rest.

A sample is cut into 2 x degree pieces. Rank r takes piece r and its mirror from the end, so under
a causal mask every rank has the same work. Attention gathers only keys and values, and
`recompute.py` has its backward gather them again. A recurrent mixer trades its tokens of all heads
for all tokens of some heads, as in DeepSpeed-Ulysses (arXiv:2309.14509).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.cluster.collectives import AllGatherToRegion, AllToAll, Group
from torchtitan_like.model import Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Cache, Context, Mixer, document_mask
from torchtitan_like.model.styles import wrap_forward


def _pieces_of(rank: int, degree: int) -> tuple[int, int]:
    return rank, 2 * degree - 1 - rank


def own_tokens(x: Tensor, rank: int, degree: int) -> Tensor:
    """Keep this rank's two pieces: [batch, seq, ...] -> [batch, seq / degree, ...]."""
    if degree == 1:
        return x
    pieces = x.chunk(2 * degree, dim=1)
    return torch.cat([pieces[index] for index in _pieces_of(rank, degree)], dim=1)


def all_tokens(x: Tensor, group: Group) -> Tensor:
    """Undo `own_tokens`, by gathering the other ranks' pieces."""
    return _in_order(AllGatherToRegion.apply(x[None], 0, group))


def _in_order(by_rank: Tensor) -> Tensor:
    """Join all ranks' pieces: [ranks, batch, seq / ranks, ...] -> [batch, seq, ...]."""
    early, late = by_rank.chunk(2, dim=2)
    return torch.cat([*early.unbind(), *reversed(late.unbind())], dim=1)


def apply_context_parallel(model: Llama, mesh: DeviceMesh) -> None:
    if mesh.size() == 1:
        return
    group, needs_whole = Group.of(mesh), False
    for mixer in [module for module in model.modules() if isinstance(module, Mixer)]:
        if isinstance(mixer, Attend) and mixer.context_parallel == "gather_keys":
            mixer.core = _AttendByPiece(mixer.core, group)
        elif mixer.context_parallel == "split_heads":
            share = group.rank, group.size
            wrap_forward(mixer, _mix_own_heads, context_group=group, head_share=share)
            needs_whole = True
        else:
            wrap_forward(mixer, _mix_whole_sample, context_group=group)
            needs_whole = True
    model.make_context = _SplitContextBuilder(model.make_context, group, needs_whole)


@dataclass(frozen=True)
class _SplitContext(Context):
    """The context of this rank's tokens, with those that its mixers need."""

    pieces: tuple[Context, ...]  # with the early piece's mask, and with the late one's
    whole: Context | None  # of the whole sample, if a mixer gets all of its tokens

    @property
    def has_documents(self) -> bool:
        return self.pieces[0].has_documents


class _SplitContextBuilder(nn.Module):
    def __init__(self, plain: nn.Module, group: Group, needs_whole: bool) -> None:
        super().__init__()
        self.plain, self.group, self.needs_whole = plain, group, needs_whole

    def forward(
        self, positions: Tensor, max_documents: int = 0, cache: Cache | None = None
    ) -> _SplitContext:
        own, whole = self.plain(positions, 0, cache), None
        pieces = [own, own]
        if max_documents:
            # A piece's positions say how far back its documents start, so no gather is needed.
            indices = _pieces_of(self.group.rank, self.group.size)
            pieces = [
                replace(own, mask=document_mask(piece, max_documents, (index + 1) * piece.shape[1]))
                for piece, index in zip(positions.chunk(2, dim=1), indices, strict=True)
            ]
        if self.needs_whole:
            whole = self.plain(all_tokens(positions, self.group), max_documents, cache)
        return _SplitContext(**vars(own), pieces=tuple(pieces), whole=whole)


class _AttendByPiece(nn.Module):
    """The early piece needs only early pieces' keys, so the late ones can travel meanwhile."""

    def __init__(self, plain: nn.Module, group: Group) -> None:
        super().__init__()
        self.plain, self.group = plain, group

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, context: _SplitContext, sinks: Tensor | None = None
    ) -> Tensor:
        if v.shape[-1] < k.shape[-1]:  # they travel as one tensor
            padded = F.pad(v, (0, k.shape[-1] - v.shape[-1]))
            return self.forward(q, k, padded, context, sinks)[..., : v.shape[-1]]
        own = torch.stack([k, v])[None].chunk(2, dim=3)
        # Each is [ranks, k or v, batch, piece, heads, head_dim].
        early, late = (AllGatherToRegion.apply(x, 0, self.group) for x in own)
        in_order = [*early.unbind(), *reversed(late.unbind())]
        outputs, indices = [], _pieces_of(self.group.rank, self.group.size)
        for queries, index, piece in zip(q.chunk(2, dim=1), indices, context.pieces, strict=True):
            keys, values = torch.cat(in_order[: index + 1], dim=2).unbind()
            outputs.append(self.plain(queries, keys, values, piece, sinks))
        return torch.cat(outputs, dim=1)


def _mix_whole_sample(mixer: Any, forward: Callable, *arguments: Any) -> Tensor:
    *inputs, context = arguments
    group = mixer.context_group
    mixed = forward(mixer, *(all_tokens(x, group) for x in inputs), context.whole)
    return own_tokens(mixed, group.rank, group.size)


def _mix_own_heads(mixer: Any, forward: Callable, *arguments: Any) -> Tensor:
    *inputs, context = arguments
    group, ranks = mixer.context_group, mixer.context_group.size
    # [batch, seq / ranks, heads, ...] -> [batch, seq, heads / ranks, ...], and back
    by_head = (x.unflatten(2, (ranks, -1)).movedim(2, 0) for x in inputs)
    mixed = forward(mixer, *(_in_order(AllToAll.apply(x, group)) for x in by_head), context.whole)
    by_token = torch.stack([own_tokens(mixed, rank, ranks) for rank in range(ranks)])
    return AllToAll.apply(by_token, group).movedim(0, 2).flatten(2, 3)
