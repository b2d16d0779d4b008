"""What the data hands to the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -100  # a label that the loss leaves out


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [samples, seq_len], int64, on the CPU
    labels: Tensor  # the same shape: each token's successor
    # The same shape: each token's place in its document, which attention then stays inside. Every
    # sample starts at 0. None means that a sample is one sequence.
    positions: Tensor | None = None
