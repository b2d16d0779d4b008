"""One technique a file. Each is applied to a plain model from outside, and keeps its names."""

from torchtitan_like.model import Block, Llama


def native_blocks(model: Llama) -> dict[int, Block]:
    """List the plain blocks by layer number. TE's recompute themselves, and are not compiled."""
    return {int(name): block for name, block in model.layers.items() if isinstance(block, Block)}
