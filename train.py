"""Train a model: `torchrun train.py --job.config_file llama_8b.toml [--section.key value ...]`.

`build` composes the model for this rank, and `train` is the loop. `--help` lists the keys.
"""

import gc

from torchtitan_like.runtime.command_line import read_command_line

if __name__ == "__main__":
    CONFIG = read_command_line()  # before torch is imported, so that a typo fails at once
    gc.disable()  # the loop collects for itself, and torch is imported sooner without

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch

from torchtitan_like import fp8
from torchtitan_like.checkpoint.record import Progress
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.data import IGNORE, Batch
from torchtitan_like.errors import exit_on_user_error
from torchtitan_like.log import heartbeat, log
from torchtitan_like.model import Llama
from torchtitan_like.model.attention import use_varlen_kernel
from torchtitan_like.model.loss import ChunkedLoss
from torchtitan_like.model.tuning import apply_tuning, start_backward_at_embedding
from torchtitan_like.optim import Optimizer, Weight, learning_rate, make_weights
from torchtitan_like.parallel.balance import Balance
from torchtitan_like.parallel.compile import apply_compile
from torchtitan_like.parallel.context import apply_context_parallel
from torchtitan_like.parallel.expert import apply_expert_parallel
from torchtitan_like.parallel.fsdp import apply_fsdp
from torchtitan_like.parallel.halves import apply_halves
from torchtitan_like.parallel.pipeline import cut_to_stage
from torchtitan_like.parallel.recompute import apply_recompute
from torchtitan_like.parallel.stages import plan_stages
from torchtitan_like.parallel.tensor import apply_tensor_parallel
from torchtitan_like.runtime.divergence import check_divergence
from torchtitan_like.runtime.graphs import GraphedStep, uses_cuda_graphs
from torchtitan_like.runtime.layer_norms import layer_norms
from torchtitan_like.runtime.memory import fit_memory, offload_share
from torchtitan_like.runtime.metrics import Metrics, StepResult, open_metrics
from torchtitan_like.runtime.model_checks import check_model
from torchtitan_like.runtime.profiling import open_profiler
from torchtitan_like.runtime.reading import Reading
from torchtitan_like.runtime.run import Run, join_to_build, make_reproducible, open_run
from torchtitan_like.runtime.step import PipelineStep, Step
from torchtitan_like.runtime.upcoming import Upcoming
from torchtitan_like.runtime.validation import validate, validates_first, warm_up


@dataclass(frozen=True)
class Trainer:
    """This rank's share of the model, ready to train."""

    config: Config  # with each `auto` resolved
    parts: list[Llama]  # its pipeline stages; without a pipeline, the whole model
    weights: list[Weight]
    step: Step
    optimizer: Optimizer
    # Small tensors of this rank's own, such as FP8 scales. A resume fills them in place if the
    # tag, which names the block and the layout, is the one that they were saved under.
    extras: dict[str, torch.Tensor]
    extras_tag: str


def compose(config: Config, world: World) -> Step:
    """Apply each technique to this rank's stages, which stay on the meta device."""
    layout, dtype = config.parallelism, compute_dtype(config.training, world.device)
    kernel = fp8.varlen_kernel(config, world)
    check_model(config, world)
    experts = world.expert_mesh(layout.expert_parallel_degree) if config.model.n_experts else None
    balance = Balance(config, world) if config.model.n_experts else None
    parts = {}
    for stage in plan_stages(config.model, layout, config.training.seq_len):
        if stage.rank != world.pp.get_local_rank():
            continue
        loss = ChunkedLoss(config, world, fp8.output_matmuls(config))
        with torch.device("meta"):
            model = cut_to_stage(Llama(config.model, loss, balance), stage)
        apply_tuning(model, config.tuning)
        use_varlen_kernel(model, kernel)
        fp8.apply_blocks(model, config, world)
        apply_tensor_parallel(model, world.tp, layout)
        apply_context_parallel(model, world.cp)
        apply_expert_parallel(model, experts, send_once=config.overlap != "none")
        if layout.overlap == "halves":
            apply_halves(model)
        apply_recompute(model, config)
        apply_compile(model, world, config)
        apply_fsdp(model, world.fsdp, layout, config.training, dtype, experts)
        start_backward_at_embedding(model)
        parts[stage] = model
    if world.pp.size() > 1:
        return PipelineStep(parts, config, world, balance)
    if uses_cuda_graphs(config, world.device):
        return GraphedStep(parts, config, world, balance)
    return Step(parts, config, world, balance)


def build(
    config: Config,
    world: World | None = None,
    state_since: Mapping[str, int] | None = None,
    will_load: Collection[str] = (),
) -> Trainer:
    """Compose the model and give it its memory. A rank only ever holds its own shards.

    The model has its initial weights, but for those that `train` says that it `will_load`.
    On a GPU, the caller is on the default stream afterwards.
    """
    if world is None:
        config, world = join_to_build(config)
    if world.device.type == "cuda":
        # Threads fill the weights on the default stream, so work on any other would race with them.
        torch.cuda.current_stream().synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())
    make_reproducible(config, world)
    config = fit_memory(config, world)
    step = compose(config, world)
    parts = list(step.parts.values())
    offloaded = offload_share(config, world)
    weights = make_weights(parts, config, world, offloaded, state_since or {}, will_load)
    fp8.arrange_weights(parts, config)
    optimizer = Optimizer(weights, parts, fp8.parameter_casts(parts, config, world), config, world)
    scales, tag = step.scales.tensors, fp8.state_tag(config)
    return Trainer(config, parts, weights, step, optimizer, scales, tag)


def train_step(
    trainer: Trainer,
    batch: Batch,
    step: int,
    own_numbers: Callable[[], Mapping[str, float]] = dict,
    is_logged: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> StepResult:
    """Run the forward and backward passes, clip the gradients, and update the weights.

    `own_numbers` gives a few numbers of this rank's, to be summed over all ranks by name. It is
    called while the device is busy with the passes, and the sums share the norm's all-reduce.
    `meanwhile` is called once all of the step is queued, before the host waits for the device.
    """
    config, optimizer, world = trainer.config, trainer.optimizer, trainer.step.world
    make_reproducible(config, world, step)
    on_device = {"loss": trainer.step.forward_backward(batch)} | trainer.step.model_metrics()
    terms: dict[str, torch.Tensor | float] = {
        "squared_norm": optimizer.own_squared_norm(),
        "labels": int((batch.labels != IGNORE).sum()),
        **own_numbers(),
    }
    reading = Reading(on_device, terms, world)
    # A loss that is not finite makes this NaN too, so that either of the two skips the update.
    norm = reading.on_device("squared_norm").sqrt() + 0 * reading.on_device("loss")
    if world.fake:  # without communication, the numbers mean nothing
        norm = norm.nan_to_num()
    norms_of_layers = {}
    if config.metrics.layer_norms and (is_logged or not norm.isfinite()):
        norms_of_layers = layer_norms(optimizer, config.model)
    lr = learning_rate(step, config.optimizer.lr, config.lr_scheduler, config.training.steps)
    trainer.step.update(optimizer, lr, norm)
    optimizer.zero_grad()
    if meanwhile:
        meanwhile()

    metrics, sums = reading.wait()  # the step's one wait for the device
    loss, grad_norm = metrics.pop("loss"), math.sqrt(sums.pop("squared_norm"))
    ranks_summed = 1 if world.fake else world.size  # several ranks have each slice of the batch
    labels = round(sums.pop("labels") * world.dp_size / ranks_summed)
    applied = math.isfinite(loss + grad_norm) or world.fake
    if not applied:
        optimizer.uncount_step()
        log.warning(f"skipped step {step}: loss {loss:g}, gradient norm {grad_norm:g}")
    return StepResult(loss, grad_norm, lr, labels, applied, metrics | norms_of_layers, sums)


def train(config: Config) -> Trainer:
    """Run the job to its last step, and return the trained model."""
    with open_run(config) as run:
        config, world, start = run.config, run.world, run.start
        trainer = build(config, world, start.history.state_since, start.weight_names)
        start.load(trainer)
        step, samples_consumed = start.progress.step, start.progress.samples_consumed
        with (
            closing(trainer.step),
            closing(run.corpus.batches(samples_consumed, world.dp_rank, world.dp_size)) as batches,
            open_metrics(config, world, step, start.history) as metrics,
            open_profiler(config.profiling, run.folder, world, step) as profile_step,
        ):
            warm_up(trainer.step, trainer.extras, run)
            _loop(trainer, run, Upcoming(batches, trainer.step), metrics, profile_step)
        trainer.optimizer.wait()
    return trainer


def _loop(
    trainer: Trainer,
    run: Run,
    upcoming: Upcoming,
    metrics: Metrics,
    profile_step: Callable[[], None],
) -> None:
    """Step, log, guard, save and validate, until the last step or a request to stop."""
    config, training, saver, progress = (
        run.config,
        run.config.training,
        run.saver,
        run.start.progress,
    )

    def own_numbers(batch: Batch) -> dict[str, float]:
        return metrics.own_numbers(batch) | {"save_requests": saver.has_request()}

    def run_validation(step: int) -> None:
        with metrics.paused(trainer.optimizer):
            metrics.log_validation(step, validate(trainer.step, run))

    if validates_first(run, metrics):
        run_validation(progress.step)
    for step in range(progress.step + 1, training.steps + 1):
        heartbeat.step, batch = step, upcoming.take()
        result, skipped = None, progress.skipped
        if step not in training.skip_steps:
            numbers = partial(own_numbers, batch)
            meanwhile = upcoming.fetch if step < training.steps else None
            result = train_step(trainer, batch, step, numbers, metrics.is_due(step), meanwhile)
            skipped = 0 if result.applied else skipped + 1
        progress = Progress(step, progress.samples_consumed + training.global_batch_size, skipped)

        metrics.log_step(step, result, saver.timings)
        check_divergence(saver, progress)

        # The save comes before the validation, so that a validation that fails loses no steps.
        if saver.is_due(step, ask_ranks=result is None or result.sums["save_requests"] > 0):
            with metrics.paused(trainer.optimizer):
                saver.save(trainer, progress)
        if saver.stopping and step < training.steps:
            return
        if config.validates(step):
            run_validation(step)

        profile_step()
        if result:  # everything has been compiled, so the shorter timeout applies from now on
            run.world.set_timeout(config.comm.train_timeout_seconds)
        if step == metrics.first_step or step % training.gc_freq == 0:
            gc.collect(1)
    check_divergence(saver, progress, has_ended=True)


if __name__ == "__main__":
    with exit_on_user_error():
        train(CONFIG)
