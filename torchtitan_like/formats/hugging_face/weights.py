"""Hugging Face's names for the weights, in both directions.

Both sides pair RoPE's values in the same way, so mostly only the names differ, and that each expert
has tensors of its own there. Where one of their tensors joins several weights, each of those has a
name as if it were stored alone, and a `Cut` says where it is.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_like.checkpoint.state import row_blocks
from torchtitan_like.cluster.shards import piece
from torchtitan_like.config.schema import Model, make_shape
from torchtitan_like.config.tuning import Lora
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.config import (
    hugging_face_of,
    read_config_json,
    read_shape,
    without_tower_prefix,
)
from torchtitan_like.formats.hugging_face.files import TensorFiles
from torchtitan_like.formats.hugging_face.hub import small_files
from torchtitan_like.formats.hugging_face.mapping import Cut, Joined
from torchtitan_like.formats.tokenizers import tokenizers_in
from torchtitan_like.log import heartbeat, log
from torchtitan_like.model.description import describe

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

Region = tuple[range, ...]


def their_parts(model: Model, model_type: str = "") -> dict[str, list[str]]:
    """Map our name of each weight that they have to their tensors, whose rows it stacks."""
    in_block = IN_BLOCK | dict(hugging_face_of(model.architecture, model_type).names)
    parts = {f"{ours}.weight": [f"{theirs}.weight"] for ours, theirs in ENDS.items()}
    for name in describe(model).weights:
        if not name.startswith("layers."):
            continue
        _, layer, inner = name.split(".", 2)
        path, _, attribute = inner.rpartition(".")
        if inner in in_block or path in in_block:
            theirs = in_block.get(inner) or f"{in_block[path]}.{attribute}"
            count = model.n_experts if "{}" in theirs else 1
            parts[name] = [f"model.layers.{layer}.{theirs.format(n)}" for n in range(count)]
    return parts


def their_joined(model: Model, model_type: str = "") -> dict[str, Joined]:
    """List their tensors that hold several of `their_parts`, or none, under full names."""
    in_layer, joined = hugging_face_of(model.architecture, model_type).joined, {}
    for layer in range(model.n_layers):
        prefix = f"model.layers.{layer}."
        for name, (shape, cuts) in (in_layer(model, layer) if in_layer else {}).items():
            joined[prefix + name] = Joined(shape, {prefix + part: cuts[part] for part in cuts})
    return joined


class TheirTensor(NamedTuple):
    """One tensor of an export: a region of one of our weights, or several that are joined."""

    shape: tuple[int, ...]
    pieces: list[tuple[str, Region, Cut | None]]  # our name, the region there, and its place here

    def blocks(
        self, read: Callable[[str, Region, Tensor], None], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        """Yield the values in order: some rows at a time, or of joined ones an expert at a time."""

        def fetch(name: str, region: Region) -> Tensor:
            read(name, region, values := torch.empty([*map(len, region)], dtype=dtype))
            return values

        by_expert = defaultdict(list)
        for name, region, cut in self.pieces:
            if cut is None:
                yield from (fetch(name, block) for block in row_blocks(region))
                return
            by_expert[cut.expert].append((name, region, cut))
        has_experts = bool(by_expert) and None not in by_expert
        for expert in range(self.shape[0]) if has_experts else [None]:
            joined = torch.zeros(self.shape[1:] if has_experts else self.shape, dtype=dtype)
            for name, region, (rows, _, transposed) in by_expert[expert]:
                by_row = joined.T if transposed else joined
                by_row[rows.start : rows.stop : rows.step] = fetch(name, region)
            yield joined


def their_tensors(model: Model, model_type: str) -> dict[str, TheirTensor]:
    """Lay an export out, by their names."""
    parts, joined = their_parts(model, model_type), their_joined(model, model_type)
    tensors = {name: TheirTensor(shape, []) for name, (shape, _) in joined.items()}
    homes = {part: name for name, (_, cuts) in joined.items() for part in cuts}
    for name, weight in describe(model).weights.items():
        if name not in parts:
            raise UserError(
                f"{name} has no name in Hugging Face's model. If transformers has such a weight, "
                "add it to IN_BLOCK in formats/hugging_face/weights.py. Otherwise, export with "
                "--remote-code."
            )
        rows, *columns = map(range, weight.shape)
        for number, part in enumerate(parts[name]):
            region = (piece(rows, len(parts[name]), number), *columns)
            if home := homes.get(part):
                tensors[home].pieces.append((name, region, joined[home].cuts[part]))
            else:
                tensors[part] = TheirTensor(tuple(map(len, region)), [(name, region, None)])
    return tensors


class HuggingFaceFolder:
    """To a run that starts from it, this looks like a checkpoint with only weights."""

    lora = Lora()

    def __init__(self, folder: Path) -> None:
        self.folder, self.shape = folder, read_shape(folder)
        self.tensors = _Reader(folder, make_shape(self.shape))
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


class _Place(NamedTuple):
    """Where one of `their_parts` is stored."""

    tensor: str
    shape: tuple[int, ...]  # of the part
    cut: Cut


def _fused_experts(name: str, shape: tuple[int, ...]) -> Joined | None:
    """`transformers` 5 can also save a layer's experts as two tensors."""
    stem, _, last = name.rpartition(".")
    kinds = last.split("_")[:-1]  # gate and up, or down
    if not stem.endswith(".experts") or len(shape) != 3 or not kinds:
        return None
    cuts = {
        f"{stem}.{expert}.{kind}_proj.weight": Cut(piece(range(shape[1]), len(kinds), n), expert)
        for expert, (n, kind) in product(range(shape[0]), enumerate(kinds))
    }
    return Joined(shape, cuts)


def _places_in(files: TensorFiles, joined: dict[str, Joined]) -> Iterator[tuple[str, _Place]]:
    for stored, shape in files.shapes.items():
        name = without_tower_prefix(stored)
        if name.startswith(("layers.", "embed_tokens.", "norm.")):  # saved without its output layer
            name = f"model.{name}"
        if not (several := joined.get(name) or _fused_experts(name, shape)):
            yield name, _Place(stored, shape, Cut(range(shape[0] if shape else 0)))
        elif several.shape != shape:
            raise UserError(
                f"{stored} has the shape {shape}, but config.json describes {several.shape}. Check "
                "that the folder's files are of one model."
            )
        else:
            for part, cut in several.cuts.items():
                sizes = shape if cut.expert is None else shape[1:]
                columns = sizes[:-1] if cut.transposed else sizes[1:]
                yield part, _Place(stored, (len(cut.rows), *columns), cut)


def _summary(names: set[str]) -> str:
    """Count weights by the module that they are in, such as a vision tower or a whole layer."""
    modules = Counter(re.sub(r"^((?:model\.)?(?:layers\.)?[^.]*).*", r"\1", x) for x in names)
    return ", ".join(f"{count} in {module}" for module, count in sorted(modules.items())[:8])


class _Reader:
    def __init__(self, folder: Path, model: Model) -> None:
        config = read_config_json(folder)
        model_type = config["model_type"]
        self._files = TensorFiles(folder, config.get("quantization_config") or {})
        parts = their_parts(model, model_type)
        ours = {
            theirs: (name, number)
            for spelling in (their_parts(model), parts)  # Mixtral's are stored in both
            for name, names in spelling.items()
            for number, theirs in enumerate(names)
        }
        self._places: dict[str, dict[int, _Place]] = {}
        unused = set()
        for theirs, place in _places_in(self._files, their_joined(model, model_type)):
            if theirs in ours:
                self._files.check_readable(place.tensor)
                self._places.setdefault(ours[theirs][0], {})[ours[theirs][1]] = place
            elif not theirs.endswith(".inv_freq"):  # RoPE's frequencies, which we compute
                unused.add(place.tensor)
        if unused:
            log.warning(
                f"{len(unused)} weight(s) in {folder} are no part of the text model, and are "
                f"neither trained nor exported: {_summary(unused)}. The first is {min(unused)}."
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
                values = self._read_part(place, place.cut.rows[top - first : stop - first], columns)
                out[top - rows.start : stop - rows.start].copy_(values)
                heartbeat.tick()

    def _read_part(self, place: _Place, rows: range, columns: list[range]) -> Tensor:
        _, expert, transposed = place.cut
        box = [slice(rows[0], rows[-1] + 1), *(slice(each.start, each.stop) for each in columns)]
        box = box[::-1] if transposed else box
        if expert is None:
            values = self._files.read(place.tensor, tuple(box))
        else:
            values = self._files.read(place.tensor, (slice(expert, expert + 1), *box))[0]
        return (values.T if transposed else values)[:: rows.step]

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
