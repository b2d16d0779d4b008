"""Opens a run's data on all ranks, and settles the keys that depend on it."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from torchtitan_like.checkpoint.record import Progress, readable_records
from torchtitan_like.checkpoint.resume import Start
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config, fp8_rules, rules
from torchtitan_like.config.keys import Auto
from torchtitan_like.data import Corpus, HeldOut, Tokenizer, open_corpus, open_validation
from torchtitan_like.data.store import is_store
from torchtitan_like.data.vocabulary import with_rows_for
from torchtitan_like.errors import UserError
from torchtitan_like.formats.hugging_face.hub import is_hub_name, pinned_names, with_revisions
from torchtitan_like.formats.tokenizers import load_tokenizer
from torchtitan_like.log import log

Result = TypeVar("Result")


def with_pinned_names(config: Config, world: World) -> Config:
    """Give each name on the Hub a commit: the one that a resumed run has, or else the latest."""
    names = {}
    with world.sync_errors():
        if world.is_first:  # which chooses for all ranks
            record = None if world.fake else next(readable_records(config.checkpoint_folder), None)
            earlier = [*record.settings.values(), record.history.origin] if record else []
            names = pinned_names(config, earlier)
    return with_revisions(config, world.gather(names)[0])


def open_data(config: Config, start: Start) -> tuple[Corpus, dict[str, HeldOut]]:
    """Open the same data on all ranks. Without another tokenizer, it gets the source's."""
    world = start.world
    if start.resumed and (
        _has_lost_its_tokenizer(config, start.resumed) or _has_gained_tokens(config, start)
    ):
        model = replace(config.model, tokenizer_path=None, hf_assets_path=None)
        config = replace(config, model=model)
    corpus, validations = rank_0_first(world, lambda: open_own_data(config, start.tokenizer()))
    fingerprints = world.gather((corpus.fingerprint, corpus.labels))
    for rank, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise UserError(
                f"Rank {rank} has other training data than rank 0. Give every node the same files "
                "at training.dataset_path and the same tokenizer (or, for builtin, one Python)."
            )
    return corpus, validations


def check_specials_are_decided(corpus: Corpus, config: Config) -> None:
    """Refuse to guess what text that spells a trained model's special tokens means."""
    if config.data.special_tokens is False:
        return
    for name, count in corpus.undecided_specials.items():
        as_tokens = "set data.special_tokens = true"
        if is_store(Path(os.path.expanduser(name))):
            as_tokens = "prepare it again with --special-tokens"
        raise UserError(
            f"{name} spells one of the model's special tokens {count:,} time(s). To train on those "
            f"tokens, {as_tokens}. If it is ordinary text, set data.special_tokens = false."
        )


def with_rows_for_added_tokens(config: Config, corpus: Corpus, start: Start) -> Config:
    model = with_rows_for(corpus.tokenizer, config.model)
    if model == config.model:
        return config
    if start.resumed:
        raise UserError(
            f"The model of {start.resumed.folder} has no rows for data.added_tokens. To add them, "
            "give it as checkpoint.initial_load_path, with a new job.dump_folder."
        )
    log.info(f"model.vocab_size grows to {model.vocab_size:,}, for the added tokens.")
    return replace(config, model=model)


def with_chat_date(config: Config, world: World) -> Config:
    """Give all ranks one date for the chat template, which may print it."""
    date = world.gather(config.data.template_date().isoformat())[0]
    return replace(config, data=replace(config.data, chat_date=date))


def _has_lost_its_tokenizer(config: Config, stored: Stored) -> bool:
    """Tell whether the tokenizer that the run began with is gone, but for the checkpoint's copy."""
    key = "tokenizer_path" if config.model.tokenizer_path else "hf_assets_path"
    path = getattr(config.model, key)
    if not path or path != stored.settings[f"model.{key}"] or is_hub_name(path):
        return False
    return not os.path.exists(os.path.expanduser(path))


def _has_gained_tokens(config: Config, start: Start) -> bool:
    """Tell whether the run began on a tokenizer.model without the tokens that its settings add."""
    saved, path = start.tokenizer(), config.model.tokenizer_path or config.model.hf_assets_path
    if not (saved and path and saved.kind == "sentencepiece"):
        return False
    with suppress(UserError):  # opening the data reports it
        same_model = load_tokenizer(path, as_saved=True).fingerprint == saved.fingerprint
        return same_model and load_tokenizer(path).fingerprint != saved.fingerprint
    return False


def rank_0_first(world: World, work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0 and then on the others, which so find what rank 0 has cached."""
    for its_turn in (world.rank == 0, world.rank > 0):
        with world.sync_errors():
            if its_turn:
                result = work()
    return result


def open_own_data(
    config: Config, inherited: Tokenizer | None = None
) -> tuple[Corpus, dict[str, HeldOut]]:
    """Open the corpus, and each validation set by its name. A single one has none."""
    settings = config.validation
    corpus = open_corpus(
        config.model,
        config.training,
        config.data,
        seed=config.debug.seed,
        validation=settings,
        inherited=inherited,
    )
    if not settings.enable:
        return corpus, {}
    config = replace(
        config, training=replace(config.training, global_batch_size=corpus.global_batch_size)
    )
    paths: dict = settings.paths or {"": None}
    return corpus, {
        name: open_validation(
            corpus,
            with_rows_for(corpus.tokenizer, config.model),
            config.data,
            path,
            seq_len=config.validation_seq_len,
            max_samples=config.validation_samples,
            masked=config.training.document_mask,
            key="validation.datasets" if name else "validation.dataset_path",
        )
        for name, path in paths.items()
    }


def with_batch_of(corpus: Corpus, config: Config) -> Config:
    """Take the global batch that the data has left of `auto`, and a local batch that divides it."""
    size, training, ranks = corpus.global_batch_size, config.training, config.data_parallel_degree
    local = training.local_batch_size
    if size < training.global_batch_size:
        if size % ranks:
            raise UserError(
                f"The data fills only a batch of {size} sample(s), which {ranks} data-parallel "
                "ranks cannot share. Use fewer ranks, or lower training.seq_len."
            )
        fitted = math.gcd(local, size // ranks)
        local = Auto(fitted) if isinstance(local, Auto) else fitted
    training = replace(training, global_batch_size=size, local_batch_size=local)
    rules.check_batch(config := replace(config, training=training))
    return config


def with_steps(config: Config, corpus: Corpus, progress: Progress) -> Config:
    """Turn training.epochs into the fewest steps that cover them, after those of any batch size."""
    training = config.training
    if training.epochs is None:
        return config
    samples = training.epochs * sum(split.samples(training.seq_len) for split in corpus.training)
    left = round((samples - progress.samples_consumed) / training.global_batch_size, 6)
    steps = max(1, progress.step + math.ceil(left))
    return replace(config, training=replace(training, steps=steps, epochs=None))


def with_chat_masked(config: Config, corpus: Corpus) -> Config:
    """Have the model built for a mask if there are conversations, which always have one."""
    if config.training.document_mask or not corpus.has_chat:
        return config
    return fp8_rules.resolve(replace(config, training=replace(config.training, document_mask=True)))
