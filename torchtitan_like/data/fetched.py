"""Reads parts of a store in object storage, through a cache of bounded size on the node's disk.

The cache is one sparse file of equal slots, and each piece of an object has one slot that it can
be in. A slot begins with a hash of its piece's name and bytes. So ranks share the file with no
lock: a slot that is half written, or holds another piece, is only a miss.
"""

import hashlib
import os
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchtitan_like.errors import writing
from torchtitan_like.storage import Url

PIECE_BYTES = 2**18  # one request. A larger one would take longer than its latency.
_HASH_BYTES = 32
_SLOT_BYTES = _HASH_BYTES + PIECE_BYTES


@dataclass(frozen=True)
class PieceCache:
    folder: Path
    most_bytes: int

    def read(self, url: Url, size: int, version: str, start: int, stop: int) -> bytes:
        """Read bytes `start` to `stop` of this version of an object of `size` bytes."""
        first, last = start // PIECE_BYTES, -(-stop // PIECE_BYTES)
        pieces = (self._piece(url, size, version, number) for number in range(first, last))
        return b"".join(pieces)[start - first * PIECE_BYTES :][: stop - start]

    def _piece(self, url: Url, size: int, version: str, number: int) -> bytes:
        start, stop = number * PIECE_BYTES, min((number + 1) * PIECE_BYTES, size)
        name = hashlib.sha256(f"{url} {version}".encode()).digest()
        # An object's pieces take slots in a row, so one that fits never evicts its own.
        offset = (int.from_bytes(name) + number) % self._slots * _SLOT_BYTES

        def hash_of(content: bytes) -> bytes:
            return hashlib.sha256(name + number.to_bytes(8) + content).digest()

        slot = os.pread(self._descriptor, _HASH_BYTES + stop - start, offset)
        if slot[:_HASH_BYTES] == hash_of(content := slot[_HASH_BYTES:]):
            return content
        content = url.read_bytes(start, stop)
        with writing(self.folder):
            os.pwrite(self._descriptor, hash_of(content) + content, offset)
        return content

    @property
    def _slots(self) -> int:
        return max(self.most_bytes // _SLOT_BYTES, 1)

    @cached_property
    def _descriptor(self) -> int:
        with writing(self.folder):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            number = os.open(self.folder / f"pieces-{os.getuid()}", os.O_RDWR | os.O_CREAT, 0o600)
            if os.fstat(number).st_size > self._slots * _SLOT_BYTES:  # the limit has been lowered
                os.ftruncate(number, self._slots * _SLOT_BYTES)
        weakref.finalize(self, os.close, number).atexit = False
        return number
