"""Writes files durably, with the checksums that later show any damage."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat
from torchtitan_like.storage import Location, StorageError

THREADS = 4  # writing, reading and zlib all release the GIL
_BLOCK_BYTES = 2**24
_SYNC_BYTES = 2**28  # one sync of a whole file could take so long that it looked like a stall

Sums = dict[str, dict[str, int]]  # a file's name -> its "bytes" and its "crc32"


class Damaged(UserError):
    """The checkpoint is not as it was written. Trying again will not help."""

    def __init__(self, path: Location, cause: str) -> None:
        self.fault = f"{path} {cause}"
        super().__init__(f"{self.fault}. Restore it from a copy, or use another checkpoint.")


class SummingFile:
    def __init__(self, file: BinaryIO, is_local: bool) -> None:
        self.file, self.is_local, self.size, self.crc32 = file, is_local, 0, 0
        self.error: Exception | None = None

    def write(self, data: bytes | memoryview) -> int:
        if self.error is None:
            try:
                self.file.write(data)
                if self.is_local and self.size % _SYNC_BYTES + len(data) >= _SYNC_BYTES:
                    os.fsync(self.file.fileno())
            except Exception as error:  # kept for later: torch.save would hide it behind its own
                self.error = error
        self.size, self.crc32 = self.size + len(data), zlib.crc32(data, self.crc32)
        heartbeat.tick()
        return len(data)

    def flush(self) -> None:
        """Do nothing: `new_file` flushes once, at the end."""


@contextmanager
def new_file(folder: Location, name: str, sums: Sums) -> Iterator[SummingFile]:
    path = folder / name
    if isinstance(path, Path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        yield (summing := SummingFile(file, is_local=isinstance(path, Path)))
        if summing.error:
            raise summing.error
        if summing.is_local:  # an object is durable once it is closed
            file.flush()
            os.fsync(file.fileno())
    sums[name] = {"bytes": summing.size, "crc32": summing.crc32}


def sync(path: Location) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    if not isinstance(path, Path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sum_of(path: Location) -> dict[str, int]:
    size = crc32 = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            size, crc32 = size + len(block), zlib.crc32(block, crc32)
            heartbeat.tick()
    return {"bytes": size, "crc32": crc32}


@contextmanager
def reading(path: Location) -> Iterator[None]:
    """Report a missing file as damage. Other errors may pass, so they discard no checkpoint."""
    try:
        yield
    except StorageError:
        raise
    except (FileNotFoundError, NotADirectoryError, UserError) as error:
        steps = [each for each in path.parents if each.name.startswith("step-")]
        if steps and not steps[0].exists():
            raise UserError(
                f"{steps[0]} was removed while it was being read, most likely by its run, which "
                "keeps only checkpoint.keep_latest_k. Try again, or copy a checkpoint first."
            ) from None
        raise error if isinstance(error, UserError) else Damaged(path, "is missing") from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror or error}. Check the disk and the "
            "permissions, and start again."
        ) from None
