"""Removes a run's older checkpoints, and only those that it wrote and nobody has touched."""

import shutil
from pathlib import Path

from torchtitan_like.checkpoint import bucket
from torchtitan_like.checkpoint.folder import scratch_path
from torchtitan_like.checkpoint.record import MANIFEST, saved_steps, step_folder
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat, log
from torchtitan_like.storage import Location, StorageError, Url


class Pruner:
    """Opens each checkpoint when it first counts it, and again just before it removes it."""

    def __init__(self, folder: Location, run_id: str, keep: int) -> None:
        self.folder, self.run_id, self.keep = folder, run_id, keep
        self._counts: dict[int, bool] = {}  # by step: whether it is one of the `keep`

    def prune(self, latest: int, healthy_step: int | None) -> None:
        """Remove this run's checkpoints from before the `keep` that end with `latest`.

        The last one from before `healthy_step` stays, since the later ones may have diverged.
        """
        try:
            steps = saved_steps(self.folder)
            earlier = [step for step in steps if step < latest]
            if latest not in steps or len(earlier) < self.keep:
                return
            for step in set(earlier) - self._counts.keys():
                self._counts[step] = self._may_prune(step)
            good = last_good_step(steps, healthy_step or 0)
            for step in list(filter(self._counts.get, earlier))[self.keep - 1 :]:
                if step != good and self._may_prune(step):
                    _remove(step_folder(self.folder, step))
        except StorageError as error:
            log.warning(f"Older checkpoints stay until the next save: {error}")

    def _may_prune(self, step: int) -> bool:
        """Tell whether this run wrote the checkpoint in mid-course, and nobody has added to it."""
        path = step_folder(self.folder, step)
        try:
            manifest = Stored(path).manifest
        except StorageError:
            raise
        except UserError:
            return False
        if manifest.run != self.run_id or manifest.is_final:
            return False
        expected = {MANIFEST, *manifest.files}
        if isinstance(path, Url):
            return path.files().keys() == expected
        found = {str(each.relative_to(path)) for each in path.rglob("*") if not each.is_dir()}
        return found == expected and not path.is_symlink()


def last_good_step(steps: list[int], healthy_step: int) -> int | None:
    """Find the latest of the saved steps whose weights went on to give a healthy loss."""
    return max((step for step in steps if step < healthy_step), default=None)


def _remove(path: Location) -> None:
    if not isinstance(path, Path):
        return bucket.remove(path)
    try:
        doomed = path.rename(scratch_path(path.parent))
        for file in doomed.glob("*.distcp"):  # one by one, as there may be terabytes
            file.unlink()
            heartbeat.tick()
        shutil.rmtree(doomed)
    except OSError as error:
        log.warning(f"{path} could not be removed: {error.strerror}.")
