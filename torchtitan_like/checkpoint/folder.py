"""Manages the step-N folders on a disk, where a checkpoint is renamed into place."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from torchtitan_like.checkpoint import bucket
from torchtitan_like.checkpoint.files import sync
from torchtitan_like.checkpoint.record import UNFINISHED
from torchtitan_like.cluster.world import World
from torchtitan_like.config.schema import RUN_LOCK
from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import log
from torchtitan_like.storage import Location, Url, names_in

_SCRATCH = re.compile(re.escape(UNFINISHED) + "[0-9a-f]{32}")


@contextmanager
def lock_folder(folder: Path, key: str) -> Iterator[str]:
    """Keep other jobs out, and give the folder's lasting id. The lock ends with the process."""
    with ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / RUN_LOCK).open("a+b", buffering=0))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child would keep it
            except BlockingIOError:
                raise UserError(
                    f"Another job is running in {folder}. Stop it first, or give this one another "
                    f"{key}."
                ) from None
            except OSError as error:
                log.warning(f"{folder} has no locks ({error.strerror}): run one job at a time.")
            if not file.tell():
                file.write(uuid.uuid4().hex.encode())
            file.seek(0)
            run_id = file.read().decode(errors="replace")
        yield run_id


def scratch_path(folder: Path) -> Path:
    """Name a new temporary folder. The ranks of a killed job may still be writing to an old one."""
    return folder / f"{UNFINISHED}{uuid.uuid4().hex}"


def clear_scratch(folder: Path) -> None:
    for path in folder.iterdir():
        if _SCRATCH.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def check_shared(folder: Location, world: World) -> None:
    """Refuse a folder that the ranks do not share. All ranks call this."""
    if isinstance(folder, Url):
        return bucket.check_shared(folder, world)
    probe = world.gather(scratch_path(folder))[0]
    try:
        with world.sync_errors(), writing(folder):
            (probe / str(world.rank)).mkdir(parents=True)
        with world.sync_errors():
            unseen = (rank for rank in range(world.size) if not (probe / str(rank)).exists())
            if world.rank == 0 and (rank := next(unseen, None)) is not None:
                raise UserError(
                    f"{folder} is not the same folder on rank {rank} as on rank 0. Put "
                    "job.dump_folder or checkpoint.folder on a file system that all nodes share."
                )
    finally:
        shutil.rmtree(probe, ignore_errors=True)


def publish(scratch: Path, target: Path) -> None:
    if os.path.lexists(target):
        set_aside(target, "superseded")
    scratch.rename(target)
    sync(target.parent)


def set_aside(path: Location, why: str) -> None:
    taken = names_in(path.parent)
    names = (f"{path.name}.{why}{f'-{n}' if n > 1 else ''}" for n in count(1))
    aside = next(name for name in names if name not in taken)
    if isinstance(path, Url):
        bucket.move(path, path.with_name(aside))
    else:
        path.rename(path.with_name(aside))
    log.warning(f"{path} is now {aside}. It stays until you delete it.")
