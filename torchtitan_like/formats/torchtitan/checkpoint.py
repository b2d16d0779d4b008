"""Reads torchtitan's distributed checkpoints of Llama 3 and Qwen3, and runs no code from them.

Such a checkpoint records no model settings, so the run's own are taken to describe it.
"""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from torchtitan_like.checkpoint.record import NOT_MATHS
from torchtitan_like.checkpoint.state import row_blocks
from torchtitan_like.checkpoint.tensors import Reader
from torchtitan_like.config import Config
from torchtitan_like.config.keys import values_of
from torchtitan_like.config.schema import Model
from torchtitan_like.config.tuning import Lora
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.storage import Location, names_in

_EMBEDDING, _OUTPUT = "tok_embeddings.weight", "output.weight"
_WEIGHT = re.compile(r"(tok_embeddings|layers|norm|output)\..*")
_MOMENT = re.compile(r"optimizer\.state\.(.*)\.(exp_avg|exp_avg_sq)")
_RENAMED = {r"router\.gate": "router", r"(experts\.w\d)$": r"\1.weight", "expert_bias": "bias"}


class TorchtitanCheckpoint:
    """To a run that starts from it, this looks like a checkpoint with no tokenizer."""

    lora = Lora()

    def __init__(self, folder: Location, config: Config) -> None:
        model = config.model
        self.folder, self.tensors = folder, _Reader(folder, model)
        self.shape = {key: value for key, value in values_of(model).items() if key not in NOT_MATHS}
        shapes = self.tensors.shapes
        self.weight_shapes = {name: shapes[name] for name in shapes if _WEIGHT.fullmatch(name)}
        self._check_model(model)
        if model.tie_embeddings:
            self.weight_shapes.pop(_OUTPUT, None)
        # The updates that the optimizer has made, if the run goes on with its state
        self.updates: int | None = None
        if not config.checkpoint.initial_load_model_only:
            self.updates = self._updates_to_go_on_from(config)

    def tokenizers(self) -> Iterator[Tokenizer]:
        return iter(())

    source_tokenizers = tokenizers

    def source_files(self) -> dict[str, bytes]:
        return {}

    def _check_model(self, model: Model) -> None:
        found = self.weight_shapes
        if found.get(_EMBEDDING) != (model.vocab_size, model.dim):
            raise UserError(
                f"{self.folder} is a checkpoint of torchtitan, which does not say what model it "
                f"holds. Its embedding is {found.get(_EMBEDDING, 'absent')}, and this config's "
                f"{model.vocab_size, model.dim}. Give the config that torchtitan trained it with, "
                "or its model.name and model.flavor."
            )
        if any(name.endswith("moe.bias") for name in found) and model.balance != "bias":
            raise UserError(
                f"The routers of {self.folder} choose their experts with a bias. Set "
                'model.balance = "bias" to take it over.'
            )
        if model.tie_embeddings and _OUTPUT in found and not self._are_tied():
            raise UserError(
                f"The output layer of {self.folder} differs from its embedding. Set "
                "model.tie_embeddings = false."
            )

    def _are_tied(self) -> bool:
        block = next(row_blocks(tuple(map(range, self.weight_shapes[_EMBEDDING]))))
        both = torch.empty(2, *map(len, block))
        for name, values in zip((_EMBEDDING, _OUTPUT), both, strict=True):
            self.tensors.read(name, block, values)
        return torch.equal(*both)

    def _updates_to_go_on_from(self, config: Config) -> int:
        fix = "Set checkpoint.initial_load_model_only = true to take only its weights."
        if config.optimizer.name != "AdamW" or config.lora.rank:
            raise UserError(f"{self.folder} has the state of AdamW without adapters. {fix}")
        if (updates := self.tensors.updates()) is None:
            raise UserError(f"{self.folder} has no state of the optimizer. {fix}")
        if config.training.epochs is None and updates >= config.training.steps:
            raise UserError(
                f"{self.folder} is of step {updates}, and the run goes on from there. Raise "
                f"training.steps ({config.training.steps}) above that."
            )
        return updates


class _Reader:
    """Gives the weights and their moments under our names, and in our order of rows."""

    def __init__(self, folder: Location, model: Model) -> None:
        self._reader, self._head_dim = Reader(folder, set(names_in(folder))), model.head_dim
        # torchtitan's Llama rotates a head's neighbouring values. Its Qwen3 pairs them as we do.
        self._is_interleaved = not any(".q_norm." in name for name in self._reader.shapes)
        self._theirs = {ours: name for name in self._reader.shapes if (ours := _our_name(name))}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for ours, theirs in self._theirs.items():
            shape = self._reader.shapes[theirs]
            self.shapes[ours] = (shape[0] * shape[1], shape[2]) if len(shape) == 3 else shape

    def updates(self) -> int | None:
        if (name := f"optimizer.state.{_EMBEDDING}.step") not in self._reader.shapes:
            return None
        self._reader.read(name, (), count := torch.empty(()))
        return int(count)

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        theirs, (rows, *columns) = self._theirs[name], region
        shape = self._reader.shapes[theirs]
        is_stacked = len(shape) == 3  # [experts, rows, columns]
        if not is_stacked and not (self._is_interleaved and re.search(r"\.w[qk]\.", name)):
            return self._reader.read(theirs, region, out)

        # Read the whole experts or heads that the rows are in.
        height = shape[1] if is_stacked else self._head_dim
        first, last = rows.start // height, -(-rows.stop // height)
        values = torch.empty(last - first, height, len(columns[0]))
        if is_stacked:
            self._reader.read(theirs, (range(first, last), range(height), *columns), values)
        else:
            box = (range(first * height, last * height), *columns)
            self._reader.read(theirs, box, values.flatten(0, 1))
            values = torch.cat([values[:, 0::2], values[:, 1::2]], dim=1)
        out.copy_(values.flatten(0, 1)[rows.start - first * height :][: len(rows)])


def _our_name(theirs: str) -> str | None:
    """Rename a weight or a moment. Anything else, such as the data loader's state, gives None."""
    if moment := _MOMENT.fullmatch(theirs):
        return f"optimizer.{moment[2]}.{_our_name(moment[1])}"
    if not _WEIGHT.fullmatch(theirs):
        return None
    for pattern, replacement in _RENAMED.items():
        theirs = re.sub(pattern, replacement, theirs)
    return theirs
