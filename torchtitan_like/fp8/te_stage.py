"""TE blocks in a stage: their autocast, their order of tokens, their casts and their scales."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.fp8.te_block import TeBlock, is_sequence_first, say_once
from torchtitan_like.fp8.te_recipes import make_recipes
from torchtitan_like.model import Llama
from torchtitan_like.model.styles import wrap_forward


def use_te_blocks(model: Llama, config: Config, world: World) -> None:
    FP8GlobalStateManager.reset()  # forget the scales and groups of an earlier model
    say_once.cache_clear()
    recipes = make_recipes(config.fp8, world.stage.get_group())
    for name, native in model.layers.items():
        model.layers[name] = TeBlock(native, int(name), config, world, recipes)
    if is_sequence_first(config) and config.parallelism.fold_batch_sequence:
        wrap_forward(model, _folded_sequence_first)
    if config.fp8.enable:
        wrap_forward(model, _in_autocast, recipes=recipes)


def _in_autocast(model: Any, forward: Callable, *inputs: Any, **options: Any) -> Tensor:
    # One for the whole stage, since TE updates every delayed scale on the way out of it.
    # Validation stays in BF16, and so leaves the scales alone.
    with model.recipes.autocast(model.recipes.linears if torch.is_grad_enabled() else None):
        return forward(model, *inputs, **options)


def _folded_sequence_first(
    model: Llama,
    forward: Callable,
    x: Tensor,
    positions: Tensor,
    labels: Tensor,
    later_labels: Tensor,
    max_documents: int,
) -> Tensor:
    """Fold ids and labels as [seq*batch]. Nothing outside the blocks cares about their order."""

    def refold(ids: Tensor) -> Tensor:
        return ids.unflatten(0, positions.shape).transpose(0, 1).flatten(0, 1)

    x = refold(x) if model.first else x
    out = forward(model, x, positions, refold(labels), refold(later_labels), max_documents)
    if model.last and out.dim() > 0:  # a score for each label, which goes back in the labels' order
        return out.unflatten(0, positions.shape[::-1]).transpose(0, 1).flatten(0, 1)
    return out


def te_casts(parts: list[Llama], world: World) -> dict[str, Callable]:
    return {
        # FSDP swaps a block's parameters as it runs, so take the sharded ones now.
        path: partial(block.params.cast, path, dict(block.named_parameters()), world.stage)
        for path, block in _blocks(parts)
        if block.params
    }


def te_scales(parts: list[Llama]) -> dict[str, Tensor]:
    return {f"{path}.{key}": t for path, block in _blocks(parts) for key, t in block.state.items()}


def _blocks(parts: list[Llama]) -> Iterator[tuple[str, TeBlock]]:
    for part in parts:
        yield from ((path, m) for path, m in part.named_modules() if isinstance(m, TeBlock))
