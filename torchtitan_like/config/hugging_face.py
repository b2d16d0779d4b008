"""Reads a model's shape from Hugging Face's config.json."""

import json
from pathlib import Path
from typing import Any

from torchtitan_like.config.schema import KEYS
from torchtitan_like.config.sources import Setting
from torchtitan_like.config.values import typed_value
from torchtitan_like.errors import UserError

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
ROPE_SCALING_NAMES = {
    "rope_scaling_factor": "factor",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
    "rope_original_seq_len": "original_max_position_embeddings",
}
_NO_SCALING = dict(zip(ROPE_SCALING_NAMES, (1.0, 1.0, 4.0, 8192), strict=True))
_DEFAULTS = {"tie_word_embeddings": False, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
# What a LlamaConfig can vary, and our model cannot.
FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}


def read_shape(folder: Path) -> dict[str, Any]:
    """Read the value of each of SHAPE_KEYS, and refuse a model that ours would not equal."""
    path = folder / "config.json"
    try:
        theirs = {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}
        # transformers 5 writes rope_parameters, where 4 wrote rope_theta and rope_scaling.
        rope = dict(theirs.get("rope_scaling") or theirs.get("rope_parameters") or {})
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror}. Give a Hugging Face model's folder on this "
            "machine; `hf download NAME --local-dir FOLDER` makes one."
        ) from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not a model's config: {error}. Download it again.") from None
    _check_llama(path, theirs, rope)

    theirs = _DEFAULTS | theirs | rope
    scaled = _rope_type(rope) == "llama3"
    shape: dict[str, Any] = {} if scaled else dict(_NO_SCALING)
    names = SHAPE_NAMES | (ROPE_SCALING_NAMES if scaled else {})
    if not scaled and "max_position_embeddings" in theirs:  # it only waits there for an export
        names["rope_original_seq_len"] = "max_position_embeddings"
    for ours, name in names.items():
        if name in theirs:
            shape[ours] = typed_value(KEYS[f"model.{ours}"], Setting(theirs[name], str(path)))
        elif ours == "n_kv_heads":
            shape[ours] = shape["n_heads"]
        elif ours == "head_dim":
            shape[ours] = shape["dim"] // shape["n_heads"]
        else:
            raise UserError(f"{path} has no {name}. Add it, or download the file again.")
    return shape


def _rope_type(rope: dict[str, Any]) -> str:
    return rope.get("rope_type", rope.get("type", "default"))


def _check_llama(path: Path, theirs: dict[str, Any], rope: dict[str, Any]) -> None:
    ours = ["LlamaForCausalLM"]
    if theirs.get("model_type") != "llama" or theirs.get("architectures", ours) != ours:
        raise UserError(
            f"{path} describes another architecture: model_type {theirs.get('model_type')!r}, "
            f"{theirs.get('architectures', 'with no class named')}. Give a LlamaForCausalLM."
        )
    lacking = [f"{k} = {theirs[k]!r}" for k, v in FIXED.items() if theirs.get(k, v) != v]
    if _rope_type(rope) not in ("default", "llama3"):
        lacking.append(f"RoPE scaling of type {_rope_type(rope)!r}")
    if (theirs | rope).get("partial_rotary_factor", 1) != 1:
        lacking.append("partial_rotary_factor")
    if "quantization_config" in theirs:
        lacking.append("quantized weights (quantization_config)")
    if lacking:
        raise UserError(
            f"{path} asks for {' and '.join(lacking)}, which this Llama does not have. Give a "
            "model without that."
        )
