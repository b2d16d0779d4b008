"""What the data hands to the model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

IGNORE = -100  # a label that the loss leaves out
PADDING = -1  # the position of a token that only fills its sample up


@dataclass(frozen=True)
class Batch:
    tokens: Tensor  # [samples, seq_len], int64, on the CPU
    labels: Tensor  # the same shape: each token's successor
    # The same shape: each token's place in its document, which attention then stays inside. Every
    # sample starts at 0, and may end in PADDING. None means that a sample is one sequence.
    positions: Tensor | None = None

    def document_lengths(self) -> list[int]:
        """List the lengths of the stretches that attention stays inside, without padding."""
        if self.positions is None:
            return [self.tokens.shape[1]] * len(self.tokens)
        flat = self.positions[self.positions != PADDING]
        return (flat[flat.roll(-1) == 0] + 1).tolist()
