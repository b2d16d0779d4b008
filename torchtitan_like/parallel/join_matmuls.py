"""A compiler pass that runs small linear layers with one input as one matmul.

The gradient of a small matrix has too few tiles to fill a GPU, and each matmul reads the input
again. So a narrow block gains from joining wq, wk and wv, and w1 and w3, and so do LoRA's adapters.
A wide block's matrices stay apart: at a width of 4,096, joining them costs 1%.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from torchtitan_like.parallel.passes import CachedPass

_LARGEST = 2**21  # values of a matrix that is joined
_TAKE_ANY_STRIDES = (F.silu, operator.mul)  # so SwiGLU reads the joined result where it is
# Dynamo's ops for reading and assigning `.data`, whose changes no version counter records.
_DATA_OPS = ("_get_data_attr", "set_")


class JoinMatmuls(CachedPass):
    """Inductor has such a pass too, but that one joins matrices of any size."""

    def __call__(self, graph: Graph) -> None:
        if any(getattr(node.target, "__name__", None) in _DATA_OPS for node in graph.nodes):
            return
        alike: dict[tuple, list[Node]] = defaultdict(list)
        for node in filter(_is_small_linear, graph.nodes):
            x, weight = node.args[:2]
            # The result tells whether a fork made the call under no_grad or autocast.
            result = _value(node)
            alike[x, _value(weight).requires_grad, result.requires_grad, result.dtype].append(node)
        for linears in alike.values():
            if len(linears) > 1:
                _join(graph, linears)


def _value(node: Any) -> torch.Tensor:
    return node.meta["example_value"]


def _is_small_linear(node: Any) -> bool:
    """Find a linear layer with no bias, whose weight is an input of the graph."""
    if node.target is not F.linear or node.kwargs or any(node.args[2:]):
        return False
    x, weight = map(_value, node.args[:2])
    if x._version or weight._version:  # changed in place, so two calls may read different values
        return False
    if _value(node)._version:  # autograd forbids changing a part of a split in place
        return False
    return node.args[1].op == "placeholder" and weight.dim() == 2 and weight.numel() <= _LARGEST


def _join(graph: Graph, linears: list[Node]) -> None:
    x, weights = linears[0].args[0], [linear.args[1] for linear in linears]
    with graph.inserting_before(linears[0]):
        whole = graph.call_function(F.linear, (x, graph.call_function(torch.cat, (weights,))))
        sizes = [len(_value(weight)) for weight in weights]
        parts = graph.call_method("split", (whole, sizes, -1))
        for place, linear in enumerate(linears):
            part = graph.call_function(operator.getitem, (parts, place))
            if any(user.target not in _TAKE_ANY_STRIDES for user in linear.users):
                part = graph.call_method("contiguous", (part,))
            linear.replace_all_uses_with(part)
    for linear in linears:
        graph.erase_node(linear)
