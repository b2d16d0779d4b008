"""FP8 in the native block, through torchao. Inductor sees these matmuls, so async-TP can too."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import CastConfig, Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
from torchao.float8.float8_training_tensor import (
    Float8TrainingTensor,
    hp_tensor_and_scale_to_float8,
)
from torchao.float8.float8_utils import amax_to_scale

from torchtitan_like.cluster.collectives import Group, all_gather, all_reduce, reduce_scatter
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe
from torchtitan_like.model.styles import Edges
from torchtitan_like.parallel.tensor import edges_of

_INDUCTOR = {"triton.mix_order_reduction": False}


class _Linear(Float8Linear):
    """torchao's layer, on this rank's shard of the weight, and only while training."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not torch.is_grad_enabled():
            return F.linear(x, weight, bias)
        out = matmul_with_hp_or_float8_args.apply(x, weight.T, self.linear_mm_config, self.config)
        return out if bias is None else out + bias


def use_float8_linears(model: Llama, config: Config, world: World) -> None:
    fp8 = config.fp8
    _check_sizes(config)
    if fp8.recipe == "rowwise":
        settings = Float8LinearConfig.from_recipe_name("rowwise")
    else:
        grads = torch.float8_e5m2 if fp8.format == "hybrid" else torch.float8_e4m3fn
        settings = Float8LinearConfig(cast_config_grad_output=CastConfig(target_dtype=grads))
    settings = replace(settings, emulate=fp8.emulate)

    for index, block in model.layers.items():
        if not fp8.covers(int(index), config.model.n_layers):
            continue
        # Or RMSNorm's backward is fused with a transposed cast, ten times slower (torch 2.11).
        block.inductor_options = _INDUCTOR  # type: ignore[assignment]
        for path, layer in list(block.named_modules(prefix=f"layers.{index}")):
            linears = {n: m for n, m in layer.named_children() if type(m) is nn.Linear}
            chosen = [n for n in linears if not any(s in f"{path}.{n}" for s in fp8.skip_modules)]
            for name in chosen:
                setattr(layer, name, _Linear.from_float(linears[name], settings))
            gathers = config.parallelism.token_shards > 1
            if gathers and fp8.recipe == "current" and chosen and _takes_fp8_input(layer):
                edges = edges_of(world.tp, config.parallelism)
                layer.enter = partial(_enter_in_fp8, getattr(layer, chosen[0]), edges)  # type: ignore[assignment]


def _check_sizes(config: Config) -> None:
    """Refuse a matrix that FP8 matmuls cannot take. config/fp8_rules.py knows only Llama's."""
    fp8, tp = config.fp8, config.parallelism.tensor_parallel_degree
    for layer, block in enumerate(describe(config.model).blocks):
        for weight in block.weights if fp8.covers(layer, config.model.n_layers) else ():
            path, shape = weight.name.removesuffix(".weight"), weight.local_shape(tp)
            is_skipped = any(part in f"layers.{layer}.{path}" for part in fp8.skip_modules)
            if weight.kind == "matrix" and not is_skipped and any(size % 16 for size in shape):
                raise UserError(
                    f"layers.{layer}.{weight.name} is {shape} on a rank, but FP8 matmuls need "
                    f"multiples of 16. Change its size, or add {path} to fp8.skip_modules."
                )


def _takes_fp8_input(layer: nn.Module) -> bool:
    """Tell whether only FP8 matmuls read a layer's input. A norm in a layer comes after those."""
    with_weights = (module for module in layer.modules() if list(module.parameters(recurse=False)))
    return all(isinstance(module, _Linear | nn.RMSNorm) for module in with_weights)


def _enter_in_fp8(linear: _Linear, edges: Edges, x: Tensor) -> Tensor:
    """Cast before the all-gather: that halves its bytes, and lets async-TP fuse it."""
    if not torch.is_grad_enabled():
        return edges.enter(x)
    tp = edges.group
    return _CastAndGather.apply(
        x, linear.linear_mm_config, edges.token_dim, tp.name, tp.size, tp.rank
    )


@torch.compiler.allow_in_graph  # Dynamo would take the gradient of an FP8 result to be FP8 too
class _CastAndGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mm_config: Any, dim: int, *group: Any) -> Tensor:
        ctx.dim, ctx.group = dim, Group(*group)
        scale = amax_to_scale(all_reduce(x.abs().max(), ctx.group, "max"), torch.float8_e4m3fn)
        cast = hp_tensor_and_scale_to_float8(x, scale, torch.float8_e4m3fn, mm_config)
        data = cast._data if x.is_cuda else cast._data.view(torch.uint8)  # gloo has no FP8 types
        whole = all_gather(data, dim, ctx.group).view(torch.float8_e4m3fn)
        return Float8TrainingTensor(whole, scale, x.dtype, mm_config)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return reduce_scatter(grad, ctx.dim, ctx.group), *[None] * 5
