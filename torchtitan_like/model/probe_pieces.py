"""Runs a mixer in one process as parallel/context.py runs it on several, for the probe.

A rank calls an `Attend` on its own two pieces of the sample, and its core once for each piece,
with the keys up to the end of that piece. Here, what the other ranks would send is taken
from a run on the whole sample.
"""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from torchtitan_like.model import Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Context, Mixer, document_mask
from torchtitan_like.model.narrow import differs


def differs_by_piece(
    model: Llama, mixer: Attend, inputs: list[Tensor], positions: Tensor, max_documents: int = 0
) -> Tensor:
    """Tell whether rank 0 or 1 would get other results than its tokens have in the whole sample."""
    seq, length = positions.shape[1], _piece_length(positions.device)
    core, keys_and_values, inner_results = mixer.core, [], []
    # A mixer inside this one gathers for itself, and the probe tries it separately.
    inner_mixers = _outermost_mixers(mixer)
    with ExitStack() as stack:
        stack.enter_context(
            core.register_forward_pre_hook(lambda _, given: keys_and_values.append(given[1:3]))
        )
        for inner in inner_mixers:
            stack.enter_context(
                inner.register_forward_hook(lambda _, __, out: inner_results.append(out.clone()))
            )
        whole = mixer(*(x.clone() for x in inputs), model.make_context(positions, max_documents))

    def differs_on(rank: int) -> Tensor:
        start = rank * length
        pieces = [slice(start, start + length), slice(seq - start - length, seq - start)]

        def own(x: Tensor) -> Tensor:
            return torch.cat([x[:, piece] for piece in pieces], dim=1)

        plain = model.make_context(own(positions))
        contexts = [plain, plain]
        if max_documents:
            contexts = [
                replace(plain, mask=document_mask(positions[:, piece], max_documents, piece.stop))
                for piece in pieces
            ]
        unread = deque(inner_results)
        with ExitStack() as stack:
            stack.callback(setattr, mixer, "core", core)
            mixer.core = _CoreByPiece(core, pieces, contexts, deque(keys_and_values))
            for inner in inner_mixers:
                stack.enter_context(inner.register_forward_hook(lambda *_: own(unread.popleft())))
            found = mixer(*map(own, inputs), _RankContext(**vars(plain), masked=max_documents > 0))
        return differs(found, own(whole))

    return differs_on(0) | differs_on(1)


def differs_by_heads(mixer: Mixer, inputs: list[Tensor], context: Context) -> Tensor:
    """Tell whether the two halves of the heads, each alone, get other results than together."""
    whole, halves = mixer(*inputs, context), []
    if any(x.dim() < 3 or x.shape[2] % 2 for x in inputs):
        return whole.new_ones((), dtype=torch.bool)
    for index in range(2):
        mixer.head_share = (index, 2)
        try:
            halves.append(mixer(*(x.chunk(2, dim=2)[index] for x in inputs), context))
        except RuntimeError:  # a weight still has all heads
            return whole.new_ones((), dtype=torch.bool)
        finally:
            del mixer.head_share
    return differs(torch.cat(halves, dim=2), whole)


def _piece_length(device: torch.device) -> int:
    # On a GPU, a longer piece in fp32 goes to a kernel that does not take every head size.
    return 1 if device.type == "cuda" else 3


def _outermost_mixers(module: nn.Module) -> list[nn.Module]:
    found: list[nn.Module] = []
    for child in module.children():
        found += [child] if isinstance(child, Mixer) else _outermost_mixers(child)
    return found


@dataclass(frozen=True)
class _RankContext(Context):
    """Has no mask, since only the pieces have one."""

    masked: bool

    @property
    def has_documents(self) -> bool:
        return self.masked


class _CoreByPiece(nn.Module):
    def __init__(
        self,
        plain: nn.Module,
        pieces: list[slice],
        contexts: list[Context],
        keys_and_values: deque[tuple[Tensor, Tensor]],  # of the whole sample, for each call
    ) -> None:
        super().__init__()
        self.plain, self.pieces, self.contexts = plain, pieces, contexts
        self.keys_and_values = keys_and_values

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _context: Context, sinks: Tensor | None = None
    ) -> Tensor:
        gathered = [x.clone() for x in self.keys_and_values.popleft()]
        for whole, own in zip(gathered, (k, v), strict=True):
            early, late = self.pieces
            whole[:, early], whole[:, late] = own.chunk(2, dim=1)
        outputs = []
        for queries, piece, context in zip(q.chunk(2, 1), self.pieces, self.contexts, strict=True):
            keys, values = (x[:, : piece.stop].contiguous() for x in gathered)
            outputs.append(self.plain(queries, keys, values, context, sinks))
        return torch.cat(outputs, dim=1)
