"""FP8 in the native block, through torchao. Inductor sees these matmuls, so async-TP can too."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import CastConfig, Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args
from torchao.float8.float8_training_tensor import hp_tensor_and_scale_to_float8
from torchao.float8.float8_utils import amax_to_scale

from torchtitan_like.collectives import Group, all_reduce
from torchtitan_like.config import Config
from torchtitan_like.model import Llama
from torchtitan_like.shards import local
from torchtitan_like.world import World


class _Linear(Float8Linear):
    """torchao's layer, on this rank's shard of the weight, and only while training."""

    def forward(self, x: Tensor) -> Tensor:
        weight = local(self.weight)
        if not torch.is_grad_enabled():
            return F.linear(x, weight)
        return matmul_with_hp_or_float8_args.apply(x, weight.T, self.linear_mm_config, self.config)


def use_float8_linears(model: Llama, config: Config, world: World) -> None:
    fp8 = config.fp8
    if fp8.recipe == "rowwise":
        settings = Float8LinearConfig.from_recipe_name("rowwise")
    else:
        grads = torch.float8_e5m2 if fp8.format == "hybrid" else torch.float8_e4m3fn
        settings = Float8LinearConfig(cast_config_grad_output=CastConfig(target_dtype=grads))
    settings = replace(settings, emulate=fp8.emulate)

    for index, block in model.layers.items():
        if not fp8.covers(int(index), config.model.n_layers):
            continue
        for path, layer in list(block.named_modules(prefix=f"layers.{index}")):
            linears = {n: m for n, m in layer.named_children() if type(m) is nn.Linear}
            chosen = [n for n in linears if not any(s in f"{path}.{n}" for s in fp8.skip_modules)]
            for name in chosen:
                setattr(layer, name, _Linear.from_float(linears[name], settings))
            gathers = world.tp.size() > 1 and config.parallelism.sequence_parallel
            if gathers and fp8.recipe == "current" and chosen and len(chosen) == len(linears):
                cast = partial(_cast_before_gather, getattr(layer, chosen[0]), Group.of(world.tp))
                layer.register_forward_pre_hook(cast)


def _cast_before_gather(linear: _Linear, tp: Group, _layer: nn.Module, inputs: tuple) -> tuple:
    """Half the bytes to gather, and no cast between the gather and the matmul to stop a fusion."""
    if not torch.is_grad_enabled():
        return inputs
    x, *rest = inputs
    scale = amax_to_scale(all_reduce(x.detach().abs().max(), tp, "max"), torch.float8_e4m3fn)
    x = hp_tensor_and_scale_to_float8(x, scale, torch.float8_e4m3fn, linear.linear_mm_config)
    return (x, *rest)
