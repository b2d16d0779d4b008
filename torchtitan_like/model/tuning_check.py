"""Checks that a model with adapters, or with frozen FP8 matrices, computes what its export does.

Both take effect in their module's forward. So they would go wrong in a model that reads a matrix
from outside its module, or whose subclass of `nn.Linear` does more than multiply.
"""

import torch
from torch import Tensor

from torchtitan_like.config.schema import Model, Tuning
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe
from torchtitan_like.model.lora import change_of
from torchtitan_like.model.narrow import (
    Sample,
    WithoutRandomness,
    differs,
    narrow_shape,
    random_model,
)


@torch.no_grad()
def check_tuned_model(shape: Model, tuning: Tuning, device: torch.device) -> None:
    narrow = narrow_shape(shape)
    tuned = random_model(narrow, device, each_kind_once=True, tuning=tuning)
    with torch.device("meta"):
        plain = Llama(narrow)
    values = tuned.state_dict()
    merged = {x: _merged(values, x, tuning) for x in describe(narrow).weights if x in values}
    plain.load_state_dict(merged, strict=False, assign=True)

    sample = Sample.random(tuned, 1, 8)
    context = tuned.make_context(sample.positions)
    x = torch.randn(1, 8, narrow.dim, generator=torch.Generator().manual_seed(0)).to(device)
    for layer, block in tuned.layers.items():
        try:
            with WithoutRandomness():
                is_wrong = bool(differs(block(x, context)[0], plain.layers[layer](x, context)[0]))
        except RuntimeError:  # such as from multiplying by an FP8 matrix directly
            is_wrong = True
        if is_wrong:
            raise UserError(
                f"With adapters or frozen FP8 matrices, layers.{layer} would compute something "
                "else than with its merged weights. Use each matrix only by calling its nn.Linear, "
                "which must be linear in its weight (docs/forking.md), or name that matrix in "
                "lora.train_in_full."
            )


def _merged(values: dict[str, Tensor], name: str, tuning: Tuning) -> Tensor:
    weight, module = values[name].float(), name.removesuffix(".weight")
    if f"{name}_scale" in values:
        weight = weight * values[f"{name}_scale"]
    if f"{module}.lora_a" in values:
        weight = weight + change_of(
            values[f"{module}.lora_a"], values[f"{module}.lora_b"], tuning.lora
        )
    return weight
