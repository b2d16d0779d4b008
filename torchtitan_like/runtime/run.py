"""Setting a run up: the checks that need the machine, the data, and the run's folder."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from torchtitan_like.checkpoint.bucket import Bucket, hold_bucket
from torchtitan_like.checkpoint.compatible import check_steps
from torchtitan_like.checkpoint.folder import lock_folder
from torchtitan_like.checkpoint.resume import Start, find_start, go_on, with_adapter_keys
from torchtitan_like.checkpoint.save import Saver, open_saver
from torchtitan_like.cluster import machine
from torchtitan_like.cluster.world import World, join_world, open_world
from torchtitan_like.config import Config, to_toml
from torchtitan_like.config.inherit import decides_training
from torchtitan_like.config.keys import values_of
from torchtitan_like.config.schema import Data
from torchtitan_like.data import Corpus, HeldOut
from torchtitan_like.errors import UserError, writing
from torchtitan_like.estimate import parameter_count
from torchtitan_like.fp8.support import check_fp8
from torchtitan_like.log import log
from torchtitan_like.model.description import describe
from torchtitan_like.runtime import memory
from torchtitan_like.runtime.auto import with_auto_settings
from torchtitan_like.runtime.compile_checks import check_compile, check_cuda_graphs
from torchtitan_like.runtime.datasets import (
    check_specials_are_decided,
    open_data,
    with_batch_of,
    with_chat_date,
    with_chat_masked,
    with_pinned_names,
    with_rows_for_added_tokens,
    with_steps,
)
from torchtitan_like.runtime.profiling import check_profiling
from torchtitan_like.runtime.starts import note_start
from torchtitan_like.storage import Url

if TYPE_CHECKING:
    from torchtitan_like.runtime.tasks import Tasks


@dataclass(frozen=True)
class Run:
    world: World
    folder: Path
    corpus: Corpus
    validations: dict[str, HeldOut]  # by name, which is empty for a lone set
    start: Start
    saver: Saver
    config: Config  # with what only the data could decide
    tasks: "Tasks | None" = None


@contextmanager
def open_run(config: Config) -> Iterator[Run]:
    """Set the run up. Everything that can be refused is refused here, before a model is built."""
    if config.job.dry_run:
        raise UserError("job.dry_run is set, so there is nothing to train. Use `to_toml` instead.")
    folder = Path(config.job.dump_folder)
    with (
        open_world(config.parallelism, config.comm, folder / "comm_traces") as world,
        ExitStack() as stack,
    ):
        stack.enter_context(_process_settings(config))
        _check_machine(config, world)
        if world.fake:
            from torchtitan_like.runtime.lone_rank import refuse_a_real_runs_folder

            refuse_a_real_runs_folder(config)
        bucket = _hold_bucket(config, world, stack)
        config = with_adapter_keys(with_pinned_names(config, world), world)
        _introduce(config, world)
        # Another job could change the checkpoints. A new folder is made once all is in order.
        is_new = not world.gather(os.path.exists(folder))[0]
        run_id = "" if is_new else _lock(config, world, stack)
        start = replace(find_start(config, world), bucket=bucket)
        _check_ranks_agree(config, world)
        config, start, corpus, validations = _with_data(config, start)
        tasks = _open_tasks(config, start, corpus) if config.validation.tasks else None
        _describe_length(config)
        config = _fit_machine(config, world)
        run_id = _lock(config, world, stack) if is_new else run_id
        run_id = bucket.run_id if bucket else run_id  # a new node has a new folder
        saver = stack.enter_context(open_saver(config, start, corpus, run_id))
        if start.progress.step < config.training.steps:  # a finished run's folder stays as it is
            _note_start(config, start, corpus)
        try:
            masked = with_chat_masked(config, corpus)
            yield Run(world, folder, corpus, validations, start, saver, masked, tasks)
        except torch.OutOfMemoryError as error:
            facts = ". ".join(str(error).split(". ")[:3])
            advice = memory.after_out_of_memory(config, world)
            raise UserError(f"Rank {world.rank}: {facts}. {advice}") from None


def _with_data(config: Config, start: Start) -> tuple[Config, Start, Corpus, dict[str, HeldOut]]:
    """Open the data, check it against the start, and settle the keys that depend on it."""
    dated = with_chat_date(config, start.world)
    corpus, validations = open_data(dated, start)
    if corpus.tokenizer and corpus.tokenizer.chat_uses_date:
        config = dated  # so that a resume on another day gets the same tokens
    config = with_rows_for_added_tokens(with_batch_of(corpus, config), corpus, start)
    with start.world.sync_errors():
        start, corpus = go_on(start, config, corpus)
        if start.history.origin and (not start.resumed or start.has_new_data):
            check_specials_are_decided(corpus, config)
        start.history.epochs = config.training.epochs
        config = with_steps(config, corpus, start.progress)
        if start.resumed:
            check_steps(start.resumed, config, start.has_new_data)
    return config, start, corpus, validations


def _open_tasks(config: Config, start: Start, corpus: Corpus) -> "Tasks":
    from torchtitan_like.runtime.tasks import open_for_training

    starts_texts = start.history.starts_texts()
    if of_datasets := corpus.texts_have_start_tokens():
        starts_texts = starts_texts or any(of_datasets)
    return open_for_training(config, start.world, corpus.tokenizer, starts_texts)


def join_to_build(config: Config) -> tuple[Config, World]:
    """Join and check the ranks, for a program that calls `build` without `train`."""
    if config.initial_load_path:
        raise UserError(
            "checkpoint.initial_load_path is set, but `build` gives only initial weights. Call "
            "`train`, which loads them and returns the model."
        )
    world = join_world(config.parallelism, config.comm)
    _check_machine(config, world)
    return _fit_machine(config, world), world


def make_reproducible(config: Config, world: World, step: int = 0) -> None:
    """Apply debug.deterministic, and seed torch for a step, so that a fork's dropout repeats.

    The seed is a function of the step, so a resume needs no saved generator. Tensor-parallel ranks
    share it, because they must agree on the activations that they replicate.
    """
    if config.debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    entropy = [config.debug.seed, step, world.rank // world.tp.size()]
    seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if world.device.type == "cuda":
        torch.cuda.manual_seed(seed)


def _check_machine(config: Config, world: World) -> None:
    with world.sync_errors():
        machine.check_gpu(config.training, world.device)
        memory.check_memory(config, world)
        check_fp8(config, world.device)
        check_compile(world, config.compile, config.parallelism)
        check_profiling(config.profiling, world)
        check_cuda_graphs(config, world)


def _fit_machine(config: Config, world: World) -> Config:
    config = with_auto_settings(config, world)
    memory.report_memory(config, world)
    return config


def _lock(config: Config, world: World, stack: ExitStack) -> str:
    """Lock the run's folders on rank 0 until `stack` closes, and return the run's id."""
    folder, checkpoints, run_id = Path(config.job.dump_folder), config.checkpoint_folder, ""
    with world.sync_errors():
        if world.is_first:
            run_id = stack.enter_context(lock_folder(folder, "job.dump_folder"))
            if isinstance(checkpoints, Path) and config.checkpoint.enable and not world.fake:
                is_inside = checkpoints.resolve().is_relative_to(folder.resolve())
                if not is_inside:
                    stack.enter_context(lock_folder(checkpoints, "checkpoint.folder"))
    return world.gather(run_id)[0]


def _hold_bucket(config: Config, world: World, stack: ExitStack) -> Bucket | None:
    """Keep other jobs out of a checkpoints' folder in object storage, until `stack` closes."""
    folder, bucket = config.checkpoint_folder, None
    if isinstance(folder, Url) and config.checkpoint.enable and not world.fake:
        with world.sync_errors():
            if world.rank == 0:
                timeout = config.comm.train_timeout_seconds
                bucket = stack.enter_context(
                    hold_bucket(folder, Path(config.job.dump_folder), timeout)
                )
    return bucket


def _check_ranks_agree(config: Config, world: World) -> None:
    """Refuse ranks that would train with different settings, as from different config files."""
    ours = {name: value for name, value in values_of(config).items() if decides_training(name)}
    first = world.gather(ours if world.is_first else None)[0]
    with world.sync_errors():
        for name in (name for name in ours if ours[name] != first[name]):
            raise UserError(
                f"{name} is {ours[name]}, but {first[name]} on rank 0. Give every node the same "
                "config files and flags."
            )


def _note_start(config: Config, start: Start, corpus: Corpus) -> None:
    """Record this start in the run's folder, and in the history what the weights will have seen."""
    history, folder = start.history, Path(config.job.dump_folder)
    history.chat |= corpus.has_chat
    history.start_token |= any(corpus.texts_have_start_tokens())
    history.bare_text |= not all(corpus.texts_have_start_tokens())
    history.config_name = Path(config.job.config_file or history.config_name or "").name
    history.context = max(history.context, config.training.seq_len)
    with start.world.sync_errors(), writing(folder):
        if start.world.is_first:
            (folder / "config.toml").write_text(to_toml(config), encoding="utf-8")
            note_start(folder, config, start.progress, corpus)


def _introduce(config: Config, world: World) -> None:
    if config.job.description:
        log.info(config.job.description)
    if config.job.print_config:
        log.info(f"resolved config:\n{to_toml(config)}")
    if world.fake:
        log.warning(
            f"comm.mode is {config.comm.mode}: one rank stands for all, and no loss is real"
        )
    model, training, layout = config.model, config.training, config.parallelism
    degrees = {
        "PP": layout.pipeline_parallel_degree,
        "replicas": layout.data_parallel_replicate_degree,
        "FSDP": layout.data_parallel_shard_degree,
        "CP": layout.context_parallel_degree,
        "TP": layout.tensor_parallel_degree,
    }
    split = " x ".join(f"{name} {degree}" for name, degree in degrees.items() if degree > 1)
    if layout.expert_parallel_degree > 1:
        split += f", with the experts split {layout.expert_parallel_degree} ways"
    dtype = str(machine.compute_dtype(training, world.device)).removeprefix("torch.")
    name = f"{model.name} {model.flavor}"
    if model.flavor == "hf":
        name = model.hf_assets_path or config.initial_load_path or "A trained model"
    count = f"{parameter_count(model):,} parameters"
    if config.freezes:
        trained = (x.size() for x in describe(model, config.tuning).parameters if x.trainable)
        count += f", with {sum(trained):,} to train"
    log.info(
        f"{name}, {count}, in {dtype} "
        f"on {world.size} x {machine.device_name(world.device)}" + (f" as {split}" if split else "")
    )


def _describe_length(config: Config) -> None:
    training = config.training
    log.info(
        f"{training.steps:,} steps of {training.global_batch_size:,} samples x "
        f"{training.seq_len:,} tokens, at a rate of up to {config.optimizer.lr:g}, into "
        f"{config.job.dump_folder}"
    )
    if config.data.holdout == "none" and config.data.holdout_fraction not in (
        0,
        Data.holdout_fraction,
    ):
        log.info("data.holdout_fraction is not held out, since the run does not validate on it.")
    total = config.lr_scheduler.total_steps or training.steps
    if config.lr_scheduler.warmup_steps > total:
        log.warning(f"lr_scheduler.warmup_steps is cut to the schedule's {total} steps")
    profiling = config.profiling
    wanted = profiling.enable_profiling or profiling.enable_memory_snapshot
    if wanted and profiling.profile_freq > training.steps:
        log.warning("the run ends before profiling.profile_freq steps, so nothing is profiled")


@contextmanager
def _process_settings(config: Config) -> Iterator[None]:
    if config.compile.enable:
        torch.compiler.reset()  # an earlier run's graphs would count against the recompile limit
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    # A collection on one rank stalls all of them, so the loop has them collect together.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
        if was_collecting:
            gc.enable()
