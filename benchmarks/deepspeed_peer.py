"""Run DeepSpeed's ZeRO-2 with its optimizer on the host, on the job that our flags describe.

It gets our compiled model, loss, initial weights and data. It makes its masters from the model's
BF16 weights, while ours keep every bit of the draw, so the losses part from the second step on.
"""

import os
from typing import Any

import torch
from torch import Tensor

from benchmarks.loop import TakeStep, run_peer
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.model import Llama
from torchtitan_like.model.loss import ChunkedLoss, Matmuls
from torchtitan_like.optim.initialize import initialize
from torchtitan_like.parallel.compile import apply_compile
from torchtitan_like.parallel.recompute import apply_recompute


def main() -> None:
    run_peer(_peer)


def _peer(config: Config, world: World) -> tuple[Any, TakeStep]:
    engine = _engine(config, world)

    def take_step(microbatches: tuple[Tensor, ...], positions: Tensor) -> tuple[Tensor, Any]:
        losses = []
        for tokens, labels in microbatches:
            loss = engine(tokens.flatten(), positions, labels.flatten()) / labels.numel()
            engine.backward(loss)
            engine.step()  # which updates after the last microbatch only
            losses.append(loss.detach())
        return torch.stack(losses).mean(), engine.get_global_grad_norm()

    return engine.optimizer, take_step


def _engine(config: Config, world: World) -> Any:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import deepspeed

    dtype, adam = compute_dtype(config.training, world.device), config.optimizer
    with torch.device("meta"):
        model = Llama(config.model, ChunkedLoss(config, world, Matmuls)).to(dtype)
    for name, weight in model.to_empty(device=world.device).named_parameters():
        initialize(config, name, tuple(map(range, weight.shape)), weight.data)
    apply_recompute(model, config)
    apply_compile(model, world, config)
    rule = {"betas": [adam.beta1, adam.beta2], "eps": adam.eps, "weight_decay": adam.weight_decay}
    settings = {
        "train_batch_size": config.training.global_batch_size,
        "train_micro_batch_size_per_gpu": config.training.local_batch_size,
        "gradient_clipping": config.training.max_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "optimizer": {"type": "AdamW", "params": rule},
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": world.device.type == "cuda"},
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=settings
    )
    return engine


if __name__ == "__main__":
    main()
