"""The files beside an export's weights: those of the model that the run began with, as far as the
run has left them true, and otherwise new ones."""

import json
import shutil
from pathlib import Path
from typing import Any

from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.config.schema import make_shape
from torchtitan_like.data.tokenizer import TEMPLATE_FILE, TEMPLATE_FOLDER
from torchtitan_like.formats.chat.template import ChatTemplate
from torchtitan_like.formats.hugging_face.config import describe_model, shape_of, text_config
from torchtitan_like.formats.tokenizers import extends
from torchtitan_like.log import log
from torchtitan_like.tools.export_hf.tokenizer import add_start_token, write_tokenizer
from torchtitan_like.tools.trained import TRAINED_WITH_FILE, Trained, TrainedWith

CONFIG, GENERATION = "config.json", "generation_config.json"
_CONTEXT = "max_position_embeddings"
# Keys that describe the maths, and may contradict a new description if they are left behind.
_MATHS = ("rope_parameters", "layer_types", "sliding_window", "use_sliding_window")
# Keys about the source's files. An export has neither their code nor their quantization.
_OF_THE_FILES = ("auto_map", "quantization_config")
_EXTRA_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


def write_settings(
    trained: Trained, folder: Path, dtype: str, own_config: dict[str, Any] | None = None
) -> None:
    """`own_config` describes a model that comes with its code, in place of their architecture."""
    source, tokenizer = trained.stored.source_files(), trained.tokenizer
    before = _trained_part(json.loads(source.pop(CONFIG, b"{}")))
    if own_config:
        config = {name: value for name, value in before.items() if name.endswith("_token_id")}
        config |= own_config | {_CONTEXT: longest_context(trained, before)}
    else:
        config = _config(trained, before)
    config |= dict.fromkeys({"torch_dtype"} | config.keys() & {"dtype"}, dtype)
    ids = {name: value for name, value in config.items() if name.endswith("_token_id")}
    generation = read_generation(source.pop(GENERATION, None))
    theirs = list(trained.stored.source_tokenizers())
    fingerprints = {each.fingerprint for each in theirs}
    if (tokenizer is None and theirs) or (tokenizer and tokenizer.fingerprint in fingerprints):
        for name, content in source.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    elif tokenizer and any(extends(tokenizer, each) for each in theirs):
        pass  # it has added tokens: the source's ids still hold, but its files do not
    elif tokenizer:  # the source's ids mean nothing to this one
        ids = dict.fromkeys(ids) | {"bos_token_id": tokenizer.bos_id}
        ids["eos_token_id"] = tokenizer.eos_id
        config, generation = config | ids, generation and generation | ids
    else:
        log.warning("The run had only token files. --tokenizer adds their tokenizer.")
    generation = ids if generation is None else generation
    if tokenizer:
        if not (folder / "tokenizer.json").exists():
            write_tokenizer(tokenizer, folder)
        if trained.starts_texts:
            add_start_token(tokenizer, folder)
        _write_template(tokenizer.chat_templates, folder)
        if isinstance(trained.stored, Stored) and trained.stored.history.chat:
            stops = generation.get("eos_token_id", ids.get("eos_token_id"))
            stops = [id for id in (stops if isinstance(stops, list) else [stops]) if id is not None]
            if ends := sorted(ChatTemplate(tokenizer).stop_ids() - set(stops)):
                generation["eos_token_id"] = [*stops, *ends]
    if trained.settings:
        write_json(folder / TRAINED_WITH_FILE, TrainedWith(settings=trained.settings).model_dump())
    write_json(folder / GENERATION, generation)
    write_json(folder / CONFIG, config)


def read_generation(content: bytes | None) -> dict[str, Any] | None:
    """Parse a generation_config.json. `transformers` also does without one that is broken."""
    try:
        return None if content is None else {**json.loads(content)}
    except (ValueError, TypeError, RecursionError) as error:
        log.warning(f"The model's {GENERATION} is not valid ({error}), so {CONFIG}'s ids are used.")
        return None


def _trained_part(source: dict[str, Any]) -> dict[str, Any]:
    """Keep what the source's config says of its text model, and log what the export lacks."""
    text = {name: x for name, x in text_config(source).items() if name not in _OF_THE_FILES}
    extra_layers = {name: 0 for name in _EXTRA_LAYERS if text.get(name)}
    has = {"vision tower": "vision_config" in source, "multi-token prediction layers": extra_layers}
    if lacking := [part for part in has if has[part]]:
        log.warning(f"The export is the text model alone, without its {' and '.join(lacking)}.")
    if text and not text.get(_CONTEXT):  # left at its default, which a shorter run must not lower
        from transformers import AutoConfig

        text[_CONTEXT] = AutoConfig.for_model(text["model_type"]).max_position_embeddings
    return text | extra_layers


def longest_context(trained: Trained, source: dict[str, Any]) -> int:
    """Return the longest context that the model or its source was trained on."""
    context = trained.stored.history.context if isinstance(trained.stored, Stored) else 0
    return max(context, source.get(_CONTEXT) or 0) or trained.seq_len


def _config(trained: Trained, source: dict[str, Any]) -> dict[str, Any]:
    context = longest_context(trained, source)
    new, model = describe_model(trained.model), trained.model
    if model.rope_scaling == "yarn" and not _has_rope_of(source, new):
        # transformers 4 takes YaRN's factor from this length, and not from the key of that name.
        context = round(model.rope_scaling_factor * model.rope_original_seq_len)
    new[_CONTEXT] = context
    if not source:
        return new
    new = {name: x for name, x in new.items() if not name.endswith("_token_id")}
    old = describe_model(make_shape(shape_of(source, Path(CONFIG)))) | {
        _CONTEXT: source.get(_CONTEXT)
    }
    changed = {name: value for name, value in new.items() if old.get(name) != value}
    # The source's scaling of RoPE may go by its old context, so then RoPE is described anew too.
    may_change = {"vocab_size"} if new["rope_scaling"] else {"vocab_size", _CONTEXT}
    if changed.keys() <= may_change:
        return source | changed | {"tie_word_embeddings": new["tie_word_embeddings"]}
    return {name: value for name, value in source.items() if name not in _MATHS} | new


def _has_rope_of(source: dict[str, Any], new: dict[str, Any]) -> bool:
    old = describe_model(make_shape(shape_of(source, Path(CONFIG)))) if source else {}
    return old.get("rope_scaling") == new["rope_scaling"]


def _write_template(templates: dict[str, str], folder: Path) -> None:
    """Write the run's template, unless the folder has it, where transformers 4 and 5 look."""
    path, own = folder / "tokenizer_config.json", folder / TEMPLATE_FILE
    config = json.loads(path.read_bytes()) if path.exists() else {}
    there = own.read_text("utf-8-sig") if own.exists() else config.get("chat_template")
    if len(templates) == 1 and there != (template := next(iter(templates.values()))):
        own.write_text(template, encoding="utf-8")
        (folder / "chat_template.json").unlink(missing_ok=True)
        shutil.rmtree(folder / TEMPLATE_FOLDER, ignore_errors=True)  # they would take precedence
        write_json(path, config | {"chat_template": template})


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")
