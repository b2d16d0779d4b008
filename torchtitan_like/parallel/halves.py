"""Runs each block on two halves of a microbatch, so that one computes while the other communicates.

This file only cuts the microbatch. A compiled block then has both halves in one graph, and
overlap.py interleaves them. An even number of samples is cut between samples. A single sample is
cut in the middle, and its second half attends to the keys of its first half as well.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.model import BlockOutput, Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Cache, Context, Mixer, document_mask
from torchtitan_like.model.moe import Routing
from torchtitan_like.model.narrow import (
    Sample,
    WithoutRandomness,
    differs,
    narrow_shape,
    random_model,
)
from torchtitan_like.model.styles import Edges


def apply_halves(model: Llama) -> None:
    model.make_context = _HalvesBuilder(model.make_context)
    for block in model.layers.values():
        block.forward = _on_halves(block.forward)


@dataclass(frozen=True)
class HalvedEdges(Edges):
    """The edges of the regions outside the blocks, under sequence parallelism.

    A rank holds its share of the first half's tokens, and then its share of the second half's. So
    a block can cut its input in two without moving any token to another rank.
    """

    def enter(self, x: Tensor) -> Tensor:
        return torch.cat([Edges.enter(self, half) for half in x.chunk(2)])

    def leave(self, x: Tensor) -> Tensor:
        return torch.cat([Edges.leave(self, half) for half in x.chunk(2)])


class _HalvesBuilder(nn.Module):
    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.plain = plain

    def forward(
        self, positions: Tensor, max_documents: int = 0, cache: Cache | None = None
    ) -> Context:
        samples, seq = positions.shape
        if samples > 1:
            assert samples % 2 == 0, "config/rules.py refuses an odd number of samples"
            first, second = (self.plain(half, max_documents) for half in positions.chunk(2))
        else:
            early, late = (half.contiguous() for half in positions.chunk(2, dim=1))
            first, second = self.plain(early, max_documents), self.plain(late)
            if max_documents:
                second = replace(second, mask=document_mask(late, max_documents, keys=seq))
        return replace(self.plain(positions, max_documents, cache), halves=(first, second))


def _on_halves(forward: Callable) -> Callable:
    def on_halves(x: Tensor, context: Context) -> BlockOutput:
        contexts = context.halves
        if len(context.positions) == 1:
            past: Cache = {}  # in which the first half leaves its keys, as it does when sampling
            contexts = tuple(replace(half, cache=past, calls={}) for half in contexts)
        first, second = (forward(*each) for each in zip(x.chunk(2), contexts, strict=True))
        stream = torch.cat([first.stream, second.stream])
        if first.routing is None:
            return BlockOutput(stream)
        fields = zip(first.routing, second.routing, strict=True)
        return BlockOutput(stream, Routing(*(torch.cat(pair) for pair in fields)))

    return on_halves


def check_halves(shape: Model, samples: int, device: torch.device) -> None:
    """Refuse a model that computes something else when a microbatch of `samples` is halved."""
    whole = random_model(narrow_shape(shape), device, each_kind_once=True)
    for path, module in whole.layers.named_modules(prefix="layers"):
        if samples == 1 and isinstance(module, Mixer) and not isinstance(module, Attend):
            raise UserError(
                f'parallelism.overlap = "halves" would cut a single sample in two, but {path} is '
                'not attention. Give a microbatch an even number of samples, or use "reorder".'
            )
    halved = deepcopy(whole)
    apply_halves(halved)
    tokens, positions, *_ = Sample.random(whole, min(samples, 2), 16).as_inputs(fold=True)
    with torch.no_grad(), WithoutRandomness():
        expected = whole(tokens, positions)
        try:
            is_wrong = bool(differs(halved(tokens, positions), expected))
        except (RuntimeError, TypeError, AttributeError):
            is_wrong = True
    if is_wrong:
        raise UserError(
            'parallelism.overlap = "halves" would change this model\'s results. A block has to '
            "take only the stream, and the context as make_context returned it. Move any other "
            'change to the context into make_context, or set the key to "reorder".'
        )
