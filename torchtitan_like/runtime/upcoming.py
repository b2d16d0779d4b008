"""Gets a step's batch ready during the step before, while the host would only wait."""

from collections.abc import Iterator

from torchtitan_like.data import Batch
from torchtitan_like.errors import UserError
from torchtitan_like.runtime.step import Step


class Upcoming:
    """Between two steps the device idles, and that is 15% of a step of a 100M model."""

    def __init__(self, batches: Iterator[Batch], step: Step) -> None:
        self._batches, self._step = batches, step
        self._fetched: Batch | UserError | None = None

    def fetch(self) -> None:
        """Read and upload the next batch. `take` raises any error, after this step's save."""
        try:
            self._fetched = next(self._batches)
            self._step.upload_ahead(self._fetched)
        except UserError as error:
            self._fetched = error

    def take(self) -> Batch:
        fetched, self._fetched = self._fetched, None
        if isinstance(fetched, UserError):
            raise fetched
        return fetched or next(self._batches)
