"""A narrow copy of the model, on which its code can be tried in a fraction of a second."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan_like.config.families import family_named
from torchtitan_like.config.schema import PLAIN, Fp8, Model, Tuning
from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe
from torchtitan_like.model.tuning import apply_tuning


def narrow_shape(shape: Model, tp: int = 1) -> Model:
    """Shrink the widths, so that they still divide by `tp`. All other keys stay as they are."""
    n_kv_heads = min(shape.n_kv_heads, max(2, tp))
    n_heads = n_kv_heads if shape.n_heads == shape.n_kv_heads else 2 * n_kv_heads
    narrow = replace(
        shape,
        dim=n_heads * shape.head_dim if shape.dim == shape.q_dim else 64,
        n_heads=n_heads,
        n_kv_heads=n_kv_heads,
        ffn_dim=48 * tp,
        expert_ffn_dim=8 * tp if shape.n_experts else None,
        vocab_size=32 * tp,
    )
    family = family_named(shape.architecture)
    return family.narrow(narrow, tp) if family and family.narrow else narrow


def random_model(
    shape: Model, device: torch.device, each_kind_once: bool = False, tuning: Tuning = PLAIN
) -> Llama:
    """Build an fp32 model from a private seed, with weights large enough for each to matter.

    With `each_kind_once`, it has only the first layer of each kind of block.
    """
    # FP8 matmuls would round their inputs, and hide what the checks look for.
    tuning = replace(tuning, fp8=Fp8(), fp8_storage=tuning.fp8_storage or tuning.fp8.enable)
    with torch.device("meta"):
        model = apply_tuning(Llama(shape), tuning)
    description = describe(shape, tuning)
    for layer, block in enumerate(description.blocks):
        if each_kind_once and block.layer != layer:
            del model.layers[str(layer)]
    model.to_empty(device=device)
    generator = torch.Generator(device).manual_seed(0)
    for name, values in model.state_dict().items():
        weight = description.weights[name]
        if weight.kind == "state":
            values.zero_()
        elif weight.kind in ("matrix", "expert", "router", "output"):
            deviation = 1.5 * weight.shape[-1] ** -0.5
            if is_adapter(name):
                deviation /= 2 * tuning.lora.scale**0.5
            drawn = torch.empty(weight.shape, device=device)
            values.copy_(drawn.normal_(0, deviation, generator=generator))
        else:
            values.normal_(1 if weight.kind in ("norm", "scale") else 0, 0.3, generator=generator)
    return model


class Sample(NamedTuple):
    """The first arguments of the model's forward. Each is [batch, seq, ...]."""

    tokens: Tensor
    positions: Tensor
    labels: Tensor
    later_labels: Tensor

    @staticmethod
    def random(model: Llama, batch: int, seq: int) -> "Sample":
        device = next(model.parameters()).device
        size, generator = (batch, seq, 2 + model.lookahead), torch.Generator().manual_seed(0)
        ids = torch.randint(model.shape.vocab_size, size, generator=generator).to(device)
        positions = torch.arange(seq, device=device).expand(batch, seq)
        return Sample(ids[..., 0], positions, ids[..., 1], ids[..., 2:])

    def as_inputs(self, fold: bool) -> tuple[Tensor, ...]:
        if not fold:
            return tuple(x.contiguous() for x in self)
        tokens, labels, later = (x.flatten(0, 1) for x in (self.tokens, *self[2:]))
        return tokens, self.positions, labels, later


def differs(found: Tensor, expected: Tensor, tolerance: float = 1e-3, floor: float = 0) -> Tensor:
    """Compare two results. In fp32, equal maths agree a hundred times better than the default."""
    if found.shape != expected.shape:
        return expected.new_ones((), dtype=torch.bool)
    found, expected = found.detach().float(), expected.detach().float()
    return ~((found - expected).norm() <= tolerance * expected.norm() + floor)


def first_found(findings: list[tuple[str, Tensor]]) -> str | None:
    """Name the first comparison that `differs`, with one wait for the device for all of them."""
    flags = torch.stack([flag for _, flag in findings]).tolist() if findings else []
    return next((name for (name, _), flag in zip(findings, flags, strict=True) if flag), None)


class WithoutRandomness(TorchDispatchMode):
    """Replaces random numbers by a constant, so that a model with dropout or noise repeats."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        result = op(*args, **(kwargs or {}))
        is_random = torch.Tag.nondeterministic_seeded in op.tags and isinstance(result, Tensor)
        return result.fill_(0.5) if is_random else result
