"""A compiler pass that writes SwiGLU's two gradients side by side, for one joined matmul to read.

Inductor would compute their concatenation element by element, and so read SwiGLU's inputs once for
each half. Here one kernel reads them once, and stores each half in its place.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchtitan_like.parallel.passes import CachedPass

aten = torch.ops.aten
_ELEMENTWISE = (aten.mul.Tensor, torch.ops.prims.convert_element_type.default)
_VIEWS = (aten.view.default, aten.reshape.default, aten.permute.default)


@torch.library.custom_op("torchtitan_like::cat_in_place", mutates_args=())
def _cat(parts: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(parts, dim)


_cat.register_fake(lambda parts, dim=0: torch.cat(parts, dim))


class CatInPlace(CachedPass):
    def __call__(self, graph: Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=aten.cat.default):
            parts: Any = node.args[0]
            dtypes = {part.meta["val"].dtype for part in parts}
            is_elementwise = all(part.target in _ELEMENTWISE for part in parts)
            if is_elementwise and len(dtypes) == 1 and _feeds_only_matmuls(node):
                replacement = _lowered_op()
                with graph.inserting_before(node):
                    in_place = graph.call_function(replacement, node.args, node.kwargs)
                node.replace_all_uses_with(in_place, propagate_meta=True)
                graph.erase_node(node)


def _feeds_only_matmuls(node: Node) -> bool:
    return all(
        _feeds_only_matmuls(user) if user.target in _VIEWS else user.target is aten.mm.default
        for user in node.users
    )


@cache
def _lowered_op() -> Any:
    from torch._inductor import ir, lowering  # which take seconds to import

    op = torch.ops.torchtitan_like.cat_in_place.default

    @lowering.register_lowering(op, type_promotion_kind=None)
    def _(parts: list[Any], dim: int = 0) -> Any:
        return ir.TensorBox(ir.ConcatKernel.create(parts, dim % len(parts[0].get_size())))

    return op
