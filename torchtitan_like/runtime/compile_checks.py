"""Refuses the settings of `[compile]` that this torch or this machine cannot run."""

import os

import torch

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.schema import Compile, Parallelism
from torchtitan_like.errors import UserError


def check_compile(world: World, settings: Compile, layout: Parallelism) -> None:
    """Refuse what `config.rules` cannot judge without torch and the machine."""
    if settings.enable and settings.backend not in torch.compiler.list_backends(exclude_tags=()):
        raise UserError(
            f"compile.backend is {settings.backend!r}, which torch.compile does not have. "
            'Use "inductor", or "aot_eager" to debug.'
        )
    if layout.enable_async_tensor_parallel and not has_peer_memory(world):
        raise UserError(
            "parallelism.enable_async_tensor_parallel needs each tensor-parallel group to be real "
            "GPUs of one node, which read each other's memory. Turn it off here."
        )


def has_peer_memory(world: World) -> bool:
    ranks_on_node = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    if world.device.type != "cuda" or ranks_on_node % world.tp.size():
        return False
    own, degree = world.device.index, world.tp.size()
    group = (gpu for gpu in range(torch.cuda.device_count()) if gpu // degree == own // degree)
    return world.fake or all(torch.cuda.can_device_access_peer(own, x) for x in group if x != own)


def check_cuda_graphs(config: Config, world: World) -> None:
    if config.compile.cuda_graphs is True and world.device.type != "cuda":
        raise UserError(
            'compile.cuda_graphs needs a CUDA GPU. Set it to "auto", which leaves it off here.'
        )
