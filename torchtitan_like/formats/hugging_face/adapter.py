"""PEFT's folder for a LoRA adapter: its names, and reading one together with its base."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from torchtitan_like.checkpoint.base import OnBase, open_base
from torchtitan_like.config.schema import Model, make_shape
from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.adapter_config import read_adapter_config
from torchtitan_like.formats.hugging_face.config import describe_model, without_tower_prefix
from torchtitan_like.formats.hugging_face.hub import (
    ADAPTER_WEIGHTS,
    small_files,
)
from torchtitan_like.formats.hugging_face.weights import (
    HuggingFaceFolder,
    their_joined,
    their_parts,
)
from torchtitan_like.formats.tokenizers import tokenizers_in
from torchtitan_like.model.description import describe

_PREFIX = "base_model.model."
_EMBEDDING, _OUTPUT = "tok_embeddings.weight", "output.weight"


def peft_parts(model: Model) -> dict[str, list[str]]:
    """Map our name of each weight and adapter to PEFT's tensors, whose rows it stacks."""
    parts = {}
    for name, theirs in their_parts(model, describe_model(model)["model_type"]).items():
        parts[name] = [_PREFIX + each for each in theirs]
        if name.endswith(".weight"):
            modules = [each.removesuffix(".weight") for each in parts[name]]
            for ours, factor in (("lora_a", "lora_A"), ("lora_b", "lora_B")):
                parts[name.removesuffix("weight") + ours] = [
                    f"{x}.{factor}.weight" for x in modules
                ]
    return parts


def module_of(peft_name: str) -> str:
    """Return the path, in `transformers`' model, of the module that has one of PEFT's tensors."""
    path = peft_name.removeprefix(_PREFIX).rpartition(".")[0]
    return path.removesuffix(".lora_A").removesuffix(".lora_B")


def _stacked_modules(model: Model) -> dict[str, dict[str, range]]:
    """Map each linear layer of theirs that stacks several of ours to those, with their rows."""
    return {
        _PREFIX + name.removesuffix(".weight"): {
            _PREFIX + part.removesuffix(".weight"): cut.rows for part, cut in cuts.items()
        }
        for name, (shape, cuts) in their_joined(model).items()
        if name.endswith(".weight") and len(shape) == 2 and cuts
    }


def join_adapters(tensors: dict[str, Tensor], model: Model) -> None:
    """Replace the adapters of a stacked layer's parts by one, whose rank is the sum of theirs."""
    for module, parts in _stacked_modules(model).items():
        height, downs, ups = sum(map(len, parts.values())), [], []
        for part, rows in parts.items():
            if f"{part}.lora_A.weight" in tensors:
                downs.append(tensors.pop(f"{part}.lora_A.weight"))
                up = tensors.pop(f"{part}.lora_B.weight")
                ups.append(F.pad(up, (0, 0, rows.start, height - rows.stop)))
        if downs:
            tensors[f"{module}.lora_A.weight"] = torch.cat(downs)
            tensors[f"{module}.lora_B.weight"] = torch.cat(ups, dim=1)


def _split_adapters(tensors: dict[str, Tensor], model: Model) -> None:
    """Give each part of a stacked layer its rows of that layer's adapter."""
    for module, parts in _stacked_modules(model).items():
        names = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        if all(name in tensors for name in names):
            down, up = map(tensors.pop, names)
            for part, rows in parts.items():
                tensors[f"{part}.lora_A.weight"] = down
                tensors[f"{part}.lora_B.weight"] = up[rows.start : rows.stop]


def with_tower_prefix(name: str) -> str:
    """Spell a name of PEFT's or a module's path as it is in a loaded multimodal model."""
    return re.sub(r"model\.(?=layers\.|embed_tokens|norm)", "model.language_model.", name, count=1)


class AdapterFolder(HuggingFaceFolder):
    """To a run that starts from it, this looks like a LoRA run's checkpoint with only weights."""

    def __init__(self, folder: Path, base_path: str | None) -> None:
        lora, base_name, is_tied, _ = read_adapter_config(folder, base_path)
        self.folder, self.base = folder, open_base(base_name, folder)
        model = make_shape(self.base.shape)
        own = _read_tensors(folder / ADAPTER_WEIGHTS, model)
        if model.tie_embeddings:
            _join_tables(own, folder, is_tied)
        self.tensors = OnBase(_InMemory(own), self.base, base_name)  # type: ignore[assignment]
        self.weight_shapes = self.tensors.shapes
        self.shape = self.base.shape | {"vocab_size": self.weight_shapes[_EMBEDDING][0]}
        in_full = tuple(name for name in own if not is_adapter(name))
        self.lora = replace(lora, targets=_targets(own, model), train_in_full=in_full)

    def tokenizers(self) -> Iterator[Tokenizer]:
        return iter([*tokenizers_in(self.folder)] or self.base.tokenizers())

    def source_tokenizers(self) -> Iterator[Tokenizer]:
        return iter([*tokenizers_in(self.folder)] or self.base.source_tokenizers())

    def source_files(self) -> dict[str, bytes]:
        files = self.base.source_files()
        if next(tokenizers_in(self.folder), None):  # none of the base's tokenizer files then apply
            files = {
                name: files[name]
                for name in files.keys() & {"config.json", "generation_config.json"}
            }
        return files | small_files(self.folder)


class _InMemory:
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.shapes = {name: tuple(values.shape) for name, values in tensors.items()}

    def read(self, name: str, region: tuple[range, ...], out: Tensor) -> None:
        out.copy_(self.tensors[name][tuple(slice(each.start, each.stop) for each in region)])


def _read_tensors(path: Path, model: Model) -> dict[str, Tensor]:
    try:
        theirs = load_file(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read: {str(error)[:200]}. Download it again.") from None
    # An adapted layer's own bias or weight is saved under the wrapper's name for that layer.
    theirs = {name.replace(".base_layer.", "."): values for name, values in theirs.items()}
    theirs = {without_tower_prefix(name): values for name, values in theirs.items()}
    _split_adapters(theirs, model)
    ours = {}
    for name, parts in peft_parts(model).items():
        if (
            len({theirs[x].shape if x in theirs else None for x in parts}) == 1
            and parts[0] in theirs
        ):
            ours[name] = torch.cat([theirs.pop(part) for part in parts])
    matrices = _matrices(model)
    foreign = [
        *theirs,
        *(x for x in ours if is_adapter(x) and x.rpartition(".")[0] not in matrices),
    ]
    if foreign or not any(map(is_adapter, ours)):
        has = f"has {min(foreign)}, which is" if foreign else "has"
        raise UserError(
            f"{path} {has} no adapter of a matrix in the base model's blocks. Check the base, or "
            "merge the adapter with PEFT's merge_and_unload and give that model."
        )
    return ours


def _matrices(model: Model) -> list[str]:
    """List the paths of the modules that can have an adapter."""
    weights = (x for x in describe(model).parameters if x.kind in ("matrix", "expert"))
    return [x.name.removesuffix(".weight") for x in weights if x.name.startswith("layers.")]


def _targets(tensors: dict[str, Tensor], model: Model) -> tuple[str, ...]:
    """Name the adapted matrices for lora.targets, without the layer where all layers agree."""
    bare = [path for path in _matrices(model) if f"{path}.lora_a" not in tensors]
    adapted = [path for path in _matrices(model) if path not in bare]
    in_some_layers = {path.split(".", 2)[2] for path in bare}
    short = ((path, path.split(".", 2)[2]) for path in adapted)
    names = (path if inner in in_some_layers else inner for path, inner in short)
    return tuple(dict.fromkeys(names)) if bare else ()


def _join_tables(tensors: dict[str, Tensor], folder: Path, is_tied: bool) -> None:
    """Leave one table for a tied model. PEFT trains a copy of each, and so may have untied them."""
    tables = [tensors.pop(name) for name in (_EMBEDDING, _OUTPUT) if name in tensors]
    if not tables:
        return
    if not (torch.equal(*tables) if len(tables) == 2 else is_tied):
        raise UserError(
            f"{folder} has trained the embedding and the output layer apart, but its base ties "
            "them. Merge the adapter with PEFT's merge_and_unload, set that model's "
            "tie_word_embeddings to false, and give it."
        )
    tensors[_EMBEDDING] = tables[0]
