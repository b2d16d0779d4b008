"""How a checkpoint is written: every rank's tensors, and then rank 0's small files.

On a disk they go into a hidden folder, which is renamed once it is complete. `bucket` says what
takes the place of that in object storage.
"""

import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import torch

from torchtitan_like.checkpoint.bucket import Bucket, clear_unfinished, marker_of
from torchtitan_like.checkpoint.folder import (
    check_shared,
    clear_scratch,
    publish,
    scratch_path,
    set_aside,
)
from torchtitan_like.checkpoint.history import History
from torchtitan_like.checkpoint.record import HISTORY, PLACES, RULES, SOURCE, Manifest, step_folder
from torchtitan_like.checkpoint.state import Shard, rule_names, saved_bytes
from torchtitan_like.checkpoint.stored import seal, write_folder, write_json
from torchtitan_like.checkpoint.tensors import TensorWriter
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config, to_toml
from torchtitan_like.data import Corpus
from torchtitan_like.errors import UserError, writing
from torchtitan_like.estimate import GIB
from torchtitan_like.log import log
from torchtitan_like.storage import Location, Url


class Writer:
    """Writes a run's checkpoints. It has an exchange of its own, so it can work in a thread."""

    def __init__(
        self,
        config: Config,
        world: World,
        corpus: Corpus,
        source_files: dict[str, bytes],
        bucket: Bucket | None,
    ) -> None:
        self.config, self.corpus, self.source_files = config, corpus, source_files
        self.world = world.for_a_thread()
        self.bucket, suffix = bucket, ""
        if isinstance(config.checkpoint_folder, Url):
            # A rank of an earlier job may still be writing this step, and must not hit our files.
            suffix = f"-{world.gather(uuid.uuid4().hex[:8])[0]}"
        self._tensors = TensorWriter(self.world, suffix)

    def write(self, pieces: list[Shard], manifest: Manifest, history: History) -> float:
        """Write this rank's pieces, and on rank 0 the small files. Return the seconds taken."""
        began, world, folder = time.perf_counter(), self.world, self.config.checkpoint_folder
        target = step_folder(folder, manifest.step)
        scratch = self._begin(target)
        dtype = (
            getattr(torch, self.config.checkpoint.export_dtype) if manifest.weights_only else None
        )
        try:
            self._tensors.plan(pieces, dtype)
            with world.sync_errors(), _saving(target):
                files = self._tensors.write(scratch, pieces, dtype)
            with world.sync_errors(), _saving(target):
                files = self._tensors.finish(scratch, files)
                if world.rank == 0:
                    self._commit(scratch, target, replace(manifest, files=files), history)
        except UserError:
            if isinstance(scratch, Path):  # in a bucket, the next start removes it
                shutil.rmtree(scratch, ignore_errors=True)
            raise
        seconds, size = time.perf_counter() - began, sum(each["bytes"] for each in files.values())
        log.info(f"Saved {target}: {size / GIB:.2f} GiB in {seconds:.1f} s.")
        return seconds

    def _begin(self, target: Location) -> Location:
        """Return the folder that all ranks write into."""
        if isinstance(target, Path):
            return self.world.gather(scratch_path(target.parent))[0]
        with self.world.sync_errors(), _saving(target):
            if self.bucket:
                self.bucket.check()
                if target.exists():
                    set_aside(target, "superseded")
                marker_of(target).write_bytes(b"")
        return target

    def _commit(
        self, scratch: Location, target: Location, manifest: Manifest, history: History
    ) -> None:
        if self.bucket and isinstance(target, Url):
            self.bucket.check()
            self.bucket.check_arrived(target, manifest.files)
            self.bucket.upload_logs()
        self._write_small_files(scratch, manifest, history)
        if isinstance(target, Url):
            marker_of(target).unlink()
        else:
            publish(cast(Path, scratch), target)

    def _write_small_files(self, folder: Location, manifest: Manifest, history: History) -> None:
        corpus, files = self.corpus, manifest.files
        if not manifest.weights_only:
            write_json(folder, RULES, rule_names(self.config), files)
        write_json(folder, HISTORY, asdict(history), files)
        places = {"start": corpus.places, "now": corpus.places_after(manifest.samples_consumed)}
        write_json(folder, PLACES, places, files)
        write_folder(folder, SOURCE, self.source_files, files)
        seal(folder, manifest, to_toml(self.config), corpus.tokenizer)


@contextmanager
def _saving(target: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{target} could not be saved: {error.strerror or error}. Earlier checkpoints are "
            "intact. Make room or allow writing there, then start the same command again."
        ) from None


def check_folder(
    config: Config, world: World, in_base: Collection[str], bucket: Bucket | None
) -> None:
    """Find out now what the first save would, hours from now."""
    folder = config.checkpoint_folder
    with world.sync_errors(), writing(folder):
        if bucket:
            bucket.check()
            clear_unfinished(bucket.folder)
        elif world.rank == 0 and isinstance(folder, Path):
            folder.mkdir(parents=True, exist_ok=True)
            clear_scratch(folder)
    check_shared(folder, world)
    if isinstance(folder, Url):
        return
    need, disk = saved_bytes(config, in_base), shutil.disk_usage(folder)
    with world.sync_errors():
        if disk.total and need > disk.free:  # some network file systems report no size at all
            raise UserError(
                f"A checkpoint needs {need / GIB:.2f} GiB, but {folder} has {disk.free / GIB:.2f} "
                "GiB free. Make room, move checkpoint.folder, or set checkpoint.enable = false."
            )
