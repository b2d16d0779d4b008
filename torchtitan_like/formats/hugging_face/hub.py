"""Turns a name on the Hugging Face Hub, OWNER/MODEL[@REVISION], into a folder of its cache."""

import glob
import os
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torchtitan_like.config.schema import Config, Data
from torchtitan_like.errors import UserError, is_url
from torchtitan_like.log import heartbeat, log
from torchtitan_like.storage import Location, Url, exists, location

# What decides a model's shape, and how its text is tokenized, templated, sampled and stopped.
SMALL_FILES = (
    *("config.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "merges.txt"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's
_WEIGHT_FILES = ("model*.safetensors*", "pytorch_model*.bin*")
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")


def is_hub_name(given: str) -> bool:
    """Tell a name from a path. A mistyped path is one whose first folder exists."""
    return bool(_NAME.fullmatch(given)) and not os.path.exists(given.partition("/")[0])


def is_adapter_folder(folder: Location) -> bool:
    return exists(folder / ADAPTER_CONFIG)


def weight_patterns(folder: Location) -> tuple[str, ...]:
    """List the patterns of a folder's weights. The first that matches any file counts."""
    return (ADAPTER_WEIGHTS,) if is_adapter_folder(folder) else _WEIGHT_FILES


def pinned_names(config: Config, earlier: Iterable[Any]) -> dict[str, str]:
    """Map the config's names to ones with a commit: from `earlier`, or else the present one."""
    known = {x.partition("@")[0]: x for x in earlier if isinstance(x, str) and "@" in x}
    model = config.model
    given = (model.hf_assets_path, model.tokenizer_path, config.checkpoint.initial_load_path)
    return {
        name: known.get(name) or f"{name.partition('@')[0]}@{local_path(name).name}"
        for name in given
        if name and is_hub_name(name)
    }


def with_revisions(config: Config, pinned: dict[str, str]) -> Config:
    """Put the `pinned_names` in the place of the config's names."""

    def replaced(section: Any, *keys: str) -> Any:
        names = {key: getattr(section, key) for key in keys}
        return replace(section, **{key: pinned.get(name, name) for key, name in names.items()})

    model = replaced(config.model, "hf_assets_path", "tokenizer_path")
    return replace(config, model=model, checkpoint=replaced(config.checkpoint, "initial_load_path"))


def local_path(given: str, weights: bool = False) -> Path:
    """Return the path that the user gave, or fetch the model that they named."""
    if not is_hub_name(given):
        place = location(given)
        return _mirrored(place, weights) if isinstance(place, Url) else place
    folder = _fetch(given, (*SMALL_FILES, ADAPTER_CONFIG))
    pinned = f"{given.partition('@')[0]}@{folder.name}"
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model")):
        _fetch(pinned, ("original/tokenizer.model",))
    for pattern in weight_patterns(folder) if weights else ():
        if any(_fetch(pinned, (pattern,)).glob(pattern)):
            break
    return folder


def place_of(given: str) -> Location:
    """Return where a checkpoint of ours would be. One in object storage is read from there."""
    return location(given) if is_url(given) else local_path(given)


def _mirrored(url: Url, weights: bool) -> Path:
    """Fetch those of the files at a URL that a Hugging Face model or a tokenizer has."""
    from torchtitan_like.formats.mirror import mirror

    cache, small = Data().cache, (*SMALL_FILES, ADAPTER_CONFIG, "original/tokenizer.model")
    if url.is_file():
        return mirror(url.parent, (*small, glob.escape(url.name)), cache, deep=False) / url.name
    folder = mirror(url, small, cache)
    for pattern in weight_patterns(folder) if weights else ():
        if any(mirror(url, [pattern], cache).glob(pattern)):
            break
    return folder


def small_files(folder: Path) -> dict[str, bytes]:
    found = (path for pattern in SMALL_FILES for path in sorted(folder.glob(pattern)))
    files = (path for path in found if path.is_file() and not path.name.startswith("."))
    try:
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read: {error.strerror}.") from None


@cache
def _fetch(name: str, patterns: tuple[str, ...]) -> Path:
    """Fetch a model's matching files. huggingface_hub has ranks that share a cache take turns."""
    from huggingface_hub import constants, errors, snapshot_download

    repo, _, revision = name.partition("@")
    folder = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")

    def download() -> Path:
        return Path(snapshot_download(repo, revision=revision or None, allow_patterns=[*patterns]))

    try:
        return _with_progress(download, repo, folder)
    except errors.GatedRepoError:
        fix = "It is gated: accept its terms on its page, and run `hf auth login` or set HF_TOKEN."
    except errors.RevisionNotFoundError:
        fix = f"It has no revision {revision}. Give a branch, a tag or a commit after the @."
    except errors.RepositoryNotFoundError:
        fix = "There is no such model. Check the name, or if it is private, run `hf auth login`."
    except Exception as error:  # from the Hub's client, its HTTP library or the disk
        fix = (
            f"The Hub is offline or refuses it ({' '.join(str(error).split())[:200]}). Check the "
            f"name, the connection and HF_HUB_OFFLINE, or copy the folder that `hf download {repo} "
            "--local-dir FOLDER` makes elsewhere."
        )
    raise UserError(f"{name} does not exist here, and cannot be fetched from Hugging Face. {fix}")


def _with_progress(download: Callable[[], Path], repo: str, folder: Path) -> Path:
    """Watch the cache grow, for the watchdog and for a log that shows no progress bar."""
    result: Future[Path] = Future()

    def work() -> None:
        try:
            result.set_result(download())
        except Exception as error:
            result.set_exception(error)

    thread, size = threading.Thread(target=work, daemon=True), 0
    thread.start()
    while thread.join(5) or thread.is_alive():  # type: ignore[func-returns-value]
        with suppress(OSError):  # a finished file is renamed
            if size != (size := sum(blob.stat().st_size for blob in folder.glob("blobs/*"))):
                heartbeat.tick()
                log.info(f"Fetching {repo}: {size / 1e9:.2f} GB so far.")
    return result.result()
