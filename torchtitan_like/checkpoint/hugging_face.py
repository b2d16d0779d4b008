"""Hugging Face's names for the weights, and reading them from its files.

Both sides pair RoPE's values in the same way, so only the names differ.
"""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchtitan_like.checkpoint.state import Shard, row_blocks
from torchtitan_like.config.hub import small_files
from torchtitan_like.config.hugging_face import read_shape
from torchtitan_like.config.schema import Model
from torchtitan_like.config.weights import BLOCK, EMBEDDING, ENDS, OPTIONAL, OUTPUT, block_weights
from torchtitan_like.data import Tokenizer
from torchtitan_like.data.readers.tokenizers import tokenizers_in
from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat, log

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin"


def their_names(n_layers: int) -> dict[str, str]:
    """Map our name of each weight to theirs."""
    return {spec.name: spec.hf_name for spec in ENDS} | {
        f"layers.{layer}.{spec.name}": f"model.layers.{layer}.{spec.hf_name}"
        for layer in range(n_layers)
        for spec in (*BLOCK, *OPTIONAL)
    }


class HuggingFaceFolder:
    """To a run that starts from it, this looks like a checkpoint with only weights."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.shape = folder, read_shape(folder)
        self.tensors = _Reader(_weight_files(folder), Model(**self.shape))
        self.weight_shapes = dict(self.tensors.shapes)
        has_output = self.shape["tie_embeddings"] and self.weight_shapes.pop(OUTPUT.name, None)
        if has_output and not self.tensors.equal(OUTPUT.name, EMBEDDING.name):
            raise UserError(
                f"{folder / 'config.json'} ties the embeddings, but lm_head.weight differs from "
                "them. In a copy of the folder, set its tie_word_embeddings to false."
            )

    def tokenizers(self) -> Iterator[Tokenizer]:
        return tokenizers_in(self.folder)

    source_tokenizers = tokenizers

    def source_files(self) -> dict[str, bytes]:
        return small_files(self.folder)


def _weight_files(folder: Path) -> list[Path]:
    for name in (WEIGHTS, INDEX, _PICKLED, f"{_PICKLED}.index.json"):
        if not (path := folder / name).exists():
            continue
        if path.suffix != ".json":
            return [path]
        try:
            names = set(json.loads(path.read_bytes())["weight_map"].values())
            return sorted(folder / Path(name).name for name in names)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} cannot be read: {error!r}. Download it again.") from None
    raise UserError(f"{folder} has no {WEIGHTS}, {INDEX} or {_PICKLED}. Download them.")


class _Reader:
    def __init__(self, files: list[Path], model: Model) -> None:
        rows = {spec.name for spec in (*block_weights(model), *ENDS)}
        our_names = {
            spelled: ours
            for ours, theirs in their_names(model.n_layers).items()
            for spelled in (theirs, theirs.removeprefix("model."))  # saved without its output layer
            if ours in rows or ours.split(".", 2)[-1] in rows
        }
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, tuple[Path, str]] = {}
        unused = []
        for path in files:
            with _opened(path) as tensors:
                for theirs, stored in tensors.items():
                    if (name := our_names.get(theirs)) is None:
                        unused += [theirs] * (not theirs.endswith(".inv_freq"))  # RoPE's
                        continue
                    if (dtype := stored[:0].dtype).itemsize < 2 or not dtype.is_floating_point:
                        raise UserError(
                            f"{path} holds {theirs} as {dtype}. Give a model that is not quantized."
                        )
                    is_whole = isinstance(stored, Tensor)
                    self.shapes[name] = tuple(stored.shape if is_whole else stored.get_shape())
                    self._places[name] = (path, theirs)
        if unused:
            log.warning(
                f"{len(unused)} weight(s) in {files[0].parent} are no part of the model that its "
                f"config.json describes, and are left out. The first is {min(unused)}."
            )
        if model.tie_embeddings and OUTPUT.name in self.shapes:  # either may be the stored one
            self.shapes.setdefault(EMBEDDING.name, self.shapes[OUTPUT.name])
            self._places.setdefault(EMBEDDING.name, self._places[OUTPUT.name])

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        path, theirs = self._places[name]
        for piece in Shard("weights", name, self.shapes[name], region, out).pieces():
            with _opened(path, theirs) as tensors:  # mapped anew, so that its pages do not pile up
                box = tuple(slice(each.start, each.stop) for each in piece.region)
                piece.values.copy_(tensors[theirs][box])
            heartbeat.tick()

    def equal(self, name: str, other: str) -> bool:
        shape = self.shapes[name]
        if shape != self.shapes.get(other):
            return False
        for block in row_blocks(tuple(map(range, shape))):
            first, second = torch.empty(2, *map(len, block))
            self.read(name, block, first)
            self.read(other, block, second)
            if not torch.equal(first, second):
                return False
        return True


@contextmanager
def _opened(path: Path, only: str | None = None) -> Iterator[dict[str, Any]]:
    """Map a file's tensors, of which only what is sliced is read."""
    try:
        if path.suffix == ".bin":
            yield torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        else:
            with safe_open(path, "pt") as file:
                names = [only] if only else file.keys()
                yield {name: file.get_slice(name) for name in names}
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise UserError(
            f"{path} cannot be read: {str(error)[:200]}. Download it again, or run `git lfs pull` "
            "in a clone."
        ) from None
