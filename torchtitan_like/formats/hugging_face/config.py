"""Hugging Face's config.json, to our keys and back.

The keys that all models have are handled here. The others are in llama_like.py or a family's file.
"""

import copy
import json
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torchtitan_like.config.families import FAMILIES, family_named
from torchtitan_like.config.schema import KEYS, SHAPE_KEYS, Model, key_named
from torchtitan_like.config.sources import Setting
from torchtitan_like.config.values import typed_value
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.llama_like import LLAMA_LIKE, SWITCHES, llama_like
from torchtitan_like.formats.hugging_face.mapping import (
    FULL,
    ROPE_NAMES,
    SLIDING,
    HuggingFace,
    NotComputed,
    present,
    rope_scaling,
)
from torchtitan_like.log import log

# Our key -> theirs
SHAPE_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
_NO_SCALING = dict(zip(ROPE_NAMES["llama3"], (1.0, 1.0, 4.0, 8192), strict=True))
_OPTIONS = (
    *("architecture", *SWITCHES, "sliding_window", "window_layers", "rope_scaling"),
    *("n_experts", "n_shared_experts", "router_scores"),
)
_AUX_LOSS_COEF = 0.001  # the default of `transformers`
# Their model_type -> our model.architecture
_ARCHITECTURES = dict.fromkeys(LLAMA_LIKE, "llama")
_ARCHITECTURES |= {kind: name for name, kinds in FAMILIES.items() for kind in kinds}


def hugging_face_of(architecture: str, model_type: str = "") -> HuggingFace:
    family = family_named(architecture)
    return family.hugging_face if family else llama_like(model_type)


def text_config(written: dict[str, Any]) -> dict[str, Any]:
    """Return the config of a multimodal model's text part, or any other config as it is."""
    kind = f"{written.get('model_type')}_text"
    if kind not in _ARCHITECTURES or not isinstance(written.get("text_config"), dict):
        return written
    shared = ("bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")
    outer = present({name: written.get(name) for name in shared}) | {"model_type": kind}
    if written.get("tie_word_embeddings"):  # either level may say so
        outer["tie_word_embeddings"] = True
    if classes := written.get("architectures"):
        outer["architectures"] = [x.replace("ConditionalGeneration", "CausalLM") for x in classes]
    return written["text_config"] | outer


def without_tower_prefix(name: str) -> str:
    """Spell a multimodal model's weight as its text model would."""
    return name.replace("language_model.", "", 1)


def read_config_json(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return text_config({**json.loads(path.read_bytes())})
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Give a Hugging Face model's folder, or its "
            "name on the Hub."
        ) from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a model's config: {error}. Download it again.") from None


def read_shape(folder: Path) -> dict[str, Any]:
    """Read the keys of [model], and refuse a model that ours would not equal."""
    shape = shape_of(read_config_json(folder), folder / "config.json")
    if shape["tie_embeddings"] and _has_its_own_output(folder):
        shape["tie_embeddings"] = False  # as `transformers` decides too
    return shape


def read_aux_loss(folder: Path, shape: dict[str, Any]) -> dict[str, float]:
    """Turn a sparse model's router_aux_loss_coef into our aux_loss_weight.

    Their loss is a mean over the layers, and is `experts_per_token` where routing is even. Ours is
    a sum over the layers, each of which is then 1.
    """
    coefficient = read_config_json(folder).get("router_aux_loss_coef", _AUX_LOSS_COEF)
    if not shape["n_experts"] or not coefficient:
        return {}
    origin = f"{folder / 'config.json'}, as router_aux_loss_coef,"
    coefficient = typed_value(KEYS["model.aux_loss_weight"], Setting(coefficient, origin))
    sparse_layers = max(1, shape["n_layers"] - len(shape["dense_layers"]))
    return {"aux_loss_weight": coefficient * shape["experts_per_token"] / sparse_layers}


def shape_of(written: dict[str, Any], path: Path) -> dict[str, Any]:
    try:
        model_type = _model_type(written := text_config(written), path)
        architecture, theirs = _ARCHITECTURES[model_type], _completed(model_type, written, path)
        family = family_named(architecture)
        own = {"architecture": architecture, **(family.fixed if family else {})}
        own |= hugging_face_of(architecture).read(theirs)
        _refuse_what_we_lack(theirs, path)
        shape = _common_keys(theirs) | own
        for ours in SHAPE_KEYS:
            if ours not in shape and ours not in ("n_kv_heads", "head_dim"):
                raise UserError(
                    f"{path} has no {(SHAPE_NAMES | ROPE_NAMES['llama3'])[ours]}. Add it, or "
                    "download the file again."
                )
        shape = {name: _typed(name, value, path) for name, value in shape.items()}
    except NotComputed as error:
        raise UserError(
            f"{path} asks for {error}, which this trainer does not compute. Give a model without "
            "that."
        ) from None
    except (TypeError, AttributeError, ValueError, LookupError, ZeroDivisionError) as error:
        raise UserError(f"{path} is not a model's config: {error!r}. Download it again.") from None
    derived = {"n_kv_heads": shape["n_heads"], "head_dim": shape["dim"] // shape["n_heads"]}
    return {name: getattr(Model, name) for name in _OPTIONS} | derived | shape


def _typed(name: str, value: Any, path: Path) -> Any:
    key = key_named(f"model.{name}")
    assert key is not None
    return typed_value(key, Setting("" if value is None else value, str(path)))


def _common_keys(theirs: dict[str, Any]) -> dict[str, Any]:
    """Read the sizes and RoPE, which all of their configs spell alike."""
    kind = theirs.get("rope_type", "default")
    # Without scaling, the original length has no effect.
    theirs = {"original_max_position_embeddings": theirs["max_position_embeddings"]} | theirs
    shape: dict[str, Any] = {"rope_scaling": kind} if kind in ("yarn", "linear") else {}
    if kind == "yarn":
        theirs = _yarn_defaults(theirs) | theirs
    unscaled = {name: value for name, value in _NO_SCALING.items() if name not in ROPE_NAMES[kind]}
    names = SHAPE_NAMES | {"rope_original_seq_len": "original_max_position_embeddings"}
    names |= ROPE_NAMES[kind]
    return unscaled | shape | {ours: theirs[name] for ours, name in names.items() if name in theirs}


def _completed(model_type: str, written: dict[str, Any], path: Path) -> dict[str, Any]:
    """Have `transformers` add its defaults and read old spellings. RoPE's keys move to the top."""
    from transformers import AutoConfig

    given = copy.deepcopy({name: value for name, value in written.items() if name != "model_type"})
    try:
        with allowing_short_context():
            theirs = AutoConfig.for_model(model_type, **given).to_dict()
    except Exception as error:  # its checks raise errors of several libraries
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"transformers refuses {path}: {cause} Correct the file.") from None
    return present(theirs) | present(theirs["rope_parameters"])


@contextmanager
def allowing_short_context() -> Iterator[None]:
    """Drop the warning of transformers 5 that Llama 3's RoPE needs a context above its original.

    A model with that RoPE may be trained on shorter samples, and its export gives their length as
    the context. The frequencies do not depend on the context, so the warning means nothing.
    """

    def is_shown(record: logging.LogRecord) -> bool:
        return "must be less than max_position_embeddings" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_rope_utils")
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


def _model_type(written: dict[str, Any], path: Path) -> str:
    kind, classes = written.get("model_type"), written.get("architectures") or []
    if kind not in _ARCHITECTURES or not all(
        name.endswith(("ForCausalLM", "Model")) for name in classes
    ):
        raise UserError(
            f"{path} describes another architecture: model_type {kind!r}, "
            f"{classes or 'with no class named'}. Give a language model of one of these types: "
            f"{', '.join(_ARCHITECTURES)}."
        )
    return "ministral" if kind == "mistral" and "layer_types" in written else kind


def _refuse_what_we_lack(theirs: dict[str, Any], path: Path) -> None:
    rope_type, quantization = theirs.get("rope_type", "default"), theirs.get("quantization_config")
    asked = {
        f"hidden_act = {theirs.get('hidden_act')!r}": (
            theirs.get("hidden_act", "silu") not in ("silu", "swish")
        ),
        f"RoPE scaling of type {rope_type!r}": rope_type not in ROPE_NAMES,
        "RoPE settings for each type of layer": FULL in theirs,
        "partial_rotary_factor": theirs.get("partial_rotary_factor", 1) != 1,
        "weights that are quantized (quantization_config) other than to MXFP4 or FP8 in blocks": (
            quantization is not None and not is_decoded(quantization)
        ),
        "attention that looks both ways (is_causal)": theirs.get("is_causal") is False,
        f"layer_types other than {FULL} and {SLIDING}": (
            not set(theirs.get("layer_types", ())) <= {FULL, SLIDING}
        ),
    }
    if lacking := [what for what, is_asked in asked.items() if is_asked]:
        raise NotComputed(" and ".join(lacking))
    for noise in ("attention_dropout", "router_jitter_noise"):
        if theirs.get(noise):
            log.warning(f"{path} sets {noise}, but this trainer trains without it.")


def is_decoded(quantization: dict[str, Any]) -> bool:
    """Tell whether files.py reads weights with this quantization_config."""
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size") or ()
    has_blocks = len(block) == 2 and all(type(size) is int and size > 0 for size in block)
    return method == "mxfp4" or (method == "fp8" and has_blocks)


def _yarn_defaults(theirs: dict[str, Any]) -> dict[str, Any]:
    stretch = theirs["max_position_embeddings"] / theirs["original_max_position_embeddings"]
    factor = theirs.get("factor", stretch)
    if not (theirs.get("mscale") and theirs.get("mscale_all_dim")):
        return {"factor": factor}
    ours, every = (1 + theirs[k] * math.log(factor) / 10 for k in ("mscale", "mscale_all_dim"))
    return {"factor": factor, "attention_factor": ours / every}


def _has_its_own_output(folder: Path) -> bool:
    """Tell whether the stored output layer starts with other bytes than the embedding does."""
    starts = {}
    for path in folder.glob("model*.safetensors"):
        with suppress(OSError, ValueError, LookupError, TypeError), path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), 2**27)
            header = json.loads(file.read(size))
            header = {without_tower_prefix(name): entry for name, entry in header.items()}
            for name in {"lm_head.weight", "model.embed_tokens.weight"} & header.keys():
                start, stop = header[name]["data_offsets"]
                file.seek(8 + size + start)
                starts[name] = header[name]["dtype"], file.read(min(stop - start, 2**20))
    return len({dtype for dtype, _ in starts.values()}) == 1 and len(set(starts.values())) == 2


def describe_model(model: Model) -> dict[str, Any]:
    """Write config.json's keys for the model, in the spelling of transformers 4, which 5 reads."""
    config = {name: getattr(model, ours) for ours, name in SHAPE_NAMES.items()}
    config["rope_scaling"] = rope_scaling(model)
    if model.architecture != "llama":
        # Left out, these would default to the ids of the family's own tokenizer.
        config |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    return config | hugging_face_of(model.architecture).write(model)
