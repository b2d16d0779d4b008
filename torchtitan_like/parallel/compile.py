"""torch.compile, block by block, with the passes that the layout asks for."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch._functorch import config as functorch_config

from torchtitan_like.cluster.shards import local
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.model import Llama
from torchtitan_like.parallel import async_tp, expert_once, native_blocks, send_rows
from torchtitan_like.parallel.cat_in_place import CatInPlace
from torchtitan_like.parallel.join_matmuls import JoinMatmuls

# Start each collective as early as it can, and wait for it only where its result is needed.
_OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


def apply_compile(model: Llama, world: World, config: Config) -> None:
    """Compile each block. Those that are alike share one compilation."""
    settings, layout = config.compile, config.parallelism
    if settings.enable and world.device.type == "cuda":
        fence_reloads()
    if not settings.covers("model"):
        return
    if layout.expert_parallel_degree > 1 and settings.backend == "inductor":
        send_rows.declare_to_inductor()
    shared = _overlap_options(world, config)
    if world.cp.size() == 1:  # otherwise the queries' matmul has to hide the keys' gather
        shared["pre_grad_custom_pass"] = JoinMatmuls()
        shared["post_grad_custom_pre_pass"] = CatInPlace()
    for block in native_blocks(model).values():
        own = shared | getattr(block, "inductor_options", {})
        options: Any = own if settings.backend == "inductor" else None
        forward = torch.compile(
            block.forward, backend=settings.backend, options=options, fullgraph=True, dynamic=False
        )
        if any(is_adapter(name) for name, _ in block.named_parameters()):
            forward = partial(_recomputing_inputs, forward)
        split = world.tp.size() * layout.expert_parallel_degree > 1
        block.forward = partial(_on_shards, block, forward) if split else forward


def _recomputing_inputs(forward: Callable, *inputs: Any) -> Any:
    """Let the compiler make a matmul's input again in the backward, if elementwise ops give it.

    Beside a frozen matrix only the adapter's small gradient reads that input. Those of the norms
    and of SwiGLU are a third of what a block keeps.
    """
    with functorch_config.patch(ban_recompute_materialized_backward=False):
        return forward(*inputs)


def _overlap_options(world: World, config: Config) -> dict[str, Any]:
    options = {}
    if config.parallelism.enable_async_tensor_parallel:
        options = async_tp.inductor_options(world.tp)
    if config.overlap != "none":
        from torchtitan_like.parallel import overlap  # which imports much of Inductor

        if config.parallelism.expert_parallel_degree > 1:
            options |= expert_once.INDUCTOR_OPTIONS
        return options | overlap.inductor_options()
    return options | _OVERLAP if world.cp.size() > 1 else options


@cache
def fence_reloads() -> None:
    """Make Inductor's kernels wait before they read back what their own earlier loop has stored.

    In torch 2.11 to 2.13 another warp may not have written it yet (pytorch/pytorch#190517). A
    narrow model's norm behind the experts then gets stale memory into its gradient.
    """
    from torch._inductor.codegen.triton import TritonKernel

    load = TritonKernel.load

    def fenced(kernel: Any, name: str, index: Any) -> Any:
        if name in kernel.cse.invalidated_stores:
            kernel.body.writeline("tl.debug_barrier()")  # before the loop that is being written
        return load(kernel, name, index)

    TritonKernel.load = fenced  # type: ignore[assignment]


def _on_shards(block: nn.Module, forward: Callable, *inputs: Any) -> Any:
    """Run `forward` with plain shards in place of the DTensor weights.

    With a DTensor inside a recomputed graph, torch 2.13 fails on saving its mesh.
    """
    slots = [(m._parameters, name) for m in block.modules() for name in m._parameters]
    held = [(table, name, weight) for table, name in slots if (weight := table[name]) is not None]
    for table, name, weight in held:
        table[name] = local(weight)  # type: ignore[assignment]
    try:
        return forward(*inputs)
    finally:
        for table, name, weight in held:
            table[name] = weight
