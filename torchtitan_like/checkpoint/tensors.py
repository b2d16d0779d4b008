"""Shards to and from the files of torch.distributed.checkpoint (DCP)."""

import io
import math
import pickle
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from torchtitan_like.checkpoint.files import THREADS, Damaged, Sums, new_file, reading
from torchtitan_like.checkpoint.state import Shard
from torchtitan_like.cluster.world import World
from torchtitan_like.log import heartbeat
from torchtitan_like.storage import Location, read_range

METADATA = ".metadata"
_FILE_BYTES = 2**30  # so that threads and ranks can share the work of writing and checking

Place = tuple[str, int, int]  # a file's name, and a piece's offset and length in it


class Piece(NamedTuple):
    """What rank 0 learns of a piece."""

    name: str
    shape: tuple[int, ...]
    region: tuple[range, ...]
    dtype: torch.dtype


class TensorWriter:
    """Writes DCP's format, from a plan that it keeps for as long as the pieces stay the same.

    `dcp.save` plans anew each time, in time quadratic in a tensor's shards, and sends every rank
    the whole index. Its writer has no checksums, copies views, and loses its threads' errors.
    """

    def __init__(self, world: World, suffix: str = "") -> None:
        """`suffix` is added to the name of each file of tensors."""
        self.rank, self.exchange, self.suffix = world.rank, world.exchange, suffix
        self._held: list[Piece] | None = None
        self._ours: list[int] = []  # which of those this rank writes
        self._written: list[Place] = []
        self._places: list[Place] | None = None  # as rank 0 has them
        # On rank 0: the pieces that each rank writes, where it put them, and the index of it all.
        self._plan: list[list[Piece]] = []
        self._all_places: dict[int, list[Place]] = {}
        self._metadata = b""

    def plan(self, pieces: list[Shard], dtype: torch.dtype | None) -> None:
        """Choose one writer for each piece that several ranks hold. All ranks call this."""
        held = [Piece(p.name, p.shape, p.region, dtype or p.values.dtype) for p in pieces]
        changed = held != self._held
        if not any(self.exchange.all_gather(changed) if self.exchange else [changed]):
            return
        everyone = self.exchange.gather(held) if self.exchange else [held]
        chosen = _choose_writers(everyone)
        self._plan = [[of[i] for i in own] for of, own in zip(everyone, chosen, strict=True)]
        self._ours = self.exchange.scatter(chosen) if self.exchange else chosen[0]
        self._held, self._places = held, None

    def write(self, folder: Location, pieces: list[Shard], dtype: torch.dtype | None) -> Sums:
        """Write this rank's files, and return their sums."""
        files: dict[str, list[int]] = {}
        written: Counter[str] = Counter()
        for index in self._ours:
            kind = pieces[index].kind
            name = f"{kind}-{self.rank}-{written[kind] // _FILE_BYTES}{self.suffix}.distcp"
            files.setdefault(name, []).append(index)
            written[kind] += pieces[index].values.nbytes
        sums: Sums = {}
        places: dict[int, Place] = {}

        def write_file(name: str) -> None:
            with new_file(folder, name, sums) as file:
                for index in files[name]:
                    start = file.size
                    torch.save(_alone_on_host(pieces[index].values, dtype), file)  # type: ignore[arg-type]
                    places[index] = (name, start, file.size - start)

        with ThreadPoolExecutor(THREADS, "checkpoint") as pool:
            list(pool.map(write_file, files))
        self._written = [places[index] for index in self._ours]
        return sums

    def finish(self, folder: Location, sums: Sums) -> Sums:
        """Have rank 0 write the index, and give it the sums of all files. All ranks call this."""
        report = (sums, None if self._written == self._places else self._written)
        self._places = self._written
        everyone = self.exchange.gather(report) if self.exchange else [report]
        if self.rank:
            return sums
        if moved := {rank: new for rank, (_, new) in enumerate(everyone) if new is not None}:
            self._all_places |= moved
            self._metadata = _index(self._plan, self._all_places)
        sums = {name: each for of_rank, _ in everyone for name, each in of_rank.items()}
        with new_file(folder, METADATA, sums) as file:
            file.write(self._metadata)
        return sums


def _choose_writers(everyone: list[list[Piece]]) -> list[list[int]]:
    """Give each piece to the least loaded of its holders, and check that no piece is missing."""
    holders: dict[Piece, list[tuple[int, int]]] = {}
    for rank, pieces in enumerate(everyone):
        heartbeat.tick()
        for index, piece in enumerate(pieces):
            holders.setdefault(piece, []).append((rank, index))
    chosen: list[list[int]] = [[] for _ in everyone]
    load, missing = [0] * len(everyone), {piece.name: math.prod(piece.shape) for piece in holders}
    for piece, candidates in holders.items():
        rank, index = min(candidates, key=lambda candidate: load[candidate[0]])
        chosen[rank].append(index)
        load[rank] += (size := math.prod(map(len, piece.region)))
        missing[piece.name] -= size
    if wrong := [name for name, count in missing.items() if count]:
        raise RuntimeError(f"The ranks' shards do not add up to the whole of {wrong[0]}.")
    return chosen


def _index(plan: list[list[Piece]], places: dict[int, list[Place]]) -> bytes:
    tensors: dict[str, Any] = {}
    storage = {}
    for rank, pieces in enumerate(plan):
        heartbeat.tick()
        for (name, shape, region, dtype), place in zip(pieces, places[rank], strict=True):
            if name not in tensors:
                properties = TensorProperties(dtype)
                tensors[name] = dcp.TensorStorageMetadata(properties, torch.Size(shape), [])
            chunk, chunks = _chunk(region), tensors[name].chunks
            storage[MetadataIndex(name, chunk.offsets, len(chunks))] = _StorageInfo(*place)
            chunks.append(chunk)
    return pickle.dumps(dcp.Metadata(tensors, storage_data=storage, version=CURRENT_DCP_VERSION), 4)


def _chunk(region: tuple[range, ...]) -> dcp.ChunkStorageMetadata:
    offsets, sizes = [each.start for each in region], [len(each) for each in region]
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


def _alone_on_host(values: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Give a piece its own storage on the host: torch.save writes a view's whole base."""
    values = values.to("cpu", dtype).contiguous()
    same_memory = torch.from_numpy(values.view(-1).view(torch.uint8).numpy())
    return same_memory.view(values.dtype).view(values.shape)


_HARMLESS = {
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "pathlib": {"PosixPath"},  # torchtitan's metadata has the folder that it was saved in
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _Unpickler(pickle.Unpickler):
    """DCP's metadata is a pickle, and an unrestricted pickle can call anything."""

    def find_class(self, module: str, name: str) -> Any:
        module = module.removesuffix("._local")  # where Python 3.13 keeps pathlib's classes
        if name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is not allowed")
        return super().find_class(module, name)


class Reader:
    """Reads any region of a stored tensor, however it was cut when it was saved."""

    def __init__(self, folder: Location, files: Collection[str]) -> None:
        self.folder, path = folder, folder / METADATA
        with reading(path):
            content = path.read_bytes()
        try:
            metadata = _Unpickler(io.BytesIO(content)).load()
            self._entries, self._places = metadata.state_dict_metadata, metadata.storage_data
            self.shapes = {
                name: tuple(entry.size)
                for name, entry in self._entries.items()
                if isinstance(entry, dcp.TensorStorageMetadata)  # the others are pickles
            }
            if any(place.relative_path not in files for place in self._places.values()):
                raise ValueError("it points to files that are not the checkpoint's")
        except Exception as error:  # a pickle can raise anything
            raise Damaged(path, f"is not a checkpoint's metadata: {error}") from None

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        if not out.numel():
            return
        items = create_read_items_for_chunk_list(name, self._entries[name], [_chunk(region)])
        if sum(math.prod(item.lengths) for item in items) != out.numel():
            raise Damaged(self.folder, f"lacks a part of {name}")
        for item in items:
            place = self._places[item.storage_index]
            path = self.folder / place.relative_path
            with reading(path):
                content = io.BytesIO(read_range(path, place.offset, place.offset + place.length))
            try:
                piece = torch.load(content, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError):
                raise Damaged(path, f"holds something other than a tensor for {name}") from None
            heartbeat.tick()
            wanted = piece[_box(item.storage_offsets, item.lengths)]
            out[_box(item.dest_offsets, item.lengths)].copy_(wanted)


def _box(offsets: torch.Size, sizes: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
