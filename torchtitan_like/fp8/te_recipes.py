"""From the [fp8] section to TE's recipes, and the state that delayed scaling keeps."""

import os
from dataclasses import dataclass
from typing import Any

import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common import recipe

from torchtitan_like.config.schema import Fp8

_MATMULS_IN = {te.LayerNormLinear: 1, te.Linear: 1, te.LayerNormMLP: 2, te.DotProductAttention: 3}


@dataclass(frozen=True)
class Recipes:
    linears: Any  # None without FP8
    attention: Any  # None where attention follows `linears`
    amax_group: Any  # the stage's ranks; TE's default, all ranks, would hang a pipeline

    def autocast(self, chosen: Any) -> Any:
        """Compute in FP8 with the `chosen` recipe, or in BF16 given None."""
        return te.autocast(chosen is not None, recipe=chosen, amax_reduction_group=self.amax_group)


def make_recipes(fp8: Fp8, amax_group: Any) -> Recipes:
    if not fp8.enable:
        return Recipes(None, None, amax_group)
    # TE 2.21 has no argument for this, and reads the variable on every call.
    os.environ["NVTE_FP8_DPA_BWD"] = "1" if fp8.attention_backward == "fp8" else "0"
    fp8_format = recipe.Format.HYBRID if fp8.format == "hybrid" else recipe.Format.E4M3

    def delayed(**attention: bool) -> Any:
        return recipe.DelayedScaling(
            fp8_format=fp8_format,
            margin=fp8.margin,
            amax_history_len=fp8.amax_history_len,
            amax_compute_algo=fp8.amax_algorithm,
            **attention,
        )

    if fp8.recipe == "delayed" and fp8.attention == "mha":
        return Recipes(delayed(fp8_dpa=True, fp8_mha=True), None, amax_group)
    others = {
        "current": recipe.Float8CurrentScaling,
        "block": recipe.Float8BlockScaling,
        "mxfp8": recipe.MXFP8BlockScaling,
    }
    linears = delayed() if fp8.recipe == "delayed" else others[fp8.recipe](fp8_format=fp8_format)
    # Hopper's FP8 attention has delayed scaling only, so it gets a recipe of its own.
    return Recipes(linears, None if fp8.attention == "off" else delayed(fp8_dpa=True), amax_group)


def delayed_state(layer: nn.Module, recipes: Recipes) -> dict[str, Tensor]:
    """Return the live scales and amax histories, as plain tensors for a checkpoint.

    TE's own `_extra_state` is a pickle, and empty until the first forward.
    """
    state = {}
    for name, module in layer.named_modules():
        is_attention = isinstance(module, te.DotProductAttention)
        chosen = (is_attention and recipes.attention) or recipes.linears
        if type(module) not in _MATMULS_IN or not chosen.delayed():
            continue
        with recipes.autocast(chosen):
            module.init_fp8_metadata(num_gemms=_MATMULS_IN[type(module)])
        for direction in ("scaling_fwd", "scaling_bwd"):
            state[f"{name}.{direction}.scale"] = module.fp8_meta[direction].scale
            state[f"{name}.{direction}.amax_history"] = module.fp8_meta[direction].amax_history
    return state
