"""What a run starts from. It is chosen and checked before the model is built, and loaded after."""

import os
import time
from dataclasses import dataclass, field, replace

from torchtitan_like.checkpoint import compatible
from torchtitan_like.checkpoint.bucket import Bucket
from torchtitan_like.checkpoint.compatible import Source
from torchtitan_like.checkpoint.files import Damaged
from torchtitan_like.checkpoint.folder import check_shared, set_aside
from torchtitan_like.checkpoint.history import History
from torchtitan_like.checkpoint.load import (
    TABLES,
    load_tensors,
    untrained_rows,
    updates_in_torchtitans,
)
from torchtitan_like.checkpoint.origin import check_same_origin, weights_digest
from torchtitan_like.checkpoint.record import (
    MANIFEST,
    Base,
    Progress,
    is_torchtitans,
    locate,
    saved_steps,
    step_folder,
    step_to_load,
)
from torchtitan_like.checkpoint.state import State, frozen_names, stored_weights
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.data import Corpus, Tokenizer
from torchtitan_like.data.vocabulary import chat_tokens
from torchtitan_like.errors import UserError, writing
from torchtitan_like.formats.hugging_face.hub import (
    is_adapter_folder,
    local_path,
    place_of,
    small_files,
)
from torchtitan_like.log import log
from torchtitan_like.storage import Location, exists


@dataclass(frozen=True)
class Start:
    world: World
    source: Source | None = None  # None starts from random weights
    resumed: Stored | None = None  # the source, if the run goes on from its step
    progress: Progress = field(default_factory=Progress)
    history: History = field(default_factory=History)
    has_new_data: bool = False  # a resumed run goes on with another stream of samples
    # Checkpoints beyond the start, each with why it is passed over. A restart must not find them.
    passed_over: dict[Location, str] = field(default_factory=dict)
    new_tokens: dict[str, int] = field(default_factory=dict)  # the source may never have seen them
    base: Base | None = None
    in_base: frozenset[str] = frozenset()  # the frozen weights, which checkpoints leave to the base
    bucket: Bucket | None = None  # on rank 0, if the run's checkpoints are in object storage

    @property
    def weight_names(self) -> frozenset[str]:
        """Name the weights that `load` will fill."""
        return frozenset(self.source.weight_shapes if self.source else ())

    def load(self, state: State) -> None:
        source, world, began = self.source, self.world, time.perf_counter()
        if source is None:
            return
        load_tensors(source, state, world, self.new_tokens, resumes=self.resumed is not None)
        with world.sync_errors():
            for path, why in self.passed_over.items() if world.rank == 0 else ():
                if self.bucket:
                    self.bucket.check()
                with writing(path):
                    set_aside(path, why)
        log.info(f"Loaded {source.folder} in {time.perf_counter() - began:.1f} s.")

    def tokenizer(self) -> Tokenizer | None:
        """Return the tokenizer that the source's weights were trained with, if it has one."""
        return next(self.source.tokenizers(), None) if self.source else None

    def source_files(self, config: Config) -> dict[str, bytes]:
        """Return the small files of the Hugging Face folder that the model or tokenizer is from."""
        files = self.source.source_files() if self.source else {}
        if not files and not self.resumed and (assets := config.model.hf_assets_path):
            files = small_files(local_path(assets))
            if config.model.flavor != "hf":  # it describes another model
                files.pop("config.json", None)
        return files


def with_adapter_keys(config: Config, world: World) -> Config:
    """Fill in the keys that only a PEFT adapter's tensors tell, for a run that starts from one."""
    with world.sync_errors():
        given = config.initial_load_path
        if not given or world.fake or saved_steps(config.checkpoint_folder):
            return config
        if not is_adapter_folder(local_path(given)):
            return config
        from torchtitan_like.formats.hugging_face.adapter import AdapterFolder

        adapter = AdapterFolder(local_path(given, weights=True), config.checkpoint.base_path)
    lora, rows = config.lora, max(config.model.vocab_size, adapter.shape["vocab_size"])
    if lora.rank:
        targets, in_full = (
            lora.targets or adapter.lora.targets,
            lora.train_in_full or adapter.lora.train_in_full,
        )
        lora = replace(lora, targets=targets, train_in_full=in_full)
    return replace(config, lora=lora, model=replace(config.model, vocab_size=rows))


def find_start(config: Config, world: World) -> Start:
    """Choose the run's own latest good checkpoint, or else the initial one, or else nothing."""
    start = _find_source(config, world)
    own = start.source.manifest.base if isinstance(start.source, Stored) else None
    is_adapter = start.source and is_adapter_folder(start.source.folder)
    if config.checkpoint.base_path and not (own or is_adapter or world.fake):
        raise UserError(
            "checkpoint.base_path is set, but the run starts from nothing that has a base. Drop "
            "it. The model to tune is checkpoint.initial_load_path."
        )
    if not (start.source and config.checkpoint.enable and frozen_names(config)):
        return start
    from torchtitan_like.checkpoint.base import choose_base

    with world.sync_errors():
        base, in_base = choose_base(
            start.source, config, resumes=bool(start.resumed), needs_checksum=world.rank == 0
        )
    return replace(start, base=world.gather(base)[0], in_base=in_base)


def _with_base(stored: Stored, config: Config, world: World) -> Stored:
    if stored.manifest.base is None:
        return stored
    from torchtitan_like.checkpoint.base import with_base

    return with_base(stored, config.checkpoint.base_path, verify=world.rank == 0)


def _find_source(config: Config, world: World) -> Start:
    settings, folder = config.checkpoint, config.checkpoint_folder
    if world.fake:
        if settings.enable or config.initial_load_path:
            log.warning(f"comm.mode is {config.comm.mode}: no checkpoint is read or written")
        return Start(world)
    with world.sync_errors():
        steps, asked = saved_steps(folder), step_to_load(folder, settings.load_step)
    (steps, asked), *seen_by_others = world.gather((steps, asked))
    if any(seen != steps for seen, _ in seen_by_others):
        check_shared(folder, world)
    if steps and not settings.enable:
        raise UserError(
            f"{folder} holds a run's checkpoints, and with checkpoint.enable off this one would "
            "write over its config and metrics. Set that to resume, or choose another "
            "job.dump_folder."
        )
    if asked != settings.load_step:
        log.warning(
            f"This restart does not go back to checkpoint.load_step {settings.load_step} a second "
            "time."
        )
    if steps or asked != -1:
        stored, passed_over = _own_checkpoint(folder, asked, steps, world)
        with world.sync_errors():
            stored = _with_base(stored, config, world)
            compatible.check_same_model(stored, config)
            if world.rank == 0:
                check_same_origin(stored, config)
        return Start(world, stored, stored, history=stored.history, passed_over=passed_over)
    if config.initial_load_path:
        with world.sync_errors():
            source = _initial_source(config, world)
        return _from_other_weights(source, config, world)
    if settings.initial_load_required:
        raise UserError(
            "This config tunes a trained model (checkpoint.initial_load_required), but none is "
            "given. Set checkpoint.initial_load_path to a Hugging Face model or a run's folder."
        )
    if config.model.flavor == "hf":
        log.warning("The weights are random: checkpoint.initial_load_path is not set.")
    return Start(world)


def _from_other_weights(source: Source, config: Config, world: World) -> Start:
    resumed = None
    if isinstance(source, Stored) and not config.checkpoint.initial_load_model_only:
        resumed = source
    elif source.lora.rank and not config.lora.rank:
        from torchtitan_like.checkpoint.base import merged

        source = merged(source)
    with world.sync_errors():
        if resumed:
            compatible.check_same_model(resumed, config)
        else:
            compatible.check_initial_model(source, config)
            log.info(f"Starting from the weights of {source.folder}.")
        digest = weights_digest(source) if world.rank == 0 else None
    history = History()
    if resumed:
        history = replace(resumed.history, wandb_id=history.wandb_id)
    elif isinstance(source, Stored):
        history = source.history.of_weights()
    history.origin, history.origin_digest = config.initial_load_path, world.gather(digest)[0]
    progress = Progress(step=updates_in_torchtitans(source) or 0)
    if progress.step:
        log.info(f"Going on after step {progress.step}, from the beginning of the data.")
    return Start(world, source, resumed, progress, history)


def go_on(start: Start, config: Config, corpus: Corpus) -> tuple[Start, Corpus]:
    """Check the data against the source. Give a resumed run its step and its places in it."""
    stored = start.resumed
    if stored is None:
        if start.source:
            compatible.check_tokenizer(start.source, config, corpus, may_add=True)
            start = replace(
                start, new_tokens=chat_tokens(corpus.tokenizer, config.data, corpus.has_chat)
            )
            _check_new_rows_train(start, config)
        return start, corpus
    manifest, history = stored.manifest, start.history
    changed = compatible.data_changed(stored, config, corpus)
    corpus = compatible.carry_places(stored, config, corpus, changed)
    if changed and history.healthy_step == manifest.step:  # other data has another healthy loss
        history = replace(history, average_loss=None, lowest_average=None)
    if not manifest.weights_only:
        restarted = compatible.weights_with_new_state(stored, config)
        since = history.state_since | dict.fromkeys(restarted, manifest.updates)
        history = replace(history, state_since=since)
    samples = 0 if changed else manifest.samples_consumed  # of this mixture
    place = ", at the start of the new data" if changed else f" and {samples:,} samples"
    log.info(f"Resuming from {stored.folder}, after step {manifest.step}{place}.")
    progress = Progress(manifest.step, samples, manifest.skipped)
    return replace(start, progress=progress, history=history, has_new_data=changed), corpus


def _check_new_rows_train(start: Start, config: Config) -> None:
    """Refuse to freeze a table in which the data's tokens have no trained row yet."""
    assert start.source
    source, weights = start.source, stored_weights(config.model, config.tuning)
    tables = [name for name in TABLES if name in weights]
    for table in (name for name in tables if not weights[name].trainable):
        known = tokenizer.added if (tokenizer := start.tokenizer()) else {}
        new = [token for token in config.data.added_tokens if token not in known]
        new += untrained_rows(source, table, start.new_tokens)
        if new or weights[table].shape != source.weight_shapes[table]:
            modules = ",".join(name.removesuffix(".weight") for name in tables)
            fix = f"Add --lora.train_in_full {modules}" if config.lora.rank else "Do not freeze it"
            raise UserError(
                f"{table} is frozen, but has no trained row for {new[0] if new else 'the new ids'}"
                f", and so could never learn one. {fix}."
            )


def _own_checkpoint(
    folder: Location, asked: int, steps: list[int], world: World
) -> tuple[Stored, dict[Location, str]]:
    if asked != -1 and asked not in steps:
        has = f"only the steps {sorted(steps)}" if steps else "no checkpoint"
        raise UserError(
            f"checkpoint.load_step is {asked}, but {folder} has {has}. Correct or unset it."
        )
    passed_over, faults = {}, []
    for step in steps:
        path, fault = step_folder(folder, step), None
        if asked not in (-1, step):
            passed_over[path] = "superseded"
            continue
        log.info(f"Checking {path}.")
        with world.sync_errors():
            if is_torchtitans(path):
                raise UserError(
                    f"{path} is a checkpoint of torchtitan. To go on from it, give it as "
                    "checkpoint.initial_load_path, with checkpoint.initial_load_model_only = false "
                    "and a new job.dump_folder."
                )
            try:
                stored = Stored(path)
                stored.verify(world.rank, world.size)
            except Damaged as error:
                fault = error.fault
        if not (fault := next(filter(None, world.gather(fault)), None)):
            return stored, passed_over
        check_shared(folder, world)  # or else a rank only looked in another place
        log.warning(f"The checkpoint of step {step} is damaged: {fault}.")
        passed_over[path] = "damaged"
        faults.append(fault)
    which = "no good checkpoint" if asked == -1 else f"no good checkpoint.load_step {asked}"
    raise UserError(
        f"{folder} has {which}: {faults[0]}. Restore it from a copy, or start over in another "
        "job.dump_folder."
    )


def _initial_source(config: Config, world: World) -> Source:
    settings, path = config.checkpoint, local_path(config.initial_load_path or "", weights=True)
    is_adapter = is_adapter_folder(path)
    if settings.initial_load_in_hf or is_adapter or os.path.exists(path / "config.json"):
        if not settings.initial_load_model_only:
            raise UserError(
                f"{path} is a Hugging Face folder, which has only weights. Set "
                "checkpoint.initial_load_model_only = true."
            )
        if is_adapter:
            from torchtitan_like.formats.hugging_face.adapter import AdapterFolder

            return AdapterFolder(path, settings.base_path)
        from torchtitan_like.formats.hugging_face.weights import HuggingFaceFolder

        return HuggingFaceFolder(path)
    place = place_of(config.initial_load_path or "")
    if (found := locate(place)) is None:
        cause = f"has no {MANIFEST} or config.json" if exists(place) else "does not exist"
        raise UserError(
            f"checkpoint.initial_load_path is {place}, which {cause}. Give the folder of a "
            "checkpoint of this trainer, or a Hugging Face model."
        )
    if is_torchtitans(found):
        from torchtitan_like.formats.torchtitan.checkpoint import TorchtitanCheckpoint

        return TorchtitanCheckpoint(found, config)
    stored = Stored(found)
    stored.verify(world.rank, world.size, weights_only=settings.initial_load_model_only)
    return _with_base(stored, config, world)
