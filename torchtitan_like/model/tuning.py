"""Chooses what is trained: it freezes weights of the plain model, and adds LoRA's adapters.

Nothing here knows a model's names. The matrices are found by their declared kinds, and what is
added to a matrix is split as the block's plan splits that matrix.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.config.schema import PLAIN, Tuning
from torchtitan_like.config.tuning import matches
from torchtitan_like.errors import UserError, did_you_mean
from torchtitan_like.model import Llama
from torchtitan_like.model.moe import Stacked
from torchtitan_like.model.styles import Colwise, Expertwise, Plan, Replicated, Rowwise, locate
from torchtitan_like.model.weights import kind_and_init


def apply_tuning(model: Llama, tuning: Tuning) -> Llama:
    if tuning == PLAIN:
        return model
    lora = tuning.lora
    for name, weight in model.named_parameters():
        if matches(name, tuning.freeze) or (lora.rank and not matches(name, lora.train_in_full)):
            weight.requires_grad_(False)
    for layer, block in model.layers.items():
        for name, module in list(_matrices(block, f"layers.{layer}")):
            if not module.get_parameter(name.rpartition(".")[2]).requires_grad:
                _tune_frozen_matrix(name, module, tuning, int(layer), model.shape.n_layers)
        if added := _plan_for_additions(block):
            block.PLAN = block.PLAN | added  # type: ignore[operator, assignment]
    return model


def _matrices(block: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """Yield the full name of each of a block's matrices, with the module that holds it."""
    for name, weight in block.named_parameters():
        module = block.get_submodule(name.rpartition(".")[0])
        if kind_and_init(f"{prefix}.{name}", weight, module)[0] in ("matrix", "expert"):
            yield f"{prefix}.{name}", module


def _tune_frozen_matrix(name: str, module: Any, tuning: Tuning, layer: int, layers: int) -> None:
    lora, fp8 = tuning.lora, tuning.fp8
    is_layer = isinstance(module, nn.Linear | Stacked) and name.endswith(".weight")
    is_plain = is_layer and type(module).forward in (nn.Linear.forward, Stacked.forward)
    is_skipped = any(part in name.removesuffix(".weight") for part in fp8.skip_modules)
    multiplies = fp8.covers(layer, layers) and isinstance(module, nn.Linear) and not is_skipped
    if is_plain and (tuning.fp8_storage or multiplies):
        from torchtitan_like.model.frozen_fp8 import hold_in_fp8

        hold_in_fp8(module, multiplies)
    if lora.rank and matches(name, lora.targets or ["*"]):
        from torchtitan_like.model.lora import add_adapter

        if not is_layer:
            raise UserError(
                f"LoRA cannot adapt {name}, which is not the weight of an nn.Linear or of stacked "
                "experts. Name the other matrices in lora.targets, or this one in "
                "lora.train_in_full."
            )
        add_adapter(module, lora)


def _plan_for_additions(block: nn.Module) -> Plan:
    """Split each added parameter along the dim that it shares with its matrix, if that is split."""
    added: Plan = {}
    for _, style in locate(getattr(block, "PLAN", {}), block):
        if "weight" not in style.parameters:
            continue
        split, module = style.split_dim("weight"), block.get_submodule(style.path)
        for name, shared in {"lora_a": 1, "lora_b": 0, "weight_scale": 0}.items():
            if not hasattr(module, name):
                continue
            if isinstance(style, Expertwise):
                added[f"{style.path}.{name}"] = Expertwise()
            elif split == shared:
                added[f"{style.path}.{name}"] = Colwise() if split == 0 else Rowwise()
            else:
                added[f"{style.path}.{name}"] = Replicated()
    return added


def check_patterns(model: Llama, tuning: Tuning) -> None:
    """Refuse a pattern that names no weight of the whole, plain model."""
    lora, weights = tuning.lora, [name for name, _ in model.named_parameters()]
    matrices = [
        name
        for layer, block in model.layers.items()
        for name, _ in _matrices(block, f"layers.{layer}")
        if not matches(name, lora.train_in_full)
    ]
    for key, patterns, names, what in (
        ("training.freeze", tuning.freeze, weights, "weight"),
        ("lora.train_in_full", lora.train_in_full, weights, "weight"),
        ("lora.targets", lora.targets, matrices, "frozen matrix of the blocks"),
    ):
        for pattern in patterns:
            if not any(matches(name, [pattern]) for name in names):
                modules = list(dict.fromkeys(name.split(".")[-2:][0] for name in names))
                raise UserError(
                    f"{key} has {pattern!r}, which names no {what}.{did_you_mean(pattern, modules)}"
                    f" Give a part of a name such as {names[len(names) // 2] if names else 'none'}"
                    f". The modules are {', '.join(modules)}."
                )
    if lora.rank and not matrices:
        raise UserError("lora.train_in_full leaves no matrix for an adapter. Set lora.rank = 0.")


def start_backward_at_embedding(model: Llama) -> None:
    """Have a frozen embedding's result ask for a gradient, where that is needed or nearly free.

    A pipeline runs a backward on every stage, even one that trains nothing. And a first block that
    trains then shares the other blocks' compiled graph.
    """
    if not model.first or any(weight.requires_grad for weight in model.tok_embeddings.parameters()):
        return
    first_block = next(iter(model.layers.values()), model)
    if _trains(first_block) or not _trains(model):
        model.tok_embeddings.register_forward_hook(_ask_for_gradient)


def _trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def _ask_for_gradient(_module: nn.Module, _inputs: tuple, result: Tensor) -> Tensor:
    return result.detach().requires_grad_(torch.is_grad_enabled())
