"""Opens the `Corpus` that a config names: its datasets, their tokenizer and what is held out."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchtitan_like.config.schema import Data, Model, Training
from torchtitan_like.data.loader import Corpus, HeldOut, Split
from torchtitan_like.data.order import ORDER_VERSION, whole_shares
from torchtitan_like.data.readers.find import builtin_files, find_files
from torchtitan_like.data.readers.token_files import is_token_file, open_token_files
from torchtitan_like.data.readers.tokenizers import load_tokenizer, tokenizer_file_in
from torchtitan_like.data.store import Store, digest, holdout_size, is_store, open_store
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.data.tokens import Tokens
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

BUILTIN = "builtin"


@dataclass(frozen=True)
class _Dataset:
    name: str
    tokens: Tokens
    content: str  # a hash of the tokens
    tokenizer: Tokenizer | None
    own_holdout: int | None = None  # a prepared store's


def open_corpus(model: Model, training: Training, data: Data, *, seed: int) -> Corpus:
    """Open the training data. Every rank calls this."""
    key, names = _named(model, training, data)
    datasets, tokenizer = _open_all(key, names, _configured_tokenizer(model), model, data)
    one_batch = training.global_batch_size * training.seq_len + 1
    cuts = [(d, len(d.tokens) - _holdout(d, data, one_batch)) for d in datasets]
    vocab_size = model.vocab_size
    splits = tuple(Split(d.name, d.tokens, 0, cut, vocab_size) for d, cut in cuts)
    held_out = tuple(Split(d.name, d.tokens, cut, len(d.tokens), vocab_size) for d, cut in cuts)
    _check_enough(splits, training)
    shares = whole_shares(data.mixture_weights or [1] * len(datasets))
    for split, rest, share in zip(splits, held_out, shares, strict=True):
        log.info(
            f"Data: {split.name}, {split.stop:,} tokens in {split.samples(training.seq_len):,} "
            f"samples; {rest.stop - rest.start:,} more are held out for validation."
            + (f" It is {share / sum(shares):.1%} of the mixture." if len(shares) > 1 else "")
        )
    contents = [(d.content, cut) for d, cut in cuts]
    fingerprint = digest(ORDER_VERSION, contents, shares, tokenizer and tokenizer.fingerprint)
    sizes = (training.seq_len, training.global_batch_size)
    return Corpus(splits, held_out, shares, *sizes, seed, tokenizer, fingerprint)


def open_validation(
    corpus: Corpus,
    model: Model,
    data: Data,
    path: str | None,
    *,
    seq_len: int,
    max_samples: int | None,
) -> HeldOut:
    """Open the validation data: all of `path`, or else the corpus's held-out part."""
    splits, shares = corpus.held_out, corpus.shares
    fix = (
        "Give more data, raise data.holdout_fraction (for a prepared store, prepare_data's "
        "--holdout-fraction), lower validation.seq_len, or set validation.dataset_path."
    )
    if path is not None:
        (dataset,), _ = _open_all("validation.dataset_path", [path], corpus.tokenizer, model, data)
        if corpus.tokenizer is None and dataset.tokenizer and dataset.own_holdout is None:
            raise UserError(
                f"validation.dataset_path ({path}) is text, but the training data is token files "
                "whose tokenizer is unknown. Set model.tokenizer_path to the one that wrote them."
            )
        splits = (Split(path, dataset.tokens, 0, len(dataset.tokens), model.vocab_size),)
        shares, fix = (1,), "Give validation.dataset_path more data, or lower validation.seq_len."
        same = tuple(s for s in corpus.held_out if s.tokens.files == dataset.tokens.files)
        if same and dataset.own_holdout:
            splits = same[:1]
        elif same:
            log.warning(f"validation.dataset_path ({path}) is also trained on.")
    samples = sum(split.samples(seq_len) for split in splits)
    if not samples:
        raise UserError(
            f"Validation has {max(s.stop - s.start for s in splits):,} tokens of "
            f"{', '.join(s.name for s in splits)}, but one sample needs {seq_len + 1:,}. {fix}"
        )
    for split in splits:
        if not split.samples(seq_len):
            log.warning(f"Validation leaves out {split.name}: less than a sample is held out.")
    samples = samples if max_samples is None else min(samples, max_samples)
    return HeldOut(splits, shares, seq_len, samples)


def _named(model: Model, training: Training, data: Data) -> tuple[str, Sequence[str | None]]:
    """Return the key that names the data, and its paths. None is the builtin dataset."""
    if data.mixture:
        return "data.mixture", data.mixture
    if training.dataset_path is not None:
        return "training.dataset_path", [training.dataset_path]
    if training.dataset.lower() == BUILTIN:
        log.warning(
            "Training on the builtin dataset, the source of Python's standard library. It is a "
            "stand-in: give your data as training.dataset_path."
        )
        return "training.dataset", [None]
    if os.path.exists(os.path.expanduser(training.dataset)):
        return "training.dataset", [training.dataset]
    from torchtitan_like.data.prepare.advice import not_on_disk

    raise not_on_disk("training", training.dataset, model, data.text_field)


def _configured_tokenizer(model: Model) -> Tokenizer | None:
    key = "model.tokenizer_path" if model.tokenizer_path else "model.hf_assets_path"
    given = model.tokenizer_path or model.hf_assets_path
    if given is None:
        return None
    path = Path(os.path.expanduser(given))
    if not os.path.exists(path):
        raise UserError(
            f'{key} is {given}, which cannot be found. Correct it, or set it to "" to read text '
            "as bytes."
        )
    if not model.tokenizer_path and path.is_dir() and not tokenizer_file_in(path):
        return None
    return load_tokenizer(path)


def _open_all(
    key: str, names: Sequence[str | None], tokenizer: Tokenizer | None, model: Model, data: Data
) -> tuple[list[_Dataset], Tokenizer | None]:
    """Open the datasets, and the one tokenizer that they share."""
    # Stores come first: where the config names no tokenizer, text is read with theirs.
    folders = {name: Path(os.path.expanduser(name)) for name in names if name is not None}
    stores = {name: open_store(folder) for name, folder in folders.items() if is_store(folder)}
    for name, store in stores.items():
        tokenizer = tokenizer or store.tokenizer
        if store.tokenizer.fingerprint != tokenizer.fingerprint:
            raise UserError(
                f"{key}: {name} was prepared with one tokenizer ({store.tokenizer}), but the run "
                f"uses another ({tokenizer}). Prepare it again with the run's, or unset "
                "model.tokenizer_path and model.hf_assets_path to use the store's own."
            )
    if tokenizer is not None:
        _check_fits(tokenizer, model)
    datasets = [
        _from_store(name, stores[name], model, prepared=True)
        if name in stores
        else _from_files(key, name, tokenizer, model, data)
        for name in names
    ]
    if tokenizer is None and len({dataset.tokenizer is None for dataset in datasets}) > 1:
        raise UserError(
            f"{key} puts text beside token files whose tokenizer is unknown, so their ids would "
            "mean different things. Set model.tokenizer_path to the one that wrote the token files."
        )
    return datasets, datasets[0].tokenizer


def _from_store(name: str, store: Store, model: Model, *, prepared: bool) -> _Dataset:
    for note in store.manifest.notes:
        log.info(f"{name}: {note}")
    content = digest(store.manifest.sha256, store.tokens.survey(model.vocab_size))
    own_holdout = store.manifest.holdout_tokens if prepared else None
    return _Dataset(name, store.tokens, content, store.tokenizer, own_holdout)


def _from_files(
    key: str, name: str | None, tokenizer: Tokenizer | None, model: Model, data: Data
) -> _Dataset:
    if name is None:
        name, files = BUILTIN, builtin_files()
        if not files:
            raise UserError("This Python has no library source. Set training.dataset_path.")
    else:
        if not os.path.exists(name):
            from torchtitan_like.data.prepare.advice import KNOWN, PREFIX, not_on_disk

            if name.startswith(PREFIX) or name.lower() in KNOWN:
                section = "validation" if key.startswith("validation") else "training"
                raise not_on_disk(section, name, model, data.text_field)
        found = find_files([name], key)
        files = found.files
        for note in found.notes:
            log.warning(note)
    texts = [path for path in files if not is_token_file(path)]
    if not texts:
        tokens = open_token_files(files)
        return _Dataset(name, tokens, tokens.survey(model.vocab_size), tokenizer)
    if len(texts) < len(files):
        raise UserError(
            f"{key}: {name} has both tokens ({next(filter(is_token_file, files))}) and text "
            f"({texts[0]}). Choose one kind with a glob, or list both in data.mixture."
        )
    if tokenizer is None:
        if model.hf_assets_path is not None:
            raise UserError(
                f"model.hf_assets_path ({model.hf_assets_path}) has no tokenizer.json or "
                f"tokenizer.model to read the text of {name} with. Set model.tokenizer_path."
            )
        tokenizer = load_tokenizer(None)
        _check_fits(tokenizer, model)
    from torchtitan_like.data.prepare.cache import cached_store

    return _from_store(name, cached_store(name, files, tokenizer, data), model, prepared=False)


def _check_fits(tokenizer: Tokenizer, model: Model) -> None:
    if tokenizer.vocab_size > model.vocab_size:
        raise UserError(
            f"The tokenizer ({tokenizer.kind}) has {tokenizer.vocab_size} ids, but "
            f"model.vocab_size is {model.vocab_size}. Set it to {tokenizer.vocab_size} or more."
        )


def _holdout(dataset: _Dataset, data: Data, one_batch: int) -> int:
    size = dataset.own_holdout
    if size is None:
        size = holdout_size(len(dataset.tokens), data.holdout_fraction)
    elif data.holdout_fraction != Data.holdout_fraction and size != holdout_size(
        len(dataset.tokens), data.holdout_fraction
    ):
        raise UserError(
            f"data.holdout_fraction is {data.holdout_fraction}, but {dataset.name} was prepared "
            f"with its own split, of {size:,} tokens. Remove the key, or prepare the store with "
            f"--holdout-fraction {data.holdout_fraction}."
        )
    return size if len(dataset.tokens) - size >= one_batch else 0


def _check_enough(splits: Sequence[Split], training: Training) -> None:
    seq_len, batch = training.seq_len, training.global_batch_size
    if sum(split.samples(seq_len) for split in splits) < batch:
        raise UserError(
            f"{' + '.join(split.name for split in splits)} has {sum(s.stop for s in splits):,} "
            f"tokens, but one global batch needs {batch * seq_len + 1:,}: "
            f"training.global_batch_size ({batch}) x training.seq_len ({seq_len}) + 1. Give more "
            "data, or lower one of them."
        )
    for split in splits:
        if not split.samples(seq_len):
            raise UserError(
                f"data.mixture: {split.name} has {split.stop:,} tokens, but one sample needs "
                f"{seq_len + 1:,}. Leave it out, or lower training.seq_len."
            )
