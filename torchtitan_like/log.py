"""The console. Messages go to stderr, from the ranks listed in LOG_RANK (default: rank 0)."""

import logging
import os
import time

from torchtitan_like.errors import UserError

log = logging.getLogger("torchtitan_like")


class _Formatter(logging.Formatter):
    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def format(self, record: logging.LogRecord) -> str:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        return f"{self.prefix}{time.strftime('%H:%M:%S')} {level}{record.getMessage()}"


def start_logging() -> None:
    """Log to stderr. A program that imports the package configures `logging` itself."""
    rank, listed = int(os.environ.get("RANK", "0")), os.environ.get("LOG_RANK") or "0"
    try:
        ranks = {int(word) for word in listed.split(",")}
    except ValueError:
        raise UserError(f"LOG_RANK is {listed!r}. Give ranks with commas, such as 0,3.") from None
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("" if ranks == {0} else f"[rank {rank}] "))
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.INFO if rank in ranks else logging.ERROR)


class _Heartbeat:
    """Lets the watchdog tell slow work from a stall. Long loops call `tick` as they go."""

    step = ticks = 0

    def tick(self) -> None:
        self.ticks += 1


heartbeat = _Heartbeat()


class SlowWork:
    """Says how far some work has come, every ten seconds. Quick work says nothing."""

    def __init__(self, what: str, total: int) -> None:
        self.what, self.total, self.last_time = what, total, time.monotonic()

    def show(self, done: int) -> None:
        heartbeat.tick()
        if time.monotonic() - self.last_time > 10:
            self.last_time = time.monotonic()
            log.info(f"{self.what}: {done / self.total:.0%}")
