"""Where the ids lie in a .npy file, or in Megatron's .bin and .idx. They are read in place."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchtitan_like.data.tokens import TokenFile, Tokens
from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat

# After this header (magic, version, dtype code, sequences, documents) come each sequence's length
# as int32, each one's byte offset as int64, and the documents' boundaries as int64.
_IDX_HEADER = struct.Struct("<9sQBQQ")
_IDX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_INT64 = np.dtype("<i8")


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".bin", ".idx")


def open_token_files(paths: Sequence[Path]) -> Tokens:
    # Either half of a Megatron pair stands for both.
    named = dict.fromkeys(p if p.suffix.lower() == ".npy" else p.with_suffix(".idx") for p in paths)
    try:
        return Tokens([_megatron(p) if p.suffix == ".idx" else _npy(p) for p in named])
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _npy(path: Path) -> TokenFile:
    heartbeat.tick()
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # numpy parses the header as Python, which fails in many ways
        raise UserError(
            f"{path} is cut off, or is no .npy file of numbers ({error}). Write it with "
            "numpy.save, from a 1-D array of integers."
        ) from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise UserError(
            f"{path} holds {array.dtype} of shape {array.shape}, but tokens must be a 1-D array of "
            "integers. Save array.reshape(-1).astype('uint32'), without any padding."
        )
    return TokenFile(path.resolve(), array.dtype, len(array), array.offset)


def _megatron(index: Path) -> TokenFile:
    heartbeat.tick()
    data = index.with_suffix(".bin")
    if not index.is_file():
        raise UserError(
            f"{data} has no {index.name} beside it to give the type of its ids. Copy that too. If "
            "these are bare ids, convert them: numpy.save(NAME, numpy.fromfile(FILE, DTYPE))."
        )
    with index.open("rb") as file:
        header = file.read(_IDX_HEADER.size).ljust(_IDX_HEADER.size, b"\xff")
        magic, version, code, sequences, documents = _IDX_HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _IDX_DTYPES:
            raise UserError(
                f"{index} is not a Megatron index of version 1 with integer ids. Write it with "
                "megatron-core's IndexedDatasetBuilder."
            )
        if index.stat().st_size < _IDX_HEADER.size + 12 * sequences + 8 * documents:
            raise UserError(f"{index} is cut off. Download or copy it again.")
        dtype, expected = np.dtype(_IDX_DTYPES[code]), 0
        if sequences:  # they lie end to end, so the last one gives the total
            file.seek(_IDX_HEADER.size + 4 * (sequences - 1))
            (length,) = struct.unpack("<i", file.read(4))
            file.seek(_IDX_HEADER.size + 4 * sequences + 8 * (sequences - 1))
            expected = struct.unpack("<q", file.read(8))[0] + length * dtype.itemsize
    if data.stat().st_size != expected:
        raise UserError(
            f"{data} has {data.stat().st_size:,} bytes, but {index.name} describes {expected:,}. "
            "It is cut off, or they are not a pair. Copy both again."
        )
    firsts = TokenFile(index.resolve(), _INT64, documents, _IDX_HEADER.size + 12 * sequences)
    offsets = TokenFile(index.resolve(), _INT64, sequences, _IDX_HEADER.size + 4 * sequences)
    return TokenFile(data.resolve(), dtype, expected // dtype.itemsize, index=(firsts, offsets))
