"""Recomputing a block's activations in the backward instead of keeping them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from torchtitan_like.config import Config
from torchtitan_like.model import BlockOutput, Llama
from torchtitan_like.model.attention import Attend
from torchtitan_like.model.context import Context
from torchtitan_like.model.moe import Routing
from torchtitan_like.model.styles import Region, locate
from torchtitan_like.parallel import native_blocks
from torchtitan_like.parallel.expert import AllToAllDispatch
from torchtitan_like.parallel.expert_once import SendOnceDispatch

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.addmm.default, _aten._scaled_mm.default}
_MATMULS |= {torch.ops.torchtitan_like.grouped_mm.default}
_WAITS = [  # these are kept, or the host would wait again
    torch.ops.torchtitan_like.exchange_counts.default,
    torch.ops.torchtitan_like.exchange_picks.default,
]
_KEEP_ONLY_WAITS = partial(create_selective_checkpoint_contexts, _WAITS)
_COSTLY = {
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._efficient_attention_forward.default,
    torch.ops.torchtitan_like.varlen_attention.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
    *_WAITS,
}


def apply_recompute(model: Llama, config: Config) -> None:
    """Wrap the chosen blocks in a checkpoint. The others may still repeat their all-gathers."""
    settings, layout = config.activation_checkpoint, config.parallelism
    split = layout.tensor_parallel_degree * layout.context_parallel_degree > 1
    # Compiled, torch 2.11 keeps what a collective in an autograd.Function returns, unless a policy
    # says otherwise: under TP 8, seventeen times the block's input. 2.13 does not.
    needs_policy = split and torch.__version__ < "2.13"
    for layer, block in native_blocks(model).items():
        if settings.covers(layer):
            waits = any(isinstance(x, AllToAllDispatch | SendOnceDispatch) for x in block.modules())
            block.forward = _recomputed(block.forward, settings.by_op, needs_policy, waits)
            continue
        if config.regathers:
            for attend in [module for module in block.modules() if isinstance(module, Attend)]:
                attend.core = _Regathering(attend.core)
        if config.regathers_inputs(config.fp8.covers(layer, config.model.n_layers)):
            for path, style in locate(getattr(block, "PLAN", {}), block):
                if isinstance(style, Region):
                    region: Any = block.get_submodule(path)
                    region.enter = partial(_enter_again_in_backward, region.enter)


def _recomputed(forward: Callable, by_op: bool, needs_policy: bool, waits: bool) -> Callable:
    def recomputed(x: Tensor, context: Context) -> BlockOutput:
        def on_tensors(x: Tensor) -> tuple[Tensor, ...]:  # compiled checkpoints need tensors
            stream, routing = forward(x, context)
            return (stream,) if routing is None else (stream, *routing)

        if by_op or waits or (needs_policy and torch.compiler.is_compiling()):
            policy = _keep_costly_ops if by_op else _KEEP_ONLY_WAITS
            stream, *routing = checkpoint(on_tensors, x, use_reentrant=False, context_fn=policy)
        else:
            stream, *routing = checkpoint(on_tensors, x, use_reentrant=False)
        return BlockOutput(stream, Routing(*routing) if len(routing) > 0 else None)

    return recomputed


class _Regathering(nn.Module):
    """Keeps attention's result, but not the keys and values that were gathered for it."""

    def __init__(self, plain: nn.Module) -> None:
        super().__init__()
        self.plain = plain

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, context: Context, sinks: Tensor | None = None
    ) -> Tensor:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return self.plain(q, k, v, context, sinks)

        return checkpoint(attend, q, k, v, use_reentrant=False, context_fn=_keep_costly_ops)


def _enter_again_in_backward(enter: Callable, x: Tensor) -> Tensor:
    """Have a compiled block keep only its shard of a region's input, and not the gathered whole."""
    return checkpoint(enter, x, use_reentrant=False, context_fn=_KEEP_ONLY_WAITS)


def _keep_costly_ops() -> Any:
    """Keep the results of attention, of reduce-scatters and of every other matmul."""
    matmuls_seen = {False: 0, True: 0}  # in the forward, and again in its recomputation

    def policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        keep = op in _COSTLY
        if op in _MATMULS:
            matmuls_seen[context.is_recompute] += 1
            keep = matmuls_seen[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
