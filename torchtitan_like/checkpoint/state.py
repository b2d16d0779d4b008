"""What a checkpoint holds of a trainer, and under which names."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from torchtitan_like.config import Config
from torchtitan_like.config.schema import PLAIN, Model, Tuning
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe
from torchtitan_like.model.weights import WeightSpec
from torchtitan_like.optim import Optimizer, Weight
from torchtitan_like.optim.rule import rule_for

PIECE_VALUES = 2**24  # what saving and loading handle at a time, and so all the memory they need


class State(Protocol):
    """The part of train.py's Trainer that is saved."""

    @property
    def parts(self) -> list[Llama]: ...
    @property
    def weights(self) -> list[Weight]: ...
    @property
    def optimizer(self) -> Optimizer: ...
    @property
    def extras(self) -> dict[str, Tensor]: ...
    @property
    def extras_tag(self) -> str: ...


class Tensors(Protocol):
    """Stored tensors under our names, of which any region can be read."""

    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None: ...


@dataclass(frozen=True)
class Shard:
    """The `region` of a whole tensor."""

    kind: str  # weights, optimizer or extras. Each has its own files, so it can be read alone.
    name: str
    shape: tuple[int, ...]
    region: tuple[range, ...]
    values: Tensor

    def pieces(self) -> Iterator["Shard"]:
        """Cut the shard into views that are small enough to copy."""
        for block in row_blocks(self.region):
            top = block[0].start - self.region[0].start
            yield replace(self, region=block, values=self.values[top : top + len(block[0])])


def row_blocks(region: tuple[range, ...]) -> Iterator[tuple[range, ...]]:
    """Cut a region into blocks of whole rows, each of at most PIECE_VALUES or of one row."""
    rows, *columns = region
    if width := math.prod(map(len, columns)):
        count = max(1, PIECE_VALUES // width)
        for top in range(0, len(rows), count):
            yield (rows[top : top + count], *columns)


def weight_shards(state: State, in_base: Collection[str]) -> list[Shard]:
    state.optimizer.wait()
    weights = (weight for weight in state.weights if weight.name not in in_base)
    shards = [Shard("weights", w.name, w.shape, w.region, w.master) for w in weights]
    return shards + buffer_shards(state)


def buffer_shards(state: State) -> list[Shard]:
    buffers = (each for part in state.parts for each in part.named_buffers())
    return [
        Shard("weights", name, tuple(x.shape), tuple(map(range, x.shape)), x) for name, x in buffers
    ]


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


def stored_weights(model: Model, tuning: Tuning = PLAIN) -> dict[str, WeightSpec]:
    """List the parameters and buffers that a checkpoint holds, together with any base."""
    weights = describe(model, tuning).weights
    return {name: weight for name, weight in weights.items() if weight.kind != "scale"}


def frozen_names(config: Config) -> set[str]:
    weights = stored_weights(config.model, config.tuning).values()
    return {each.name for each in weights if not each.trainable and each.kind != "state"}


def rule_names(config: Config) -> dict[str, str]:
    """Name each weight's update rule, on all ranks' weights."""
    weights = stored_weights(config.model, config.tuning)
    return {name: rule_for(weight, config.optimizer).name for name, weight in weights.items()}


def state_names(config: Config) -> dict[str, tuple[str, ...]]:
    """Name the optimizer's state of each weight, on all ranks' weights."""
    weights = stored_weights(config.model, config.tuning)
    return {name: rule_for(weight, config.optimizer).state for name, weight in weights.items()}


def saved_bytes(config: Config, in_base: Collection[str]) -> int:
    """Count the bytes of the run's largest checkpoint, taking every weight to be fp32."""
    settings, every = config.checkpoint, stored_weights(config.model, config.tuning)
    weights = [weight for name, weight in every.items() if name not in in_base]
    if settings.last_save_model_only and settings.interval >= config.training.steps:
        return getattr(torch, settings.export_dtype).itemsize * sum(x.size() for x in weights)
    return sum(4 * (1 + len(rule_for(x, config.optimizer).state)) * x.size() for x in weights)


def buffer_names(model: Model) -> set[str]:
    """Name what is saved with the weights, but starts at zero and gets no gradient."""
    return {name for name, weight in describe(model).weights.items() if weight.kind == "state"}


def parameter_shapes(model: Model, tuning: Tuning = PLAIN) -> dict[str, tuple[int, ...]]:
    """Return the shapes of what is saved as weights: the parameters and the buffers."""
    return {name: weight.shape for name, weight in stored_weights(model, tuning).items()}
