"""Reads an array in a file, and notices if the file is damaged or has changed.

Nothing is memory-mapped: a mapped file that shrinks kills the process, and one that is overwritten
gives its new bytes.
"""

import functools
import os
import weakref
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchtitan_like.errors import UserError

BLOCK_BYTES = 2**14  # each block of a store has a checksum
REDO = "Copy the store again, or delete it and prepare it again."
_OPEN_AT_ONCE = 128  # in the whole process, however many datasets and files there are


class Stamp(NamedTuple):
    size: int
    modified: int
    inode: int  # only tells open files apart: some network file systems renumber them

    @staticmethod
    def of(file: Path | int) -> "Stamp":
        stat = os.stat(file)
        return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ino)


@dataclass(frozen=True, slots=True)
class TokenFile:
    path: Path  # resolved, so that one file by two names compares equal
    dtype: np.dtype
    length: int
    offset: int = 0  # bytes of header
    # Where its documents end: one rising array. A Megatron index needs two, which are each
    # document's first sequence, and each sequence's first byte.
    index: tuple["TokenFile", ...] = field(default=(), compare=False)
    stamp: Stamp | None = None  # from when the dataset was opened
    checksums: "TokenFile | None" = None  # a CRC-32 of each block, starting from `seed`
    seed: int = 0

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read items `start` to `stop`, and check them by the checksums, or else by the stamp."""
        if self.checksums is None:
            return self._read(start, stop, self.stamp)
        block = BLOCK_BYTES // self.dtype.itemsize
        first, last = start // block, -(-stop // block)
        items = self._read(first * block, min(last * block, self.length))
        found = block_checksums(items.data.cast("B"), self.seed)
        if (wrong := found != self.checksums._read(first, last)).any():
            raise UserError(
                f"{self.path} is damaged: the block at byte "
                f"{(first + wrong.argmax()) * BLOCK_BYTES:,} does not match its checksum in "
                f"{self.checksums.path.name}. {REDO}"
            )
        return items[start - first * block : stop - first * block]

    def __getitem__(self, at: int) -> int:
        """Read one item, for a binary search."""
        number, within = divmod(at, BLOCK_BYTES // self.dtype.itemsize)
        return int(_block(self, number)[within])

    def _read(self, start: int, stop: int, stamp: Stamp | None = None) -> np.ndarray:
        items = np.empty(stop - start, self.dtype)
        try:
            opened = _Descriptor(self.path, self.stamp)
            size = os.preadv(opened.number, [items], self.offset + start * items.itemsize)
            # Afterwards, since a write sets the file's time before it changes the bytes.
            if size == items.nbytes and (not stamp or Stamp.of(opened.number)[:2] == stamp[:2]):
                return items
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be read: {error.strerror}. Mend that, and start the same "
                "command again."
            ) from None
        raise UserError(
            f"{self.path} has changed since it was opened. Token files must stay as they are "
            "during a run. Put it back, and start the same command again."
        )


def block_checksums(content: bytes | memoryview, seed: int) -> np.ndarray:
    starts = range(0, len(content), BLOCK_BYTES)
    return np.array([zlib.crc32(content[at : at + BLOCK_BYTES], seed) for at in starts], "<u4")


@functools.lru_cache(_OPEN_AT_ONCE)
class _Descriptor:
    """An open file, which is closed once the cache and every reading thread have let go of it."""

    def __init__(self, path: Path, _stamp: Stamp | None) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


@functools.lru_cache(1024)
def _block(file: TokenFile, number: int) -> np.ndarray:
    size = BLOCK_BYTES // file.dtype.itemsize
    return file.read(number * size, min((number + 1) * size, file.length))
