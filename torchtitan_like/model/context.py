"""What a block is told about its tokens, and the kind of module that may mix them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.model.rope import rope_angles, rope_gain

# While sampling, each mixer keeps here what it needs of the text so far.
Cache = dict[Hashable, tuple[Tensor, ...]]


class Rope(NamedTuple):
    """RoPE's tables. Both are [batch, seq, 1, head_dim/2], in fp32."""

    cos: Tensor
    sin: Tensor


class Mask(NamedTuple):
    """Where each document starts among the flattened tokens. Kernels call these `cu_seqlens`."""

    query_starts: Tensor
    key_starts: Tensor


@dataclass(frozen=True)
class Context:
    """Made once in a forward, and given to every block."""

    # [batch, seq]: each token's place in its document. Without a mask, a sample is one document.
    # Padding is at -1.
    positions: Tensor
    rope: dict[str, Rope]  # by layer type
    mask: Mask | None  # None where each sample is one document
    cache: Cache | None  # None unless the model is sampling
    # How often each mixer has called `with_past` in this forward. Only counted while sampling.
    calls: dict[nn.Module, int] = field(default_factory=dict, kw_only=True)
    # The contexts of the microbatch's two halves, if parallel/halves.py runs the blocks on those.
    halves: tuple["Context", ...] = field(default=(), kw_only=True)

    @property
    def has_documents(self) -> bool:
        return self.mask is not None

    def with_past(self, mixer: nn.Module, *new: Tensor) -> tuple[Tensor, ...]:
        """Prepend to each tensor in `new`, [batch, seq, ...], what earlier forwards gave here.

        That only happens while sampling. In training, `new` has all of the tokens already.
        A mixer that is called several times in a forward has a separate past for each call.
        """
        if self.cache is None:
            return new
        self.calls[mixer] = self.calls.get(mixer, 0) + 1
        call = (mixer, self.calls[mixer])
        if call in self.cache:
            new = tuple(torch.cat(pair, dim=1) for pair in zip(self.cache[call], new, strict=True))
        self.cache[call] = new
        return new


class Mixer(nn.Module):
    """A module in which a token reads other tokens. No other code of the model may do that.

    It is called as `mixer(*inputs, context)`. The inputs and the result are [batch, seq, ...].
    A subclass says below what it can do, and a run that needs anything else is refused.
    """

    # It starts afresh wherever `context.positions` is 0.
    handles_documents = False
    # Given a text in several calls with one `context.cache`, it computes what one call would.
    handles_sampling = False
    # With "gather_inputs", each rank runs it on the whole sample and keeps its own tokens of the
    # result. That is right for any mixer. The other two repeat no work: "gather_keys" is
    # `Attend`'s, and with "split_heads" each rank gets the whole sample, but only a part of dim 2.
    context_parallel: Literal["gather_inputs", "gather_keys", "split_heads"] | None = None
    head_share = (0, 1)  # under "split_heads": which part this rank has, and of how many
    # Under "split_heads", for the planner: a token's features in each wide input, and in the result
    traded_features: tuple[int, ...] = ()

    def own_heads(self, weight: Tensor) -> Tensor:
        """Keep the rows of a weight that belong to the heads which this call has."""
        index, parts = self.head_share
        return weight.chunk(parts)[index]

    def flops(self, length: int) -> int:
        """Count a forward and backward over one document, apart from the matmuls with weights."""
        return 0

    def check_kernels(self, ranks: int, device: torch.device) -> None:
        """Refuse a GPU on which its own BF16 kernels are missing or wrong. `ranks` is TP x CP."""


class ContextBuilder(nn.Module):
    def __init__(self, shape: Model, sliding: Model | None = None) -> None:
        """Take RoPE's keys from `shape`, and for layers with a window from `sliding`, if given."""
        super().__init__()
        self.shape, self.sliding = shape, sliding

    def forward(
        self, positions: Tensor, max_documents: int = 0, cache: Cache | None = None
    ) -> Context:
        """Make a mask for at most `max_documents`, or at 0 take each sample as one document."""
        full = _rope_tables(self.shape, positions)
        sliding = _rope_tables(self.sliding, positions) if self.sliding else full
        mask = document_mask(positions, max_documents) if max_documents else None
        return Context(positions, {"full": full, "sliding": sliding}, mask, cache)


def _rope_tables(shape: Model, positions: Tensor) -> Rope:
    angles = rope_angles(shape, positions)[:, :, None]
    return Rope(angles.cos() * rope_gain(shape), angles.sin() * rope_gain(shape))


def document_mask(positions: Tensor, documents: int, keys: int = 0) -> Mask:
    """Derive the mask from positions [batch, queries] that restart at each document.

    `keys` is the number of keys in a sample, if that is more than its queries. The caller bounds
    the number of `documents`, because counting them here would make the host wait for the device.
    The offsets are padded to that bound with empty documents. Padding, at position -1, joins the
    document before it, which cannot see it.
    """
    batch, queries = positions.shape
    keys = keys or queries
    sample, column = (torch.arange(size, device=positions.device) for size in positions.shape)
    sample, is_start = sample[:, None], (positions == 0) | (column == 0)

    def offsets(starts: Tensor, length: int) -> Tensor:
        starts = torch.where(is_start, sample * length + starts, batch * length)
        count = documents
        if keys > queries:  # the keys before the first query's document: one with no queries
            starts, count = torch.cat([sample * length, starts], dim=1), documents + batch
        found = F.pad(starts.flatten().sort().values[:count], (0, 1), value=batch * length).int()
        torch._dynamo.mark_dynamic(found, 0)  # a compiled block takes any number of documents
        return found

    first_keys = (column + (keys - queries) - positions.clamp(min=0)).clamp(min=0)
    return Mask(offsets(column, queries), offsets(first_keys, keys))
