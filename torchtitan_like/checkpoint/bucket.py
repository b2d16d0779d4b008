"""A checkpoints' folder in object storage, which has no locks and cannot rename a folder.

A lease takes the place of the lock. A checkpoint is written where it will stay, and its manifest
commits it. While a step-N folder is being filled or emptied, a marker lies beside it.
"""

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import pydantic

from torchtitan_like.checkpoint.files import THREADS, Sums
from torchtitan_like.checkpoint.record import MANIFEST, UNFINISHED
from torchtitan_like.cluster.world import World
from torchtitan_like.errors import UserError, writing
from torchtitan_like.log import heartbeat, log
from torchtitan_like.storage import StorageError, Url

LEASE = "lease.json"
LOGS = ("metrics.jsonl", "starts.jsonl")  # the files of the run's folder that a resume goes on with
_MOST_SECONDS_BETWEEN_RENEWALS = 10
_MISSED_RENEWALS = 3  # after which a lease's holder is taken to be dead


class Lease(pydantic.BaseModel, frozen=True):
    version: Literal[1] = 1
    run: str  # the folder's lasting id
    holder: str | None  # one start of a job, or None once that has ended
    renewals: int = 0
    seconds: float = pydantic.Field(gt=0, le=_MOST_SECONDS_BETWEEN_RENEWALS)  # between renewals


class Bucket:
    """Rank 0's hold on the folder. No clocks are compared: a lease is live while it changes."""

    def __init__(self, folder: Url, run_folder: Path, timeout: float) -> None:
        self.folder, self.run_folder = folder, run_folder
        earlier = self._wait_for_earlier_job()
        self.run_id = earlier.run if earlier else uuid.uuid4().hex
        seconds = min(timeout / 10, _MOST_SECONDS_BETWEEN_RENEWALS)
        self._lease = Lease(run=self.run_id, holder=uuid.uuid4().hex, seconds=seconds)
        with writing(folder):
            self._write_lease()
        self._has_ended = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raise if another job has the folder, as after an outage or a start at the same time."""
        lease = self._read_lease()
        if lease is None or lease.holder != self._lease.holder:
            raise UserError(
                f"Another job has taken {self.folder} over, so this one saves nothing more there. "
                "Run one job at a time, or give each another checkpoint.folder."
            )

    def check_arrived(self, checkpoint: Url, files: Sums) -> None:
        """Refuse to commit a checkpoint from which a file has gone since its rank wrote it."""
        sizes = {name: entry.st_size for name, entry in checkpoint.files().items()}
        for name in (name for name in files if sizes.get(name) != files[name]["bytes"]):
            raise UserError(
                f"{checkpoint / name} was removed or changed during the save. Earlier checkpoints "
                "are intact. Stop whatever else writes there, and start the same command again."
            )

    def close(self, *, release: bool) -> None:
        """Stop renewing. After a `release`, the next job need not wait for the lease to lapse."""
        self._has_ended.set()
        if release:
            self._renewer.join()
            with suppress(UserError):
                self.check()
                self._write_lease(holder=None)

    def upload_logs(self) -> None:
        for path in filter(Path.exists, (self.run_folder / name for name in LOGS)):
            (self.folder / path.name).write_bytes(path.read_bytes())

    @contextmanager
    def keeping_logs(self) -> Iterator[None]:
        """Upload the logs at the end, also after an error, which their last lines may explain."""
        try:
            yield
        except Exception as error:
            if not _is_outage(error):
                with suppress(UserError):
                    self.check()
                    self.upload_logs()
            raise
        self.check()
        self.upload_logs()

    def download_logs(self) -> None:
        """Give the run's folder the bucket's logs. It may be on a new node, or be out of date."""
        for remote in filter(Url.exists, (self.folder / name for name in LOGS)):
            path, content = self.run_folder / remote.name, remote.read_bytes()
            with writing(path):
                own = path.read_bytes() if path.exists() else b""
                if own and own.partition(b"\n")[0] != content.partition(b"\n")[0]:  # another run's
                    path.rename(path.with_suffix(f".{uuid.uuid4().hex[:8]}.jsonl"))
                path.write_bytes(content)

    def _wait_for_earlier_job(self) -> Lease | None:
        first = self._read_lease()
        if first is None or first.holder is None:
            return first
        patience = _MISSED_RENEWALS * first.seconds
        log.info(f"Watching for {patience:g} s whether another job is running in {self.folder}.")
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            time.sleep(first.seconds / 2)
            heartbeat.tick()
            if (now := self._read_lease()) is None or now.holder is None:
                break
            if now != first:
                raise UserError(
                    f"Another job is running in {self.folder}. Stop it first, or give this one "
                    "another checkpoint.folder."
                )
        return first

    def _renew(self) -> None:
        with suppress(UserError):  # the lease is lost, which the next save reports
            while not self._has_ended.wait(self._lease.seconds):
                with suppress(StorageError, OSError):  # training outlives an outage between saves
                    self.check()
                    self._write_lease(renewals=self._lease.renewals + 1)

    def _read_lease(self) -> Lease | None:
        try:
            return Lease.model_validate_json((self.folder / LEASE).read_bytes())
        except FileNotFoundError:
            return None
        except pydantic.ValidationError:
            raise UserError(
                f"{self.folder / LEASE} is damaged, or from a newer torchtitan_like. If no job is "
                "running there, delete it."
            ) from None

    def _write_lease(self, **changes: object) -> None:
        self._lease = self._lease.model_copy(update=changes)
        (self.folder / LEASE).write_bytes(self._lease.model_dump_json().encode())


@contextmanager
def hold_bucket(folder: Url, run_folder: Path, timeout: float) -> Iterator[Bucket]:
    bucket, is_reachable = Bucket(folder, run_folder, timeout), True
    try:
        yield bucket
    except UserError as error:
        is_reachable = not _is_outage(error)
        if "job.dump_folder" in str(error):  # the advice to start over
            raise UserError(f"{error} A new run needs another checkpoint.folder too.") from None
        raise
    finally:
        bucket.close(release=is_reachable)


def _is_outage(error: Exception) -> bool:
    """Tell whether further requests would only wait for their retries to fail too."""
    return StorageError.ADVICE in str(error)  # ranks pass an error on as its text


def check_shared(folder: Url, world: World) -> None:
    """Refuse ranks whose clients reach another server than rank 0's, or cannot reach it."""
    with world.sync_errors():
        has_lease = (folder / LEASE).exists()
    if not all(found := world.gather(has_lease)):
        raise UserError(
            f"{folder} is not the same folder on rank {found.index(False)} as on rank 0. Give all "
            "nodes the same endpoint and credentials."
        )


def marker_of(checkpoint: Url) -> Url:
    return checkpoint.with_name(f"{UNFINISHED}{checkpoint.name}")


def clear_unfinished(folder: Url) -> None:
    """Remove what earlier jobs left half written or half removed."""
    for marker in folder.glob(f"{UNFINISHED}step-*"):
        checkpoint = folder / marker.name.removeprefix(UNFINISHED)
        if (checkpoint / MANIFEST).exists():
            marker.unlink()
        else:
            remove(checkpoint)


def remove(checkpoint: Url) -> None:
    """Remove the manifest first, so that no reader finds a checkpoint with files missing."""
    marker_of(checkpoint).write_bytes(b"")
    if MANIFEST in (names := checkpoint.files()):
        (checkpoint / MANIFEST).unlink()
    _for_each(names.keys() - {MANIFEST}, lambda name: (checkpoint / name).unlink())
    marker_of(checkpoint).unlink()


def move(checkpoint: Url, target: Url) -> None:
    _for_each(checkpoint.files(), lambda name: (checkpoint / name).copy_to(target / name))
    remove(checkpoint)


def _for_each(names: Iterable[str], request: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(THREADS, "checkpoint") as pool:
        for _ in pool.map(request, names):
            heartbeat.tick()
