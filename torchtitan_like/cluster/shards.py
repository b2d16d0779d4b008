"""Which part of a parameter a rank holds."""

import math

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """Return this rank's values, as a plain tensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def piece(whole: range, count: int, index: int) -> range:
    """Split a range as `torch.chunk` would: into equal pieces, of which the last may be short."""
    size = math.ceil(len(whole) / count)
    start = min(whole.start + index * size, whole.stop)
    return range(start, min(start + size, whole.stop))


def region(tensor: Tensor) -> tuple[range, ...]:
    """Return, for each dim, the indices of the whole tensor that this rank holds."""
    return _region_at(tensor, [index for _, _, index in _splits(tensor)])


def regions(tensor: Tensor) -> dict[int, tuple[range, ...]]:
    """Return each rank's region of a DTensor, or nothing for a plain tensor."""
    if not isinstance(tensor, DTensor):
        return {}
    axes = [axis for axis, placement in enumerate(tensor.placements) if hasattr(placement, "dim")]
    return {
        int(rank): _region_at(tensor, [place[axis] for axis in axes])
        for place, rank in np.ndenumerate(tensor.device_mesh.mesh.numpy())
    }


def _region_at(tensor: Tensor, indices: list[int]) -> tuple[range, ...]:
    ranges = [range(size) for size in tensor.shape]
    # Tensor parallelism, the mesh's last axis, splits first, and FSDP splits what it leaves.
    for (dim, count, _), index in reversed([*zip(_splits(tensor), indices, strict=True)]):
        ranges[dim] = piece(ranges[dim], count, index)
    return tuple(ranges)


def shard_count(tensor: Tensor) -> int:
    return math.prod(count for _, count, _ in _splits(tensor))


def _splits(tensor: Tensor) -> list[tuple[int, int, int]]:
    if not isinstance(tensor, DTensor):
        return []
    mesh = tensor.device_mesh
    return [
        (placement.dim, mesh.size(axis), mesh.get_local_rank(axis))
        for axis, placement in enumerate(tensor.placements)
        if hasattr(placement, "dim")  # FSDP's strided shard is not a Shard in every torch
    ]
