"""A long run of token ids that stays on disk, in one file or many."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from torchtitan_like.data.arrays import TokenFile
from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat
from torchtitan_like.storage import Url

_SURVEY_BLOCKS, _SURVEY_BLOCK_TOKENS = 64, 4096
_SURVEY_ALL_UP_TO = 2**24
_REQUESTS_AT_ONCE = 10  # the connections that an S3 client keeps

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Tokens:
    """The files' ids, end to end."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = [file for file in files if file.length]
        self.starts = [0, *itertools.accumulate(file.length for file in self.files)]

    @cached_property
    def is_remote(self) -> bool:
        return any(isinstance(file.path, Url) for file in self.files)

    def each(self, read: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """Map a function that reads these tokens. Over a network, many reads wait at once."""
        if not self.is_remote:
            yield from map(read, items)
            return
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            yield from pool.map(read, items)

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """Read ids `start` to `stop` as int64, each checked against the vocabulary."""
        parts = []
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            file, first = self.files[index], start - self.starts[index]
            ids = file.read(first, min(first + stop - start, file.length)).astype(np.int64)
            outside = ids.view(np.uint64) >= vocab_size  # a negative id becomes a huge one
            if outside.any():
                raise _outside_vocabulary(file, first, ids, vocab_size)
            parts.append(ids)
            start += len(ids)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def last_tokens(self, start: int, ids: np.ndarray, eos_id: int | None) -> np.ndarray:
        """Tell which of `ids`, read at `start`, end a document: by the index, or else by id."""
        is_last, stop = ids == eos_id, start + len(ids)
        for number in range(bisect.bisect_right(self.starts, start) - 1, len(self.files)):
            file, first = self.files[number], self.starts[number]
            if first >= stop:
                break
            if file.index:
                low, high = max(start - first, 0), min(stop - first, file.length)
                is_last[first + low - start : first + high - start] = False
                is_last[[first + end - 1 - start for end in _ends(file, low, high)]] = True
        return is_last

    @cached_property
    def _documents_before(self) -> list[int]:
        return [0, *itertools.accumulate(file.index[0].length for file in self.files)]

    @property
    def documents(self) -> int:
        """Count the documents, or return 0 if some file does not say where its documents end."""
        return self._documents_before[-1] if all(file.index for file in self.files) else 0

    def document_start(self, number: int) -> int:
        """Find a document's first token. After the last document, that is the count of tokens."""
        if not number:
            return 0
        index = bisect.bisect_left(self._documents_before, number) - 1
        return self.starts[index] + _end(
            self.files[index], number - 1 - self._documents_before[index]
        )

    def survey(self, vocab_size: int, allow_zeros: bool = False) -> str:
        """Check and hash the ids: all of a small corpus, evenly spread blocks of a large one."""
        digest = hashlib.sha256(str(len(self)).encode())
        zeroed = None
        blocks = list(self._survey_blocks())
        read = self.each(lambda block: self.read(*block, vocab_size), blocks)
        for (_, stop), ids in zip(blocks, read, strict=True):
            digest.update(ids.astype("<u4").tobytes())
            if len(ids) >= _SURVEY_BLOCK_TOKENS and not ids[-_SURVEY_BLOCK_TOKENS:].any():
                zeroed = self.files[bisect.bisect_left(self.starts, stop) - 1]
            heartbeat.tick()
        if zeroed and not allow_zeros:
            raise UserError(
                f"{zeroed.path} has a long run of zeros, as a stopped copy leaves. Copy it again. "
                "If its documents end in the id 0 and are padded with it, set data.eos_id = 0."
            )
        return digest.hexdigest()

    def _survey_blocks(self) -> Iterator[tuple[int, int]]:
        if len(self) <= _SURVEY_ALL_UP_TO:
            for start in range(0, len(self), 2**20):
                yield start, min(start + 2**20, len(self))
        else:
            for block in range(_SURVEY_BLOCKS):
                start = (len(self) - _SURVEY_BLOCK_TOKENS) * block // (_SURVEY_BLOCKS - 1)
                yield start, start + _SURVEY_BLOCK_TOKENS


def _end(file: TokenFile, number: int) -> int:
    """Read from the file's index where one of its documents ends."""
    entries, *megatron = file.index
    entry = entries[number]
    if not megatron:
        return entry
    offsets = megatron[0]
    return offsets[entry] // file.dtype.itemsize if entry < offsets.length else file.length


def _ends(file: TokenFile, low: int, high: int) -> list[int]:
    """List the documents' ends in (low, high], by a binary search of the index on disk."""
    count, end = file.index[0].length, partial(_end, file)
    first = bisect.bisect_right(range(count), low, key=end)
    return list(itertools.takewhile(lambda found: found <= high, map(end, range(first, count))))


def _outside_vocabulary(file: TokenFile, first: int, ids: np.ndarray, size: int) -> UserError:
    place = int(ids.argmin() if ids.min() < 0 else ids.argmax())
    fix = (
        "Ids cannot be negative: write the file without padding or masked labels."
        if ids[place] < 0
        else "Set model.vocab_size to the size of the tokenizer that wrote the file."
    )
    return UserError(
        f"{file.path} has the id {ids[place]} at position {first + place}, but the vocabulary has "
        f"{size} ids (0 to {size - 1}). {fix}"
    )
