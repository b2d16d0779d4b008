"""Shards to and from the files of torch.distributed.checkpoint (DCP)."""

import io
import math
import pickle
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from torchtitan_like.checkpoint.files import THREADS, Damaged, Sums, new_file, reading
from torchtitan_like.checkpoint.state import Shard
from torchtitan_like.cluster.world import World

METADATA = ".metadata"
_FILE_BYTES = 2**30  # so that threads and ranks can share the work of writing and checking


def write_tensors(
    folder: Path, pieces: list[Shard], world: World, dtype: torch.dtype | None
) -> Sums:
    """All ranks call this, and each gets the sums of the files that it wrote.

    DCP picks one writer for a piece that several ranks hold, and checks that none is missing.
    """
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # one rank
    planner = _Planner(pieces, dtype)
    writer = _Writer(folder, planner, world.rank)
    alone = world.host is None
    try:
        dcp.save(
            {}, storage_writer=writer, planner=planner, process_group=world.host, no_dist=alone
        )
    except dcp.CheckpointException as failed:  # every rank gets it, and it is not an Exception
        raise next(iter(failed.failures.values()))[0] from None
    return writer.sums


def _chunk(region: tuple[range, ...]) -> dcp.ChunkStorageMetadata:
    offsets, sizes = [each.start for each in region], [len(each) for each in region]
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))


class _Planner(dcp.DefaultSavePlanner):
    """Tells DCP where each plain tensor lies within its whole."""

    def __init__(self, pieces: list[Shard], dtype: torch.dtype | None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.pieces = {MetadataIndex(p.name, _chunk(p.region).offsets): p for p in pieces}
        self.dtype = dtype

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, piece in self.pieces.items():
            properties = TensorProperties(self.dtype or piece.values.dtype)
            data = TensorWriteData(_chunk(piece.region), properties, torch.Size(piece.shape))
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def values(self, index: MetadataIndex) -> Tensor:
        """Give a piece its own storage on the host: torch.save writes a view's whole base."""
        values = self.pieces[index].values.to("cpu", self.dtype).contiguous()
        same_memory = torch.from_numpy(values.view(-1).view(torch.uint8).numpy())
        return same_memory.view(values.dtype).view(values.shape)


class _Writer(dcp.FileSystemWriter):
    """DCP's own writer has no checksums, copies views, and loses the errors of its threads."""

    def __init__(self, folder: Path, planner: _Planner, rank: int) -> None:
        super().__init__(folder)
        self.folder, self.planner, self.own_rank = folder, planner, rank
        self.sums: Sums = {}

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        files: dict[str, list[MetadataIndex]] = {}
        written: dict[str, int] = {}
        for item in plan.items:
            piece = self.planner.pieces[item.index]
            before = written.get(piece.kind, 0)
            name = f"{piece.kind}-{self.own_rank}-{before // _FILE_BYTES}.distcp"
            files.setdefault(name, []).append(item.index)
            written[piece.kind] = before + piece.values.nbytes
        done: Future[list[WriteResult]] = Future()
        with ThreadPoolExecutor(THREADS) as pool:
            results = pool.map(self._write_file, files, files.values())
            done.set_result([result for of_file in results for result in of_file])
        return done

    def _write_file(self, name: str, indices: list[MetadataIndex]) -> list[WriteResult]:
        results = []
        with new_file(self.folder, name, self.sums) as file:
            for index in indices:
                start = file.size
                torch.save(self.planner.values(index), file)  # type: ignore[arg-type]
                length = file.size - start
                results.append(WriteResult(index, length, _StorageInfo(name, start, length)))
        return results

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.version = CURRENT_DCP_VERSION
        metadata.storage_data = {r.index: r.storage_data for of_rank in results for r in of_rank}
        with new_file(self.folder, METADATA, self.sums) as file:
            file.write(pickle.dumps(metadata, protocol=4))


_HARMLESS = {
    "torch": {"Size", *(k for k, v in vars(torch).items() if isinstance(v, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _Unpickler(pickle.Unpickler):
    """DCP's metadata is a pickle, and an unrestricted pickle can call anything."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is not allowed")
        return super().find_class(module, name)


class Reader:
    """Reads any region of a stored tensor, however it was cut when it was saved."""

    def __init__(self, folder: Path, files: Collection[str]) -> None:
        self.folder, path = folder, folder / METADATA
        with reading(path):
            content = path.read_bytes()
        try:
            metadata = _Unpickler(io.BytesIO(content)).load()
            self._entries, self._places = metadata.state_dict_metadata, metadata.storage_data
            self.shapes = {name: tuple(entry.size) for name, entry in self._entries.items()}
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
            with reading(path), path.open("rb") as file:
                file.seek(place.offset)
                content = io.BytesIO(file.read(place.length))
            try:
                piece = torch.load(content, map_location="cpu", weights_only=True)
            except (pickle.UnpicklingError, RuntimeError, EOFError):
                raise Damaged(path, f"holds something other than a tensor for {name}") from None
            wanted = piece[_box(item.storage_offsets, item.lengths)]
            out[_box(item.dest_offsets, item.lengths)].copy_(wanted)


def _box(offsets: torch.Size, sizes: torch.Size) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
