"""A long run of token ids that stays on disk, in one file or many."""

import bisect
import functools
import hashlib
import itertools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat

_MAPPED_AT_ONCE = 128  # each map holds a file descriptor, and a corpus may have thousands of files
_SURVEY_BLOCKS, _SURVEY_BLOCK_TOKENS = 64, 4096
_SURVEY_ALL_UP_TO = 2**24


@dataclass(frozen=True)
class TokenFile:
    path: Path  # resolved, so that one file by two names compares equal
    dtype: np.dtype
    length: int
    offset: int = 0  # bytes of header
    # Where its documents end: one rising array. A Megatron index needs two, which are each
    # document's first sequence, and each sequence's first byte.
    index: tuple["TokenFile", ...] = field(default=(), compare=False)


class Tokens:
    """The files' ids, end to end."""

    def __init__(self, files: Sequence[TokenFile]) -> None:
        self.files = [file for file in files if file.length]
        self.starts = [0, *itertools.accumulate(file.length for file in self.files)]
        self._mapped = functools.lru_cache(_MAPPED_AT_ONCE)(map_file)

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int, vocab_size: int) -> np.ndarray:
        """Read ids `start` to `stop` as int64, each checked against the vocabulary."""
        parts = []
        while start < stop:
            index = bisect.bisect_right(self.starts, start) - 1
            file, first = self.files[index], start - self.starts[index]
            ids = self._mapped(file)[first : first + stop - start].astype(np.int64)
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
                is_last[[first + end - 1 - start for end in self._ends(file, low, high)]] = True
        return is_last

    def _ends(self, file: TokenFile, low: int, high: int) -> list[int]:
        """List the documents' ends in (low, high]. numpy's search would copy Megatron's index."""
        entries, *megatron = map(self._mapped, file.index)

        def end(entry: int) -> int:
            if not megatron:
                return int(entry)
            offsets = megatron[0]
            return (
                int(offsets[entry]) // file.dtype.itemsize if entry < len(offsets) else file.length
            )

        first, last = (bisect.bisect_right(entries, at, key=end) for at in (low, high))  # type: ignore[call-overload]
        return [found for found in map(end, entries[first:last]) if low < found <= high]

    def survey(self, vocab_size: int) -> str:
        """Check and hash the ids: all of a small corpus, evenly spread blocks of a large one."""
        digest = hashlib.sha256(str(len(self)).encode())
        for start, stop in self._survey_blocks():
            digest.update(self.read(start, stop, vocab_size).astype("<u4").tobytes())
            heartbeat.tick()
        return digest.hexdigest()

    def _survey_blocks(self) -> Iterator[tuple[int, int]]:
        if len(self) <= _SURVEY_ALL_UP_TO:
            for start in range(0, len(self), 2**20):
                yield start, min(start + 2**20, len(self))
        else:
            for block in range(_SURVEY_BLOCKS):
                start = (len(self) - _SURVEY_BLOCK_TOKENS) * block // (_SURVEY_BLOCKS - 1)
                yield start, start + _SURVEY_BLOCK_TOKENS


def map_file(file: TokenFile) -> np.ndarray:
    try:
        with file.path.open("rb") as handle:
            mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, file.dtype, file.length, file.offset)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{file.path} cannot be read ({error}). Token files must stay as they are during a run."
        ) from None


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
