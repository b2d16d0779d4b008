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

from torchtitan_like.data.fetched import PieceCache
from torchtitan_like.errors import UserError
from torchtitan_like.storage import Location, Url

BLOCK_BYTES = 2**12  # each block of a store has a checksum
REDO = "Copy the store again, or delete it and prepare it again."
_OPEN_AT_ONCE = 128  # in the whole process, however many datasets and files there are


class Stamp(NamedTuple):
    size: int
    modified: int | str  # a file's time, or an object's version
    inode: int  # only tells open files apart: some network file systems renumber them

    @staticmethod
    def of(file: Location | int) -> "Stamp":
        if isinstance(file, Url):
            return Stamp(*file.stat(), 0)
        stat = os.stat(file)
        return Stamp(stat.st_size, stat.st_mtime_ns, stat.st_ino)


@dataclass(frozen=True, slots=True)
class TokenFile:
    path: Location  # resolved, so that one file by two names compares equal
    dtype: np.dtype
    length: int
    offset: int = 0  # bytes of header
    # Where its documents end: one rising array. A Megatron index needs two, which are each
    # document's first sequence, and each sequence's first byte.
    index: tuple["TokenFile", ...] = field(default=(), compare=False)
    stamp: Stamp | None = None  # from when the dataset was opened
    checksums: "TokenFile | None" = None  # a CRC-32 of each block, starting from `seed`
    seed: int = 0
    cache: PieceCache | None = field(default=None, compare=False)  # for a file at a URL

    def read(self, start: int, stop: int) -> np.ndarray:
        """Read items `start` to `stop`, and check them by the checksums, or else by the stamp."""
        start, stop = start * self.dtype.itemsize, stop * self.dtype.itemsize
        if self.checksums is None:
            return np.frombuffer(self._bytes(start, stop, self.stamp), self.dtype)
        first, last = start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)
        low, high = first * BLOCK_BYTES, min(last * BLOCK_BYTES, self.length * self.dtype.itemsize)
        blocks = self._bytes(low, high)
        if block_checksums(blocks, self.seed) != self.checksums._bytes(4 * first, 4 * last):
            raise UserError(
                f"{self.path} is damaged: bytes {low:,} to {high:,} do not match their checksums "
                f"in {self.checksums.path.name}. {REDO}"
            )
        return np.frombuffer(blocks[start - low : stop - low], self.dtype)

    def __getitem__(self, at: int) -> int:
        """Read one item, for a binary search."""
        number, within = divmod(at, BLOCK_BYTES // self.dtype.itemsize)
        return int(_block(self, number)[within])

    def _bytes(self, start: int, stop: int, stamp: Stamp | None = None) -> bytes:
        start, stop = self.offset + start, self.offset + stop
        try:
            if isinstance(self.path, Url):  # of a store, whose checksums show any change
                assert self.cache and self.stamp
                size, version = self.stamp.size, str(self.stamp.modified)
                content, is_same = self.cache.read(self.path, size, version, start, stop), True
            else:
                opened = _Descriptor(self.path, self.stamp)
                content = os.pread(opened.number, stop - start, start)
                # Afterwards, since a write sets the file's time before it changes the bytes.
                is_same = not stamp or Stamp.of(opened.number)[:2] == stamp[:2]
            if is_same and len(content) == stop - start:
                return content
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be read: {error.strerror}. Fix that, and start the same "
                "command again."
            ) from None
        raise UserError(
            f"{self.path} has changed since it was opened. Token files must stay as they are "
            "during a run. Put it back, and start the same command again."
        )


def block_checksums(content: bytes, seed: int) -> bytes:
    blocks = (content[at : at + BLOCK_BYTES] for at in range(0, len(content), BLOCK_BYTES))
    return b"".join(zlib.crc32(block, seed).to_bytes(4, "little") for block in blocks)


@functools.lru_cache(_OPEN_AT_ONCE)
class _Descriptor:
    """An open file, which is closed once the cache and every reading thread have let go of it."""

    def __init__(self, path: Path, _stamp: Stamp | None) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


@functools.lru_cache(4096)
def _block(file: TokenFile, number: int) -> np.ndarray:
    size = BLOCK_BYTES // file.dtype.itemsize
    return file.read(number * size, min((number + 1) * size, file.length))
