"""Names the axis of the mesh that a collective runs on, for counts and for emulated link times."""

import inspect
from collections.abc import Callable

import torch.distributed as dist

from torchtitan_like.cluster.world import World
from torchtitan_like.emulation.calls import Call
from torchtitan_like.emulation.emulator import described_axis

_FSDP_OPS = ("_allgather_base_", "_reduce_scatter_base_")


class Axes:
    """Make it after the model is built, so that the experts' groups exist."""

    def __init__(self, world: World) -> None:
        self._by_group = {
            dist.group.WORLD: "other",
            world.stage.get_group(): "other",
            world.fsdp.get_group("fsdp"): "fsdp",
            world.fsdp.get_group("dp_replicate"): "replicate",
            world.tp.get_group(): "tp",
            world.cp.get_group(): "cp",
            world.pp.get_group(): "pp",
        }
        self._sharding = {world.fsdp.get_group("fsdp"): "fsdp"}
        self._experts = set()
        for mesh in world.expert_meshes:
            self._by_group.setdefault(mesh.get_group("dp_replicate"), "replicate")
            self._sharding.setdefault(mesh.get_group("fsdp"), "expert_fsdp")
            self._experts.add(mesh.get_group("ep"))

    def of(self, call: Call) -> str:
        """Tell axes apart by their calls too, since all that span the world share one group."""
        if call.op == "all_reduce" and call.group is dist.group.WORLD and _is_inside(World.sum):
            return "other"
        if call.op == "all_to_all" and _is_inside(inspect.unwrap(dist.all_to_all_single)):
            return "optimizer"  # Muon's exchanges. The model's use the functional op.
        if call.op == "all_to_all" and call.group in self._experts:
            return "ep"
        if call.name in _FSDP_OPS and call.group in self._sharding:
            return self._sharding[call.group]
        axis = self._by_group.get(call.group)
        moves_gates = call.op in ("all_gather", "reduce_scatter") and axis not in ("tp", "cp")
        if moves_gates and call.group in self._experts:
            return "ep"
        return axis or described_axis(call)


def _is_inside(function: Callable) -> bool:
    """Tell whether the collective was called from that function."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return frame is not None
