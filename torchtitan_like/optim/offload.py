"""Optimizer state that lives in host memory, and streams through the device for its update.

The update itself is the one that resident state gets. Three streams form a pipeline over chunks:
one brings a chunk in, one updates it, and one takes it back. The next forward starts meanwhile, and
each of its modules waits only for its own weights.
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
    def __init__(self, device: torch.device) -> None:
        self.device, self.api = device, torch.get_device_module(device)
        self.inward, self.updating, self.outward = (self.api.Stream() for _ in range(3))
        self.buffers: list[tuple[Tensor, Any]] = []  # each with the event that says it is free
        # By name: the event after a weight's update, and what that update still reads.
        self.pending: dict[str, tuple[Any, Any]] = {}

    def start(self, update: Callable, work: dict[str, tuple[Tensor, list, list]]) -> None:
        """Queue `update(grad, *state, *copies)` for each name's (grad, host state, copies).

        All tensors are flat. This returns at once.
        """
        self.wait()
        if not self.buffers:
            count = len(next(iter(work.values()))[1])
            size = min(OFFLOAD_CHUNK_VALUES, max(len(grad) for grad, _, _ in work.values()))
            self.buffers = [
                (torch.empty(count, size, device=self.device), self.api.Event())
                for _ in range(OFFLOAD_BUFFERS)
            ]
        self.inward.wait_stream(self.api.current_stream())
        slots, size = cycle(self.buffers), self.buffers[0][0].shape[1]
        for name, (grad, state, copies) in work.items():
            for start in range(0, len(grad), size):
                chunk, (buffer, free) = slice(start, start + size), next(slots)
                on_host = [tensor[chunk] for tensor in state]
                on_device = [row[: len(on_host[0])] for row in buffer]
                with self.api.stream(self.inward):
                    free.wait(self.inward)
                    _copy(on_device, on_host)
                self.updating.wait_stream(self.inward)
                with self.api.stream(self.updating):
                    update(grad[chunk], *on_device, *(copy[chunk] for copy in copies))
                self.outward.wait_stream(self.updating)
                with self.api.stream(self.outward):
                    _copy(on_host, on_device)
                    free.record(self.outward)
            done = self.api.Event()
            done.record(self.updating)
            self.pending[name] = (done, (grad, update))

    def wait_for(self, names: list[str], *_hook_arguments: Any) -> None:
        """Until the model's copies of these weights are new.

        The host waits, not a stream: FSDP gathers on streams of its own, and a host that ran ahead
        would allocate the next gradients while these are still held.
        """
        for name in names:
            if name in self.pending:
                self.pending[name][0].synchronize()
                del self.pending[name]

    def wait(self) -> None:
        """Until all of the state is back on the host, too."""
        for _, free in self.buffers:
            free.synchronize()
        self.pending.clear()


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
