"""torch.compile, block by block, and the async tensor parallelism that it makes possible."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch._functorch import config as functorch_config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed import _symmetric_memory

from torchtitan_like.cluster.shards import local
from torchtitan_like.cluster.world import World
from torchtitan_like.config.schema import Compile, Parallelism
from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.parallel import native_blocks, send_rows

# Start each collective as early as it can, and wait for it only where its result is needed.
_OVERLAP = {
    "reorder_for_compute_comm_overlap": True,
    "reorder_for_compute_comm_overlap_passes": ["raise_comms", "sink_waits"],
}


def apply_compile(model: Llama, world: World, settings: Compile, layout: Parallelism) -> None:
    """Compile each block. Those that are alike share one compilation."""
    if settings.enable and world.device.type == "cuda":
        fence_reloads()
    if not settings.covers("model"):
        return
    if layout.expert_parallel_degree > 1 and settings.backend == "inductor":
        send_rows.declare_to_inductor()
    shared = _overlap_options(world, layout)
    for block in native_blocks(model).values():
        own = shared | getattr(block, "inductor_options", {})
        options: Any = own if own and settings.backend == "inductor" else None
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


def _overlap_options(world: World, layout: Parallelism) -> dict[str, Any]:
    if layout.overlap != "none":
        from torchtitan_like.parallel.overlap import inductor_options

        return inductor_options()
    options = _async_tensor_parallel(world) if layout.enable_async_tensor_parallel else {}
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


def _async_tensor_parallel(world: World) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Marked deprecated, but without it the pass fuses nothing (torch 2.11 to 2.14).
        _symmetric_memory.enable_symm_mem_for_group(world.tp.get_group().group_name)
    return _INDUCTOR


class _ReportFusion(CustomGraphPass):
    """Logs how many collectives were fused, since Inductor skips the others silently."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        ops = [str(node.target) for node in graph.nodes if node.op == "call_function"]
        moves = [op for op in ops if "all_gather" in op or "reduce_scatter" in op]
        fused = sum(op.startswith("symm_mem.fused") for op in moves)
        say = log.info if fused else log.warning
        say(f"async-TP fused {fused} of {len(moves)} collectives in one of a block's graphs")

    def uuid(self) -> str:
        return "report-fusion"  # with none, Inductor caches no graph. A hit is not reported again.


_INDUCTOR = {"_micro_pipeline_tp": True, "post_grad_custom_post_pass": _ReportFusion()}
