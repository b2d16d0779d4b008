"""Copies objects into the local cache, for the readers and libraries that need real files.

The copies lie as the objects do, under their bucket's name. So a folder's splits are told apart,
and one file that is named twice is recognised, exactly as on a disk.
"""

import fnmatch
import glob
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from filelock import FileLock

from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import heartbeat, log
from torchtitan_like.storage import Entry, Url

_THREADS, _BLOCK_BYTES = 8, 2**24


def mirror_data(url: Url, cache: Path) -> Path:
    """Fetch what a file, folder or glob names, and return the local path that stands for it."""
    if url.is_file() or Url(f"{url}.idx").is_file():  # Megatron names a pair by its prefix
        wanted = _with_companions(glob.escape(url.name))
        return mirror(url.parent, wanted, cache, deep=False) / url.name
    folder = url
    while glob.has_magic(folder.text) and not folder.exists():
        folder = folder.parent
    if not folder.exists():
        raise UserError(f"There is nothing at {url}. Check the bucket and the path.")
    pattern = url.text.removeprefix(folder.text).lstrip("/")
    # This matches at least what the readers' own glob will, since here a * crosses folders too.
    wide = pattern.replace("**/", "*") or "*"
    return mirror(folder, [*_with_companions(wide), f"{wide}/*"], cache) / pattern


def _with_companions(pattern: str) -> list[str]:
    """Add the files that the readers look for beside those that are named."""
    stem = pattern.removesuffix(".bin").removesuffix(".idx")
    return [pattern, f"{stem}.bin", f"{stem}.idx", "*state.json", "*token_store.*"]


def mirror(folder: Url, patterns: Sequence[str], cache: Path, *, deep: bool = True) -> Path:
    """Bring the copies of the folder's matching objects up to date, and return their folder."""
    root, place = cache / "mirror", folder.text.replace("://", "/")
    local, versions = root / "files" / place, root / "versions" / place
    with writing(root):
        cache.mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        with FileLock(root / "lock"):  # a node's ranks take turns, and the first one fetches
            listed = folder.files(deep=deep)
            if any(".." in Path(place, name).parts for name in ["", *listed]):
                raise UserError(f"{folder} has a name with .. in it. Rename that object.")
            local.mkdir(parents=True, exist_ok=True)
            _drop_outdated(local, versions, listed, deep)
            missing = {
                name: entry
                for name, entry in listed.items()
                if any(map(partial(fnmatch.fnmatchcase, name), patterns))
                and not (local / name).exists()
            }
            if size := sum(entry.st_size for entry in missing.values()):
                log.info(f"Fetching {size / 1e9:.2f} GB of {folder} into {local}.")

            def fetch(name: str) -> None:
                _fetch(folder / name, missing[name], local / name, versions / name)

            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(fetch, missing))
    return local


def _drop_outdated(local: Path, versions: Path, listed: dict[str, Entry], deep: bool) -> None:
    """Delete each copy whose object has changed or gone, so that no reader can find it."""
    for path in filter(Path.is_file, list(local.glob("**/*" if deep else "*"))):
        name = path.relative_to(local).as_posix()
        noted = (versions / name).read_text() if (versions / name).is_file() else None
        if name not in listed or noted != listed[name].version:
            path.unlink()


def _fetch(source: Url, entry: Entry, target: Path, note: Path) -> None:
    """Download to the note's place, so that the target appears only when it is whole."""
    for path in (target, note):
        path.parent.mkdir(parents=True, exist_ok=True)
    with note.open("wb") as file:
        for start in range(0, entry.st_size, _BLOCK_BYTES):
            file.write(source.read_bytes(start, min(start + _BLOCK_BYTES, entry.st_size)))
            heartbeat.tick()
    if source.stat() != entry:
        raise UserError(
            f"{source} changed while it was being fetched. Start again once it is whole."
        )
    shutil.move(note, target)
    note.write_text(entry.version)
