"""Async tensor parallelism: Inductor fuses a collective with its matmul, chunk by chunk.

The fused ops read each peer's chunk with a copy engine, while the SMs multiply another chunk.
"""

import warnings
from typing import Any

from torch.distributed import _symmetric_memory
from torch.distributed.device_mesh import DeviceMesh
from torch.fx import Graph, Node

from torchtitan_like.log import log
from torchtitan_like.parallel.passes import CachedPass


def inductor_options(tp: DeviceMesh) -> dict[str, Any]:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Marked deprecated, but without it the pass fuses nothing (torch 2.11 to 2.14).
        _symmetric_memory.enable_symm_mem_for_group(tp.get_group().group_name)
    return {"_micro_pipeline_tp": True, "post_grad_custom_post_pass": ReportFusion()}


def is_fused(node: Node) -> bool:
    return str(node.target).startswith("symm_mem.fused")


class ReportFusion(CachedPass):
    """Logs how many collectives were fused, since Inductor skips the others silently.

    A graph that comes from the cache is not reported again.
    """

    def __call__(self, graph: Graph) -> None:
        ops = [str(node.target) for node in graph.nodes if node.op == "call_function"]
        moves = [op for op in ops if "all_gather" in op or "reduce_scatter" in op]
        fused = sum(map(is_fused, graph.nodes))
        say = log.info if fused else log.warning
        say(f"async-TP fused {fused} of {len(moves)} collectives in one of a block's graphs")
