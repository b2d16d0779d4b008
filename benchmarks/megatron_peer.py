"""Run Megatron-Core 0.21 on the job that our flags describe, with the fusions in `_settings`.

It has Transformer Engine's layers, its own gradient buffers and optimizer, and our batches. Where
we shard with FSDP, it shards the optimizer's state alone, which is faster and takes more memory,
and overlaps its reduction of gradients and its gathering of weights with the passes.
Under compile.cuda_graphs it captures a step's passes in one graph.

On an H100, TE's operation fuser makes its experts 1.56 times as fast, the precision-aware optimizer
gains 1% to 4%, and FP8 weights 1% to 3%. The `allgather` dispatcher and `optimizer_cuda_graph` gain
nothing, and are off.
"""

import copy
import gc
import math
import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.loop import TakeStep, run_peer
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.emulation import emulator
from torchtitan_like.fp8.support import import_te


def main() -> None:
    gc.disable()  # as its own trainer's --manual-gc does
    import_te()  # with the cuDNN that our runs have
    run_peer(_peer)


def _peer(config: Config, _world: World) -> tuple[Any, TakeStep]:
    from megatron.core import full_cuda_graph

    if config.compile.cuda_graphs:  # its gradient hooks stay on the stream that made them
        torch.cuda.set_stream(full_cuda_graph.get_shared_capture_stream())
    if running := emulator.running():
        running.keeps_gathered = True
    model, optimizer = _build(config)

    def passes(*, data_iterator: list[Iterator[dict]], num_microbatches: int, **_: Any) -> Tensor:
        model.set_is_first_microbatch()  # or TE would keep the last step's FP8 weights
        losses = []
        for number, inputs in enumerate(data_iterator[0], start=1):
            with nullcontext() if number == num_microbatches else model.no_sync():
                loss = model(**inputs, attention_mask=None).mean() / num_microbatches
                loss.backward()
            losses.append(loss.detach())
        model.finish_grad_sync()
        return torch.stack(losses).sum()

    run = full_cuda_graph.FullCudaGraphWrapper(passes, 2) if config.compile.cuda_graphs else passes

    def take_step(microbatches: tuple[Tensor, ...], positions: Tensor) -> tuple[Tensor, Any]:
        model.zero_grad_buffer()
        optimizer.zero_grad()
        inputs = ({"input_ids": x, "labels": y, "position_ids": positions} for x, y in microbatches)
        loss = run(
            model=model,
            data_iterator=[inputs],
            num_microbatches=len(microbatches),
            seq_length=config.training.seq_len,
            forward_only=False,
        )
        _, norm, _ = optimizer.step()
        return loss, norm

    return optimizer, take_step


def _build(config: Config) -> tuple[Any, Any]:
    from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

    shape, adam, layout = config.model, config.optimizer, config.parallelism
    parallel_state.initialize_model_parallel(
        layout.tensor_parallel_degree,
        context_parallel_size=layout.context_parallel_degree,
        create_gloo_process_groups=False,
    )
    settings = TransformerConfig(**_settings(config))
    tensor_parallel.model_parallel_cuda_manual_seed(config.debug.seed, settings.use_te_rng_tracker)

    class Output(tensor_parallel.ColumnParallelLinear):
        def __init__(self, *sizes: int, config: Any, **options: Any) -> None:
            config = copy.copy(config)
            config.gradient_accumulation_fusion = False  # this one layer would need Apex for it
            super().__init__(*sizes, config=config, **options)

    spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(
        num_experts=shape.n_experts or None,
        qk_layernorm=shape.qk_norm,
        use_te_op_fuser=settings.use_transformer_engine_op_fuser,
    )
    tensor_parallel.ColumnParallelLinear = Output
    model = GPTModel(
        settings,
        spec,
        shape.vocab_size,
        config.training.seq_len,
        share_embeddings_and_output_weights=shape.tie_embeddings,
        position_embedding_type="rope",
        rotary_base=shape.rope_theta,
    )
    _initialize(model.cuda(), config)
    sharded = layout.fsdp_shards > 1
    every_option = _takes_every_option(config)
    is_summed = sharded or config.accumulates  # or our gradients stay in BF16 too
    model = distributed.DistributedDataParallel(
        settings,
        distributed.DistributedDataParallelConfig(
            grad_reduce_in_fp32=is_summed and config.training.gradient_dtype == "float32",
            average_in_collective=sharded and every_option,
            use_distributed_optimizer=True,
            overlap_grad_reduce=sharded,
            overlap_param_gather=sharded,
            fp8_param_gather=settings.fp8_param,
        ),
        Float16Module(settings, model),
    )
    rule = optimizer.OptimizerConfig(
        lr=adam.lr,
        weight_decay=adam.weight_decay,
        adam_beta1=adam.beta1,
        adam_beta2=adam.beta2,
        clip_grad=config.training.max_norm,
        bf16=True,
        params_dtype=torch.bfloat16,
        use_distributed_optimizer=True,  # which the next needs, on one rank too
        overlap_param_gather=sharded,
        use_precision_aware_optimizer=every_option,  # takes BF16 gradients; its state is fp32
        fp8_recipe=settings.fp8_recipe if settings.fp8_param else None,
        store_param_remainders=not settings.fp8_param,  # remainders need BF16 weights
    )
    return model, optimizer.get_megatron_optimizer(rule, [model], use_gloo_process_groups=False)


@torch.no_grad()
def _initialize(model: Any, config: Config) -> None:
    """Draw the matrices by torchtitan's scheme, with which the other trainers start."""
    shape = config.model
    for name, weight in model.named_parameters():
        if weight.dim() < 2:  # a norm
            continue
        values = torch.randn(weight.shape, dtype=weight.dtype, device=weight.device)
        if layer := re.search(r"layers\.(\d+)\.", name):
            shrunk = 1 / math.sqrt(2 * (int(layer[1]) + 1))
            values *= 0.02
            if "linear_fc1" in name:  # w1 above w3, of which only the second shrinks with depth
                values.chunk(2, dim=-2)[1].mul_(shrunk)
            elif "linear_qkv" not in name:
                values *= shrunk
        elif "output_layer" in name or shape.tie_embeddings:
            values *= shape.dim**-0.5
        weight.copy_(values)
        if hasattr(weight, "get_high_precision_init_val"):  # an FP8 weight's master starts from it
            weight.get_high_precision_init_val().copy_(values)


def _takes_every_option(config: Config) -> bool:
    """Say whether the job gets the options that context parallelism goes without.

    A lone rank of CP gets NaNs with the precision-aware optimizer, beside either averaging or the
    fused RoPE, so it has none of the three. FP8 weights are known to gain only beside them.
    """
    return config.parallelism.context_parallel_degree == 1


def _settings(config: Config) -> dict[str, Any]:
    shape, layout = config.model, config.parallelism
    settings: dict[str, Any] = {
        "tensor_model_parallel_size": layout.tensor_parallel_degree,
        "sequence_parallel": layout.token_shards > 1,
        "context_parallel_size": layout.context_parallel_degree,
        "num_layers": shape.n_layers,
        "hidden_size": shape.dim,
        "ffn_hidden_size": shape.ffn_dim,
        "num_attention_heads": shape.n_heads,
        "num_query_groups": shape.n_kv_heads,
        "kv_channels": shape.head_dim,
        "qk_layernorm": shape.qk_norm,
        "normalization": "RMSNorm",
        "layernorm_epsilon": shape.norm_eps,
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": True,
        "params_dtype": torch.bfloat16,
        "cross_entropy_fusion_impl": "te",
        "fused_single_qkv_rope": _takes_every_option(config),
    }
    fusions = ["bias_activation", "bias_dropout", "apply_rope", "cross_entropy_loss"]
    fusions.append("gradient_accumulation")
    if shape.n_experts:
        fusions += ["moe_permute", "moe_router"]
        settings |= {
            "num_moe_experts": shape.n_experts,
            "moe_router_topk": shape.experts_per_token,
            "moe_ffn_hidden_size": shape.expert_dim,
            "moe_router_dtype": "fp32",
            "moe_aux_loss_coeff": shape.aux_loss_weight,
            "use_transformer_engine_op_fuser": True,  # a dense block gains nothing from it
            "fused_residual_rmsnorm": True,
        }
    if config.fp8.enable:
        settings |= {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 1024}
        settings["fp8_param"] = _takes_every_option(config)  # whatever fp8.params says
    if config.compile.cuda_graphs:
        settings |= {"cuda_graph_impl": "full_iteration", "use_te_rng_tracker": True}
    return settings | {f"{name}_fusion": True for name in fusions}


if __name__ == "__main__":
    main()
