"""What a checkpoint holds of a trainer, and under which names."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from torchtitan_like.config.schema import Model
from torchtitan_like.model import Llama
from torchtitan_like.optim import AdamW, Weight

PIECE_BYTES = 2**26  # what saving and loading handle at a time, and so all the memory they need


class Progress(NamedTuple):
    step: int = 0
    samples_consumed: int = 0
    skipped: int = 0  # how many steps in a row, up to this one, were not finite


class State(Protocol):
    """The part of train.py's Trainer that is saved."""

    @property
    def weights(self) -> list[Weight]: ...
    @property
    def optimizer(self) -> AdamW: ...
    @property
    def extras(self) -> dict[str, Tensor]: ...
    @property
    def extras_tag(self) -> str: ...


@dataclass(frozen=True)
class Shard:
    """The `region` of a whole tensor."""

    kind: str  # weights, optimizer or extras. Each has its own files, so it can be read alone.
    name: str
    shape: tuple[int, ...]
    region: tuple[range, ...]
    values: Tensor

    def pieces(self, limit: int = PIECE_BYTES) -> Iterator["Shard"]:
        """Views of whole rows, of at most `limit` bytes unless one row is larger."""
        if self.values.numel():
            rows, *columns = self.region
            count = max(1, limit // (math.prod(map(len, columns)) * self.values.itemsize))
            for top in range(0, len(rows), count):
                cut = slice(top, top + count)
                yield replace(self, region=(rows[cut], *columns), values=self.values[cut])


def weight_shards(state: State) -> list[Shard]:
    return [Shard("weights", w.name, w.shape, w.region, w.master) for w in state.weights]


def optimizer_shards(state: State) -> list[Shard]:
    return [
        Shard("optimizer", f"optimizer.{moment}.{w.name}", w.shape, w.region, values)
        for w in state.weights
        for moment, values in w.state.items()
    ]


def extra_shards(state: State, rank: int) -> list[Shard]:
    extras = {name: torch.atleast_1d(values.detach()) for name, values in state.extras.items()}
    return [
        Shard("extras", f"extras.{rank}.{name}", tuple(x.shape), tuple(map(range, x.shape)), x)
        for name, x in extras.items()
        if x.numel()
    ]


def parameter_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(each.shape) for name, each in Llama(model).named_parameters()}
