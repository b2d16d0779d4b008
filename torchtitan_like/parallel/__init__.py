"""One technique a file. Each is applied to a plain model from outside, and keeps its names."""

from torch import nn

from torchtitan_like.model import Block, Llama


def computes_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Tell whether a module still has the forward of `kind`, which a fork may have replaced."""
    return getattr(module.forward, "__func__", None) is kind.forward


def native_blocks(model: Llama) -> dict[int, Block]:
    """List the plain blocks by layer number. TE's recompute themselves, and are not compiled."""
    return {int(name): block for name, block in model.layers.items() if isinstance(block, Block)}
