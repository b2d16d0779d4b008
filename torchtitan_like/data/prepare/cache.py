"""Text that is given to the trainer is tokenized once, into a store named after its content."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.config.schema import Data
from torchtitan_like.data.prepare.writer import Job, locked, prepare, sha256_of
from torchtitan_like.data.readers.documents import file_inputs
from torchtitan_like.data.readers.find import format_of
from torchtitan_like.data.store import MANIFEST, Store, digest, open_store
from torchtitan_like.data.tokenizer import Tokenizer, write_atomically
from torchtitan_like.errors import UserError
from torchtitan_like.log import log

_ALWAYS_HASH_BYTES = 2**26
_SETTLED_SECONDS = 2  # a file's times are coarse, so a fresh one can change and keep them


def cached_store(name: str, files: Sequence[Path], tokenizer: Tokenizer, data: Data) -> Store:
    """Open the store of these files. If there is none, one of the callers tokenizes them."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchtitan_like")
    cache = Path(os.path.expanduser(data.cache_folder or usual))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        formats = [format_of(path) for path in files]
        reading = (data.text_field, *["chat"] * data.prefer_chat)
        inputs = file_inputs(files, data.text_field, data.prefer_chat)
        identity = digest(_content(files, cache), formats, *reading)
        job = Job(
            inputs,
            identity,
            tokenizer,
            special_tokens=data.special_tokens,
            start_token=data.start_token is not False,
        )
        folder = cache / job.recipe[:32]
        if not (folder / MANIFEST).exists():
            log.info(f"Tokenizing {name} ({tokenizer.kind}) into {folder}. Later runs reuse it.")
        prepare(job, folder)
    except OSError as error:
        raise UserError(
            f"{name} cannot be tokenized into {cache}: {error}. Set data.cache_folder to a "
            "writable folder with room."
        ) from None
    return open_store(folder)


def file_states(files: Sequence[Path]) -> str:
    """Hash the files' names, sizes and times, without reading them."""
    stats = [(str(path.resolve()), path.stat()) for path in files]
    return digest([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats])


def _content(files: Sequence[Path], cache: Path) -> str:
    """Hash the files' bytes. A large corpus's hash is remembered until a file changes."""
    stats = [path.stat() for path in files]
    fresh = any(abs(time.time() - stat.st_ctime) < _SETTLED_SECONDS for stat in stats)
    if fresh or sum(stat.st_size for stat in stats) <= _ALWAYS_HASH_BYTES:
        return _hash(files)
    memo = cache / ".hashes" / file_states(files)
    if not memo.exists():
        memo.parent.mkdir(exist_ok=True)
        with locked(memo.with_suffix(".lock"), "hashing the data"):
            if not memo.exists():
                log.info("Hashing the data, to see whether it is in the cache.")
                write_atomically(memo, _hash(files).encode())
    return memo.read_text() or _hash(files)


def _hash(files: Sequence[Path]) -> str:
    hashes = []
    for path in files:
        try:
            hashes.append(sha256_of(path))
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return digest(hashes)
