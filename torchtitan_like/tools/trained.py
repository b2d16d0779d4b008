"""A trained model as the commands see it: one that needs no config file and no training data."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic

from torchtitan_like.checkpoint.average import averaged, earlier_folders
from torchtitan_like.checkpoint.base import merged, with_base
from torchtitan_like.checkpoint.compatible import Source, check_weights
from torchtitan_like.checkpoint.record import (
    CONFIG,
    MANIFEST,
    is_torchtitans,
    locate,
    typed_settings,
)
from torchtitan_like.checkpoint.state import parameter_shapes
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.config import load_config
from torchtitan_like.config.keys import values_of
from torchtitan_like.config.load import as_flags, read_config
from torchtitan_like.config.schema import Model, Training, Tuning
from torchtitan_like.data import Tokenizer, load_tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.adapter import AdapterFolder
from torchtitan_like.formats.hugging_face.config import text_config
from torchtitan_like.formats.hugging_face.hub import is_adapter_folder, local_path, place_of
from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder
from torchtitan_like.log import log
from torchtitan_like.storage import Location
from torchtitan_like.tools.arguments import Parser

# The keys under which a model's loss is that of its training. An export has them in a file.
TRAINED_WITH = (
    *("training.seq_len", "training.document_mask", "data.train_on", "data.eos_id"),
    "data.start_token",
    *("data.special_tokens", "data.token_dtype", "data.prefer_chat", "data.chat_date"),
    *("data.chat_template_kwargs", "data.chat_accept_loss"),
)
TRAINED_WITH_FILE = "trained_with.json"


class TrainedWith(pydantic.BaseModel):
    version: Literal[1] = 1
    settings: dict[str, Any]


@dataclass(frozen=True)
class Trained:
    stored: Source
    model: Model
    shapes: dict[str, tuple[int, ...]]  # of the weights, in the model's order
    seq_len: int
    tokenizer: Tokenizer | None
    flags: tuple[str, ...]  # those that give this model and length
    settings: dict[str, Any]  # the TRAINED_WITH keys, if this trainer trained it
    tuning: Tuning  # its adapters, which `stored` holds apart from their matrices

    @property
    def starts_texts(self) -> bool:
        """Tell whether the model has learnt to expect its tokenizer's start token before a text."""
        return bool(
            self.tokenizer and self.tokenizer.start_ids(self.settings.get("data.start_token"))
        )


def open_trained(
    path: str | Path,
    tokenizer_path: str | None = None,
    flags: Sequence[str] = (),
    average: int = 1,
    base: str | None = None,
) -> Trained:
    """Open a checkpoint, a run's latest, or a Hugging Face model. `flags` may change [model].

    The weights are the mean of `average` checkpoints: this one, and those before it.
    `base` is the place of a base model that has moved.
    """
    stored = _open(path, base) if average == 1 else _open_mean(path, average, base)
    shape = {f"model.{name}": value for name, value in stored.shape.items()}
    if stored.lora.rank:
        shape |= values_of(stored.lora, "lora.")
        if isinstance(stored, Stored):
            shape["training.frozen_dtype"] = stored.settings["training.frozen_dtype"]
    elif isinstance(stored, Stored) and stored.settings["training.frozen_dtype"] == "float8":
        log.info("The frozen weights are taken as they are stored, and are not rounded to FP8.")
    if isinstance(stored, Stored):
        settings = {name: stored.settings[name] for name in TRAINED_WITH}
        settings["data.start_token"] = stored.history.starts_texts()
    else:
        settings = _read_trained_with(stored.folder / TRAINED_WITH_FILE)
        source = text_config(json.loads(stored.source_files().get("config.json", b"{}")))
        context = source.get("max_position_embeddings")
        shape["training.seq_len"] = min(context or Training.seq_len, Training.seq_len)
    if settings:
        shape["training.seq_len"] = settings["training.seq_len"]
    ours = as_flags(shape | {"model.flavor": "hf"})
    try:
        config = load_config(ours, world_size=1, resume=False)
    except UserError as error:
        raise UserError(f"{stored.folder / CONFIG} does not describe a model: {error}") from None
    model = read_config([*ours, *flags]).model if flags else config.model
    for difference in check_weights(stored, model, config.tuning).values():
        log.warning(f"The model differs from that of {stored.folder}: {difference}.")
    given = tokenizer_path or model.tokenizer_path or model.hf_assets_path
    tokenizer = load_tokenizer(given) if given else next(stored.tokenizers(), None)
    if given and tokenizer and tokenizer.vocab_size > model.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} ids, but the model only {model.vocab_size}. "
            "Give the one that the model was trained with."
        )
    shapes, seq_len = parameter_shapes(model), config.training.seq_len
    return Trained(stored, model, shapes, seq_len, tokenizer, tuple(ours), settings, config.tuning)


def _read_trained_with(path: Location) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        saved = TrainedWith.model_validate_json(path.read_bytes()).settings
    except (OSError, pydantic.ValidationError):
        raise UserError(
            f"{path} is damaged, or from a newer torchtitan_like. Upgrade that, or delete the file."
        ) from None
    typed = typed_settings({k: "" if v is None else v for k, v in saved.items()}, str(path))
    return {name: typed[name] for name in TRAINED_WITH}


def _open(given: str | Location, base: str | None) -> Source:
    path = local_path(str(given), weights=True)
    if is_adapter_folder(path):
        return AdapterFolder(path, base)
    is_theirs = (path / "config.json").is_file()
    source = HuggingFaceFolder(path) if is_theirs else _open_checkpoint(place_of(str(given)))
    if isinstance(source, Stored) and source.manifest.base:
        return with_base(source, base)
    if base:
        raise UserError(f"{source.folder} holds all of its weights, and has no base. Drop --base.")
    return source


def _open_checkpoint(path: Location) -> Stored:
    if (folder := locate(path)) is None:
        has = f"has no {MANIFEST}, step-N folder or config.json"
        raise UserError(
            f"{path} {has if path.exists() else 'does not exist'}. Give a checkpoint, the folder "
            "of a run, or a Hugging Face model."
        )
    if is_torchtitans(folder):
        raise UserError(
            f"{folder} is a checkpoint of torchtitan, which does not say what model it holds. "
            "Start a run from it with checkpoint.initial_load_path, and give that run."
        )
    log.info(f"Checking {folder}.")
    stored = Stored(folder)
    stored.verify(weights_only=True)
    return stored


def _open_mean(path: str | Path, count: int, base: str | None) -> Stored:
    """Merge adapters first: the mean of their products is not the product of their means."""
    if count < 1:
        raise UserError(f"--average is {count}. Give a number of checkpoints, from 1.")
    last = merged(_open(path, base))
    if not isinstance(last, Stored):
        raise UserError(f"--average needs a run's checkpoints, but {path} is a Hugging Face model.")
    earlier: list[Any] = [merged(_open(x, base)) for x in earlier_folders(last, count)]
    return averaged(last, earlier)


def parser_for_checkpoint(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = Parser(prog=command, description=description, allow_abbrev=False)
    parser.add_argument(
        "checkpoint",
        metavar="MODEL",
        help="a step-N folder, a run's folder for its latest, or the folder or name of a Hugging "
        "Face model or PEFT adapter",
    )
    parser.add_argument(
        "--tokenizer", metavar="PATH", help="for a run on token files, whose checkpoint has none"
    )
    parser.add_argument(
        "--base", metavar="PATH", help="for LoRA or frozen weights: the base model, if it has moved"
    )
    parser.add_argument(
        "--average",
        type=int,
        default=1,
        metavar="N",
        help="take the mean of the weights of this checkpoint and the N - 1 before it",
    )
    return parser
