"""The parts that several families have, and Llama does not."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.model.weights import ZEROS, declare

# RoPE without scaling, as the base of a flavor
PLAIN_ROPE: dict[str, Any] = {
    "rope_scaling_factor": 1.0,
    "rope_low_freq_factor": 1.0,
    "rope_high_freq_factor": 4.0,
    "rope_original_seq_len": 8192,
}


def unscaled_rope(shape: Model) -> Model:
    """Turn RoPE's scaling off, for layers whose window is within the original context."""
    return replace(shape, rope_scaling="llama3", rope_scaling_factor=1.0)


def all_but_every(period: int) -> Callable[[int], bool]:
    """For a flavor's list of layers: all except the last of each `period`."""
    return lambda layer: (layer + 1) % period != 0


class OffsetNorm(nn.RMSNorm):
    """An RMSNorm that scales by 1 + weight. The sum is in fp32, since BF16 would round it."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps=eps)
        declare(self, init=ZEROS)

    def forward(self, x: Tensor) -> Tensor:
        scale = 1 + self.weight.float()
        return F.rms_norm(x.float(), self.normalized_shape, scale, self.eps).type_as(x)
