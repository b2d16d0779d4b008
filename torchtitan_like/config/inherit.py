"""The values that a run takes from what it starts from, where the user has set none.

A resumed run keeps the settings in its checkpoint, so that neither a new release's defaults nor a
forgotten flag can change it. A run that tunes a trained model takes that model's own keys.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchtitan_like.config.keys import values_of
from torchtitan_like.config.schema import DEFAULTS, KEYS, SIZE_KEYS, Config, key_named
from torchtitan_like.config.values import as_toml
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.storage import exists, location, within

if TYPE_CHECKING:
    from torchtitan_like.checkpoint.record import Record

Values = dict[str, Any]  # under dotted names

TUNING_RATE = 2e-5  # a pretraining rate would undo much of what a trained model has learnt
LORA_RATE = 2e-4  # adapters need about ten times the rate of full tuning

# These describe one start of the job and its machines, so they never come from a checkpoint.
_OF_ONE_START = (
    *("job.", "parallelism.", "comm.", "profiling.", "compile.cuda_graphs"),
    *("checkpoint.enable", "checkpoint.folder", "checkpoint.load_step", "checkpoint.base_path"),
    *("checkpoint.initial_load_", "checkpoint.allow_", "optimizer.offload_prefetch"),
)
_LENGTH = {"training.steps", "training.epochs"}
# A checkpoint has what became of these, which need not be what a shipped config says.
_RESOLVED = ("training.dataset", "training.local_batch_size", "fp8.where_possible")
_DATA = ("training.dataset", "training.dataset_path", "data.mixture")
_VALIDATION_DATA = ("validation.dataset_path", "validation.datasets")
_TOKENIZER = ("model.tokenizer_path", "model.hf_assets_path")
_LORA = tuple(name for name in KEYS if name.startswith("lora."))
_FP8_DETAILS = tuple(name for name in KEYS if name.startswith("fp8.") and name != "fp8.enable")
# If the user changes one of the first keys, the checkpoint's values for the second no longer apply.
_DEPENDENTS = {
    ("model.name", "model.flavor"): tuple(name for name in KEYS if name.startswith("model.")),
    _DATA: (*_DATA, "data.mixture_weights"),
    _VALIDATION_DATA: _VALIDATION_DATA,
    _TOKENIZER: _TOKENIZER,
    ("model.balance",): ("model.aux_loss_weight", "model.bias_rate"),
    ("optimizer.name",): ("optimizer.momentum", "optimizer.newton_schulz"),
    ("fp8.enable", "model.block", "fp8.recipe"): ("model.block", *_FP8_DETAILS),
    ("validation.enable", "validation.tasks"): ("validation.at_start",),
    ("checkpoint.last_save_model_only",): ("checkpoint.export_dtype",),
}
_OF_CONSEQUENCE = (
    *("model.", "lora.", "training.", "data."),
    *("optimizer.", "lr_scheduler.", "fp8.", "debug.seed"),
)
# In the sections that decide what is trained, these keys do not: they say how, or where a file is.
_OF_NO_CONSEQUENCE = (
    *_DATA,
    *_TOKENIZER,
    *("model.name", "model.flavor", "data.cache_folder", "data.cache_gib", "data.chat_template"),
    "data.chat_date",
    *("training.steps", "training.epochs", "training.local_batch_size", "training.gc_freq"),
    *("training.loss_chunk_tokens", "training.varlen_kernel", "training.enable_cpu_offload"),
    *("optimizer.offload", "optimizer.offload_prefetch", "optimizer.implementation"),
)


def decides_training(name: str) -> bool:
    return name.startswith(_OF_CONSEQUENCE) and name not in _OF_NO_CONSEQUENCE


def changed_settings(before: Values, config: Config) -> dict[str, tuple[Any, Any]]:
    """Pair the old and the new value of each key that differs from a checkpoint's."""
    now = values_of(config)
    names = sorted((before.keys() | now.keys()) - {"job.config_file", "job.extends"})
    pairs = {name: (before.get(name), now.get(name)) for name in names}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def with_inherited(preset: Values, own: Values, *, resume: bool) -> Values:
    """Merge a shipped config's values, what the run starts from, and the user's `own` values."""
    asked = DEFAULTS | preset | own
    if resume and (record := _resumed_record(asked)):
        return _resumed(record, preset, own)
    initial = asked["checkpoint.initial_load_path"]
    if not initial and asked["checkpoint.initial_load_in_hf"]:
        initial = asked["model.hf_assets_path"]
    if not initial:
        return _for_new_weights(preset, own) | own
    if _is_torchtitans(initial):  # it does not say what model it holds, so the config does
        preset = _for_new_weights(preset, own)
        if not asked["checkpoint.initial_load_model_only"]:
            return preset | own
        model = {name: value for name, value in preset.items() if name.startswith("model.")}
        return _tuned({}, preset, model | own)
    record = _record_at(initial)
    if record and not asked["checkpoint.initial_load_model_only"]:
        return _resumed(record, preset, own)
    if record:
        return _tuned(_model_of_record(record), preset, own)
    model = _model_of_adapter(initial, asked["checkpoint.base_path"]) or _model_of_hugging_face(
        initial
    )
    return _tuned(model, preset, own)


def _resumed_record(asked: Values) -> "Record | None":
    folder = within(asked["job.dump_folder"], asked["checkpoint.folder"])
    saves = asked["checkpoint.enable"] and asked["comm.mode"] == "default"
    if not (saves and exists(folder)):
        return None
    from torchtitan_like.checkpoint.record import readable_records, step_to_load

    load_step = step_to_load(folder, asked["checkpoint.load_step"])
    return next(readable_records(folder, load_step), None)


def _is_torchtitans(path: str) -> bool:
    from torchtitan_like.checkpoint.record import is_torchtitans, locate

    found = locate(location(path))
    return found is not None and is_torchtitans(found)


def _record_at(path: str) -> "Record | None":
    from torchtitan_like.checkpoint.record import Record, locate

    found = locate(location(path))
    return Record(found) if found else None


def _resumed(record: "Record", preset: Values, own: Values) -> Values:
    history, saved = record.history, record.settings | {"training.epochs": record.history.epochs}
    preset = _for_tuning(preset) if history.origin else _for_new_weights(preset, own)
    chosen = own.get("job.config_file")
    if chosen and history.config_name not in (None, Path(chosen).name):
        own = _without(preset, "training.dataset") | own  # the user has chosen another config
    for name in ("data.holdout", "training.global_batch_size"):
        if own.get(name) == "auto":  # it was resolved when the run began
            own = _without(own, name)
    if saved["data.added_tokens"] and own.get("model.vocab_size", 0) < saved["model.vocab_size"]:
        own = _without(own, "model.vocab_size")  # it grew when the run began

    kept = {name: saved[name] for name in saved if key_named(name)}
    kept = {name: value for name, value in kept.items() if not name.startswith(_OF_ONE_START)}
    for leaders, dependents in _DEPENDENTS.items():
        if any(name in own and not _is_same(own[name], saved[name]) for name in leaders):
            kept = _without(kept, *dependents)
    if "training.steps" in own:
        kept["training.epochs"] = None
    elif history.config_name is None:  # then it is unknown whether the steps came from epochs
        del kept["training.epochs"]
    _report_overruled(record, _without(preset, *own, *_RESOLVED), kept, own)
    return preset | kept | own


def _report_overruled(record: "Record", preset: Values, kept: Values, own: Values) -> None:
    """Log the shipped values that give way to the checkpoint's. A finished run refuses them."""
    if own.keys() & _LENGTH:
        preset = _without(preset, *_LENGTH)
    names = [name for name in preset if name in kept and not _is_same(preset[name], kept[name])]
    for name in names:
        log.info(
            f"{name} stays {as_toml(kept[name])}, as in the checkpoint, although the shipped "
            f"config has {as_toml(preset[name])}. A flag changes it."
        )
    initial = own.get("checkpoint.initial_load_path")
    if initial and not record.history.started_from(initial):
        return  # more steps would not help, and `find_start` refuses the run with the real cause
    unused = [name for name in names if decides_training(name) or name in _LENGTH]
    goes_on = any(own[name] != kept[name] for name in own.keys() & _LENGTH)
    goes_on |= own.get("checkpoint.allow_data_change", False)  # epochs are then counted anew
    if unused and record.manifest.is_final and record.history.config_name and not goes_on:
        flags = " ".join(f"--{name}={as_toml(preset[name])}" for name in unused if name in _LENGTH)
        raise UserError(
            f"The run of {record.folder} is finished, and had another {', '.join(unused)} than "
            f"{record.history.config_name} has. Use a new job.dump_folder to train from the start, "
            f"or train on with {flags or 'a higher --training.steps'}."
        )


def _is_same(ours: Any, saved: Any) -> bool:
    """Compare a value with the one that it was resolved to when the run began."""
    return ours == "auto" or str(ours).lower() == str(saved).lower()


def _for_new_weights(preset: Values, own: Values) -> Values:
    """Drop the shipped values that do not suit the model which the user has made of the config."""
    values = preset | own
    if not values.get("model.flavor", "debugmodel").lower().startswith("debugmodel"):
        preset = _without(preset, "training.dataset")  # the stand-in is for small examples
    if values.get("model.tie_embeddings") or values.get("model.init") == "gpt2":
        preset = _without(preset, "optimizer.embedding_lr_scale")  # such an embedding starts small
    if values.get("model.experts_per_token") == 1:  # a lone gate, scaled to 1, has no gradient
        preset = {"model.router_renormalize": False} | preset
    return preset


def _for_tuning(preset: Values) -> Values:
    """Drop a shipped config's model, and if it is one for pretraining, its rates and stand-in."""
    preset = _without(preset, *(name for name in preset if name.startswith("model.")))
    if preset.get("checkpoint.initial_load_required"):
        return preset
    return _without(preset, "optimizer.lr", "optimizer.embedding_lr_scale", "training.dataset")


def _tuned(model: Values, preset: Values, own: Values) -> Values:
    """Put a trained model's keys in the place of a shipped config's, and choose a tuning rate."""
    flavor = own.get("model.flavor", "hf")
    if (
        "model.flavor" in model
        and not _is_same(flavor, "hf")
        and not _is_same(flavor, model["model.flavor"])
    ):
        # The user has named a size, which the weights then have to match.
        model = _without(model, "model.name", *(f"model.{name}" for name in SIZE_KEYS))
    if own.get("lora.rank") == 0:  # an adapter that the model has is merged into it
        model = _without(model, *_LORA)
    values = _for_tuning(preset) | model | own
    if preset.get("optimizer.lr") in (TUNING_RATE, LORA_RATE):  # which of the two goes by the rank
        values = _without(values, "optimizer.lr") | own
    values.setdefault("optimizer.lr", LORA_RATE if values.get("lora.rank") else TUNING_RATE)
    for name, balance in (("model.aux_loss_weight", "aux_loss"), ("model.bias_rate", "bias")):
        if values.get("model.balance") != balance and name in model:
            values = _without(values, name) | own
    return values


def _model_of_record(record: "Record") -> Values:
    names = (f"model.{name}" for name in ("name", "flavor", *record.shape))
    model = {name: record.settings[name] for name in names if key_named(name)}
    if record.lora.rank:  # its adapters are trained on
        model |= values_of(record.lora, "lora.")
    # The weights expect what they have seen before a text.
    return model | {"data.start_token": record.history.starts_texts()}


def _model_of_hugging_face(name: str) -> Values:
    from torchtitan_like.formats.hugging_face.config import read_aux_loss, read_shape
    from torchtitan_like.formats.hugging_face.hub import local_path

    folder = local_path(name)
    if not os.path.isfile(folder / "config.json"):
        return {}  # `find_start` says what is wrong with the path
    shape = read_shape(folder)
    model = {f"model.{key}": value for key, value in (shape | read_aux_loss(folder, shape)).items()}
    return model | {"model.flavor": "hf", "model.hf_assets_path": name}


def _model_of_adapter(name: str, base_path: str | None) -> Values:
    """Give the keys of a PEFT adapter's base, and its size. `with_adapter_keys` adds the rest."""
    from torchtitan_like.formats.hugging_face.adapter_config import read_adapter_config
    from torchtitan_like.formats.hugging_face.hub import is_adapter_folder, local_path

    if not is_adapter_folder(folder := local_path(name)):
        return {}
    lora, base, _, dropout = read_adapter_config(folder, base_path)
    if dropout:
        log.warning(f"{name} has a lora_dropout of {dropout}, but this run trains without dropout.")
    record = _record_at(base)
    model = _model_of_record(record) if record else _model_of_hugging_face(base)
    # The tokenizer comes with the weights, since the adapter may have its own.
    model = _without(model, "model.hf_assets_path")
    return model | {"lora.rank": lora.rank, "lora.alpha": lora.alpha}


def _without(values: Values, *names: str) -> Values:
    return {name: value for name, value in values.items() if name not in names}
