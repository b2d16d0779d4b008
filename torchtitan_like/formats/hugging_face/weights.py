"""Hugging Face's names for the weights, and reading them from its files.

Both sides pair RoPE's values in the same way, so only the names differ, and that each expert has
tensors of its own there.
"""

import json
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from torchtitan_like.checkpoint.state import row_blocks
from torchtitan_like.config.schema import Model
from torchtitan_like.config.tuning import Lora
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.config import read_shape
from torchtitan_like.formats.hugging_face.hub import small_files
from torchtitan_like.formats.tokenizers import tokenizers_in
from torchtitan_like.log import heartbeat, log
from torchtitan_like.model.description import describe

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = "pytorch_model.bin"
_EMBEDDING, _OUTPUT = "tok_embeddings.weight", "output.weight"

# Our path of a module -> theirs. Each expert has a module of its own there.
ENDS = {"tok_embeddings": "model.embed_tokens", "norm": "model.norm", "output": "lm_head"}
IN_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "moe.router": "mlp.gate",
    "moe.experts.w1": "mlp.experts.{}.gate_proj",
    "moe.experts.w3": "mlp.experts.{}.up_proj",
    "moe.experts.w2": "mlp.experts.{}.down_proj",
}
_IN_MIXTRAL_BLOCK = IN_BLOCK | {
    "moe.router": "block_sparse_moe.gate",
    "moe.experts.w1": "block_sparse_moe.experts.{}.w1",
    "moe.experts.w3": "block_sparse_moe.experts.{}.w3",
    "moe.experts.w2": "block_sparse_moe.experts.{}.w2",
}


def their_parts(model: Model, model_type: str = "") -> dict[str, list[str]]:
    """Map our name of each weight that they have to their tensors, whose rows it stacks."""
    in_block = _IN_MIXTRAL_BLOCK if model_type == "mixtral" else IN_BLOCK
    parts = {f"{ours}.weight": [f"{theirs}.weight"] for ours, theirs in ENDS.items()}
    for layer, block in enumerate(describe(model).blocks):
        for weight in block.weights:
            path, _, attribute = weight.name.rpartition(".")
            if path in in_block:
                name = f"model.layers.{layer}.{in_block[path]}.{attribute}"
                count = model.n_experts if weight.kind == "expert" else 1
                parts[f"layers.{layer}.{weight.name}"] = [name.format(n) for n in range(count)]
    return parts


class HuggingFaceFolder:
    """To a run that starts from it, this looks like a checkpoint with only weights."""

    lora = Lora()

    def __init__(self, folder: Path) -> None:
        self.folder, self.shape = folder, read_shape(folder)
        self.tensors = _Reader(_weight_files(folder), Model(**self.shape))
        self.weight_shapes = dict(self.tensors.shapes)
        has_output = self.shape["tie_embeddings"] and self.weight_shapes.pop(_OUTPUT, None)
        if has_output and not self.tensors.equal(_OUTPUT, _EMBEDDING):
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


class _Place(NamedTuple):
    """Where one of their matrices is: a whole tensor, or some rows of one expert in a fused one."""

    path: Path
    name: str
    shape: tuple[int, ...]
    expert: tuple[int, ...] = ()
    top: int = 0


def _places_in(path: Path) -> Iterator[tuple[str, _Place, torch.dtype]]:
    """List a file's matrices. `transformers` 5 can also save a layer's experts as two tensors."""
    with _opened(path) as tensors:
        for name, stored in tensors.items():
            shape = tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
            dtype, (stem, _, last) = stored[:0].dtype, name.rpartition(".")
            if not stem.endswith(".experts") or len(shape) != 3:
                yield name, _Place(path, name, shape), dtype
                continue
            kinds = last.split("_")[:-1]  # gate and up, or down
            rows = shape[1] // max(len(kinds), 1)
            for expert, (half, kind) in product(range(shape[0]), enumerate(kinds)):
                place = _Place(path, name, (rows, shape[2]), (expert,), half * rows)
                yield f"{stem}.{expert}.{kind}_proj.weight", place, dtype


class _Reader:
    def __init__(self, files: list[Path], model: Model) -> None:
        parts = their_parts(model)
        ours = {
            spelled: (name, number)
            for model_type in ("", "mixtral")
            for name, names in their_parts(model, model_type).items()
            for number, theirs in enumerate(names)
            for spelled in (theirs, theirs.removeprefix("model."))  # saved without its output layer
        }
        self._places: dict[str, dict[int, _Place]] = {}
        unused = []
        for theirs, place, dtype in chain.from_iterable(map(_places_in, files)):
            if theirs not in ours:
                if not theirs.endswith(".inv_freq"):  # RoPE's frequencies, which we compute
                    unused.append(theirs)
            elif dtype.itemsize < 2 or not dtype.is_floating_point:
                raise UserError(
                    f"{place.path} holds {theirs} as {dtype}. Give a model that is not quantized."
                )
            else:
                self._places.setdefault(ours[theirs][0], {})[ours[theirs][1]] = place
        if unused:
            log.warning(
                f"{len(unused)} weight(s) in {files[0].parent} are no part of the model that its "
                f"config.json describes, and are left out. The first is {min(unused)}."
            )
        if model.tie_embeddings and _OUTPUT in self._places:  # either may be the stored one
            self._places.setdefault(_EMBEDDING, self._places[_OUTPUT])
        self.shapes: dict[str, tuple[int, ...]] = {}
        for name, places in self._places.items():
            (rows, *columns), *others = {place.shape for place in places.values()}
            if not others and len(places) == len(parts[name]):
                self.shapes[name] = (rows * len(places), *columns)

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        (rows, *columns), places = region, self._places[name]
        height = places[0].shape[0]
        for number in range(rows.start // height, -(-rows.stop // height)):
            place, first = places[number], number * height
            own = range(max(rows.start, first), min(rows.stop, first + height))
            for block in row_blocks((own, *columns)):
                top, stop = block[0].start, block[0].stop
                box = [slice(top - first + place.top, stop - first + place.top)]
                box += [slice(each.start, each.stop) for each in columns]
                # Mapped anew each time, so that its pages do not pile up.
                with _opened(place.path, place.name) as tensors:
                    values = tensors[place.name][(*place.expert, *box)]
                    out[top - rows.start : stop - rows.start].copy_(values)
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
