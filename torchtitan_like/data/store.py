"""The token store: a folder that holds tokenized text. docs/data.md gives the format."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchtitan_like.data.readers.tokenizers import load_tokenizer
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.data.tokens import TokenFile, Tokens
from torchtitan_like.errors import UserError

STORE_VERSION = 2
MANIFEST = "token_store.json"  # written last: a folder without it is never trained on
UNFINISHED = "token_store.unfinished"
TOKENS, DOCUMENTS, TOKENIZER = "tokens.bin", "documents.bin", "tokenizer"
ROLES = "roles.bin"  # only in a store of conversations
MAX_HOLDOUT_TOKENS = 100_000_000
_REDO = "Copy the store again, or delete it and prepare it again."


@dataclass(frozen=True, kw_only=True)
class Manifest:
    version: int = STORE_VERSION
    dtype: str
    tokens: int
    documents: int
    holdout_tokens: int
    sha256: str  # of tokens.bin
    tokenizer: str  # its fingerprint
    recipe: str  # a hash of the inputs and options, by which a repeated command knows its store
    notes: list[str]  # what was skipped
    # Version 1 has neither.
    roles_sha256: str | None = None  # None for text
    text_bytes: int | None = None  # of the documents in UTF-8, if all of them were taken


@dataclass(frozen=True)
class Store:
    manifest: Manifest
    tokens: Tokens
    tokenizer: Tokenizer
    roles: Tokens | None = None


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def holdout_size(tokens: int, fraction: float) -> int:
    return min(int(tokens * fraction), MAX_HOLDOUT_TOKENS)


def is_store(folder: Path) -> bool:
    # In this order, a store that is being finished at this moment is not missed.
    return os.path.isfile(folder / UNFINISHED) or os.path.isfile(folder / MANIFEST)


def open_store(folder: Path) -> Store:
    manifest = read_manifest(folder)
    dtype = np.dtype(manifest.dtype).newbyteorder("<")
    sizes = {TOKENS: manifest.tokens * dtype.itemsize, DOCUMENTS: manifest.documents * 8}
    sizes |= {ROLES: manifest.tokens} if manifest.roles_sha256 else {}
    for name, expected in sizes.items():
        size = (folder / name).stat().st_size if (folder / name).is_file() else 0
        if size != expected:
            raise UserError(f"{folder / name} has {size:,} bytes, not {expected:,}. {_REDO}")
    tokenizer = load_tokenizer(folder / TOKENIZER)
    if tokenizer.fingerprint != manifest.tokenizer:
        raise UserError(f"{folder / TOKENIZER} is not the tokenizer that made the store. {_REDO}")
    ends = TokenFile((folder / DOCUMENTS).resolve(), np.dtype("<u8"), manifest.documents)
    file = TokenFile((folder / TOKENS).resolve(), dtype, manifest.tokens, index=(ends,))
    roles = Tokens([TokenFile((folder / ROLES).resolve(), np.dtype("u1"), manifest.tokens)])
    return Store(manifest, Tokens([file]), tokenizer, roles if manifest.roles_sha256 else None)


def read_manifest(folder: Path) -> Manifest:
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
        manifest = Manifest(**{k: v for k, v in fields.items() if k in Manifest.__annotations__})
        counts = (manifest.tokens, manifest.documents, manifest.holdout_tokens)
        if manifest.dtype not in ("uint8", "uint16", "uint32"):
            raise ValueError(f"dtype {manifest.dtype}")
        if any(type(n) is not int or not 0 <= n <= manifest.tokens for n in counts):
            raise ValueError("its counts disagree")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}). {_REDO}") from None
    return manifest
