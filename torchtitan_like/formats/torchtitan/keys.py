"""Each key of torchtitan's that the schema does not have, and what becomes of it."""

import difflib
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_origin

from torchtitan_like.config.keys import Key
from torchtitan_like.config.schema import KEYS
from torchtitan_like.config.sources import Setting, Words, shorten
from torchtitan_like.errors import UserError

VERSIONS = ("July 2024", "of October 2024 to April 2025", "v0.1.0", "v0.2.2")
JULY, BETWEEN, V010, V022 = range(4)

FLOAT8 = "quantize.linear.float8"
MICROBATCHES = "experimental.pipeline_parallel_microbatches"
_NAMES = tuple[str, ...]


def _same(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Renamed:
    new: str  # ours, or v0.2.2's
    until: int  # the last version with the old name. Most of July's lasted through BETWEEN too.
    type: Any = None  # if not the new key's
    convert: Callable[[Any], Any] = _same


@dataclass(frozen=True)
class Foreign:
    """A key of torchtitan's that we do not have. Without `why_refused`, any value is accepted."""

    type: Any
    harmless: tuple[Any, ...] = ()  # the values that switch nothing on
    why_refused: str = ""  # for any other value, with what there is instead
    when: str = ""  # a key that has to be set or on for this one to have any effect
    until: int = V022


def _switch(why_refused: str, when: str = "", until: int = V022) -> Foreign:
    return Foreign(bool, (False,), why_refused, when, until)


def _float8_if(on: bool) -> _NAMES:
    return ("float8",) if on else ()


RENAMED = {
    "job.print_args": Renamed("job.print_config", V010),
    "optimizer.fused": Renamed(
        "optimizer.implementation", JULY, bool, lambda on: "fused" if on else "foreach"
    ),
    "training.warmup_steps": Renamed("lr_scheduler.warmup_steps", JULY),
    "lr_scheduler.lr_min": Renamed("lr_scheduler.min_lr_factor", V010),  # always was a ratio
    "training.batch_size": Renamed("training.local_batch_size", JULY),
    "training.seed": Renamed("debug.seed", V010, int | None),
    "training.deterministic": Renamed("debug.deterministic", V010),
    "training.compile": Renamed("compile.enable", V010),
    "training.fp8_linear": Renamed("model.converters", JULY, bool, _float8_if),
    "training.enable_float8_linear": Renamed("model.converters", JULY, bool, _float8_if),
    "float8.enable_float8_linear": Renamed("model.converters", BETWEEN, bool, _float8_if),
    **{
        f"{section}.{name}": Renamed(f"parallelism.{name}", BETWEEN)
        for section, name in (
            ("training", "data_parallel_replicate_degree"),
            ("training", "data_parallel_shard_degree"),
            ("training", "disable_loss_parallel"),
            ("training", "fsdp_reshard_after_forward"),
            ("experimental", "context_parallel_degree"),
            ("experimental", "context_parallel_rotate_method"),
            ("experimental", "pipeline_parallel_schedule_csv"),
            ("experimental", "enable_compiled_autograd"),
        )
    },
    "parallelism.pipeline_parallel_microbatches": Renamed(MICROBATCHES, BETWEEN),
    "scheduler.lr_min": Renamed("lr_scheduler.min_lr_factor", BETWEEN),
    **{
        f"scheduler.{name}": Renamed(f"lr_scheduler.{name}", BETWEEN)
        for name in ("warmup_steps", "decay_type", "decay_ratio")
    },
    "training.data_parallel_degree": Renamed("parallelism.data_parallel_shard_degree", JULY),
    "training.tensor_parallel_degree": Renamed("parallelism.tensor_parallel_degree", JULY),
    "training.enable_loss_parallel": Renamed(
        "parallelism.disable_loss_parallel", JULY, convert=operator.not_
    ),
    **{
        f"experimental.{name}": Renamed(f"parallelism.{name}", JULY)
        for name in (
            "enable_async_tensor_parallel",
            "pipeline_parallel_degree",
            "pipeline_parallel_split_points",
            "pipeline_parallel_schedule",
        )
    },
    "checkpoint.enable_checkpoint": Renamed("checkpoint.enable", V010),
    "checkpoint.model_weights_only": Renamed("checkpoint.last_save_model_only", JULY),
    "checkpoint.last_save_model_weights_only": Renamed("checkpoint.last_save_model_only", V010),
    "checkpoint.initial_load_model_weights_only": Renamed(
        "checkpoint.initial_load_model_only", V010
    ),
    "metrics.enable_color_printing": Renamed(
        "metrics.disable_color_printing", JULY, convert=operator.not_
    ),
    "metrics.rank_0_only": Renamed("metrics.save_for_all_ranks", JULY, convert=operator.not_),
    **{
        f"float8.{name}": Renamed(f"{FLOAT8}.{name}", V010)
        for name in (
            "enable_fsdp_float8_all_gather",
            "precompute_float8_dynamic_scale_for_fsdp",
            "recipe_name",
            "filter_fqns",
            "emulate",
        )
    },
    "memory_estimation.enabled": Renamed("memory_estimation.enable", V010),
}

# What these mean depends on other settings. `translate` and `float8` work it out.
TRANSLATED = {
    "model.converters": Foreign(_NAMES),
    f"{FLOAT8}.recipe_name": Foreign(
        Literal["tensorwise", "rowwise", "rowwise_with_gw_hp"] | None,
        (None, "tensorwise", "rowwise"),
        "Weight gradients cannot be kept out of FP8",
        "model.converters",
    ),
    f"{FLOAT8}.filter_fqns": Foreign(_NAMES),
    f"{FLOAT8}.emulate": Foreign(bool),
    f"{FLOAT8}.enable_fsdp_float8_all_gather": Foreign(bool),
    "validation.dataset": Foreign(str),
    MICROBATCHES: Foreign(int | None, until=JULY),
}

_PIPELINE = "parallelism.pipeline_parallel_degree"
_CONTEXT = "parallelism.context_parallel_degree"
_SAVING, _RECOMPUTING = "checkpoint.enable", "activation_checkpoint.mode"
_PLUG_IN = Foreign(str, ("",), "There are no plug-in modules: edit the trainer instead")
_RECORDER = "The flight record goes to comm_traces, and TORCH_FR_BUFFER_SIZE sets its length"
_LOADER = "One thread reads tokens ahead, and has no settings"

FOREIGN = TRANSLATED | {
    "job.use_for_integration_test": Foreign(bool, until=V010),
    "job.save_config_file": Foreign(
        str | None, (None, "config.toml"), "The resolved config is always saved, as config.toml"
    ),
    "job.custom_config_module": _PLUG_IN,
    "experimental.custom_args_module": _PLUG_IN,
    "experimental.custom_import": _PLUG_IN,
    "experimental.custom_model_path": replace(_PLUG_IN, until=BETWEEN),
    "model.use_flex_attn": Foreign(bool, until=BETWEEN),  # only a choice of kernel
    "model.attn_mask_type": Foreign(
        Literal["causal", "block_causal"],
        ("causal",),
        "training.document_mask is what keeps attention inside documents",
        until=BETWEEN,
    ),
    "model.norm_type": Foreign(
        Literal["rmsnorm", "compiled_rmsnorm", "fused_rmsnorm", "layernorm", "np_layernorm"],
        ("rmsnorm", "compiled_rmsnorm", "fused_rmsnorm"),  # three kernels for one function
        "The model has only RMSNorm",
        until=JULY,
    ),
    "model.print_after_conversion": _switch("The modules are not printed", "model.converters"),
    "optimizer.early_step_in_backward": _switch(
        "The update always waits for the global gradient norm"
    ),
    "training.dtype": Foreign(
        Literal["float32", "bfloat16"],
        ("float32",),
        "Weights and optimizer state are always float32; training.mixed_precision_param sets the "
        "precision of the compute",
    ),
    "training.gc_debug": _switch("There are no garbage-collection diagnostics"),
    **{
        f"{section}.dataloader.{name}": Foreign(kind, (harmless,), _LOADER, when)
        for section, when in [("training", ""), ("validation", "validation.enable")]
        for name, kind, harmless in [
            ("num_workers", int, 0),
            ("persistent_workers", bool, False),
            ("pin_memory", bool, False),
            ("prefetch_factor", int | None, None),
        ]
    },
    "debug.deterministic_warn_only": _switch(
        "A kernel that is not deterministic is always an error", "debug.deterministic"
    ),
    "debug.moe_force_load_balance": _switch("Routing is always real", "model.n_experts"),
    "parallelism.enable_compiled_autograd": _switch(
        "There is no compiled autograd; compile.enable compiles each block's backward", until=V010
    ),
    "experimental.pipeline_parallel_split_mode": Foreign(
        Literal["manual", "tracer"],
        ("manual",),
        "Stages are cut between layers, with no tracer",
        _PIPELINE,
        JULY,
    ),
    "parallelism.pipeline_parallel_schedule_csv": Foreign(
        str | None, (None,), "A schedule cannot be read from a file", _PIPELINE
    ),
    "parallelism.pipeline_parallel_expert_parallel_overlap": Foreign(bool),
    "parallelism.context_parallel_rotate_method": Foreign(
        Literal["allgather", "alltoall"],
        ("allgather",),
        "Keys and values are always all-gathered",
        _CONTEXT,
    ),
    "parallelism.context_parallel_load_balancer": Foreign(
        Literal["headtail", "ptrr"] | None,
        ("headtail",),
        "Each rank always takes an early and a late piece of a sample",
        _CONTEXT,
    ),
    "parallelism.expert_tensor_parallel_degree": Foreign(
        int, (1,), "An expert is never split by tensor parallelism"
    ),
    "parallelism.expert_parallel_comm_backend": Foreign(
        str, ("standard",), "Tokens go by all-to-all", "parallelism.expert_parallel_degree"
    ),
    "checkpoint.interval_type": Foreign(
        Literal["steps", "seconds"],
        ("steps",),
        "checkpoint.interval counts steps, and checkpoint.interval_seconds time",
        _SAVING,
        JULY,
    ),
    "checkpoint.create_seed_checkpoint": _switch(
        "No layout needs a seed checkpoint, since the initial weights depend only on debug.seed"
    ),
    "checkpoint.exclude_from_loading": Foreign(
        _NAMES,
        ((),),
        "A resume loads everything; checkpoint.initial_load_path takes only the weights",
        _SAVING,
    ),
    "checkpoint.initial_load_in_hf_quantized": Foreign(bool),
    "checkpoint.last_save_in_hf": _switch(
        "A run saves in its own format, which export_hf converts", _SAVING
    ),
    "checkpoint.enable_first_step_checkpoint": _switch(
        "Saves come every checkpoint.interval steps and at the end", _SAVING
    ),
    "checkpoint.load_only": _switch(
        "To load and never save, give checkpoint.initial_load_path and turn checkpoint.enable off",
        _SAVING,
    ),
    "checkpoint.enable_ft_dataloader_checkpoints": Foreign(bool),
    "activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns": Foreign(
        _NAMES, ((), ("moe.router.gate",)), "Matmuls cannot be chosen by name", _RECOMPUTING
    ),
    "activation_checkpoint.memory_budget": Foreign(float),
    "activation_checkpoint.visualize_memory_budget_pareto": Foreign(bool),
    "activation_checkpoint.early_stop": Foreign(bool),  # recomputation always stops early
    "activation_checkpoint.preserve_rng_state": Foreign(bool),  # Llama draws no random numbers
    "activation_checkpoint.determinism_check": Foreign(Literal["default", "none"]),
    "activation_checkpoint.debug": _switch("There are no recomputation diagnostics", _RECOMPUTING),
    **{
        f"float8.scaling_type_{name}": Foreign(
            str, ("dynamic",), "Only a TE block has delayed scaling", "model.converters", BETWEEN
        )
        for name in ("input", "weight", "grad_output")
    },
    f"{FLOAT8}.precompute_float8_dynamic_scale_for_fsdp": Foreign(bool),  # only with that gather
    "float8.force_recompute_fp8_weight_in_bwd": Foreign(bool, until=V010),  # torchao dropped it
    "mx.recipe_name": Foreign(str, until=V010),
    "mx.filter_fqns": Foreign(_NAMES, until=V010),
    "mx.use_fp8_dim1_cast_triton_kernel": Foreign(bool, until=V010),
    "quantize.linear.mx.recipe_name": Foreign(str),
    "quantize.linear.mx.filter_fqns": Foreign(_NAMES),
    "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice": Foreign(str),
    "quantize.grouped_mm.float8.fqns": Foreign(_NAMES),
    "quantize.grouped_mm.mx.fqns": Foreign(_NAMES),
    "quantize.grouped_mm.mx.recipe_name": Foreign(str),
    "comm.trace_buf_size": Foreign(int, (0, 20000), _RECORDER),
    "comm.save_traces_folder": Foreign(str, ("comm_traces",), _RECORDER),
    "comm.save_traces_file_prefix": Foreign(str, ("rank_",), _RECORDER),
    "memory_estimation.enable": _switch("Memory is estimated by job.dry_run"),
    "memory_estimation.disable_fake_mode": Foreign(bool),
    "fault_tolerance.enable": _switch(
        "There is no TorchFT; with checkpoint.enable, a restarted job resumes"
    ),
    **{
        f"fault_tolerance.{name}": foreign
        for name, foreign in {
            "replica_id": Foreign(int),
            "group_size": Foreign(int),
            "min_replica_size": Foreign(int),
            "semi_sync_method": Foreign(str | None),
            "process_group": Foreign(str),
            "process_group_timeout_ms": Foreign(int),
            "sync_steps": Foreign(int, until=V010),
            "should_quantize": Foreign(bool, until=V010),
            "fragment_sync_delay": Foreign(int, until=V010),
            "fragment_update_alpha": Foreign(float, until=V010),
        }.items()
    },
}


def present_name(name: str) -> str:
    """Return the key that takes the same value today."""
    renamed = RENAMED.get(name)
    return renamed.new if renamed and renamed.convert is _same else name


def _as_keys() -> dict[str, Key]:
    keys = {name: Key(name, foreign.type, None, "", {}) for name, foreign in FOREIGN.items()}
    keys[MICROBATCHES] = replace(keys[MICROBATCHES], bounds={"at least": 1})
    for name, renamed in RENAMED.items():
        new = KEYS.get(renamed.new) or keys[renamed.new]
        keys[name] = replace(new, name=name, type=renamed.type or new.type)
    return keys


THEIR_KEYS = _as_keys()
ACCEPTED = THEIR_KEYS | KEYS
SECTIONS = {name.rsplit(".", n)[0] for name in ACCEPTED for n in range(1, name.count(".") + 1)}


def as_they_read_it(key: Key, setting: Setting) -> Setting:
    """Read a string that stands for a list as a flag's word: split at its commas."""
    is_list = get_origin(key.type) is tuple and isinstance(setting.value, str)
    return replace(setting, value=Words([setting.value])) if is_list else setting


def other_key(name: str, setting: Setting) -> Key | None:
    """Look up a name that the schema lacks: a key of torchtitan's, an empty section or a typo."""
    if name in THEIR_KEYS or (name in SECTIONS and setting.value == {}):
        return THEIR_KEYS.get(name)
    meant = [key for key in KEYS if key.rpartition(".")[2] == name.rpartition(".")[2]]
    meant = meant or difflib.get_close_matches(shorten(name), [*ACCEPTED, *SECTIONS], n=1)
    hint = f"Did you mean {' or '.join(map(present_name, meant))}?"
    if name in SECTIONS:
        hint = f"It is a section: write [{name}] above its keys, or --{name}.KEY as a flag."
    elif not meant:
        hint = "--help lists the keys."
    shown = shorten(name if name.isprintable() and name else ascii(name))
    raise UserError(f"{shown} in {setting.origin} is not a known key. {hint}")
