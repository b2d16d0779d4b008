"""How a stretch of a dataset is cut into samples: running text, or whole conversations."""

import bisect
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from torchtitan_like.data.batch import IGNORE
from torchtitan_like.data.tokens import Tokens

PACKING_VERSION = 1  # checkpoints rely on the packing, as they do on the order


class Row(NamedTuple):
    """A sample's part of a `Batch`. It is shorter than the batch where padding follows."""

    tokens: np.ndarray
    labels: np.ndarray
    positions: np.ndarray


@dataclass(frozen=True)
class Split:
    """The stretch of a text dataset that is for training, or for validation.

    Documents are packed end to end. Sample i is tokens i * seq_len to (i + 1) * seq_len inclusive,
    so neighbours share one token and each token is a label once.
    """

    name: str
    tokens: Tokens
    start: int
    stop: int
    vocab_size: int
    masked: bool = False
    eos_id: int | None = None  # ends the documents of files that have no index
    whole: bool = False  # leave no label out: here, pad the last stretch to a sample

    def samples(self, seq_len: int) -> int:
        labels = max(0, self.stop - self.start - 1)
        return -(-labels // seq_len) if self.whole else labels // seq_len

    def size(self) -> int:
        """Count the tokens, or the conversations."""
        return self.stop - self.start

    def describe(self, seq_len: int) -> str:
        return f"{self.size():,} tokens in {self.samples(seq_len):,} samples"

    def sample(self, index: int, seq_len: int) -> np.ndarray:
        first = self.start + index * seq_len
        return self.tokens.read(first, min(first + seq_len + 1, self.stop), self.vocab_size)

    def row(self, index: int, seq_len: int) -> Row:
        ids = self.sample(index, seq_len)
        labels, positions = ids[1:].copy(), np.arange(len(ids) - 1)
        if self.masked:
            is_last = self.tokens.last_tokens(self.start + index * seq_len, ids[:-1], self.eos_id)
            labels[is_last] = IGNORE
            positions[1:] -= np.maximum.accumulate(positions[1:] * is_last[:-1])
        return Row(ids[:-1], labels, positions)


class Packing(NamedTuple):
    pieces: np.ndarray  # [pieces, 3]: start, stop, and where the conversation ends
    firsts: np.ndarray  # [samples + 1]: each sample's first piece


@dataclass(frozen=True, kw_only=True)
class ChatSplit(Split):
    """Conversations, packed whole. With `whole`, a long one goes on in further samples."""

    ends: np.ndarray  # where each of the dataset's conversations ends
    roles: Tokens  # a role of chat.py's for each token
    least_role: int  # a token with this role or a higher one is a label
    drop_overlong: bool
    _packings: dict[int, Packing] = field(default_factory=dict, init=False, compare=False)

    def lengths(self) -> np.ndarray:
        first, last = np.searchsorted(self.ends, np.array([self.start, self.stop], "u8"), "right")
        return np.diff(self.ends[first:last].astype(np.int64), prepend=self.start)

    def samples(self, seq_len: int) -> int:
        return len(self._packing(seq_len).firsts) - 1

    def sample(self, index: int, seq_len: int) -> np.ndarray:
        return self.row(index, seq_len).tokens

    def row(self, index: int, seq_len: int) -> Row:
        (pieces, firsts), rows = self._packing(seq_len), []
        for start, stop, end in pieces[firsts[index] : firsts[index + 1]].tolist():
            span, size = (start, min(stop + 1, end)), stop - start
            ids, roles = self.tokens.read(*span, self.vocab_size), self.roles.read(*span, 256)
            labels = np.append(np.where(roles >= self.least_role, ids, IGNORE)[1:], IGNORE)
            rows.append(Row(ids[:size], labels[:size], np.arange(size)))
        return Row(*map(np.concatenate, zip(*rows, strict=True)))

    def size(self) -> int:
        return len(self.lengths())

    def describe(self, seq_len: int) -> str:
        pieces, samples = self._packing(seq_len).pieces, self.samples(seq_len)
        padding = 1 - np.diff(pieces[:, :2]).sum() / max(samples * seq_len, 1)
        return f"{self.size():,} conversations in {samples:,} samples with {padding:.1%} padding"

    def _packing(self, seq_len: int) -> Packing:
        if seq_len not in self._packings:
            lengths = self.lengths()
            ends = self.start + lengths.cumsum()
            starts, counts = ends - lengths, np.ones_like(lengths)  # of each one's pieces
            if self.whole:
                counts = -(-(lengths - 1) // seq_len)
            elif self.drop_overlong:
                counts = (lengths <= seq_len).astype(np.int64)
            earlier = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            starts, ends = np.repeat(starts, counts) + earlier * seq_len, np.repeat(ends, counts)
            pieces = np.stack([starts, np.minimum(starts + seq_len, ends), ends], axis=1)
            sample_of = best_fit(pieces[:, 1] - pieces[:, 0], seq_len)
            firsts = np.append(0, np.bincount(sample_of).cumsum())
            self._packings[seq_len] = Packing(pieces[sample_of.argsort(kind="stable")], firsts)
        return self._packings[seq_len]


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Give each item a bin: the longest first, each into the fullest bin that still holds it."""
    order, bins, count = (-lengths).argsort(kind="stable"), np.empty_like(lengths), 0
    spaces: list[int] = []  # sorted: the amounts of free space that some bin has
    with_space: dict[int, list[int]] = {}
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(spaces, length)) == len(spaces):
            chosen, space, count = count, capacity, count + 1
        else:
            chosen, space = with_space[spaces[at]].pop(), spaces[at]
            if not with_space[space]:
                del with_space[space], spaces[at]
        if space - length not in with_space:
            bisect.insort(spaces, space - length)
        with_space.setdefault(space - length, []).append(chosen)
        bins[item] = chosen
    return bins


def cut(split: Split, held_out_tokens: int) -> tuple[Split, Split]:
    """Cut a dataset into its training part and a held-out one, which has whole conversations."""
    at = split.stop - held_out_tokens
    if isinstance(split, ChatSplit):
        at = int(split.ends[np.searchsorted(split.ends, np.uint64(at))])
    return replace(split, stop=at), replace(split, start=at)
