"""The token store: a folder that holds tokenized text. docs/data.md gives the format."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pydantic

from torchtitan_like.data.arrays import BLOCK_BYTES, REDO, Stamp, TokenFile, block_checksums
from torchtitan_like.data.fetched import PieceCache
from torchtitan_like.data.tokenizer import Tokenizer, write_atomically
from torchtitan_like.data.tokens import Tokens
from torchtitan_like.errors import UserError
from torchtitan_like.formats.tokenizers import load_tokenizer
from torchtitan_like.log import SlowWork
from torchtitan_like.storage import Location, Url, downloaded, exists

STORE_VERSION = 3
MANIFEST = "token_store.json"  # written last: a folder without it is never trained on
UNFINISHED = "token_store.unfinished"
TOKENS, DOCUMENTS, TOKENIZER = "tokens.bin", "documents.bin", "tokenizer"
ROLES, CONTINUES = "roles.bin", "continues.bin"  # only in a store of conversations
CHECKSUMS = "checksums.bin"  # not in version 1
MAX_HOLDOUT_TOKENS = 100_000_000
_READ_ITEMS = 2**20  # a whole number of blocks

# The role of each token of a conversation. An EXCLUDED token is never a label: an earlier
# document of the same conversation has it already, or the record says not to train on it.
CONTEXT, ASSISTANT, LAST_ASSISTANT, EXCLUDED = range(4)
_LEAST_ROLE = {"all": CONTEXT, "assistant": ASSISTANT, "last": LAST_ASSISTANT}


def is_label(roles: np.ndarray, train_on: str) -> np.ndarray:
    """Tell for each token whether it counts in the loss under this value of data.train_on."""
    return (roles >= _LEAST_ROLE[train_on]) & (roles != EXCLUDED)


class Manifest(pydantic.BaseModel, frozen=True, strict=True):
    version: pydantic.PositiveInt = STORE_VERSION
    dtype: Literal["uint8", "uint16", "uint32"]
    tokens: pydantic.PositiveInt
    documents: pydantic.PositiveInt
    holdout_tokens: pydantic.NonNegativeInt
    sha256: str  # of tokens.bin
    tokenizer: str  # its fingerprint
    recipe: str  # a hash of the inputs and options, by which a repeated command knows its store
    notes: list[str]  # what was skipped
    # Since version 2.
    roles_sha256: str | None = None  # None for text
    text_bytes: int | None = None  # of the documents in UTF-8, if all of them were taken
    # Since version 3.
    chat_date: str | None = None  # the date that the chat template was given, if it uses one
    chat_template_kwargs: dict[str, Any] = {}
    undecided_specials: int = 0  # special tokens that the text spelled, with no special_tokens set

    @pydantic.model_validator(mode="after")
    def _check_counts(self) -> Self:
        if max(self.documents, self.holdout_tokens) > self.tokens:
            raise ValueError("its counts disagree")
        return self

    @property
    def seed(self) -> int:
        """Return what each checksum starts from, so that another store's files do not pass."""
        return zlib.crc32(self.recipe.encode())


@dataclass(frozen=True)
class Store:
    manifest: Manifest
    tokens: Tokens
    tokenizer: Tokenizer
    roles: Tokens | None = None
    continues: TokenFile | None = None  # for each document, 1 if it continues a conversation

    def conversation_numbers(self) -> np.ndarray:
        """Give each document the number of its conversation, counting from 0.

        A conversation has several documents, which follow each other, when its template rewrites
        earlier turns.
        """
        if self.continues is None:
            return np.arange(self.manifest.documents)
        return np.cumsum(self.continues.read(0, self.continues.length) == 0) - 1


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def holdout_size(tokens: int, fraction: float) -> int:
    return min(int(tokens * fraction), MAX_HOLDOUT_TOKENS)


def is_store(folder: Location) -> bool:
    # In this order, a store that is being finished at this moment is not missed.
    return exists(folder / UNFINISHED) or exists(folder / MANIFEST)


def open_store(
    folder: Location, known: Iterable[Tokenizer] = (), cache: PieceCache | None = None
) -> Store:
    """Open a store. If one of the `known` tokenizers is the store's, it is not loaded again.

    A store at a URL is read through the `cache`.
    """
    store = _open(folder, known, cache)
    if store.manifest.version == 1:  # it has no checksums by which to check a block when it is read
        _check_whole(store)
    return store


def check_store(folder: Path) -> Manifest:
    """Read a whole store, and compare it with all that its manifest and checksums say."""
    _check_whole(store := _open(folder, (), None))
    return store.manifest


def _open(folder: Location, known: Iterable[Tokenizer], cache: PieceCache | None) -> Store:
    manifest = read_manifest(folder)
    if isinstance(folder, Url) and manifest.version == 1:
        raise UserError(
            f"{folder} is a token store of version 1, which has no checksums by which to check its "
            "parts as they are fetched. Copy it to a disk, or prepare it again."
        )
    files = _checked_arrays(folder, manifest, cache)
    with downloaded(folder / TOKENIZER) as local:
        tokenizer = load_tokenizer(local, known, as_saved=True)
    if tokenizer.fingerprint != manifest.tokenizer:
        raise UserError(f"{folder / TOKENIZER} is not the tokenizer that made the store. {REDO}")
    tokens = Tokens([replace(files[TOKENS], index=(files[DOCUMENTS],))])
    roles = Tokens([files[ROLES]]) if ROLES in files else None
    return Store(manifest, tokens, tokenizer, roles, files.get(CONTINUES))


def _check_whole(store: Store) -> None:
    manifest, roles = store.manifest, store.roles.files if store.roles else []
    (ids,) = store.tokens.files
    (ends,) = ids.index
    for file, expected in zip(
        [ids, *roles], [manifest.sha256, manifest.roles_sha256], strict=False
    ):
        found = hashlib.sha256()
        for items in _whole(file):
            found.update(items.data)
        if found.hexdigest() != expected:
            raise UserError(f"{file.path} is damaged: it does not match its SHA-256. {REDO}")
    last = np.zeros(1, ends.dtype)
    for items in _whole(ends):
        if (items <= np.append(last, items[:-1])).any():
            raise UserError(f"{ends.path} is damaged: its positions do not rise. {REDO}")
        last = items[-1:]
    if last[0] != ids.length:
        raise UserError(f"{ends.path} is damaged: it does not fit {TOKENS}. {REDO}")
    store.conversation_numbers()  # reading them compares them with their checksums


def seal(folder: Path, manifest: Manifest) -> None:
    """Finish a store whose arrays are written: add the hashes and checksums, then the manifest."""
    hashes, checksums = {}, bytearray()
    for name, (dtype, length) in _arrays(manifest).items():
        file, found = _array(folder / name, dtype, length), hashlib.sha256()
        # With no stamp, since a second writer may be putting the same bytes there.
        for items in _whole(replace(file, stamp=None)):
            found.update(items.data)
            checksums += block_checksums(items.tobytes(), manifest.seed)
        hashes[name] = found.hexdigest()
    write_atomically(folder / CHECKSUMS, checksums)
    fields = manifest.model_dump() | {"sha256": hashes[TOKENS], "roles_sha256": hashes.get(ROLES)}
    text = json.dumps(fields | {"digest": digest(sorted(fields.items()))}, indent=2)
    write_atomically(folder / MANIFEST, f"{text}\n".encode())


def _arrays(manifest: Manifest) -> dict[str, tuple[np.dtype, int]]:
    """Give each array's type and length, in the order of their checksums."""
    arrays = {
        TOKENS: (np.dtype(manifest.dtype).newbyteorder("<"), manifest.tokens),
        DOCUMENTS: (np.dtype("<u8"), manifest.documents),
    }
    if manifest.roles_sha256 is not None:
        arrays[ROLES] = (np.dtype("u1"), manifest.tokens)
        if manifest.version >= 3:
            arrays[CONTINUES] = (np.dtype("u1"), manifest.documents)
    return arrays


def _array(
    path: Location, dtype: np.dtype, length: int, cache: PieceCache | None = None
) -> TokenFile:
    stamp, expected = Stamp.of(path) if path.is_file() else Stamp(0, 0, 0), length * dtype.itemsize
    if stamp.size != expected:
        raise UserError(f"{path} has {stamp.size:,} bytes, not {expected:,}. {REDO}")
    return TokenFile(path.resolve(), dtype, length, stamp=stamp, cache=cache)


def _checked_arrays(
    folder: Location, manifest: Manifest, cache: PieceCache | None
) -> dict[str, TokenFile]:
    files = {
        name: _array(folder / name, *shape, cache) for name, shape in _arrays(manifest).items()
    }
    if manifest.version == 1:
        return files
    blocks = [-(-file.length * file.dtype.itemsize // BLOCK_BYTES) for file in files.values()]
    table = _array(folder / CHECKSUMS, np.dtype("<u4"), sum(blocks), cache)
    return {
        name: replace(
            file, checksums=replace(table, offset=4 * sum(blocks[:n])), seed=manifest.seed
        )
        for n, (name, file) in enumerate(files.items())
    }


def _whole(file: TokenFile) -> Iterator[np.ndarray]:
    work = SlowWork(f"Checking {file.path}", file.length)
    for start in range(0, file.length, _READ_ITEMS):
        work.show(start)
        yield file.read(start, min(start + _READ_ITEMS, file.length))


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST
    if not path.exists():
        raise UserError(
            f"{folder} is an unfinished token store. Run the same prepare_data command again: "
            "it goes on from where it stopped."
        )
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > STORE_VERSION:
            raise UserError(
                f"{folder} is a token store of version {fields['version']}, and this release reads "
                f"up to version {STORE_VERSION}. Upgrade torchtitan_like, or prepare it again."
            )
        written = fields.pop("digest", None)
        if (written or fields["version"] != 1) and written != digest(sorted(fields.items())):
            raise ValueError("it does not match its digest")
        return Manifest.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = str(error)
    raise UserError(f"{path} cannot be read ({cause}). {REDO}")
