"""Optimizer state that lives in host memory, and streams through the device for its update.

The update itself is the one that resident state gets. Three streams form a pipeline over chunks:
one brings a chunk in, one updates it, and one takes it back. The next forward starts meanwhile, and
each of its modules waits only for its own weights.

A module's update is launched just before the forward needs it, which measures faster than launching
them all at once (docs/performance.md).
"""

import mmap
import weakref
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.errors import UserError
from torchtitan_like.estimate import OFFLOAD_BUFFERS, OFFLOAD_CHUNK_VALUES


def host_zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """fp32, and pinned if `device` is a GPU.

    torch's own pinned memory is rounded up to a power of two, which can double it. So this maps
    its own pages, and registers those.
    """
    size = 4 * torch.Size(shape).numel()
    if device.type != "cuda" or size == 0:
        return torch.zeros(shape)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # fewer pages are quicker to pin
    flat = torch.frombuffer(pages, dtype=torch.float32).zero_()  # touches them on all cores
    cudart = torch.cuda.cudart()
    if int(cudart.cudaHostRegister(flat.data_ptr(), size, 0)):
        raise UserError(
            f"optimizer.offload could not pin another {size / 2**30:.1f} GiB of host memory. "
            "Free some, or raise the limit on locked memory (ulimit -l)."
        )
    # The finalizer holds the pages, so they are still mapped when it runs.
    weakref.finalize(flat, lambda at, _: cudart.cudaHostUnregister(at), flat.data_ptr(), pages)
    return flat.view(shape)


class Offload:
    def __init__(self, device: torch.device, rows: int, largest: int) -> None:
        """For weights of up to `largest` values, with `rows` such tensors each on the host."""
        self.api = torch.get_device_module(device)
        self.inward, self.updating, self.outward = (self.api.Stream() for _ in range(3))
        self.chunk = min(OFFLOAD_CHUNK_VALUES, max(largest, 1))
        self.buffers = [  # each with the event that says it is free
            (torch.empty(rows, self.chunk, device=device), self.api.Event())
            for _ in range(OFFLOAD_BUFFERS)
        ]
        self.turns = cycle(self.buffers)
        # By module: its update or, once launched, the event after it; and what that update reads.
        self.queued: dict[str, tuple[Callable, tuple]] = {}
        self.pending: dict[str, tuple[Any, tuple]] = {}

    def queue(self, path: str, update: Callable, *reads: Any) -> None:
        """`update(path, *reads)` runs beside the next forward, and `wait_for(path)` awaits it."""
        for stream in (self.inward, self.updating):
            stream.wait_stream(self.api.current_stream())
        self.queued[path] = (update, reads)

    def launch(self, count: int) -> None:
        for path in list(self.queued)[:count]:
            (update, reads), done = self.queued.pop(path), self.api.Event()
            with self.api.stream(self.updating):
                update(path, *reads)
            done.record(self.updating)
            self.pending[path] = (done, reads)

    def stream(
        self, update: Callable, grad: Tensor, state: list[Tensor], copies: list[Tensor]
    ) -> None:
        """In a queued call: `update(grad, *state, *copies)`, all flat, `state` on the host."""
        for start in range(0, len(grad), self.chunk):
            chunk, (buffer, free) = slice(start, start + self.chunk), next(self.turns)
            on_host = [tensor[chunk] for tensor in state]
            on_device = [row[: len(on_host[0])] for row in buffer]
            with self.api.stream(self.inward):
                free.wait(self.inward)
                _copy(on_device, on_host)
            self.updating.wait_stream(self.inward)
            update(grad[chunk], *on_device, *(copy[chunk] for copy in copies))
            self.outward.wait_stream(self.updating)
            with self.api.stream(self.outward):
                _copy(on_host, on_device)
                free.record(self.outward)

    def wait_for(self, path: str, *_hook_arguments: Any) -> None:
        """Until this module's copies of its weights are new.

        The host waits, not a stream: FSDP gathers on streams of its own, and a host that ran ahead
        would allocate the next gradients while these are still held.
        """
        while path in self.queued:
            self.launch(1)
        self.launch(1)  # the next one, so that the link stays busy
        if path in self.pending:
            self.pending[path][0].synchronize()
            del self.pending[path]

    def wait(self) -> None:
        """Until all modules' are, and the state is back on the host."""
        for path in [*self.pending, *self.queued]:
            self.wait_for(path)
        for _, free in self.buffers:
            free.synchronize()


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
