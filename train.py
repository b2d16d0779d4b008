"""Train a Llama: `torchrun train.py --job.config_file llama_8b.toml [--section.key value ...]`.

`build` composes the model for this rank, and `train` is the loop. `--help` lists the keys.
"""

import gc

from torchtitan_like.runtime.command_line import read_command_line

if __name__ == "__main__":
    CONFIG = read_command_line()  # before torch is imported, so that a typo fails at once
    gc.disable()  # the loop collects for itself, and torch is imported sooner without

import math
from contextlib import closing
from dataclasses import dataclass

import torch

from torchtitan_like import fp8
from torchtitan_like.checkpoint import Progress
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.stages import plan_stages
from torchtitan_like.errors import UserError, exit_on_user_error
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.model.loss import make_loss
from torchtitan_like.optim import Optimizer, Weight, learning_rate, make_weights
from torchtitan_like.parallel.compile import apply_compile
from torchtitan_like.parallel.context import apply_context_parallel
from torchtitan_like.parallel.fsdp import apply_fsdp
from torchtitan_like.parallel.pipeline import cut_to_stage
from torchtitan_like.parallel.recompute import apply_recompute
from torchtitan_like.parallel.tensor import apply_tensor_parallel
from torchtitan_like.runtime.memory import fit_recompute, offload_share
from torchtitan_like.runtime.metrics import open_metrics
from torchtitan_like.runtime.profiling import open_profiler
from torchtitan_like.runtime.run import join_to_build, make_reproducible, open_run
from torchtitan_like.runtime.step import Step, make_step


@dataclass(frozen=True)
class Trainer:
    """This rank's share of the model, ready to train."""

    parts: list[Llama]  # its pipeline stages; without a pipeline, the whole model
    weights: list[Weight]
    step: Step
    optimizer: Optimizer
    # Small tensors of this rank's own, such as FP8 scales. A resume fills them in place if the
    # tag, which names the block and the layout, is the one that they were saved under.
    extras: dict[str, torch.Tensor]
    extras_tag: str


def build(config: Config, world: World | None = None) -> Trainer:
    """Compose the model on the meta device, so that a rank only ever holds its own shards.

    It has its initial weights: `train` is what loads a checkpoint.
    """
    world = world or join_to_build(config)
    make_reproducible(config, world)
    config = fit_recompute(config, world)
    layout = config.parallelism
    dtype = compute_dtype(config.training, world.device)

    plan = plan_stages(config.model, layout, config.training.seq_len)
    parts = {}
    for stage in plan:
        if stage.rank != world.pp.get_local_rank():
            continue
        with torch.device("meta"):
            model = cut_to_stage(Llama(config.model), stage)
        model.loss = make_loss(config, world, fp8.output_matmuls(config))
        fp8.apply_blocks(model, config, world)
        apply_tensor_parallel(model, world.tp, layout)
        apply_context_parallel(model, world.cp)
        apply_recompute(model, config.activation_checkpoint, world.tp.size() * world.cp.size() > 1)
        apply_compile(model, world, config.compile, layout)
        apply_fsdp(model, world.fsdp, layout, config.training, dtype)
        parts[stage] = model

    models = list(parts.values())
    weights = make_weights(models, config, world, offload_share(config, world))
    fp8.arrange_weights(models, config)
    casts = fp8.parameter_casts(models, config, world)
    optimizer = Optimizer(weights, models, casts, config, world)
    step = make_step(parts, plan, config, world, dtype)
    step.prepare, scales = fp8.delayed_scales(models, config)
    return Trainer(models, weights, step, optimizer, scales, fp8.state_tag(config))


def train(config: Config) -> Trainer:
    """Run the job to its last step, and return the trained model."""
    training, validation = config.training, config.validation
    with open_run(config) as run:
        world = run.world
        trainer = build(config, world)
        start, samples_consumed, skipped = run.start.load(trainer)
        with (
            closing(run.corpus.batches(samples_consumed, world.dp_rank, world.dp_size)) as batches,
            open_metrics(config, world, start) as metrics,
            open_profiler(config.profiling, run.folder, world, start) as profile_step,
        ):
            for step in range(start + 1, training.steps + 1):
                make_reproducible(config, world, step)
                step_loss = trainer.step.forward_backward(next(batches))
                samples_consumed += training.global_batch_size
                # The step's one wait for the device. Both values are the same on every rank.
                loss, norm = torch.stack([step_loss, trainer.optimizer.grad_norm()]).tolist()

                lr = learning_rate(step, config.optimizer.lr, config.lr_scheduler, training.steps)
                if math.isfinite(loss + norm) or world.fake:
                    trainer.optimizer.step(lr, norm, training.max_norm)
                    skipped = 0
                else:
                    log.warning(f"skipped step {step}: loss {loss:g}, gradient norm {norm:g}")
                    skipped += 1
                trainer.optimizer.zero_grad()

                report = {"loss": loss, "grad_norm": norm, "lr": lr}
                if run.held_out and (step % validation.freq == 0 or step == training.steps):
                    trainer.optimizer.wait()  # the update is on the clock
                    with metrics.paused():
                        size = config.validation_local_batch_size
                        held_out = run.held_out.batches(size, world.dp_rank, world.dp_size)
                        report["val_loss"] = trainer.step.evaluate(held_out)
                if metrics.is_due(step) or "val_loss" in report or skipped:
                    metrics.log(step, **report, **run.saver.timings())
                if skipped >= training.max_skipped_steps:
                    raise UserError(
                        f"The loss or gradient was not finite in {skipped} step(s) in a row, up to "
                        f"step {step} (training.max_skipped_steps). None was applied. Lower "
                        "optimizer.lr, warm up for longer, or check the data and the hardware."
                    )
                if run.saver.is_due(step):
                    trainer.optimizer.wait()
                    with metrics.paused():
                        run.saver.save(trainer, Progress(step, samples_consumed, skipped))
                    if run.saver.stopping:
                        break

                profile_step()
                if step == start + 1:
                    world.set_timeout(config.comm.train_timeout_seconds)
                if step == start + 1 or step % training.gc_freq == 0:
                    gc.collect(1)
        trainer.optimizer.wait()
    return trainer


if __name__ == "__main__":
    with exit_on_user_error():
        train(CONFIG)
