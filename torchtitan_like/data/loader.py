"""Batches for training and validation."""

import heapq
import itertools
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from torchtitan_like.data.batch import IGNORE, PADDING, Batch
from torchtitan_like.data.order import Place, drawn, samples_at
from torchtitan_like.data.splits import ChatSplit, Split
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

_PREFETCHED_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Corpus:
    training: tuple[Split, ...]  # one for each dataset of the mixture
    held_out: tuple[Split, ...]
    shares: tuple[int, ...]
    seq_len: int
    global_batch_size: int
    seed: int
    tokenizer: Tokenizer | None
    fingerprint: str  # of the samples' tokens and their order
    labels: str  # a hash of which tokens of the conversations are labels
    # By a hash of its content, where each dataset was when this mixture began. Those of the mixture
    # come first, in its order, and then any that the run has had before.
    places: dict[str, Place]
    order_version: int
    # By dataset, how often its text spelled a special token while data.special_tokens was unset
    undecided_specials: dict[str, int]

    @property
    def has_chat(self) -> bool:
        return any(isinstance(split, ChatSplit) for split in self.training)

    def texts_have_start_tokens(self) -> list[bool]:
        """Tell for each dataset of text whether it begins with the tokenizer's start token."""
        start = self.tokenizer.start_ids() if self.tokenizer else []
        texts = (split for split in self.training if not isinstance(split, ChatSplit))
        return [split.tokens.read(0, 1, split.vocab_size).tolist() == start for split in texts]

    @cached_property
    def _sizes(self) -> list[int]:
        return [split.samples(self.seq_len) for split in self.training]

    def places_after(self, samples: int) -> dict[str, Place]:
        counts = itertools.chain(
            drawn(samples, self.shares, self.order_version), itertools.repeat(0)
        )
        return {key: Place(at.stream, at.taken + next(counts)) for key, at in self.places.items()}

    def going_on_from(self, places: dict[str, Place]) -> "Corpus":
        """Start each dataset at its place, if it has one, and otherwise at its beginning."""
        unused = itertools.count(max((at.stream for at in places.values()), default=-1) + 1)
        ours = list(self.places)[: len(self.training)]
        first = {key: places.get(key) or Place(next(unused), 0) for key in ours}
        return replace(self, places=first | places)

    def batches(self, samples_consumed: int, rank: int, ranks: int) -> Generator[Batch, None, None]:
        """Yield this rank's slice of each global batch, without end. close() stops the prefetch."""
        size, spare = divmod(self.global_batch_size, ranks)
        if spare or not 0 <= rank < ranks:
            raise ValueError(f"{self.global_batch_size} samples have no slice {rank} of {ranks}")

        def read() -> Iterator[Batch]:
            for start in itertools.count(samples_consumed + rank * size, self.global_batch_size):
                yield _batch(self.training, self.picks(start, size), size, self.seq_len)

        with closing(_prefetched(read())) as batches:
            epochs = self._epochs(samples_consumed)
            for stop in itertools.count(
                samples_consumed + self.global_batch_size, self.global_batch_size
            ):
                batch = next(batches)
                before, epochs = epochs, self._epochs(stop)
                for split, old, new in zip(self.training, before, epochs, strict=True):
                    if new > old:
                        count = split.samples(self.seq_len)
                        log.info(
                            f"Epoch {new} of {split.name} begins: its {count:,} samples repeat."
                        )
                yield batch

    def picks(self, start: int, count: int) -> list[tuple[int, int]]:
        """Name the dataset, and the sample within it, for `count` positions of the stream."""
        mixture = (self._sizes, self.shares, self.seed, list(self.places.values()))
        return samples_at(start, start + count, *mixture, self.order_version)

    def _epochs(self, samples: int) -> list[int]:
        """Say which epoch each dataset is in, after this many samples of the mixture."""
        counts = drawn(samples, self.shares, self.order_version)
        earlier = itertools.chain((at.taken for at in self.places.values()), itertools.repeat(0))
        return [
            max(1, -(-(count + next(earlier)) // size))
            for count, size in zip(counts, self._sizes, strict=True)
        ]


@dataclass(frozen=True)
class HeldOut:
    splits: tuple[Split, ...]
    shares: tuple[int, ...]
    seq_len: int
    samples: int
    from_start: bool = False  # take a text's first samples, and not evenly spread ones

    def batches(self, batch_size: int, rank: int, ranks: int) -> Iterator[Batch]:
        """Deal each sample to one rank. Padding gives all ranks the same number of batches."""
        picks = self._picks()
        while everyones := list(itertools.islice(picks, batch_size * ranks)):
            mine = everyones[rank * batch_size : (rank + 1) * batch_size]
            yield _batch(self.splits, mine, batch_size, self.seq_len)

    def _picks(self) -> Iterator[tuple[int, int]]:
        """Name the dataset, and the sample within it, of each sample to validate on."""
        merged = heapq.merge(*map(self._due, range(len(self.splits))))
        turns = [pick[1:] for pick in itertools.islice(merged, self.samples)]
        counts = Counter(dataset for dataset, _ in turns)
        for dataset, turn in turns:
            split = self.splits[dataset]
            if self.from_start and not isinstance(split, ChatSplit):
                yield dataset, turn
            else:  # the middle of each of as many equal parts as the dataset has turns
                yield dataset, (2 * turn + 1) * split.samples(self.seq_len) // (2 * counts[dataset])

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
    positions = np.full((rows, seq_len), PADDING, np.int64)
    slowest = max((split.tokens for split in splits), key=lambda tokens: tokens.is_remote)
    read = slowest.each(lambda pick: splits[pick[0]].row(pick[1], seq_len), picks)
    for number, row in enumerate(read):
        for whole, values in zip((tokens, labels, positions), row, strict=True):
            whole[number, : len(values)] = values
    masked = any(split.masked for split in splits)
    return Batch(
        *map(torch.from_numpy, [tokens, labels, positions] if masked else [tokens, labels])
    )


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
