"""Combinations of settings that cannot work, each with its reason and its fix.

All are checked before torch is imported. A rule yields one message for each thing wrong. FP8's
rules are in `fp8_rules`, and `pipeline_rules` refuses cuts that do not fit a schedule.
"""

import re
from collections.abc import Callable, Iterator

from torchtitan_like.config import fp8_rules, overlap_rules
from torchtitan_like.config.families import family_named
from torchtitan_like.config.pipeline_rules import count_stages
from torchtitan_like.config.schema import Config, Model, Optimizer
from torchtitan_like.config.tuning import Lora
from torchtitan_like.config.values import as_toml
from torchtitan_like.errors import UserError
from torchtitan_like.log import log


def check(config: Config) -> None:
    layout_rules = (_family, _shape, _experts, _batch, _tokens, _tensor, _async_tensor, _pipeline)
    others = (_lora, fp8_rules.problems, _cuda_graphs, _checkpoint, _tasks, _options)
    _apply(config, *layout_rules, overlap_rules.problems, *others)


def check_batch(config: Config) -> None:
    """Check only what a change of the local batch can break."""
    _apply(config, _tokens, _pipeline, overlap_rules.problems, fp8_rules.problems)


def _apply(config: Config, *rules: Callable[[Config], Iterator[str]]) -> None:
    for rule in rules:
        for problem in rule(config):
            raise UserError(problem)


def _family(config: Config) -> Iterator[str]:
    model = config.model
    if not (family := family_named(model.architecture)):
        return
    for name, value in family.fixed.items():
        if getattr(model, name) != value:
            yield (
                f"model.{name} is {as_toml(getattr(model, name))}, but model.architecture = "
                f"{model.architecture} always has {as_toml(value)}. Drop it."
            )
    if model.qkv_bias != model.wo_bias:
        yield (
            f"model.architecture = {model.architecture} has model.qkv_bias and model.wo_bias "
            "together or not at all. Set both alike."
        )
    if family.problems:
        yield from family.problems(config)


def _shape(config: Config) -> Iterator[str]:
    model = config.model
    if model.n_heads % model.n_kv_heads:
        yield (
            f"model.n_heads ({model.n_heads}) does not divide by model.n_kv_heads "
            f"({model.n_kv_heads}), so query heads cannot share them equally. Change one of them."
        )
    if model.head_dim % 2:
        yield (
            f"model.head_dim is {model.head_dim}, but RoPE turns pairs of values. Make it even, "
            "directly or through model.dim and model.n_heads."
        )
    if model.rope_low_freq_factor >= model.rope_high_freq_factor:
        yield "model.rope_low_freq_factor must be below model.rope_high_freq_factor. Lower it."
    if model.rope_beta_slow > model.rope_beta_fast:
        yield "model.rope_beta_slow must not be above model.rope_beta_fast. Lower it."
    if model.rope_scaling == "yarn" and model.rope_theta <= 1:
        yield "model.rope_scaling = yarn needs a model.rope_theta above 1. Raise it."
    for name in ("rope_beta_slow", "rope_beta_fast", "rope_truncate", "rope_attention_factor"):
        if model.rope_scaling != "yarn" and getattr(model, name) != getattr(Model, name):
            yield f'model.{name} is for model.rope_scaling = "yarn". Set that, or drop it.'
    if model.window_layers and not model.sliding_window:
        yield "model.window_layers needs model.sliding_window. Set that, or drop it."
    if outside := [layer for layer in model.window_layers if not 0 <= layer < model.n_layers]:
        yield f"model.window_layers has {outside[0]}, but layers go from 0 to {model.n_layers - 1}."


_EXPERT_KEYS = (
    *("experts_per_token", "expert_ffn_dim", "n_shared_experts", "dense_layers"),
    *("router_scores", "router_renormalize", "balance", "aux_loss_weight", "bias_rate"),
)


def _experts(config: Config) -> Iterator[str]:
    model, layout = config.model, config.parallelism
    ep, tp = layout.expert_parallel_degree, layout.tensor_parallel_degree
    given = [name for name in _EXPERT_KEYS if getattr(model, name) != getattr(Model, name)]
    if not model.n_experts:
        names = [f"model.{name}" for name in given]
        if ep > 1:
            names.append("parallelism.expert_parallel_degree")
        for name in names:
            yield f"{name} is for a model with experts. Set model.n_experts, or drop it."
        return
    for name, kind in (("aux_loss_weight", "aux_loss"), ("bias_rate", "bias")):
        if name in given and model.balance != kind:
            yield f'model.{name} is for model.balance = "{kind}". Set that, or drop it.'
    if model.experts_per_token > model.n_experts:
        yield (
            f"model.experts_per_token ({model.experts_per_token}) is more than model.n_experts "
            f"({model.n_experts}). Lower it."
        )
    if model.experts_per_token == 1 and model.router_renormalize:
        log.warning(
            "model.router_renormalize makes a token's one gate 1, so the router learns nothing "
            "from the cross-entropy. Turn it off, or raise model.experts_per_token."
        )
    if outside := [layer for layer in model.dense_layers if not 0 <= layer < model.n_layers]:
        yield f"model.dense_layers has {outside[0]}, but layers go from 0 to {model.n_layers - 1}."
    if not any(map(model.is_sparse, range(model.n_layers))):
        yield "model.dense_layers leaves no layer with experts. List fewer."
    if model.ffn_bias:
        yield "model.ffn_bias does not work with model.n_experts: experts have no biases. Drop it."
    for name, size in (("dim", model.dim), ("expert_ffn_dim", model.expert_dim)):
        if size % 8:
            yield f"model.{name} is {size}, but the experts' matmuls need a multiple of 8. Use one."
    if model.n_experts % ep:
        yield (
            f"model.n_experts ({model.n_experts}) does not divide by "
            f"parallelism.expert_parallel_degree ({ep}). Choose a degree that divides it."
        )
    ranks = layout.fsdp_shards * tp
    if ranks % ep:
        yield (
            f"parallelism.expert_parallel_degree ({ep}) does not divide the {ranks} rank(s) that "
            "shard a stage's weights: the product of the FSDP, context and tensor degrees. Choose "
            "a degree that does, or change those."
        )
    if tp > 1 and not layout.sequence_parallel:
        yield (
            "model.n_experts under tensor parallelism needs parallelism.sequence_parallel, since "
            "each rank routes its own tokens. Turn that on."
        )
    if model.shared_dim % tp:
        yield (
            f"model.n_shared_experts x model.expert_ffn_dim ({model.shared_dim}) does not divide "
            f"by parallelism.tensor_parallel_degree ({tp}). Choose a degree that divides it."
        )


def _batch(config: Config) -> Iterator[str]:
    training, ranks = config.training, config.data_parallel_degree
    at_once = training.local_batch_size * ranks
    if training.global_batch_size < at_once or training.global_batch_size % at_once:
        yield (
            f"training.global_batch_size ({training.global_batch_size}) is not a multiple of "
            f"training.local_batch_size ({training.local_batch_size}) x {ranks} data-parallel "
            f"rank(s). Make it a multiple of {at_once}, lower the local batch, or give some ranks "
            "to parallelism.context_parallel_degree or tensor_parallel_degree. A resumed run has "
            "its checkpoint's global batch, unless you set another."
        )
    if min(training.skip_steps, default=1) < 1:
        yield f"training.skip_steps has {min(training.skip_steps)}, but steps count from 1."
    if config.validation.datasets and config.validation.dataset_path:
        yield "validation.datasets and validation.dataset_path both name the data. Keep one."
    if config.validation.at_start and not config.validation.is_on:
        yield "validation.at_start needs validation.enable. Set that, or drop it."
    if config.validation.datasets and not config.validation.enable:
        log.warning("validation.enable is off, so validation.datasets is not validated on.")
    if config.validation.steps == 0:
        yield "validation.steps is 0. Give a number of batches, or -1 for all of the data."


def _tasks(config: Config) -> Iterator[str]:
    settings = config.validation
    if settings.tasks and config.comm.mode != "default":
        yield (
            f"comm.mode is {config.comm.mode}, so the scores of validation.tasks would not be "
            'real. Set validation.tasks = "".'
        )


def _tokens(config: Config) -> Iterator[str]:
    layout = config.parallelism
    cp, tp = layout.context_parallel_degree, layout.tensor_parallel_degree
    batches = [("training.seq_len", config.training.seq_len, config.microbatch_size)]
    if config.validation.enable:
        size = config.validation_local_batch_size
        batches.append(("validation.seq_len", config.validation_seq_len, size))
    for name, seq_len, samples in batches:
        if cp > 1 and seq_len % (2 * cp):
            yield (
                f"{name} ({seq_len}) does not divide by 2 x parallelism.context_parallel_degree "
                f"({cp}): each rank takes an early and a late piece. Use a multiple of {2 * cp}."
            )
        tokens = seq_len // cp * (samples if layout.fold_batch_sequence else 1)
        if layout.sequence_parallel and tokens % tp:
            yield (
                f"{name} ({seq_len}) leaves {tokens} tokens for sequence parallelism to split, "
                f"which do not divide by parallelism.tensor_parallel_degree ({tp}). Use a multiple "
                f"of {tp * cp}, or set parallelism.sequence_parallel = false."
            )


def _tensor(config: Config) -> Iterator[str]:
    model, tp = config.model, config.parallelism.tensor_parallel_degree
    sizes = ["n_heads", "n_kv_heads"]
    if model.has_dense_layers:
        sizes.append("ffn_dim")
    for name in sizes:
        if getattr(model, name) % tp:
            yield (
                f"model.{name} ({getattr(model, name)}) does not divide by "
                f"parallelism.tensor_parallel_degree ({tp}). Choose a degree that divides it."
            )
    if -(-model.vocab_size // tp) * (tp - 1) >= model.vocab_size:
        yield (
            f"model.vocab_size ({model.vocab_size}) leaves no rows for the last rank of "
            f"parallelism.tensor_parallel_degree ({tp}). Lower the degree."
        )


def _async_tensor(config: Config) -> Iterator[str]:
    layout = config.parallelism
    if not layout.enable_async_tensor_parallel:
        return
    needs = {
        "parallelism.tensor_parallel_degree above 1": layout.tensor_parallel_degree > 1,
        "parallelism.sequence_parallel, whose collectives it fuses": layout.sequence_parallel,
        "compile.enable, with model in compile.components": config.compile.covers("model"),
        'compile.backend = "inductor", which does the fusing': config.compile.backend == "inductor",
    }
    for need, met in needs.items():
        if not met:
            yield f"parallelism.enable_async_tensor_parallel needs {need}. Set that, or drop it."


def _pipeline(config: Config) -> Iterator[str]:
    layout, local_batch = config.parallelism, config.training.local_batch_size
    degree, schedule = layout.pipeline_parallel_degree, layout.pipeline_parallel_schedule
    if degree == 1:
        return
    by_cost = [
        f"pipeline_parallel_{name}"
        for name in ("layers_per_stage", "first_stage_less_layers", "last_stage_less_layers")
    ]
    by_hand = ["module_fqns_per_model_part", "pipeline_parallel_split_points"]
    given = [name for name in by_hand + by_cost if getattr(layout, name) not in (None, ())]
    if len(given) > 1 and given[0] in by_hand:
        yield f"parallelism.{given[0]} and parallelism.{given[1]} both set the stages. Keep one."
    count_stages(config.model, layout)

    if layout.zero_bubble and config.activation_checkpoint.by_op:
        yield (
            f"{schedule} can split a backward in two, and activation_checkpoint.selective_ac_option"
            ' = "op" keeps its results for one. Recompute by layer, or use Interleaved1F1B.'
        )

    if layout.fsdp_kept_blocks > 0:
        yield (
            "parallelism.fsdp_kept_blocks is not for a pipeline, which by default keeps all of its "
            "weights for a whole run of its schedule. Set it to 0."
        )
    if layout.zero_bubble and layout.fsdp_reshard_after_forward == "always":
        yield (
            f"{schedule} can put weight gradients off, and parallelism.fsdp_reshard_after_forward"
            ' = "always" frees the weights before that. Set it to "default".'
        )

    size = layout.pipeline_parallel_microbatch_size
    batch = (
        f"training.local_batch_size ({local_batch}) / "
        f"parallelism.pipeline_parallel_microbatch_size ({size})"
    )
    count = local_batch // size
    if local_batch % size:
        yield f"{batch} is not a whole number of microbatches. Change one of them."
    if schedule == "1F1B" and count < degree:
        yield (
            f"{batch} is {count} microbatch(es), but 1F1B needs one for each of its {degree} "
            "stages. Raise the local batch, or use GPipe."
        )
    if schedule.startswith("Interleaved") and count % max(1, count // degree):
        yield (
            f"{batch} is {count} microbatches, which {schedule} cannot deal into equal rounds. "
            f"Make it a multiple of parallelism.pipeline_parallel_degree ({degree})."
        )


def _lora(config: Config) -> Iterator[str]:
    lora = config.lora
    if not lora.rank:
        for name in (name for name, value in vars(lora).items() if value != getattr(Lora, name)):
            yield f"lora.{name} is for LoRA, which is off. Set lora.rank, or drop it."
        return
    if config.training.freeze:
        yield (
            "training.freeze has no effect with lora.rank, which freezes every weight but those of "
            "lora.train_in_full. Drop it, and choose the adapters with lora.targets."
        )
    if config.parallelism.enable_async_tensor_parallel:
        yield (
            "parallelism.enable_async_tensor_parallel cannot fuse a matmul that has an adapter. "
            "Turn it off, or set lora.rank = 0."
        )


def _cuda_graphs(config: Config) -> Iterator[str]:
    for setting in not_captured(config) if config.compile.cuda_graphs else ():
        yield (
            f"compile.cuda_graphs does not work with {setting}. Drop that, or set "
            'compile.cuda_graphs = "auto", which leaves it off here.'
        )


def not_captured(config: Config) -> list[str]:
    """List the settings under which the host has to take part in each step."""
    layout, offload = config.parallelism, config.optimizer.offload
    # If both are "auto", `estimate.fit_memory` chooses one of them by the device's memory.
    may_offload = offload != "none" and not offload == config.compile.cuda_graphs == "auto"
    is_set = {
        "parallelism.pipeline_parallel_degree": layout.pipeline_parallel_degree > 1,
        "parallelism.expert_parallel_degree": layout.expert_parallel_degree > 1,
        "parallelism.enable_async_tensor_parallel": layout.enable_async_tensor_parallel,
        "optimizer.offload": may_offload,
        "training.enable_cpu_offload": config.training.enable_cpu_offload,
    }
    return [setting for setting in is_set if is_set[setting]]


def _checkpoint(config: Config) -> Iterator[str]:
    settings = config.checkpoint
    if settings.load_step != -1 and not settings.enable:
        yield "checkpoint.load_step needs checkpoint.enable. Set that, or drop it."
    if settings.initial_load_in_hf and not config.initial_load_path:
        yield (
            "checkpoint.initial_load_in_hf has no folder to load. Set checkpoint.initial_load_path "
            "or model.hf_assets_path."
        )
    if not settings.initial_load_model_only and not config.initial_load_path:
        yield (
            "checkpoint.initial_load_model_only is off, but there is no "
            "checkpoint.initial_load_path to load more from. Set that, or drop it."
        )
    if settings.export_dtype != "float32" and not settings.last_save_model_only:
        yield (
            f"checkpoint.export_dtype is {settings.export_dtype}, but a checkpoint that can be "
            "resumed is float32. Set checkpoint.last_save_model_only, or use export_hf's --dtype."
        )
    if not settings.folder:
        yield "checkpoint.folder is empty. Name a folder for the checkpoints."


def _options(config: Config) -> Iterator[str]:
    option = config.activation_checkpoint.selective_ac_option
    share = re.fullmatch(r"(?:(\d{1,8})/)?(\d{1,8})", option)
    if option.lower() != "op" and not (share and 0 < int(share[1] or 1) <= int(share[2])):
        yield (
            f"activation_checkpoint.selective_ac_option is {option!r}. "
            'Give "op", a number of blocks such as "2", or a share of them such as "3/8".'
        )
    if config.compile.covers("optimizer") and config.optimizer.implementation != "fused":
        yield (
            f"optimizer.implementation is {config.optimizer.implementation!r}, but a compiled "
            'update is fused. Set it to "fused", or take optimizer out of compile.components.'
        )
    starts_small = config.model.init == "gpt2" or config.model.tie_embeddings
    if config.optimizer.embedding_lr_scale > 1 and (starts_small or config.initial_load_path):
        log.warning(
            "optimizer.embedding_lr_scale is for an embedding that starts at a deviation of 1, "
            'unlike a tied one, a loaded one, or that of model.init = "gpt2". Set it to 1.'
        )
    if config.optimizer.name != "Muon" and config.optimizer.momentum != Optimizer.momentum:
        yield 'optimizer.momentum is for optimizer.name = "Muon". Set that, or use optimizer.beta1.'
    if config.optimizer.base_dim and config.lora.rank:
        yield "optimizer.base_dim has no rule for LoRA's adapters. Drop it, and set their rate."
    if config.optimizer.output_lr_scale != 1 and config.model.tie_embeddings:
        yield (
            "optimizer.output_lr_scale is for an output layer of its own, but this one is tied to "
            "the embedding. Set it to 1."
        )
    if config.compile.enable and not config.compile.components:
        yield "compile.components is empty, so compile.enable does nothing. List some, or drop it."
    if config.training.enable_cpu_offload and config.optimizer.offload != "none":
        yield (
            "training.enable_cpu_offload already keeps the optimizer on the host. Set "
            'optimizer.offload = "none", or turn it off.'
        )
    overlaps = (
        config.optimizer.offload == "cpu" and config.parallelism.pipeline_parallel_degree == 1
    )
    if config.optimizer.offload_prefetch and not overlaps:
        yield (
            'optimizer.offload_prefetch needs optimizer.offload = "cpu" and no pipeline, which '
            "waits for all of the state to go back. Change those, or set the prefetch to 0."
        )
    if (config.training.gradient_dtype, config.training.mixed_precision_param) == (
        "bfloat16",
        "float32",
    ):
        yield (
            "training.gradient_dtype = bfloat16 needs BF16 compute. Set "
            'training.mixed_precision_param = "bfloat16", or keep gradients in float32.'
        )
    profiling = config.profiling
    cycle = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < cycle:
        yield (
            f"profiling.profile_freq ({profiling.profile_freq}) is less than profiler_warmup + "
            f"profiler_active ({cycle}). Raise it, or lower those."
        )
    if config.data.mixture and (
        config.training.dataset_path or (config.training.dataset or "builtin").lower() != "builtin"
    ):
        yield "data.mixture and training.dataset or dataset_path both name the data. Keep one."
    if not config.job.dump_folder:
        yield "job.dump_folder is empty. Name a folder for the run."
