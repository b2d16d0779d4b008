"""Rotary position embeddings (RoPE), and the ways to scale them to a longer context."""

import math

import torch
from torch import Tensor

from torchtitan_like.config.schema import Model


def rope_angles(shape: Model, positions: Tensor) -> Tensor:
    """Return RoPE's angles in fp32: [*positions] -> [*positions, head_dim/2]."""
    steps = torch.arange(0, shape.head_dim, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / shape.rope_theta ** (steps / shape.head_dim)
    # Scaling keeps the fast frequencies, slows the slow ones, and blends those in between.
    kept: Tensor | float = 0.0  # linear scaling slows them all
    if shape.rope_scaling == "llama3":
        turns = frequencies * shape.rope_original_seq_len / (2 * math.pi)
        low, high = shape.rope_low_freq_factor, shape.rope_high_freq_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
    elif shape.rope_scaling == "yarn":
        first, last = _yarn_ramp(shape)
        kept = 1 - ((steps / 2 - first) / (last - first or 0.001)).clamp(0, 1)
    frequencies = frequencies * (kept + (1 - kept) / shape.rope_scaling_factor)
    return positions[..., None] * frequencies


def _yarn_ramp(shape: Model) -> tuple[float, float]:
    """Find the pairs that make beta_fast and beta_slow turns in the original context."""
    first, last = (
        math.log(shape.rope_original_seq_len / (2 * math.pi * turns), shape.rope_theta)
        * shape.head_dim
        / 2
        for turns in (shape.rope_beta_fast, shape.rope_beta_slow)
    )
    if shape.rope_truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, shape.head_dim - 1)


def rope_gain(shape: Model) -> float:
    """Return the factor on queries and keys with which YaRN sharpens attention."""
    if shape.rope_scaling != "yarn":
        return 1.0
    return shape.rope_attention_factor or 1 + 0.1 * math.log(shape.rope_scaling_factor)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE. Value i pairs with i + head_dim/2, as in Hugging Face and Transformer Engine."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).type_as(x)
