"""Batches for training and validation.

Documents are packed end to end. Sample i is tokens i * seq_len to (i + 1) * seq_len inclusive, so
neighbours share one token and each token is a label once.
"""

import heapq
import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from torchtitan_like.data.batch import IGNORE, Batch
from torchtitan_like.data.order import drawn, samples_at
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.data.tokens import Tokens
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

_PREFETCHED_STEPS = 4


@dataclass(frozen=True)
class Split:
    """The stretch of a dataset that is for training, or for validation."""

    name: str
    tokens: Tokens
    start: int
    stop: int
    vocab_size: int

    def samples(self, seq_len: int) -> int:
        return max(0, self.stop - self.start - 1) // seq_len

    def sample(self, index: int, seq_len: int) -> np.ndarray:
        first = self.start + index * seq_len
        return self.tokens.read(first, first + seq_len + 1, self.vocab_size)


@dataclass(frozen=True)
class Corpus:
    training: tuple[Split, ...]  # one for each dataset of the mixture
    held_out: tuple[Split, ...]
    shares: tuple[int, ...]
    seq_len: int
    global_batch_size: int
    seed: int
    tokenizer: Tokenizer | None
    fingerprint: str

    def batches(self, samples_consumed: int, rank: int, ranks: int) -> Generator[Batch, None, None]:
        """Yield this rank's slice of each global batch, without end. close() stops the prefetch."""
        size, spare = divmod(self.global_batch_size, ranks)
        if spare or not 0 <= rank < ranks:
            raise ValueError(f"{self.global_batch_size} samples have no slice {rank} of {ranks}")
        sizes = [split.samples(self.seq_len) for split in self.training]

        def read() -> Iterator[Batch]:
            for start in itertools.count(samples_consumed + rank * size, self.global_batch_size):
                yield _batch(self.training, self.picks(start, size), size, self.seq_len)

        with closing(_prefetched(read())) as batches:
            for start in itertools.count(samples_consumed, self.global_batch_size):
                batch = next(batches)
                self._announce_epochs(start, sizes)
                yield batch

    def picks(self, start: int, count: int) -> list[tuple[int, int]]:
        """Name the dataset, and the sample within it, for `count` positions of the stream."""
        sizes = [split.samples(self.seq_len) for split in self.training]
        return samples_at(start, start + count, sizes, self.shares, self.seed)

    def _announce_epochs(self, start: int, sizes: Sequence[int]) -> None:
        before, after = (drawn(at, self.shares) for at in (start, start + self.global_batch_size))
        for split, size, first, last in zip(self.training, sizes, before, after, strict=True):
            epoch = -(-last // size)
            if epoch > max(1, -(-first // size)):
                log.info(f"Epoch {epoch} of {split.name} begins: its {size:,} samples repeat.")


@dataclass(frozen=True)
class HeldOut:
    splits: tuple[Split, ...]
    shares: tuple[int, ...]
    seq_len: int
    samples: int

    def batches(self, batch_size: int, rank: int, ranks: int) -> Iterator[Batch]:
        """Deal each sample to one rank. Padding gives all ranks the same number of batches."""
        picks = itertools.islice(
            heapq.merge(*map(self._due, range(len(self.splits)))), self.samples
        )
        while everyones := [pick[1:] for pick in itertools.islice(picks, batch_size * ranks)]:
            mine = everyones[rank * batch_size : (rank + 1) * batch_size]
            yield _batch(self.splits, mine, batch_size, self.seq_len)

    def _due(self, dataset: int) -> Iterator[tuple[float, int, int]]:
        """Key a dataset's samples so that, merged with the others', any prefix has the weights."""
        for index in range(self.splits[dataset].samples(self.seq_len)):
            yield (index + 0.5) / self.shares[dataset], dataset, index


def _batch(
    splits: Sequence[Split], picks: Sequence[tuple[int, int]], rows: int, seq_len: int
) -> Batch:
    import torch

    tokens = np.zeros((rows, seq_len), np.int64)
    labels = np.full((rows, seq_len), IGNORE, np.int64)
    for row, (dataset, index) in enumerate(picks):
        ids = splits[dataset].sample(index, seq_len)  # [seq_len + 1]
        tokens[row], labels[row] = ids[:-1], ids[1:]
    return Batch(torch.from_numpy(tokens), torch.from_numpy(labels))


def _prefetched(batches: Iterator[Batch]) -> Generator[Batch, None, None]:
    from torchdata.nodes import IterableWrapper, Prefetcher

    def with_errors_as_items() -> Iterator[Batch | UserError]:
        # torchdata would raise it again with the thread's traceback pasted into its message.
        try:
            yield from batches
        except UserError as error:
            yield error

    source = IterableWrapper(with_errors_as_items())
    node = Prefetcher(source, _PREFETCHED_STEPS, snapshot_frequency=0)
    node.reset()
    try:
        for item in node:
            if isinstance(item, UserError):
                raise item
            yield item
    finally:
        node._it._shutdown()  # torchdata 0.11 has no public way to stop the thread
