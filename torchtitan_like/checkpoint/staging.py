"""The host memory that an asynchronous save is written from."""

from dataclasses import replace

import torch
from torch import Tensor

from torchtitan_like.checkpoint.state import Shard
from torchtitan_like.log import heartbeat

SLAB_BYTES = 2**30  # torch rounds each pinned allocation up to a power of two
_ALIGNMENT = 512


class Staging:
    """Reuses its slabs for every save, because pinning memory takes far longer than filling it."""

    def __init__(self, device: torch.device, pinned: bool, slab_bytes: int = SLAB_BYTES) -> None:
        self.device, self.slab_bytes = device, slab_bytes
        self.pinned = pinned and device.type == "cuda"
        self.slabs: list[Tensor] = []
        self._sizes: list[int] = []
        self._buffers: list[Tensor] = []

    def copy(self, pieces: list[Shard]) -> list[Shard]:
        """Copy the pieces to the host. The next call overwrites the copies."""
        sizes = [piece.values.nbytes for piece in pieces]
        if sizes != self._sizes:
            self._allocate(sizes)
        staged = []
        for piece, buffer in zip(pieces, self._buffers, strict=True):
            values = buffer.view(piece.values.dtype).view(piece.values.shape)
            staged.append(replace(piece, values=values.copy_(piece.values, self.pinned)))
        if self.pinned:
            torch.cuda.synchronize(self.device)
        return staged

    def _allocate(self, sizes: list[int]) -> None:
        self.slabs, self._sizes, self._buffers = [], [], []
        padded = [size + -size % _ALIGNMENT for size in sizes]
        left, free = sum(padded), torch.empty(0, dtype=torch.uint8)
        for size, room in zip(sizes, padded, strict=True):
            if room > len(free):
                length = max(room, min(left, self.slab_bytes))
                free = torch.empty(length, dtype=torch.uint8, pin_memory=self.pinned)
                self.slabs.append(free)
                heartbeat.tick()
            self._buffers.append(free[:size])
            left, free = left - room, free[room:]
        self._sizes = sizes
