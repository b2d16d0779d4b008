"""Hides a compiled block's collectives behind its matmuls, by reordering the block's graphs.

As traced, a graph waits for each collective as soon as it has started it. Here the wait is put off,
and matmuls that do not need the result run in between. In a backward those are the weights'
gradients. In a forward they are the other half's, if halves.py has cut the microbatch in two.
Under async-TP, this hides the collectives that Inductor has not fused with a matmul.

There are three steps:

1. `_order_collectives` gives the collectives one order, which all ranks share.
2. `_order_tasks` fits the matmuls between their starts and their waits, by list scheduling.
3. `_KeepOrder` stops Inductor's fusion from undoing that.
"""

import math
from collections.abc import Iterable
from itertools import pairwise, product
from typing import Any

import torch
from torch._inductor import custom_graph_pass
from torch._inductor.dependencies import WeakDep
from torch.fx import Graph, Node
from torch.utils._pytree import arg_tree_leaves

from torchtitan_like.parallel.async_tp import ReportFusion, is_fused
from torchtitan_like.parallel.passes import CachedPass

# Costs are in BF16 FLOPs. They only place the waits, so an error in them changes no result.
_FLOPS_PER_BYTE = 1700  # what an H100 computes while NVLink moves a byte, with NCCL on its SMs
_ATTENDED_KEYS = 4096  # that a query is taken to read, since the mask is not known here
_ROUTED_ROWS = 32768  # stands for a size that only the routing decides
_LINK_SLOWDOWNS = (1, 1.25, 1.5, 2, 3)  # other GPUs, small messages and networks

_COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_scatter", "exchange_")
_OWN_MATMULS = ("grouped_mm", "fp32_linear", "adapted_linear", "widened_mm")
_MATMULS = ("mm", "addmm", "bmm", "_scaled_mm", "_scaled_mm_v2", *_OWN_MATMULS)

# For each node, the tasks on which it depends with no other task in between.
Needs = dict[Node, set[Node]]


def inductor_options() -> dict[str, Any]:
    return {
        "joint_custom_post_pass": _AssertOnce(),
        "post_grad_custom_post_pass": _Reorder(),
        "_pre_fusion_custom_pass": _KeepOrder(),
    }


def _name(node: Node) -> str:
    """Name a node's op. Recomputed attention is an argument of an op that saves the RNG's state."""
    ops = (x for x in (node.target, *node.args[:2]) if isinstance(x, torch._ops.OpOverload))
    return next((op._opname for op in ops), "")


def _is_collective(node: Node) -> bool:
    return _name(node).startswith(_COLLECTIVES) or is_fused(node)


def _is_compute(node: Node) -> bool:
    """Tell whether a node takes long enough to hide a collective. Norms and the like do not."""
    return _name(node) in _MATMULS or "attention" in _name(node)


def _is_task(node: Node) -> bool:
    """Tell whether the schedule places a node. Any other goes with the task that needs it."""
    return _is_collective(node) or _is_compute(node)


def _size(sizes: Iterable[int | torch.SymInt]) -> int:
    return math.prod(size if isinstance(size, int) else _ROUTED_ROWS for size in sizes)


def _cost(node: Node) -> float:
    """Estimate the time of a collective, a matmul or attention."""
    if is_fused(node):  # nothing runs beside it, so its time changes no order
        return 0
    arguments = arg_tree_leaves(*node.args, **node.kwargs)
    values = (x.meta.get("val") for x in arguments if isinstance(x, Node))
    operands, result = [x for x in values if isinstance(x, torch.Tensor)], node.meta["val"]
    if _is_collective(node):
        if not isinstance(result, torch.Tensor):  # the experts' exchange waits by itself
            return 0
        values_moved = max(_size(operands[0].shape), _size(result.shape))
        return _FLOPS_PER_BYTE * result.itemsize * values_moved
    if _name(node) in _MATMULS:
        operand = operands[1 if _name(node) == "addmm" else 0]
        speedup = 2 if operand.itemsize == 1 else 1
        return 2 * _size(operand.shape) * _size(result.shape[-1:]) / speedup
    matmuls = 5 if "backward" in _name(node) else 2
    queries = next((x for x in operands if x.dim() > 2), operands[0])
    return matmuls * _size(queries.shape) * _ATTENDED_KEYS


def _order_collectives(nodes: list[Node]) -> list[Node]:
    """Sort the collectives by the phase of compute that first needs each. Two halves alternate.

    A phase is the matmuls between two collectives. The order follows from the dependencies alone,
    and never from a cost: context-parallel ranks have graphs of unequal costs, and must agree.
    """
    # The phase of a node, and the first phase of compute that can follow it.
    phase: dict[Node, int] = {}
    next_phase: dict[Node, int] = {}
    for node in nodes:
        before = next_phase if _is_compute(node) else phase
        phase[node] = max((before[source] for source in node.all_input_nodes), default=0)
        inherited = (next_phase[source] for source in node.all_input_nodes)
        next_phase[node] = max([phase[node] + _is_collective(node), *inherited])

    needed_in: dict[Node, float] = {}
    for node in reversed(nodes):
        by_users = min((needed_in[user] for user in node.users), default=math.inf)
        needed_in[node] = phase[node] if _is_compute(node) else by_users
    # A fused op goes first, since the phase's matmuls can then hide the other collectives.
    return sorted(filter(_is_collective, nodes), key=lambda x: (needed_in[x], not is_fused(x)))


class _Timeline:
    """Simulates one stream that computes and one that communicates."""

    def __init__(self, needs: Needs, link_slowdown: float) -> None:
        self.needs, self.link_slowdown = needs, link_slowdown
        self.ends_at: dict[Node, float] = {}  # of each task so far, in the order of their starts
        self.now = self.link_is_free_at = 0.0

    def earliest_start(self, task: Node) -> float:
        inputs = (self.ends_at.get(each, math.inf) for each in self.needs[task])
        return max(self.now, self.link_is_free_at if is_fused(task) else 0, *inputs)

    def run(self, task: Node) -> None:
        self.now = self.earliest_start(task)
        if _is_collective(task):
            start = max(self.link_is_free_at, self.now)
            self.ends_at[task] = self.link_is_free_at = start + self.link_slowdown * _cost(task)
        else:
            self.ends_at[task] = self.now = self.now + _cost(task)


def _list_schedule(by_urgency: list[Node], timeline: _Timeline) -> list[Node]:
    """Run the most urgent task that can start now, or else the one that can start soonest."""
    remaining = by_urgency.copy()
    while remaining:
        next_collective = next(filter(_is_collective, remaining), None)
        candidates = (task for task in remaining if task is next_collective or _is_compute(task))
        task = min(candidates, key=timeline.earliest_start)
        timeline.run(task)
        remaining.remove(task)
    return list(timeline.ends_at)


def _order_tasks(nodes: list[Node]) -> list[Node]:
    """Order the collectives' starts, the matmuls and attention.

    An order that is made for the assumed link alone leaves its spare matmuls for the end, where
    they hide nothing. So this makes one for each of several links, and takes the best over all.
    """
    needs: Needs = {}
    for node in nodes:
        sources = (
            {source} if _is_task(source) else needs[source] for source in node.all_input_nodes
        )
        needs[node] = set().union(*sources)
    in_turn = [*_order_collectives(nodes), *filter(_is_compute, nodes)]
    by_urgency = list(filter(_is_task, _after_their_inputs(in_turn, nodes)))

    def summed_time(tasks: list[Node]) -> float:
        timelines = [_Timeline(needs, slowdown) for slowdown in _LINK_SLOWDOWNS]
        for timeline, task in product(timelines, tasks):
            timeline.run(task)
        # The further a link is from the assumed one, the less it counts.
        return sum(max(x.now, x.link_is_free_at) / x.link_slowdown**2 for x in timelines)

    orders = (_list_schedule(by_urgency, _Timeline(needs, each)) for each in _LINK_SLOWDOWNS)
    return min(orders, key=summed_time)


def _after_their_inputs(targets: list[Node], nodes: list[Node]) -> list[Node]:
    """List the targets in turn, each after those of its ancestors that are not listed yet."""
    position = {node: index for index, node in enumerate(nodes)}
    listed: dict[Node, None] = {}
    for target in targets:
        found, waiting = set(), [target]
        while waiting:
            if (node := waiting.pop()) not in found and node not in listed:
                found.add(node)
                waiting += node.all_input_nodes
        listed |= dict.fromkeys(sorted(found, key=position.__getitem__))
    return list(listed)


def reorder(graph: Graph) -> None:
    """Sort the graph's nodes. A wait comes just before the first task that reads its result."""
    nodes = list(graph.nodes)
    inputs = [node for node in nodes if node.op == "placeholder"]
    in_order = _after_their_inputs([*inputs, *_order_tasks(nodes), *nodes], nodes)
    for node, following in pairwise(in_order):
        node.append(following)


class _AssertOnce(CachedPass):
    """Leaves the assertions about expert_once.py's sizes out of a block's recomputation.

    torch 2.11 would pass their conditions to the backward, and then fail on such an input.
    """

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            if _name(node) == "_assert_scalar":
                node.meta.pop("recompute", None)


class _Reorder(CachedPass):
    def __call__(self, graph: Graph) -> None:
        if torch._inductor.config._micro_pipeline_tp:
            ReportFusion()(graph)
        reorder(graph)


# torch 2.11 has one base class for passes over either kind of node.
_SchedulerPass: Any = getattr(
    custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass
)


class _KeepOrder(CachedPass, _SchedulerPass):
    """Makes each matmul, collective and wait depend on the one before it.

    Inductor otherwise fuses the two halves' kernels that read one weight, and so makes the first
    half wait for the second one's collective. It also sorts the kernels again to save memory.
    """

    def __call__(self, nodes: Any) -> Any:
        calls = [node for node in nodes if node.is_extern() or node.is_template()]
        for call, following in pairwise(calls):
            for buffer in call.get_buffer_names():
                following.add_fake_dep(WeakDep(buffer, following.get_name(), is_fake=True))
        if calls:
            calls[0].scheduler.compute_ancestors()  # by which fusion knows what it must not join
        return nodes
