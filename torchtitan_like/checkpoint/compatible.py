"""Checks that stored weights, and a place in the data, mean the same in this run."""

from typing import TYPE_CHECKING, Union

from torchtitan_like.checkpoint.state import parameter_shapes
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.config import Config
from torchtitan_like.config.schema import SHAPE_KEYS, Model
from torchtitan_like.data import Corpus
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

if TYPE_CHECKING:
    from torchtitan_like.checkpoint.hugging_face import HuggingFaceFolder

Source = Union[Stored, "HuggingFaceFolder"]


def check_model(source: Source, model: Model) -> None:
    """Refuse weights of other sizes. Other keys, such as RoPE's, may change with a warning."""
    differences = {
        name: f"model.{name} is {getattr(model, name, 'not a key')} here and {value} there"
        for name, value in source.shape.items()
        if getattr(model, name, None) != value
    }
    if model.rope_scaling_factor == source.shape["rope_scaling_factor"] == 1:
        differences.pop("rope_original_seq_len", None)  # it means nothing without scaling
    sizes = [name for name in SHAPE_KEYS if not name.startswith(("rope_", "norm_"))]
    if fatal := [text for name, text in differences.items() if name in sizes]:
        fix = "Use its shape, or a new job.dump_folder"
        fix = fix if isinstance(source, Stored) else 'model.flavor = "hf" takes its shape'
        raise UserError(f"{source.folder} holds another model: {'; '.join(fatal)}. {fix}.")
    ours, theirs = parameter_shapes(model), source.weight_shapes
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise UserError(
                f"{source.folder} does not fit the model: {name} is {ours.get(name, 'absent')} "
                f"here and {theirs.get(name, 'absent')} there. Check that the folder is complete, "
                "and from the same model code and keys."
                + "".join(f" {text}." for text in differences.values())
            )
    for text in differences.values():
        log.warning(f"The weights of {source.folder} were trained otherwise: {text}.")


def check_tokenizer(source: Source, config: Config, corpus: Corpus) -> bool:
    """Refuse another tokenizer unless that is allowed, and return whether it has changed."""
    if (ours := corpus.tokenizer) is None:
        return False
    theirs = None
    for theirs in source.tokenizers():
        if ours.fingerprint == theirs.fingerprint:
            return False
    if theirs is None:
        return False
    change = f"{source.folder} was trained with one tokenizer ({theirs}), and this run has another"
    if not config.checkpoint.allow_tokenizer_change:
        raise UserError(
            f"{change} ({ours}). Point model.tokenizer_path to the one in that folder, or set "
            "checkpoint.allow_tokenizer_change."
        )
    log.warning(f"{change} ({ours}).")
    return True


def data_changed(stored: Stored, config: Config, corpus: Corpus) -> bool:
    """Return whether the stored place in the data is lost, and refuse that unless it is allowed."""
    new_tokenizer = check_tokenizer(stored, config, corpus)
    now = {"debug.seed": config.debug.seed, "training.seq_len": config.training.seq_len}
    changes = [
        f"{name} was {stored.settings.get(name)} and is {value}"
        for name, value in now.items()
        if stored.settings.get(name) != value
    ]
    if stored.manifest.data != corpus.fingerprint:
        changes.append(
            "the training data differs in content, tokenizer, mixture or held-out share (which a "
            "small corpus gives up for a larger training.global_batch_size)"
        )
    if not changes:
        return False
    change = f"The place in the data of {stored.folder} is lost: {'; '.join(changes)}."
    if not (new_tokenizer or config.checkpoint.allow_data_change):
        raise UserError(
            f"{change} Undo that, or set checkpoint.allow_data_change to go on from the start of "
            "the new data."
        )
    log.warning(f"{change} The data starts from its beginning.")
    return True
