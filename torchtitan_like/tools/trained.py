"""A checkpoint as the commands see it: a model that needs no config file and no training data."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from torchtitan_like.checkpoint.compatible import check_model
from torchtitan_like.checkpoint.folder import locate
from torchtitan_like.checkpoint.state import parameter_shapes
from torchtitan_like.checkpoint.stored import CONFIG, MANIFEST, Stored
from torchtitan_like.config import load_config
from torchtitan_like.config.load import as_flags
from torchtitan_like.config.schema import Model
from torchtitan_like.data import Tokenizer, load_tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.tools.arguments import Parser


@dataclass(frozen=True)
class Trained:
    stored: Stored
    model: Model
    shapes: dict[str, tuple[int, ...]]  # of the weights, in the model's order
    seq_len: int
    tokenizer: Tokenizer | None


def open_trained(path: str | Path, tokenizer_path: str | None = None) -> Trained:
    path = Path(os.path.expanduser(path))
    if (folder := locate(path)) is None:
        cause = f"has no {MANIFEST} and no step-N folder" if path.exists() else "does not exist"
        raise UserError(
            f"{path} {cause}. Give a checkpoint, or the folder of a run with checkpoint.enable."
        )
    log.info(f"Checking {folder}.")
    stored = Stored(folder)
    stored.verify(weights_only=True)
    flags = as_flags({f"model.{name}": value for name, value in stored.shape.items()})
    if stored.settings.get("model.flavor") == "hf":
        flags.append("--model.flavor=hf")
    seq_len = stored.settings.get("training.seq_len")
    try:
        config = load_config([*flags, f"--training.seq_len={seq_len}"], world_size=1)
    except UserError as error:
        raise UserError(f"{folder / CONFIG} does not describe a model: {error}") from None
    model = config.model
    check_model(stored, model)
    tokenizer = (
        load_tokenizer(tokenizer_path) if tokenizer_path else next(stored.tokenizers(), None)
    )
    if tokenizer is not None and tokenizer.vocab_size > model.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.vocab_size} ids, but the model only {model.vocab_size}. "
            "Give --tokenizer the one that the model was trained with."
        )
    return Trained(stored, model, parameter_shapes(model), config.training.seq_len, tokenizer)


def parser_for_checkpoint(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = Parser(prog=command, description=description, allow_abbrev=False)
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT_DIR", help="a step-N folder, or a run's for its latest"
    )
    parser.add_argument(
        "--tokenizer", metavar="PATH", help="for a run on token files, whose checkpoint has none"
    )
    return parser
