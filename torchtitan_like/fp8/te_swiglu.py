"""With delayed scaling, have SwiGLU's backward write FP8 itself.

TE 2.21's LayerNormMLP writes that gradient in BF16, and reads it again to cast it and to sum it for
a bias. Its kernel can cast as it goes, but the module does not ask it to. Other versions, and
modules that are not given `SWIGLU`, are left as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import transformer_engine
from transformer_engine.pytorch.module import layernorm_mlp


class _WithoutBias(str):
    pass


SWIGLU = _WithoutBias("swiglu")


def _kernels(look_up: Callable, activation: str, recipe: Any = None) -> tuple:
    forward, backward, with_bias_and_cast = look_up(activation, recipe)
    if activation is SWIGLU and recipe is not None and recipe.delayed():
        return forward, backward, lambda *arguments: (None, backward(*arguments))
    return forward, backward, with_bias_and_cast


if transformer_engine.__version__.startswith("2.21."):
    layernorm_mlp._act_func = partial(_kernels, layernorm_mlp._act_func)
