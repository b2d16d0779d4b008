"""Starts a process group of which only this rank exists, and answers its collectives."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from torchtitan_like.emulation import values
from torchtitan_like.emulation.calls import Call, intercepting
from torchtitan_like.emulation.links import Links, Span
from torchtitan_like.emulation.peer_memory import emulated_peer_memory
from torchtitan_like.emulation.preset_files import preset_for, read_links
from torchtitan_like.emulation.timeline import LinkTimes
from torchtitan_like.emulation.work import Work
from torchtitan_like.errors import UserError

if TYPE_CHECKING:
    from torchtitan_like.emulation.device import Device

_running: "Emulator | None" = None


class Emulator:
    """Gives each collective its values and, on a GPU, its time. With no `links` they are free."""

    def __init__(self, links: Links | None, even_routing: bool) -> None:
        self.links, self.even_routing = links, even_routing
        self.axis_of: Callable[[Call], str] = described_axis  # a trainer may know better names
        # For a trainer that gathers in place into whole weights, as Megatron's optimizer does. The
        # other ranks' parts then keep their values, where copies of our shard would wreck them.
        self.keeps_gathered = False
        self.device: Device | None = None
        self.hooks = ExitStack()
        self._spans: dict[tuple[dist.ProcessGroup, int | None], Span | None] = {}
        self._modelled: dict[str, float] = defaultdict(float)

        self.hooks.enter_context(intercepting(self._answer))
        if torch.cuda.is_available():
            self.hooks.enter_context(emulated_peer_memory(links))
        if torch.cuda.is_available() and links:
            from torchtitan_like.emulation import device  # which needs Triton

            self.device = device.Device()
            self.hooks.enter_context(self.device.watching_waits())

    def take_times(self) -> LinkTimes:
        """Sum the link time since the last call. A CPU has only the model's, and none exposed."""
        if self.device:
            return self.device.take_times()
        modelled, self._modelled = self._modelled, defaultdict(float)
        return LinkTimes(dict(modelled), {})

    def _answer(self, call: Call) -> Work | None:
        tensors, span = call.outputs or call.inputs, self._span(call)
        if span is None or not tensors or tensors[0].is_meta:
            return None
        copies, afterwards = values.copies_of(call), None
        if self.keeps_gathered and call.op == "all_gather":
            copies = [_onto_itself(copy) if values.shares_memory(copy) else copy for copy in copies]
        if self.even_routing and values.exchanges_counts(call):
            afterwards = partial(values.spread_evenly, call.outputs[0])

        if self.links and span.ranks > 1:
            cost, axis = self.links.cost(call.op, call.size, span), self.axis_of(call)
            if self.device and tensors[0].is_cuda:
                if not torch.autograd._profiler_enabled():
                    return self.device.run(call, copies, cost, axis, afterwards)
                with torch.profiler.record_function(f"emulated {call.op} on {axis}"):
                    return self.device.run(call, copies, cost, axis, afterwards)
            self._modelled[axis] += cost.seconds
        for copy in copies:
            values.carry_out(copy)
        if afterwards:
            afterwards()
        return Work(call.outputs) if call.is_async and call.peer is None else Work()

    def _span(self, call: Call) -> Span | None:
        """Place the call's ranks on the cluster. A real group, of a later job, has no place."""
        key = call.group, call.peer
        if key not in self._spans:
            self._spans[key] = None
            if dist.get_backend(call.group) == "fake":
                ranks, own = dist.get_process_group_ranks(call.group), dist.get_rank()
                ranks = ranks if call.peer is None else [own, ranks[call.peer]]
                self._spans[key] = Span.of(ranks, own, self.links.node.gpus if self.links else 1)
        return self._spans[key]


def start(rank: int, size: int, links: Links | None, even_routing: bool = True) -> Emulator:
    """Make this process `rank` of `size`, on the current GPU if there is one."""
    global _running
    if size < 1:
        raise UserError(f"The job has {size} ranks. Give a number from 1.")
    if not 0 <= rank < size:
        raise UserError(f"RANK is {rank}, but the job has ranks 0 to {size - 1}. Change RANK.")
    if _running:
        _running.hooks.close()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    _running = Emulator(links, even_routing)
    return _running


def running() -> Emulator | None:
    """Return the emulator of this process's group, if that group is emulated."""
    return _running if dist.is_initialized() and dist.get_backend() == "fake" else None


def find_links(name: str | None, key: str = "comm.links") -> Links:
    """Read the preset or the file of that name. With no name, take the preset of this GPU."""
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else ""
    return read_links(name or preset_for(gpu_name), key)


def _onto_itself(copy: values.Copy) -> values.Copy:
    assert copy.target is not None
    return values.Copy(copy.target, copy.target)


def described_axis(call: Call) -> str:
    """Name a group as its maker did: "mesh_tp" by a DeviceMesh, or Megatron's "..._GROUP"."""
    name = call.group.group_desc.lower().removeprefix("mesh_").removesuffix("_group")
    return {"default_pg": "world", "undefined": "other"}.get(name, name)
