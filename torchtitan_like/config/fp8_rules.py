"""The part of `rules` that is about FP8 and the block implementations."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchtitan_like.config.schema import PLAIN, Config, Fp8
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

_SIZE_MULTIPLE = {"block": 128, "mxfp8": 32}  # and 16 for the rest
_DELAYED_KEYS = ("amax_history_len", "amax_algorithm", "margin")


def resolve(config: Config) -> Config:
    """Resolve each `auto`. The result never depends on what is installed."""
    fp8, block = config.fp8, config.model.block
    if block == "auto":
        is_dense_llama = config.model.architecture == "llama" and not config.model.n_experts
        suits_te = is_dense_llama and not config.freezes
        suits_te = suits_te and not config.parallelism.needs_compiled_blocks
        block = "te_modules" if fp8.enable and suits_te else "native"
    if fp8.enable and fp8.recipe == "auto" and config.lora.rank:
        fp8 = replace(fp8, recipe="rowwise")
    starts_at_zero = config.model.init == "identity" and not config.initial_load_path
    if fp8.enable and fp8.recipe == "auto":
        fp8 = replace(fp8, recipe="current" if block == "native" or starts_at_zero else "delayed")
    if fp8.enable and fp8.recipe == "delayed" and starts_at_zero:
        raise UserError(
            'model.init = "identity" starts some weights at zero, so the scales of fp8.recipe = '
            'delayed would lag behind them and spoil the first gradients. Set it to "current".'
        )
    if fp8.enable and fp8.format == "auto":
        fp8 = replace(fp8, format="hybrid" if fp8.recipe in ("delayed", "current") else "e4m3")
    if fp8.enable and fp8.attention != "off" and config.needs_varlen:
        # Not among `problems`, since chat data turns the mask on after those have been checked.
        raise UserError(
            "Transformer Engine has no FP8 attention kernel for training.document_mask, chat data "
            'or model.sliding_window. Set fp8.attention = "off".'
        )
    wanted, fp8 = fp8.where_possible, replace(fp8, where_possible=())
    config = replace(config, model=replace(config.model, block=block), fp8=fp8)
    for name in wanted if fp8.enable else ():
        config = _on_if_possible(config, name)
    return config


def _on_if_possible(config: Config, name: str) -> Config:
    on: dict[str, Any] = {name: True}
    tried, known = replace(config, fp8=replace(config.fp8, **on)), set(problems(config))
    new = [problem for problem in problems(tried) if problem not in known]
    if config.fp8.emulate:
        new.append("fp8.emulate does not cover it, so it would need FP8 hardware")
    if new:
        log.info(f"fp8.{name} stays off: {new[0].split('. ')[0]}.")
    return config if new else tried


def warn_of_unused_keys(config: Config) -> None:
    """Warn of [fp8] keys that are set while FP8 is off."""
    changed = [name for name, value in vars(config.fp8).items() if value != getattr(Fp8, name)]
    if changed and not config.fp8.enable:
        names = ", ".join(f"fp8.{name}" for name in changed)
        log.warning(f"fp8.enable is off, so these have no effect: {names}. Set it, or drop them.")


def problems(config: Config) -> Iterator[str]:
    if config.model.block != "native":
        yield from _te_block(config)
    if config.fp8.enable:
        yield from _torchao(config) if config.model.block == "native" else _te_fp8(config)
        yield from _options(config)
        yield from _sizes(config)


def _te_block(config: Config) -> Iterator[str]:
    layout = config.parallelism
    cannot = {
        "parallelism.enable_async_tensor_parallel: Inductor cannot fuse TE's matmuls": (
            layout.enable_async_tensor_parallel
        ),
        "parallelism.overlap: TE runs its own collectives, outside any compiled graph": (
            layout.overlap in ("reorder", "halves")
        ),
        f"parallelism.pipeline_parallel_schedule = {layout.pipeline_parallel_schedule}: TE's "
        "backward runs only once": layout.zero_bubble,
        'activation_checkpoint.selective_ac_option = "op": TE recomputes whole blocks': (
            config.activation_checkpoint.by_op
        ),
        f"model.architecture = {config.model.architecture}: it computes Llama's block": (
            config.model.architecture != "llama"
        ),
        "model.n_experts: its feed-forward layer is dense": config.model.n_experts > 0,
        "lora.rank, training.freeze or training.frozen_dtype: it trains all of its weights": (
            config.tuning != PLAIN
        ),
        "model.ffn_bias: its feed-forward layer is built without biases": config.model.ffn_bias,
        "training.mixed_precision_param = float32: TE's fused attention needs BF16": (
            config.training.mixed_precision_param == "float32"
        ),
    }
    for what, asked in cannot.items():
        if asked:
            yield (
                f"model.block = {config.model.block} does not work with {what}. "
                'Change that, or set model.block = "native".'
            )
    tp, cp = layout.tensor_parallel_degree, layout.context_parallel_degree
    lengths = {"training.seq_len": config.training.seq_len}
    if config.validation.enable:
        lengths["validation.seq_len"] = config.validation_seq_len
    for name, seq_len in lengths.items():
        if config.model.block == "te_layer" and layout.sequence_parallel and seq_len % (tp * cp):
            yield (
                f"model.block = te_layer splits each sample's tokens, so {name} ({seq_len}) must "
                f"be a multiple of the tensor and context degrees' product ({tp * cp})."
            )


def _torchao(config: Config) -> Iterator[str]:
    fp8 = config.fp8
    lacks = {
        f"fp8.recipe = {fp8.recipe}": fp8.recipe not in ("current", "rowwise"),
        f"fp8.attention = {fp8.attention}": fp8.attention != "off",
        "fp8.params": fp8.params,
    }
    for what, asked in lacks.items():
        if asked:
            yield (
                f"The native block gets its FP8 from torchao, and has no {what}. "
                'Drop that, or set model.block = "te_modules".'
            )
    if config.lora.rank and fp8.recipe != "rowwise":
        yield (
            f"fp8.recipe is {fp8.recipe}, but under LoRA the frozen matrices have a scale for each "
            'row. Set it to "auto".'
        )
    if fp8.recipe == "rowwise" and fp8.format != "e4m3":
        yield 'fp8.recipe = rowwise has no hybrid format. Set fp8.format = "e4m3".'


def _te_fp8(config: Config) -> Iterator[str]:
    fp8 = config.fp8
    native_only = {
        "fp8.recipe = rowwise": fp8.recipe == "rowwise",
        "fp8.emulate": fp8.emulate,
        "fp8.skip_modules": fp8.skip_modules,
    }
    for what, asked in native_only.items():
        if asked:
            yield f'{what} is torchao\'s, and needs model.block = "native". Set that, or drop it.'
    if fp8.params and fp8.recipe not in ("delayed", "current"):
        yield (
            f"fp8.params keeps one scale for each weight, and fp8.recipe = {fp8.recipe} wants one "
            "for each block of it. Use delayed or current scaling, or turn fp8.params off."
        )
    if fp8.params and config.training.enable_cpu_offload:
        yield "fp8.params does not work with training.enable_cpu_offload. Use optimizer.offload."
    if fp8.attention != "off" and config.model.head_dim != 128:
        yield (
            f"fp8.attention needs model.head_dim = 128, and it is {config.model.head_dim}. "
            'Set fp8.attention = "off".'
        )


def _options(config: Config) -> Iterator[str]:
    fp8, model = config.fp8, config.model
    if config.training.mixed_precision_param == "float32" and not fp8.emulate:
        yield 'fp8.enable goes with BF16. Set training.mixed_precision_param = "bfloat16".'
    if fp8.first_layers_bf16 + fp8.last_layers_bf16 >= model.n_layers:
        yield (
            f"fp8.first_layers_bf16 and fp8.last_layers_bf16 leave none of model.n_layers "
            f"({model.n_layers}) in FP8. Lower them, or turn fp8.enable off."
        )
    if fp8.attention == "off" and fp8.attention_backward == "fp8":
        yield 'fp8.attention_backward = fp8 needs FP8 attention. Set fp8.attention = "dpa".'
    for name in _DELAYED_KEYS:  # FP8 attention is scaled that way under every recipe
        unused = fp8.recipe != "delayed" and fp8.attention == "off"
        if unused and getattr(fp8, name) != getattr(Fp8, name):
            yield f"fp8.{name} is for delayed scaling, and fp8.recipe is {fp8.recipe}. Remove it."


def _sizes(config: Config) -> Iterator[str]:
    model, layout, fp8 = config.model, config.parallelism, config.fp8
    tp = layout.tensor_parallel_degree
    tokens = config.microbatch_size * config.training.seq_len // layout.context_parallel_degree
    tokens //= layout.microbatch_pieces
    multiple = _SIZE_MULTIPLE.get(fp8.recipe, 16)
    sizes = [
        ("model.dim", model.dim, multiple),
        ("model.ffn_dim", model.ffn_dim / tp if model.has_dense_layers else 0, multiple),
        ("model.n_shared_experts x model.expert_ffn_dim", model.shared_dim / tp, multiple),
        ("model.n_heads x model.head_dim", model.q_dim / tp, multiple),
        ("model.n_kv_heads x model.head_dim", model.kv_dim / tp, 16),
        (
            "(model.n_heads + 2 x model.n_kv_heads) x model.head_dim",
            (model.q_dim + 2 * model.kv_dim) / tp,
            multiple,
        ),
        ("training.seq_len x the microbatch", tokens / layout.token_shards, multiple),
    ]
    if fp8.output:
        sizes.append(("model.vocab_size", model.vocab_size / tp, 16))
        sizes.append(("training.loss_chunk_tokens", config.training.loss_chunk_tokens, 16))
    for name, size, needed in sizes:
        if size % needed:
            yield (
                f"{name} comes to {size:.10g} on a rank, but FP8 matmuls with fp8.recipe = "
                f"{fp8.recipe} need a multiple of {needed}. Change it, or what splits it."
            )
