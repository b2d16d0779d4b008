"""Opens datasets by name, each as a store or as token files, with the tokenizer that they share."""

import os
import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import numpy as np

from torchtitan_like.config.schema import Data, Model
from torchtitan_like.data.choose_tokenizer import byte_tokenizer, shared_tokenizer
from torchtitan_like.data.fetched import PieceCache
from torchtitan_like.data.store import Store, digest, is_store, open_store
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.data.tokens import Tokens
from torchtitan_like.data.vocabulary import with_rows_for
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.storage import Url, location

BUILTIN = "builtin"


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    tokens: Tokens
    content: str  # a hash of the tokens
    tokenizer: Tokenizer | None
    own_holdout: int | None = None  # a prepared store's
    roles: Tokens | None = None  # None unless it has conversations
    text_bytes: int | None = None
    labels: str | None = None  # a hash of the roles
    conversations: np.ndarray | None = None  # the number of each document's conversation
    undecided_specials: int = 0


def open_datasets(
    key: str,
    names: Sequence[str | None],
    tokenizer: Tokenizer | None,
    model: Model,
    data: Data,
    validation: Set[str] = frozenset(),
    inherited: Tokenizer | None = None,
) -> tuple[list[Dataset], Tokenizer | None]:
    """Open the datasets, and the one tokenizer that they share. Leave `validation` files out.

    That is the first there is of `tokenizer`, a store's, the `inherited` one, and bytes.
    """
    stores: dict[str, Store] = {}
    known = {each for each in (tokenizer, inherited) if each}  # so that none is loaded twice
    cache = PieceCache(data.cache, int(data.cache_gib * 2**30))
    for name in filter(None, names):
        if is_store(folder := location(name)):
            stores[name] = open_store(folder, known, cache)
            known.add(stores[name].tokenizer)
    tokenizer = shared_tokenizer(key, stores, tokenizer, inherited, model, data)
    model = with_rows_for(tokenizer, model)
    datasets = [
        _from_store(name, stores[name], model, prepared=True)
        if name in stores
        else _from_files(key, name, tokenizer, model, data, validation)
        for name in names
    ]
    if tokenizer is None and len({dataset.tokenizer is None for dataset in datasets}) > 1:
        raise UserError(
            f"{key} puts text beside token files whose tokenizer is unknown, so their ids would "
            "mean different things. Set model.tokenizer_path to the one that wrote the token files."
        )
    return datasets, tokenizer or datasets[0].tokenizer


def as_local(name: str, data: Data) -> str:
    """Give the path of a dataset's files. Those at a URL are fetched, unless they are a store."""
    place = location(name)
    if not isinstance(place, Url) or is_store(place):
        return name
    from torchtitan_like.formats.mirror import mirror_data

    return str(mirror_data(place, data.cache))


def _from_store(name: str, store: Store, model: Model, *, prepared: bool) -> Dataset:
    for note in store.manifest.notes:
        names_a_key = re.search(r" (data|validation)\.\w", note)
        (log.warning if names_a_key else log.info)(f"{name}: {note}")
    manifest = store.manifest
    content = digest(manifest.sha256, store.tokens.survey(model.vocab_size, allow_zeros=True))
    own_holdout = manifest.holdout_tokens if prepared else None
    return Dataset(
        name,
        store.tokens,
        content,
        store.tokenizer,
        own_holdout,
        store.roles,
        manifest.text_bytes,
        labels=manifest.roles_sha256,
        conversations=store.conversation_numbers() if store.roles else None,
        undecided_specials=manifest.undecided_specials,
    )


def _from_files(
    key: str,
    name: str | None,
    tokenizer: Tokenizer | None,
    model: Model,
    data: Data,
    validation: Set[str],
) -> Dataset:
    from torchtitan_like.formats.readers.find import builtin_files, find_files
    from torchtitan_like.formats.token_files import is_token_file, open_token_files

    if name is None:
        name, files = BUILTIN, builtin_files()
        if not files:
            raise UserError("This Python has no library source. Set training.dataset_path.")
    else:
        is_training = key.startswith(("training.", "data."))
        path = as_local(name, data)
        if not os.path.exists(path):
            from torchtitan_like.formats.prepare.advice import KNOWN, PREFIX, not_on_disk

            if name.startswith(PREFIX) or name.lower() in KNOWN:
                section = "training" if is_training else "validation"
                raise not_on_disk(section, name, model, data.text_field)
        found = find_files([path], key, validation, "training" if is_training else "validation")
        files = found.files
        for note in found.notes:
            (log.info if note.startswith("Skipped as") else log.warning)(note)
    texts = [path for path in files if not is_token_file(path)]
    if not texts:
        tokens = open_token_files(files, data.token_dtype)
        return Dataset(name, tokens, tokens.survey(model.vocab_size, data.eos_id == 0), tokenizer)
    if len(texts) < len(files):
        raise UserError(
            f"{key}: {name} has both tokens ({next(filter(is_token_file, files))}) and text "
            f"({texts[0]}). Choose one kind with a glob, or list both in data.mixture."
        )
    if tokenizer is None:
        tokenizer = byte_tokenizer(name, model, data)
        model = with_rows_for(tokenizer, model)
    from torchtitan_like.formats.prepare.cache import cached_store

    store = replace(cached_store(name, files, tokenizer, data), tokenizer=tokenizer)
    return _from_store(name, store, model, prepared=False)
