"""Checks that stored weights, optimizer state and a place in the data mean the same in this run."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Union

from torchtitan_like.checkpoint.state import buffer_names, parameter_shapes, rule_names, state_names
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.config import Config
from torchtitan_like.config.inherit import changed_settings, decides_training
from torchtitan_like.config.keys import values_of
from torchtitan_like.config.schema import PLAIN, SIZE_KEYS, Model, Tuning
from torchtitan_like.config.tuning import is_adapter
from torchtitan_like.config.values import as_toml
from torchtitan_like.data import Corpus
from torchtitan_like.data.order import Place
from torchtitan_like.errors import UserError
from torchtitan_like.formats.tokenizers import extends
from torchtitan_like.log import log
from torchtitan_like.optim.rule import FROZEN

if TYPE_CHECKING:
    from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder
    from torchtitan_like.formats.torchtitan.checkpoint import TorchtitanCheckpoint

Source = Union[Stored, "HuggingFaceFolder", "TorchtitanCheckpoint"]

# These keys of [model] steer training, and leave what given weights compute as it is.
_BALANCING_KEYS = ("balance", "aux_loss_weight", "bias_rate")


def check_weights(
    source: Source, model: Model, tuning: Tuning = PLAIN, may_grow: bool = False
) -> dict[str, str]:
    """Refuse weights of other sizes. Describe each other key that makes them compute otherwise."""
    if may_grow and (rows := source.shape["vocab_size"]) < model.vocab_size:
        log.warning(
            f"The vocabulary grows from {rows:,} rows to {model.vocab_size:,}. Each new row starts "
            "as the mean of the old ones."
        )
        model = replace(model, vocab_size=rows)
    keys = values_of(model)
    differences = {
        name: f"model.{name} is {keys.get(name, 'not a key')} here and {value} there"
        for name, value in source.shape.items()
        if keys.get(name) != value and name not in _BALANCING_KEYS
    }
    if model.rope_scaling_factor == source.shape["rope_scaling_factor"] == 1:
        differences.pop("rope_original_seq_len", None)  # it means nothing without scaling
    if fatal := [text for name, text in differences.items() if name in SIZE_KEYS]:
        raise UserError(
            f"{source.folder} holds another model: {'; '.join(fatal)}. Drop model.flavor and those "
            "keys to take its shape, or start without it in a new job.dump_folder."
        )
    ours, theirs = parameter_shapes(model, tuning), source.weight_shapes
    _check_adapters(source, tuning, ours, may_grow)
    may_be_new = buffer_names(model) | {*filter(is_adapter, ours)} if may_grow else set()
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name) and (name in theirs or name not in may_be_new):
            raise UserError(
                f"{source.folder} does not fit the model: {name} is {ours.get(name, 'absent')} "
                f"here and {theirs.get(name, 'absent')} there. Check that the folder is complete, "
                "and from the same model code and keys."
                + "".join(f" {text}." for text in differences.values())
            )
    return differences


def _check_adapters(source: Source, tuning: Tuning, names: Iterable[str], may_add: bool) -> None:
    """Refuse settings under which the source's adapters would be dropped, or scaled otherwise."""
    if may_add and not source.lora.rank:
        return
    ours, theirs = ({*filter(is_adapter, each)} for each in (names, source.weight_shapes))
    has_same_size = (tuning.lora.rank, tuning.lora.alpha) == (source.lora.rank, source.lora.alpha)
    if has_same_size and (ours >= theirs if may_add else ours == theirs):
        return
    changes = "; ".join(
        f"lora.{name} is {as_toml(getattr(tuning.lora, name))} here and {as_toml(value)} there"
        for name, value in vars(source.lora).items()
        if getattr(tuning.lora, name) != value
    )
    raise UserError(
        f"The adapters are not those of {source.folder}: {changes or 'their names differ'}. Undo "
        "that. Or start other adapters in a new job.dump_folder, from what export_hf.py writes."
    )


def check_same_model(stored: Stored, config: Config) -> None:
    """Refuse to resume a run with other maths, unless that is allowed."""
    differences = check_weights(stored, config.model, config.tuning)
    _check_allowed(stored, list(differences.values()), config)


def check_initial_model(source: Source, config: Config) -> None:
    """Check the weights to tune. A key differs from theirs only where the user has set it."""
    differences = check_weights(source, config.model, config.tuning, may_grow=True)
    unknown = [text for name, text in differences.items() if name not in values_of(config.model)]
    _check_allowed(source, unknown, config)
    for text in differences.values():
        log.warning(f"The model differs from that of {source.folder}: {text}.")


def _check_allowed(source: Source, differences: list[str], config: Config) -> None:
    if differences and not config.checkpoint.allow_model_change:
        raise UserError(
            f"The model would compute something else than that of {source.folder}: "
            f"{'; '.join(differences)}. Undo that, or set checkpoint.allow_model_change."
        )


def check_steps(stored: Stored, config: Config, has_new_data: bool) -> None:
    """Log what has changed since the checkpoint, and refuse a run that could not train with it."""
    manifest, steps = stored.manifest, config.training.steps
    changes = {
        name: f"{_shown(before)} -> {_shown(now)}"
        for name, (before, now) in changed_settings(stored.settings, config).items()
    }
    for name, change in changes.items():
        log.info(f"{name} changed: {change}")
    if manifest.step > steps:
        raise UserError(
            f"{stored.folder} is past training.steps ({steps}). Raise that, choose an earlier "
            "checkpoint.load_step, or use a new job.dump_folder."
        )
    if manifest.weights_only and manifest.step < steps:
        raise UserError(
            f"{stored.folder} has only weights (checkpoint.last_save_model_only), so it cannot be "
            "resumed. Choose an earlier checkpoint.load_step, or take just its weights, with "
            "checkpoint.initial_load_path and a new job.dump_folder."
        )
    if manifest.step < steps:
        return
    unused = [f"{name}: {change}" for name, change in changes.items() if decides_training(name)]
    if has_new_data:
        unused.append("the new data")
    if unused or stored.folder.parent != config.checkpoint_folder:
        what = f"these would have no effect: {'; '.join(unused)}" if unused else "nothing is left"
        raise UserError(
            f"The run of {stored.folder} has had all of its {steps} steps, so {what}. Use a new "
            "job.dump_folder to train from the start, or raise training.steps to train on."
        )
    log.info("That was the last step. Raise training.steps to train on.")


def _shown(value: object) -> str:
    return "unset" if value is None else value if isinstance(value, str) else as_toml(value)


def weights_with_new_state(stored: Stored, config: Config) -> list[str]:
    """Refuse a change of optimizer unless it is allowed. Name the weights whose state restarts."""
    rules = rule_names(config)
    changed = [name for name, rule in rules.items() if stored.rules[name] != rule]
    if not changed:
        return []
    pairs = Counter((stored.rules[name], rules[name]) for name in changed)
    counts = ", ".join(f"{n} weight(s) from {old} to {new}" for (old, new), n in pairs.items())
    change = f"The optimizer is not that of {stored.folder}: it changes for {counts}."
    if not config.checkpoint.allow_optimizer_change:
        undo = f"Set optimizer.name back to {stored.settings['optimizer.name']}"
        if any(FROZEN.name in pair for pair in pairs):
            undo = "Freeze the same weights as before"
        raise UserError(f"{change} {undo}, or set checkpoint.allow_optimizer_change.")
    log.warning(f"{change} A moment of the same name is kept, and any other starts at zero.")
    moments = state_names(config)
    saved = stored.tensors.shapes
    return [x for x in changed if not any(f"optimizer.{m}.{x}" in saved for m in moments[x])]


def check_tokenizer(source: Source, config: Config, corpus: Corpus, may_add: bool = False) -> bool:
    """Refuse another tokenizer unless that is allowed, and return whether it has changed."""
    if (ours := corpus.tokenizer) is None:
        return False
    theirs = None
    for theirs in source.tokenizers():
        if ours.fingerprint == theirs.fingerprint or (may_add and extends(ours, theirs)):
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
    """Return whether the stream of samples has changed, and refuse that unless it is allowed."""
    new_tokenizer = check_tokenizer(stored, config, corpus)
    changes = _order_changes(stored, config)
    if stored.manifest.data != corpus.fingerprint:
        changes.append(
            "the training data differs in content, tokenizer, mixture, order, held-out part, or "
            "the files left out for validation"
        )
    elif stored.manifest.labels not in (None, corpus.labels):
        changes.append("other turns of the conversations are marked to be trained on")
    if not changes:
        return False
    change = f"The data is not that of {stored.folder}: {'; '.join(changes)}."
    if not (new_tokenizer or config.checkpoint.allow_data_change):
        raise UserError(
            f"{change} Undo that, or set checkpoint.allow_data_change to go on. If only "
            "torchtitan_like has changed, its CHANGELOG.md says how a run keeps its tokens."
        )
    log.warning(change)
    return True


def _order_changes(stored: Stored, config: Config) -> list[str]:
    now = {"debug.seed": config.debug.seed, "training.seq_len": config.training.seq_len}
    return [
        f"{name} was {stored.settings[name]} and is {value}"
        for name, value in now.items()
        if stored.settings[name] != value
    ]


def carry_places(stored: Stored, config: Config, corpus: Corpus, changed: bool) -> Corpus:
    """Have each dataset that the stored run also had go on from its place."""
    saved = stored.places["now" if changed else "start"]
    if _order_changes(stored, config):
        saved = {}
    elif saved is None:
        raise UserError(
            f"{stored.folder} does not record each dataset's place. Resume on the old data until "
            "the run has saved once, and then change it. Or set another debug.seed, which starts "
            "all data from its beginning."
        )
    if saved:
        corpus = corpus.going_on_from({key: Place(*at) for key, at in saved.items()})
    for split, place in zip(corpus.training, corpus.places.values(), strict=False):
        if changed and place.taken:
            log.warning(f"{split.name} goes on after {place.taken:,} samples.")
        elif changed:
            log.warning(f"{split.name} starts from its beginning.")
    return corpus
