"""Turns what an earlier release stored into today's form. No other code knows of those releases.

A checkpoint records every key that its release had. So a key that it lacks is newer than it, and
must get the value under which the run computes what it did then, whatever today's default is. When
you add a key whose default changes a result, or change a default, give the old value here.
"""

from collections import defaultdict
from typing import Any

# Version 1 left out a key that was unset. Its first release, b5615ec, did not have the rest.
_UNSET_IN_VERSION_1 = (
    *("model.hf_assets_path", "model.tokenizer_path", "model.rope_attention_factor"),
    *("model.sliding_window", "model.expert_ffn_dim", "training.dataset_path", "training.epochs"),
    *("data.text_field", "data.start_token", "data.eos_id", "data.token_dtype"),
    *("data.chat_template", "data.cache_folder", "lr_scheduler.total_steps"),
    *("lr_scheduler.decay_ratio", "checkpoint.interval_seconds", "checkpoint.initial_load_path"),
    *("validation.dataset_path", "validation.seq_len", "validation.local_batch_size"),
)
_ABSENT_IN_VERSION_1: dict[str, Any] = {
    **dict.fromkeys(_UNSET_IN_VERSION_1, ""),
    # New in 0804229
    "model.init": "gpt2",
    "model.rope_scaling": "llama3",
    "model.rope_beta_slow": 1.0,
    "model.rope_beta_fast": 32.0,
    "model.rope_truncate": True,
    "model.qk_norm": False,
    "model.qkv_bias": False,
    "model.wo_bias": False,
    "model.ffn_bias": False,
    "model.window_layers": [],
    "model.n_experts": 0,
    "training.document_mask": False,
    "training.skip_steps": [],
    "data.special_tokens": False,
    "data.prefer_chat": False,
    "optimizer.embedding_lr_scale": 1.0,
    "optimizer.weight_decay_exempt": [],
    "validation.datasets": [],
    "validation.at_start": False,
    # New in version 2
    "data.holdout": "tail",
    "data.packing_version": 1,
}
# Checkpoints of version 2 may lack these too.
_NEWER_THAN_VERSION_2: dict[str, Any] = {"optimizer.newton_schulz": "standard"}
_MOST_DATASETS_IN_ORDER_1 = 16  # 0804229 took order 2 for a larger mixture


def upgrade(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a checkpoint's small files, which are given as parsed, and None where absent."""
    if record["manifest"]["version"] > 1:
        return record | {"settings": _NEWER_THAN_VERSION_2 | record["settings"]}
    settings = upgrade_settings(record["settings"])
    manifest = record["manifest"] | {"labels": None}
    manifest["is_final"] = manifest["step"] == settings["training.steps"]
    history = record["history"] or {
        "tokens": manifest["samples_consumed"] * settings["training.seq_len"],
        "healthy_step": manifest["step"] - manifest["skipped"],
        "start_token": True,
    }
    history["bare_text"] = settings["data.start_token"] is False
    history["context"] = settings["training.seq_len"]
    history["origin"] = settings["checkpoint.initial_load_path"] or None
    if not history["origin"] and settings["checkpoint.initial_load_in_hf"]:
        history["origin"] = settings["model.hf_assets_path"]
    return {
        "manifest": manifest,
        "settings": settings,
        "history": history,
        "rules": record["rules"] or defaultdict(lambda: settings["optimizer.name"]),
        "places": record["places"] or {"start": {}, "now": None},
    }


def upgrade_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the config that a release wrote into a checkpoint or a run's folder."""
    saved = _NEWER_THAN_VERSION_2 | saved
    if "data.holdout" in saved:
        return saved
    is_first_release = "model.init" not in saved
    settings = _ABSENT_IN_VERSION_1 | saved
    settings.pop("data.reader_version", None)  # CHANGELOG.md has the step for a run that needs it
    is_large_mixture = len(settings["data.mixture"]) > _MOST_DATASETS_IN_ORDER_1
    settings.setdefault("data.order_version", 2 if is_large_mixture and not is_first_release else 1)
    if "data.start_token" not in saved and (is_first_release or settings["model.flavor"] != "hf"):
        settings["data.start_token"] = True
    if settings["training.dataset_path"] or settings["data.mixture"]:
        settings["training.dataset"] = ""  # it was builtin by default, and unused
    return settings
