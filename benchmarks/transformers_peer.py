"""Run `transformers`' own model of a family, compiled, on the job that our flags describe.

It has fp32 weights under autocast and a fused AdamW, as its Trainer has in BF16. Its layers and its
loss are compiled. For Gated DeltaNet it takes fla's kernels, where they are installed.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.loop import TakeStep, run_peer
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.formats.hugging_face.config import describe_model


def main() -> None:
    run_peer(_peer)


def _peer(config: Config, world: World) -> tuple[Any, TakeStep]:
    model, adam = _model(config, world), config.optimizer
    optimizer = torch.optim.AdamW(
        model.parameters(),
        adam.lr,
        (adam.beta1, adam.beta2),
        adam.eps,
        adam.weight_decay,
        fused=True,
    )
    dtype = compute_dtype(config.training, world.device)
    loss_of = _loss
    if config.compile.covers("loss"):
        loss_of = torch.compile(_loss, backend=config.compile.backend)

    def take_step(microbatches: tuple[Tensor, ...], _positions: Tensor) -> tuple[Tensor, Any]:
        losses = []
        for tokens, labels in microbatches:
            with torch.autocast(world.device.type, dtype, enabled=dtype != torch.float32):
                loss = loss_of(model(tokens, use_cache=False).logits, labels)
            (loss / len(microbatches)).backward()
            losses.append(loss.detach())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.training.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean(), norm

    return optimizer, take_step


def _loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _model(config: Config, world: World) -> Any:
    import transformers

    shape = describe_model(config.model)
    shape["max_position_embeddings"] = config.training.seq_len
    # SDPA takes a window only as a mask in memory, and then computes every pair of tokens.
    skips_pairs = config.model.sliding_window and world.device.type == "cuda"
    with world.device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**shape),
            attn_implementation="flex_attention" if skips_pairs else None,
        )
    _keep_fast_kernels(model, compute_dtype(config.training, world.device))
    if config.activation_checkpoint.mode != "none":
        model.gradient_checkpointing_enable()
    if config.compile.covers("model"):
        for layer in model.model.layers:
            layer.compile(backend=config.compile.backend)
    return model.train()


def _keep_fast_kernels(model: Any, dtype: torch.dtype) -> None:
    """Keep the peer off two slow paths, which would flatter us."""
    from transformers.integrations import moe

    # Autocast does not cover the experts' grouped matmul. Given fp32 weights, it would compute in
    # fp32, and under compile it would take one expert at a time.
    grouped_mm = moe._grouped_mm
    moe._grouped_mm = lambda input, weight, offs: grouped_mm(input, weight.to(dtype), offs)
    # torch 2.11 tells compiled code that it is being exported (pytorch/pytorch#176347). The peer
    # then leaves fla for a loop over the chunks, which had not compiled after eight minutes.
    module: Any = sys.modules[type(model).__module__]
    if rule := getattr(module, "torch_chunk_gated_delta_rule", None):
        module.torch_chunk_gated_delta_rule = torch.compiler.disable(rule)


if __name__ == "__main__":
    main()
