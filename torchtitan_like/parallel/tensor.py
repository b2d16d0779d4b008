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

from torchtitan_like.cluster.collectives import (
    AllGatherToRegion,
    CopyToRegion,
    Group,
    ReduceFromRegion,
    ReduceScatterFromRegion,
)
from torchtitan_like.cluster.shards import local, region
from torchtitan_like.config.schema import Parallelism
from torchtitan_like.config.weights import BLOCK, ENDS, OPTIONAL, SPARSE
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.model.matmuls import fp32_linear
from torchtitan_like.model.moe import Router, Stacked
from torchtitan_like.parallel import computes_as

_ROWS = (*BLOCK, *OPTIONAL, *SPARSE, *ENDS)
# By module name. A weight is [out, in]; one that is not listed is replicated.
PLAN = {
    spec.module.rpartition(".")[2]: Shard(spec.tp_dim)
    for spec in _ROWS
    if spec.tp_dim is not None and spec.kind != "bias"
}
REPLICATED = {spec.module.rpartition(".")[2] for spec in _ROWS} - PLAN.keys()
SPLIT_LAYERS = ("attention", "feed_forward", "shared_experts")


@dataclass(frozen=True)
class TpRegion:
    """Enters and leaves a tensor-parallel region: a layer whose features are split."""

    group: Group
    token_dim: int | None  # the dim that is split outside; None without sequence parallelism

    @staticmethod
    def of(mesh: DeviceMesh, layout: Parallelism) -> "TpRegion":
        token_dim = 0 if layout.fold_batch_sequence else 1
        return TpRegion(Group.of(mesh), token_dim if layout.sequence_parallel else None)

    def enter(self, x: Tensor) -> Tensor:
        if self.token_dim is None:
            return CopyToRegion.apply(x, self.group)
        return AllGatherToRegion.apply(x, self.token_dim, self.group)

    def leave(self, x: Tensor) -> Tensor:
        if self.token_dim is None:
            return ReduceFromRegion.apply(x, self.group)
        return ReduceScatterFromRegion.apply(x, self.token_dim, self.group)


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, layout: Parallelism) -> None:
    if mesh.size() == 1:
        return
    tp = TpRegion.of(mesh, layout)
    for path, module in model.named_modules():
        *parents, name = path.split(".")
        if name in SPLIT_LAYERS:
            enter = getattr(module, "enter", tp.enter)  # an FP8 layer has its own way in
            override(module, _split_layer, enter=enter, leave=tp.leave)
        held = [key for key, _ in module.named_parameters(recurse=False)]
        if not held or isinstance(module, Stacked):  # experts have their own mesh
            continue
        known = {"weight", "bias"} if isinstance(module, nn.Linear) else {"weight"}
        is_listed = name in PLAN or (name in REPLICATED and isinstance(module, nn.Linear))
        # Each of these gets a forward from here, which would silently replace a fork's own.
        kinds = (kind for kind in (nn.RMSNorm, nn.Embedding, Router) if isinstance(module, kind))
        is_stock = all(computes_as(module, kind) for kind in kinds)
        if set(held) - known or not is_stock or not (is_listed or isinstance(module, nn.RMSNorm)):
            raise UserError(
                f"Tensor parallelism has no plan for {path or 'the model'} ({', '.join(held)}). "
                "Keep the weight in an nn.Linear with a row in config/weights.py, whose tp_dim may "
                "be None, and leave the forward of a norm, an embedding or a router as it is "
                "(docs/forking.md). Or set parallelism.tensor_parallel_degree = 1."
            )
        splits_inputs = PLAN.get(name) == Shard(1)
        for key in held:
            whole = name not in PLAN or (key == "bias" and splits_inputs)
            placements = [Replicate() if whole else PLAN[name]]
            shard = distribute_tensor(getattr(module, key), mesh, placements, src_data_rank=None)
            setattr(module, key, nn.Parameter(shard))
        if splits_inputs:
            vars(module)["summed_over"] = tp.group
        if name not in PLAN and (layout.sequence_parallel or set(parents) & set(SPLIT_LAYERS)):
            # A replica that serves only some tokens, or some features, gets part of its gradient.
            vars(module)["partial_over"] = tp.group
        if isinstance(module, nn.RMSNorm):
            override(module, _norm)
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embed, module, tp)
        elif isinstance(module, Router):
            override(module, _route)
        elif type(module) is nn.Linear:  # the output layer and FP8 ones take their shard themselves
            override(module, _linear)
    if model.last:
        model.norm.register_forward_hook(lambda _module, _inputs, x: tp.enter(x))


def override(module: nn.Module, forward: Callable, **attributes: Any) -> None:
    """Replace `forward` by moving the module to a cached subclass.

    Setting it on the instance would make Dynamo compile each block anew.
    """
    module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]
    vars(module).update(attributes)


@cache
def _subclass(plain: type[nn.Module], forward: Callable) -> type[nn.Module]:
    return type(plain.__name__, (plain,), {"forward": forward, "plain_forward": plain.forward})


def _split_layer(module: Any, x: Tensor, *rest: Any) -> Tensor:
    return module.leave(module.plain_forward(module.enter(x), *rest))


def _linear(module: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, local_weight(module), local_bias(module))


def _route(module: Router, x: Tensor) -> Tensor:
    return fp32_linear(x, local_weight(module))


def local_weight(module: nn.Module, name: str = "weight") -> Tensor:
    """Return this rank's values of a parameter, through which it gets its whole gradient."""
    weight, group = local(getattr(module, name)), getattr(module, "partial_over", None)
    # Summed at once, so a gradient is never left partial for clipping or FSDP to misread.
    return weight if group is None else CopyToRegion.apply(weight, group)


def local_bias(module: nn.Linear) -> Tensor | None:
    """Return what this rank adds of a linear layer's bias."""
    group = getattr(module, "summed_over", None)
    if module.bias is None or group is None:
        return None if module.bias is None else local_weight(module, "bias")
    # The ranks' results are summed, so each adds a share. Async-TP needs one graph on all of them.
    return CopyToRegion.apply(local(module.bias), group) / group.size


def _norm(module: Any, x: Tensor) -> Tensor:
    return F.rms_norm(x, module.normalized_shape, local_weight(module), module.eps)


def _embed(module: nn.Embedding, tp: TpRegion, ids: Tensor) -> Tensor:
    """Look up the ids that are in this rank's rows, and give zeros for the others."""
    rows = region(module.weight)[0]
    ours = (ids >= rows.start) & (ids < rows.stop)
    found = F.embedding(torch.where(ours, ids - rows.start, 0), local(module.weight))
    return tp.leave(found * ours[..., None])
