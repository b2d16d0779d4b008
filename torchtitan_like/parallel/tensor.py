"""Tensor parallelism, with or without sequence parallelism, folded or not.

The plan turns each weight into a DTensor. Activations stay plain local tensors, and the collectives
sit where attention, the feed-forward layer and the output layer begin and end. Inside those a rank
has all tokens and a part of the features. Outside it has all features, and a part of the tokens
(sequence parallelism) or all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from torchtitan_like.collectives import GatherForParts, Group, ShareForParts, SumToAll, SumToShards
from torchtitan_like.config.schema import Parallelism
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.shards import local, region

# By module name. A weight is [out, in]; one that is not listed is replicated.
PLAN = {
    "tok_embeddings": Shard(0),
    "wq": Shard(0),
    "wk": Shard(0),
    "wv": Shard(0),
    "wo": Shard(1),
    "w1": Shard(0),
    "w3": Shard(0),
    "w2": Shard(1),
    "output": Shard(0),
}
SPLIT_LAYERS = ("attention", "feed_forward")


@dataclass(frozen=True)
class Border:
    """The way into and out of a layer whose features are split."""

    group: Group
    token_dim: int | None  # the dim that is split outside; None without sequence parallelism

    @staticmethod
    def of(mesh: DeviceMesh, layout: Parallelism) -> "Border":
        token_dim = 0 if layout.fold_batch_sequence else 1
        return Border(Group.of(mesh), token_dim if layout.sequence_parallel else None)

    def enter(self, x: Tensor) -> Tensor:
        if self.token_dim is None:
            return ShareForParts.apply(x, self.group)
        return GatherForParts.apply(x, self.token_dim, self.group)

    def leave(self, x: Tensor) -> Tensor:
        if self.token_dim is None:
            return SumToAll.apply(x, self.group)
        return SumToShards.apply(x, self.token_dim, self.group)


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, layout: Parallelism) -> None:
    if mesh.size() == 1:
        return
    border = Border.of(mesh, layout)
    for path, module in model.named_modules():
        *parents, name = path.split(".")
        if name in SPLIT_LAYERS:
            enter = getattr(module, "enter", border.enter)  # an FP8 layer has its own way in
            _override(module, _split_layer, enter=enter, leave=border.leave)
        held = [key for key, _ in module.named_parameters(recurse=False)]
        if not held:
            continue
        if held != ["weight"] or not (name in PLAN or isinstance(module, nn.RMSNorm)):
            raise UserError(
                f"Tensor parallelism has no plan for {path or 'the model'} ({', '.join(held)}). "
                "Add one in parallel/tensor.py, or set parallelism.tensor_parallel_degree = 1."
            )
        placements = [PLAN.get(name, Replicate())]
        module.weight = nn.Parameter(
            distribute_tensor(module.weight, mesh, placements, src_data_rank=None)
        )
        if isinstance(module, nn.RMSNorm):
            # A norm that sees only some tokens, or some heads, gets only part of its gradient.
            sees_part = layout.sequence_parallel or any(p in SPLIT_LAYERS for p in parents)
            _override(module, _norm, parts=border.group if sees_part else None)
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embed, module, border)
        elif type(module) is nn.Linear:  # the output layer and FP8 ones take their shard themselves
            _override(module, _linear)
    if model.last:
        model.norm.register_forward_hook(lambda _module, _inputs, x: border.enter(x))


def _override(module: nn.Module, forward: Callable, **attributes: Any) -> None:
    """Through its class: Dynamo compiles each block anew if a module has its own `forward`."""
    module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]
    vars(module).update(attributes)


@cache
def _subclass(plain: type[nn.Module], forward: Callable) -> type[nn.Module]:
    return type(plain.__name__, (plain,), {"forward": forward, "plain_forward": plain.forward})


def _split_layer(module: Any, x: Tensor, *rest: Any) -> Tensor:
    return module.leave(module.plain_forward(module.enter(x), *rest))


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, local(module.weight))


def _norm(module: Any, x: Tensor) -> Tensor:
    weight = local(module.weight)
    if module.parts is not None:
        # Summed at once, so a gradient is never left partial for clipping or FSDP to misread.
        weight = ShareForParts.apply(weight, module.parts)
    return F.rms_norm(x, module.normalized_shape, weight, module.eps)


def _embed(module: nn.Embedding, border: Border, ids: Tensor) -> Tensor:
    """Each rank looks up the ids in its rows, and gives zeros for the others."""
    rows = region(module.weight)[0]
    ours = (ids >= rows.start) & (ids < rows.stop)
    found = F.embedding(torch.where(ours, ids - rows.start, 0), local(module.weight))
    return border.leave(found * ours[..., None])
