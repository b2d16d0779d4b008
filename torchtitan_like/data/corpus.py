"""Opens the `Corpus` that a config names."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal

import numpy as np

from torchtitan_like.config.data import is_same_path
from torchtitan_like.config.keys import Auto
from torchtitan_like.config.schema import Data, Model, Training, Validation
from torchtitan_like.data import holdout
from torchtitan_like.data.choose_tokenizer import configured_tokenizer
from torchtitan_like.data.datasets import BUILTIN, Dataset, as_local, open_datasets
from torchtitan_like.data.loader import Corpus
from torchtitan_like.data.order import Place, whole_shares
from torchtitan_like.data.packing import PackingRules
from torchtitan_like.data.splits import ChatSplit, Split
from torchtitan_like.data.store import digest, holdout_size
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.data.vocabulary import with_rows_for
from torchtitan_like.errors import UserError
from torchtitan_like.log import log


def open_corpus(
    model: Model,
    training: Training,
    data: Data,
    *,
    seed: int,
    validation: Validation | None = None,
    inherited: Tokenizer | None = None,
) -> Corpus:
    """Open the training data, without the files that `validation` names. Every rank calls this.

    `inherited` is the tokenizer of the weights that the run starts from.
    """
    key, names = _named(model, training, data)
    validation = validation or Validation()
    left_out, is_validated = _validation_files(validation, names, data)
    datasets, tokenizer = open_datasets(
        key, names, configured_tokenizer(model), model, data, left_out, inherited
    )
    model = with_rows_for(tokenizer, model)
    splits, held_out = [], []
    for dataset, validated in zip(datasets, is_validated, strict=True):
        whole = as_split(dataset, tokenizer, model, data, training.document_mask)
        kept, rest = _hold_out(dataset, whole, data, training, validated)
        splits.append(kept)
        held_out.append(rest)
        report_losses(kept, training.seq_len)
    training = _with_batch_that_data_fills(splits, training)
    _check_enough(splits, training)
    shares = whole_shares(data.mixture_weights or [1] * len(datasets))
    for split, rest, share in zip(splits, held_out, shares, strict=True):
        line = f"Data: {split.name}, {split.describe(training.seq_len)}"
        line += f"; {rest.size():,} more are held out for validation." if rest.size() else "."
        line += f" It is {share / sum(shares):.1%} of the mixture." if len(shares) > 1 else ""
        log.info(line)
    contents = [_content(d, s, training.seq_len) for d, s in zip(datasets, splits, strict=True)]
    places, repeats = {}, Counter[tuple]()
    for stream, content in enumerate(contents):
        repeats[content] += 1
        places[digest(content, repeats[content])] = Place(stream, 0)
    return Corpus(
        training=tuple(splits),
        held_out=tuple(held_out),
        shares=shares,
        seq_len=training.seq_len,
        global_batch_size=training.global_batch_size,
        seed=seed,
        tokenizer=tokenizer,
        fingerprint=digest(
            data.order_version, contents, shares, tokenizer and tokenizer.fingerprint
        ),
        labels=digest([dataset.labels for dataset in datasets]),
        places=places,
        order_version=data.order_version,
        undecided_specials={d.name: d.undecided_specials for d in datasets if d.undecided_specials},
    )


def _content(dataset: Dataset, split: Split, seq_len: int) -> tuple:
    """Identify the samples that a dataset gives. Checkpoints have recorded this."""
    is_prefix = len(split.spans) == 1 and split.spans[0, 0] == 0
    content = (dataset.content, split.token_count if is_prefix else digest(split.spans.tolist()))
    if not isinstance(split, ChatSplit):
        return content
    packing = 1 if split.rules.version == 1 else split.packing(seq_len).fingerprint()
    return (*content, split.rules.overlong, packing)


def _validation_files(
    validation: Validation, names: Sequence[str | None], data: Data
) -> tuple[set[str], list[bool]]:
    """List the files to leave out of training, and tell which datasets may hold a part out.

    Files are left out even with validation off, so that turning it on does not change the data.
    If validation names some of the datasets, the others are trained on whole.
    """
    left_out: set[str] = set()
    named, shared = set(), set()
    for path in validation.paths.values():
        same = {name for name in names if name and is_same_path(name, path)}
        path = as_local(path, data)
        files = _files_of(path, "validation")
        named |= same
        if same and files == _files_of(path, "training"):  # and not two splits in one folder
            shared |= same
        else:
            left_out |= files
    return left_out, [name in shared or not named for name in names]


def _files_of(path: str, purpose: Literal["training", "validation"]) -> set[str]:
    from torchtitan_like.formats.readers.find import find_files, identities

    with suppress(UserError):  # it is a store, or else opening it reports the error
        return set(identities(find_files([path], purpose, purpose=purpose).files))
    return set()


def as_split(
    dataset: Dataset, tokenizer: Tokenizer | None, model: Model, data: Data, masked: bool
) -> Split:
    """Take all of a dataset, as conversations if it has them and otherwise as running text."""
    tokens = dataset.tokens
    fields = (dataset.name, tokens, np.array([[0, len(tokens)]]), model.vocab_size)
    if dataset.roles is not None and dataset.conversations is not None:
        (ends,) = tokens.files[0].index
        return ChatSplit(
            *fields,
            masked=True,
            ends=ends.read(0, ends.length).astype(np.int64),
            conversations=dataset.conversations,
            roles=dataset.roles,
            rules=PackingRules(data.train_on, data.overlong, data.packing_version),
            content=digest(dataset.content, dataset.labels),
            cache=data.cache / f"packings-{os.getuid()}",
        )
    eos_id = tokenizer.eos_id if tokenizer and data.eos_id is None else data.eos_id
    if masked and not all(file.index for file in tokens.files):
        if eos_id is None or eos_id >= model.vocab_size:
            raise UserError(
                f"training.document_mask is on, but {dataset.name} does not say where its "
                "documents end. Set data.eos_id to the id that ends them, below model.vocab_size, "
                "or turn the mask off."
            )
        start = tokens.read(0, min(len(tokens), 2**20), model.vocab_size)
        if data.eos_id is None and eos_id not in start:
            raise UserError(
                f"training.document_mask is on, but the first {len(start):,} tokens of "
                f"{dataset.name} do not have the tokenizer's end token, {eos_id}. Set data.eos_id "
                "to the id that ends its documents, or turn the mask off."
            )
        if eos_id not in start:
            log.warning(f"No document ends near the start of {dataset.name}: see data.eos_id.")
    return Split(*fields, masked, eos_id)


def _named(model: Model, training: Training, data: Data) -> tuple[str, Sequence[str | None]]:
    """Return the key that names the data, and its paths. None is the builtin dataset."""
    if data.mixture:
        return "data.mixture", data.mixture
    if training.dataset_path is not None:
        return "training.dataset_path", [training.dataset_path]
    if training.dataset is None:
        raise UserError(
            "There is no data to train on. Set training.dataset_path to a file, a folder or a "
            "prepared store. For a trial without data, add --training.dataset builtin, or use "
            "--job.config_file debug_model.toml."
        )
    if training.dataset.lower() == BUILTIN:
        log.warning(
            "Training on the builtin dataset, the source of Python's standard library. It is a "
            "stand-in: give your data as training.dataset_path."
        )
        return "training.dataset", [None]
    if os.path.exists(os.path.expanduser(training.dataset)):
        return "training.dataset", [training.dataset]
    from torchtitan_like.formats.prepare.advice import not_on_disk

    raise not_on_disk("training", training.dataset, model, data.text_field)


def _hold_out(
    dataset: Dataset, whole: Split, data: Data, training: Training, is_validated: bool
) -> tuple[Split, Split]:
    """Cut a dataset into the part to train on and the part to validate on."""
    size = holdout_size(len(dataset.tokens), data.holdout_fraction)
    if dataset.own_holdout is not None and data.holdout_fraction == Data.holdout_fraction:
        size = dataset.own_holdout
    if data.holdout == "tail":
        kept, rest = holdout.tail(whole, size)
        is_enough = kept.samples(training.seq_len) >= training.global_batch_size
    else:
        kept, rest = holdout.spread(whole, size if data.holdout == "spread" and is_validated else 0)
        is_enough = kept.samples(training.seq_len) > 0
    return (kept, rest) if is_enough else holdout.tail(whole, 0)


def report_losses(split: Split, seq_len: int) -> None:
    """Count the conversations that are cut or left out."""
    if not isinstance(split, ChatSplit):
        return
    lengths, first_labels = split.lengths(), split.packing(seq_len).first_labels
    over, is_cut = lengths > seq_len, split.rules.overlong == "cut"
    if is_cut and (late := first_labels > seq_len).any():
        fate = "are dropped" if split.rules.version > 1 else "teach nothing"
        log.warning(
            f"{late.sum():,} of {len(lengths):,} conversations of {split.name} have a prompt that "
            f"fills a sample of {seq_len:,} tokens, and {fate}."
        )
        over &= ~late
    if over.any():
        lost = (lengths[over] - (seq_len if is_cut else 0)).sum()
        log.warning(
            f"{over.sum():,} of {len(lengths):,} conversations of {split.name} are longer than a "
            f"sample of {seq_len:,} tokens, and are {'cut' if is_cut else 'dropped'} "
            f"(data.overlong). That loses {lost:,} of {lengths.sum():,} tokens."
        )


def _check_labels(split: ChatSplit, seq_len: int) -> None:
    first_labels = split.packing(seq_len).first_labels
    answered, late = first_labels[first_labels > 0], int((first_labels > seq_len).sum())
    if not len(answered):
        raise UserError(
            f"No conversation of {split.name} has a turn to train on under data.train_on = "
            f'"{split.rules.train_on}". Check its roles and weights, or set that key to "all".'
        )
    if late > len(answered) / 2 and split.rules.version > 1:
        raise UserError(
            f"{late:,} of {len(answered):,} conversations of {split.name} have a prompt that is "
            f"longer than training.seq_len ({seq_len:,}), so they would teach nothing. Raise it: "
            f"half of the conversations fit whole in {int(np.median(split.lengths())):,} tokens."
        )
    if not split.samples(seq_len):
        raise UserError(
            f"No conversation of {split.name} fits training.seq_len ({seq_len}). Raise that, "
            'or set data.overlong = "cut".'
        )


def _with_batch_that_data_fills(splits: Sequence[Split], training: Training) -> Training:
    """Resolve training.global_batch_size = auto. The result does not depend on the layout."""
    if not isinstance(batch := training.global_batch_size, Auto):
        return training
    samples, size = sum(split.samples(training.seq_len) for split in splits), int(batch)
    while size > max(samples, 1):
        size //= 2
    if size < batch and samples:
        log.info(
            f"The data fills only {samples} sample(s) of {training.seq_len:,} tokens, so a step "
            f"takes {size}. For more steps, lower training.seq_len or raise training.epochs."
        )
    return replace(training, global_batch_size=size)


def _check_enough(splits: Sequence[Split], training: Training) -> None:
    seq_len, batch = training.seq_len, training.global_batch_size
    samples = sum(split.samples(seq_len) for split in splits)
    for split in splits:
        if isinstance(split, ChatSplit):
            _check_labels(split, seq_len)
        if isinstance(split, ChatSplit) and samples < batch:
            raise UserError(
                f"The conversations of {split.name} pack into {split.samples(seq_len)} sample(s), "
                f"but training.global_batch_size is {batch}. Give more, lower training.seq_len, or "
                f"set training.global_batch_size to at most {samples}, as a multiple of "
                f"training.local_batch_size ({training.local_batch_size}) on each rank."
            )
    if samples < batch:
        raise UserError(
            f"{' + '.join(split.name for split in splits)} has "
            f"{sum(split.token_count for split in splits):,} tokens, but one global batch needs "
            f"{batch * seq_len + 1:,}: "
            f"training.global_batch_size ({batch}) x training.seq_len ({seq_len}) + 1. Give more "
            "data, or lower one of them."
        )
    for split in splits:
        if not split.samples(seq_len):
            raise UserError(
                f"data.mixture: {split.name} has {split.token_count:,} tokens, but one sample "
                f"needs {seq_len + 1:,}. Leave it out, or lower training.seq_len."
            )
