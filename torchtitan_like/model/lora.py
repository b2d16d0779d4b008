"""LoRA (arXiv:2106.09685): a frozen matrix W computes as W + (alpha / rank) B A.

A is [rank, inputs] and B is [outputs, rank]. They become the parameters `lora_a` and `lora_b` of
the matrix's own module, so no other name changes. Each expert has a pair of its own, and the pairs
are stacked as the experts' matrices are.

Under tensor parallelism, the factor that shares W's split dim is split with it. The other factor is
replicated, and the `Replicated` style sums the ranks' parts of its gradient. So an adapter adds no
collective to the forward.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.tuning import Lora
from torchtitan_like.model.matmuls import grouped_mm
from torchtitan_like.model.moe import Stacked
from torchtitan_like.model.styles import wrap_forward
from torchtitan_like.model.weights import ZEROS, Kind, Normal, declare

_GROUPED_MULTIPLE = 8  # of the sizes that a grouped matmul takes


def add_adapter(module: nn.Linear | Stacked, lora: Lora) -> None:
    """Give a linear layer, or a layer's experts, an adapter that starts by changing nothing."""
    rows, inputs = module.weight.shape
    kind: Kind = "matrix"
    wrapper: Callable = _beside_forward
    count = 1
    if isinstance(module, Stacked):
        kind, wrapper, count = "expert", _beside_experts, rows // module.outputs
    elif type(module).forward is nn.Linear.forward:
        wrapper = _in_one_matmul
    a = torch.empty(count * lora.rank, inputs, device=module.weight.device)
    b = torch.empty(rows, lora.rank, device=module.weight.device)
    deviation = (3 * inputs) ** -0.5  # that of PEFT's uniform values
    module.lora_a = declare(nn.Parameter(a), kind=kind, init=Normal(0.0, deviation))
    module.lora_b = declare(nn.Parameter(b), kind=kind, init=ZEROS)
    wrap_forward(module, wrapper, lora_scale=lora.scale)


def change_of(a: Tensor, b: Tensor, lora: Lora) -> Tensor:
    """Return what an adapter adds to its matrix, or to its stack of experts' matrices."""
    a = a.unflatten(0, (-1, lora.rank))  # [experts, rank, inputs]
    b = b.unflatten(0, (len(a), -1))  # [experts, outputs, rank]
    return lora.scale * (b @ a).flatten(0, 1)


def _beside_forward(module: Any, forward: Callable, x: Tensor) -> Tensor:
    low = F.linear(x, module.lora_a) * module.lora_scale  # [*tokens, rank]
    frozen, change = forward(module, x), F.linear(low, module.lora_b)
    if torch.compiler.is_compiling():
        # The cast keeps Inductor from making the sum an addmm, which moves the result twice more.
        return (frozen.float() + change).type_as(frozen)
    return frozen + change


def _beside_experts(module: Any, forward: Callable, rows: Tensor, ends: Tensor) -> Tensor:
    b = module.lora_b.unflatten(0, (-1, module.outputs))
    a = module.lora_a.unflatten(0, (b.shape[0], -1))
    if padding := -b.shape[2] % _GROUPED_MULTIPLE:
        a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
    low = grouped_mm(rows, a.mT, ends) * module.lora_scale  # [rows, rank]
    return forward(module, rows, ends) + grouped_mm(low, b.mT, ends)


def _in_one_matmul(module: Any, _forward: Callable, x: Tensor) -> Tensor:
    tokens, a, scale, bias = x.flatten(0, -2), module.lora_a, module.lora_scale, module.bias
    low = tokens.detach() @ a.detach().T * scale
    out = adapted_linear(tokens, module.weight, a, module.lora_b, low, scale)
    out = out.unflatten(0, x.shape[:-1])
    return out if bias is None else out + bias


@torch.library.custom_op("torchtitan_like::adapted_linear", mutates_args=())
def adapted_linear(
    x: Tensor, weight: Tensor, a: Tensor, b: Tensor, low: Tensor, scale: float
) -> Tensor:
    """Return `x @ (weight + scale * b @ a).T` for a frozen `weight`, given `low = scale * x @ a.T`.

    An adapter costs memory traffic, and hardly any arithmetic. Here the large matmul adds its
    result onto the adapter's, which saves a pass over the result, and in the backward one over the
    input's gradient. It is an op of its own, since Inductor would take the sum apart again.
    """
    return (low @ b.T).addmm_(x, weight.T)


def _save_inputs(ctx: Any, inputs: tuple, output: Tensor) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors)


def _adapted_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, a, b, low = ctx.saved_tensors
    low_grad, x_grad = grad @ b * ctx.scale, None
    if ctx.needs_input_grad[0]:
        x_grad = adapted_linear(grad, weight.T, b.T, a.T, low_grad, ctx.scale)
    return x_grad, None, low_grad.T @ x, grad.T @ low, None, None


adapted_linear.register_fake(lambda x, weight, *_: x.new_empty((x.shape[0], weight.shape[0])))
adapted_linear.register_autograd(_adapted_backward, setup_context=_save_inputs)
