"""Data parallelism: FSDP2, HSDP and plain replication are one call on a two-axis mesh."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

from torchtitan_like.config.schema import Parallelism, Training
from torchtitan_like.model import Llama
from torchtitan_like.parallel import moe_of


def apply_fsdp(
    model: Llama,
    mesh: DeviceMesh,
    layout: Parallelism,
    training: Training,
    compute: torch.dtype,
    expert_mesh: DeviceMesh | None,
) -> None:
    """Make the model compute in `compute`. FSDP casts its shards to that as it gathers them.

    Experts are sharded over `World.expert_mesh`, if there is one, and otherwise with their block.
    """
    expert_mesh = None if expert_mesh is None else expert_mesh["dp_replicate", "fsdp"]
    ranks = max(mesh.size(), 0 if expert_mesh is None else expert_mesh.size())
    if ranks == 1 and not training.enable_cpu_offload:
        # FSDP would only copy each weight and gradient to itself. The optimizer keeps the masters.
        cast_parameters(model, trained=compute, frozen=compute)
        return
    # FSDP gives a gradient its shard's dtype.
    cast_parameters(model, trained=getattr(torch, training.gradient_dtype), frozen=compute)
    offload = OffloadPolicy()
    if training.enable_cpu_offload:
        offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda")
    reduce = getattr(torch, training.mixed_precision_reduce)
    # A block's context has RoPE's tables, which must stay fp32.
    policy = MixedPrecisionPolicy(compute, reduce, cast_forward_inputs=False)

    def shard(module: Any, reshards: bool, is_kept: bool, over: DeviceMesh = mesh) -> Any:
        module.is_kept_for_the_step = is_kept
        return fully_shard(
            module,
            mesh=over["fsdp"] if over["dp_replicate"].size() == 1 else over,
            mp_policy=policy,
            offload_policy=offload,
            reshard_after_forward=reshards and not is_kept,
        )

    untied, keeps_ends = not model.shape.tie_embeddings, layout.fsdp_kept_blocks > 0
    if model.first and untied:
        table = model.tok_embeddings  # a lookup's backward reads no weight, but a fork's may
        has_hooks = bool(table._forward_hooks or table._forward_pre_hooks)
        reads_weight = has_hooks or type(table).forward is not nn.Embedding.forward
        shard(table, layout.reshards, keeps_ends).set_unshard_in_backward(reads_weight)
    before: list[Any] = []
    for layer, block in model.layers.items():
        is_kept = int(layer) < layout.fsdp_kept_blocks
        units: list[Any] = [block]
        if expert_mesh is not None and (moe := moe_of(block)):
            units.append(experts := moe.experts)
            # FSDP gathers a module's weights when it is called, which a compiled block cannot do.
            # So the experts are called first, and run the block.
            experts.forward = lambda forward, *inputs: forward(*inputs)
            block.forward = partial(experts, block.forward)
            shard(experts, layout.reshards, is_kept, expert_mesh)
        shard(block, layout.reshards, is_kept)
        if len(before) > 1:  # the block before has experts, which FSDP would not prefetch
            units[0].set_modules_to_backward_prefetch([*units[1:], *before])
        before = units
    if model.last and untied:
        # The output layer's backward follows its forward at once, so it stays gathered by default.
        shard(model.output, layout.fsdp_reshard_after_forward == "always", keeps_ends)
    shard(model, False, keeps_ends)  # the rest: the final norm, a tied embedding, and a fork's own

    for module in _fsdp_modules(model):
        # The loss is already divided by the global token count, so gradients are only summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)


def cast_parameters(model: Llama, trained: torch.dtype, frozen: torch.dtype) -> None:
    """Give the parameters their dtypes. Frozen matrices that are held in FP8 stay so."""

    def cast(weight: torch.Tensor) -> torch.Tensor:
        if weight.dtype == torch.float8_e4m3fn:
            return weight
        return weight.to(trained if weight.requires_grad else frozen)

    model._apply(cast)


def sync_replicas(model: Llama, now: bool, shards_too: bool = False) -> None:
    """Turn the replicas' all-reduce on or off, and with `shards_too` the reduce-scatter as well."""
    if isinstance(model, FSDPModule):
        switch = model.set_requires_gradient_sync if shards_too else model.set_requires_all_reduce
        switch(now)


def keep_gathered(model: Llama, for_next_microbatch: bool) -> None:
    """Say whether the modules of `fsdp_kept_blocks` keep their weights after the next backward."""
    for module in _fsdp_modules(model):
        if module.is_kept_for_the_step:
            module.set_reshard_after_backward(not for_next_microbatch, recurse=False)


def reshard(model: Llama) -> None:
    """Free the gathered weights that a forward with no backward leaves behind."""
    for module in _fsdp_modules(model):
        module.reshard()


def _fsdp_modules(model: Llama) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]
