"""Run DeepSpeed's ZeRO-2 with its optimizer on the host, on the job that our flags describe.

It gets our compiled model, loss, initial weights and data, so only the offload differs.
"""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World, join_world
from torchtitan_like.config import Config, load_config
from torchtitan_like.data import open_corpus
from torchtitan_like.log import start_logging
from torchtitan_like.model import Llama
from torchtitan_like.model.loss import Matmuls, make_loss
from torchtitan_like.optim import learning_rate
from torchtitan_like.optim.initialize import initialize
from torchtitan_like.parallel.compile import apply_compile
from torchtitan_like.parallel.recompute import apply_recompute
from torchtitan_like.runtime.metrics import open_metrics


def main() -> None:
    start_logging()
    config = load_config(sys.argv[1:], 1)
    training, world = config.training, join_world(config.parallelism, config.comm)
    engine = _engine(config, world)
    corpus = open_corpus(config.model, training, config.data, seed=config.debug.seed)
    size = (training.local_batch_size, training.seq_len)
    positions = torch.arange(training.seq_len, device=world.device).expand(size)

    Path(config.job.dump_folder).mkdir(parents=True, exist_ok=True)
    with closing(corpus.batches(0, 0, 1)) as batches, open_metrics(config, world, 0) as metrics:
        for step, batch in zip(range(1, training.steps + 1), batches, strict=False):
            for group in engine.optimizer.param_groups:
                group["lr"] = learning_rate(
                    step, config.optimizer.lr, config.lr_scheduler, training.steps
                )
            losses = []
            both = torch.stack([batch.tokens, batch.labels]).to(world.device)
            for tokens, labels in both.flatten(1).split(positions.numel(), dim=1):
                loss = engine(tokens, positions, labels) / len(labels)
                engine.backward(loss)
                engine.step()  # which updates after the last microbatch only
                losses.append(loss.detach())
            if metrics.is_due(step):
                mean, norm = torch.stack(losses).mean().item(), engine.get_global_grad_norm()
                metrics.log(step, loss=mean, grad_norm=float(norm))


def _engine(config: Config, world: World) -> Any:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    import deepspeed

    dtype, adam = compute_dtype(config.training, world.device), config.optimizer
    with torch.device("meta"):
        model = Llama(config.model).to(dtype)
    for name, weight in model.to_empty(device=world.device).named_parameters():
        shape = tuple(weight.shape)
        initialize(weight.data, name, shape, tuple(map(range, shape)), config)
    model.loss = make_loss(config, world, Matmuls)
    apply_recompute(model, config.activation_checkpoint)
    apply_compile(model, world, config.compile, config.parallelism)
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
