"""Emulates the peers' memory that async-TP reads, so that torch's own fused ops run unchanged.

Those ops fetch each peer's chunk with a copy engine, beside the matmul of another chunk. A kernel
could not stand in for that, since it would take an SM from the matmul. So each fetch is a local
copy, after a copy from pinned memory whose size makes the two last as long as the link would.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _symmetric_memory

from torchtitan_like.emulation.links import MIB, Links
from torchtitan_like.errors import UserError

_DELAY_BYTES = 64 * MIB

Delay = list[tuple[Tensor, Tensor]]  # copies from the host, as (target, source)


@contextmanager
def emulated_peer_memory(links: Links | None) -> Iterator[None]:
    engine = _CopyEngine(links.node.bandwidth) if links else None
    workspaces: dict[str, _Workspace] = {}

    def workspace(group_name: str, min_size: int) -> _Workspace:
        if group_name not in workspaces or workspaces[group_name].size < min_size:
            group = dist.distributed_c10d._resolve_process_group(group_name)  # type: ignore[arg-type]
            if links and group.size() > links.node.gpus:
                raise UserError(
                    f"Async-TP needs its {group.size()} ranks in one node, and a node of the links "
                    f"{links.name} has {links.node.gpus} GPUs. Turn it off, or lower the degree."
                )
            workspaces[group_name] = _Workspace(group, min_size, engine)
        return workspaces[group_name]

    with (
        patch.object(_symmetric_memory, "get_symm_mem_workspace", workspace),
        # For small inputs torch would write to all peers through the switch, which is not emulated.
        patch.object(_symmetric_memory, "_should_use_multimem_all_gather_matmul", lambda *_: False),
    ):
        yield


class _CopyEngine:
    def __init__(self, bandwidth: float) -> None:
        self.bandwidth = bandwidth
        self._delays: dict[int, Delay] = {}  # by the size of a fetch

    @cached_property
    def _buffers(self) -> tuple[Tensor, Tensor]:
        on_host = torch.empty(_DELAY_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
        return on_host, torch.empty_like(on_host, device="cuda")

    def fetch(self, target: Tensor, source: Tensor) -> Tensor:
        if source.nbytes not in self._delays:
            self._delays[source.nbytes] = self._find_delay(target, source)
        return self._copy(target, source, self._delays[source.nbytes])

    def _copy(self, target: Tensor, source: Tensor, delay: Delay) -> Tensor:
        for on_gpu, on_host in delay:
            on_gpu.copy_(on_host, non_blocking=True)
        return target.copy_(source)

    def _delay_of(self, size: int) -> Delay:
        on_host, on_gpu = self._buffers
        return [(on_gpu[:left], on_host[:left]) for left in range(size, 0, -_DELAY_BYTES)]

    def _find_delay(self, target: Tensor, source: Tensor) -> Delay:
        """Time this very fetch, since the host link's speed depends on the size of a copy."""
        local = _seconds(partial(self._copy, target, source, []))
        missing, size = source.nbytes / self.bandwidth - local, source.nbytes // 8
        if missing <= 0:
            return []
        for _ in range(3):
            added = _seconds(partial(self._copy, target, source, self._delay_of(size))) - local
            # No host link is faster than the peer's, which bounds what a noisy timing can do.
            size = min(round(size * missing / max(added, 1e-6)), source.nbytes)
        return self._delay_of(size)


def _seconds(copy: Callable[[], Any], count: int = 5) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000)  # cycles in which the host gets ahead, so that it is not timed
    copy()
    start.record()
    for _ in range(count):
        copy()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / count


class _Workspace:
    """The part of torch's _SymmetricMemory that the fused ops use. Each peer's buffer is ours."""

    def __init__(self, group: dist.ProcessGroup, size: int, engine: _CopyEngine | None) -> None:
        self.rank, self.world_size = group.rank(), group.size()
        self.size, self._engine = size, engine
        self._bytes = torch.zeros(size, dtype=torch.uint8, device="cuda")
        # The fused ops ask for a buffer at every chunk, and the host often limits their speed.
        self.get_buffer = cache(self._buffer)

    def barrier(self, channel: int = 0) -> None:
        torch.cuda._sleep(4000)  # cycles: a real one is a small kernel of about two microseconds

    def _buffer(
        self, rank: int, sizes: torch.Size, dtype: torch.dtype, storage_offset: int = 0
    ) -> Tensor:
        start, count = storage_offset * dtype.itemsize, math.prod(sizes) * dtype.itemsize
        own = self._bytes[start : start + count].view(dtype).view(sizes)
        if rank == self.rank or self._engine is None:
            return own
        remote = own.as_subclass(_PeerBuffer)
        remote.engine = self._engine
        return remote


class _PeerBuffer(Tensor):
    """A copy out of it takes the link's time."""

    engine: _CopyEngine

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is Tensor.copy_:
                return args[1].engine.fetch(*args)
            return func(*args, **(kwargs or {}))
