"""What a run remembers of its steps so far, and keeps in each checkpoint beside its state."""

import math
import os
import re
import uuid
from dataclasses import dataclass, field

# A loss is in trouble when it is this far above the lowest that its moving average has been.
_TROUBLE_FACTOR, _TROUBLE_NATS = 1.5, 1.0


@dataclass
class History:
    tokens: int = 0  # trained on, since step 1
    healthy_step: int = 0  # the last whose loss was in order. Checkpoints before it are good.
    average_loss: float | None = None  # moving, over healthy steps
    lowest_average: float | None = None
    unlogged: list[tuple[int, float, float]] = field(default_factory=list)  # step, loss, norm
    epochs: float | None = None  # training.epochs, if the run's steps were counted from that
    config_name: str | None = None  # of job.config_file: "" for none, and None if not recorded
    origin: str | None = None  # checkpoint.initial_load_path, and a hash of the weights there
    origin_digest: str | None = None
    # What an export has to know: whether the weights have been trained on chat, on text with a
    # start token and on text without one, and the longest samples that they have been trained on.
    chat: bool = False
    start_token: bool = False
    bare_text: bool = False
    context: int = 0
    # For each weight whose update rule has changed: the count of updates at that change.
    state_since: dict[str, int] = field(default_factory=dict)
    wandb_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def of_weights(self) -> "History":
        """Begin the history of a new run that starts from this run's weights."""
        return History(
            chat=self.chat,
            start_token=self.start_token,
            bare_text=self.bare_text,
            context=self.context,
        )

    def started_from(self, path: str) -> bool:
        """Tell whether a checkpoint.initial_load_path names the weights that the run began with."""
        return self.origin is not None and _plain_name(self.origin) == _plain_name(path)

    def starts_texts(self) -> bool | None:
        """Tell whether the weights expect a start token before a text, if they have seen text."""
        return self.start_token if self.start_token or self.bare_text else None

    def add(self, step: int, loss: float, grad_norm: float) -> None:
        self.unlogged.append((step, loss, grad_norm))
        lowest = loss if self.lowest_average is None else self.lowest_average
        limit = max(lowest * _TROUBLE_FACTOR, lowest + _TROUBLE_NATS)
        if math.isfinite(loss + grad_norm) and loss <= limit:
            average = loss if self.average_loss is None else 0.9 * self.average_loss + 0.1 * loss
            self.healthy_step, self.average_loss = step, average
            self.lowest_average = min(lowest, average)

    def summarise(self) -> dict[str, float]:
        """Summarise the steps since the last call. A value that was not finite is the maximum."""
        if not self.unlogged:
            return {}
        (steps, losses, norms), self.unlogged = zip(*self.unlogged, strict=True), []
        losses = tuple(math.inf if math.isnan(loss) else loss for loss in losses)
        norms = tuple(math.inf if math.isnan(norm) else norm for norm in norms)
        return {
            "loss_mean": sum(losses) / len(losses),
            "loss_max": max(losses),
            "loss_max_step": steps[losses.index(max(losses))],
            "grad_norm_max": max(norms),
        }


def _plain_name(path: str) -> str:
    """Resolve a path, without the commit of a Hub name, whose latest revision may have moved on."""
    return os.path.realpath(os.path.expanduser(re.sub("@[0-9a-f]{40}$", "", path)))
