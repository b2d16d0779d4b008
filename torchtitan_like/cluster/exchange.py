"""Passes Python values between ranks through the job's store, away from the device.

A gloo group would do too, but it takes a socket for each pair of ranks, binds to whatever address
the host's name resolves to, and cannot say which rank is missing.
"""

import pickle
import time
from typing import Any

import torch.distributed as dist

from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat


class Exchange:
    """All ranks make the same calls in the same order. Each thread needs its own instance."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float | None) -> None:
        self.store, self.rank, self.size = store, rank, size
        self.timeout = timeout  # None where a watchdog bounds the wait
        self._round = 0

    def branch(self) -> "Exchange":
        """Make an exchange among the same ranks, whose calls are independent of this one's."""
        self._round += 1
        store = dist.PrefixStore(f"branch{self._round}", self.store)
        return Exchange(store, self.rank, self.size, self.timeout)

    def all_gather(self, value: Any) -> list[Any]:
        return self.broadcast(self.gather(value))

    def gather(self, value: Any) -> list[Any]:
        """Give rank 0 every rank's value. The others get an empty list, and do not wait."""
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        if self.rank:
            self.store.set(keys[self.rank], pickle.dumps(value))  # type: ignore[arg-type]
            return []
        self._wait(keys[1:], 1)
        values = [value, *map(pickle.loads, self.store.multi_get(keys[1:]))]
        for key in keys[1:]:
            self.store.delete_key(key)
        return values

    def broadcast(self, value: Any) -> Any:
        """Give every rank the value of rank 0."""
        self._round += 1
        key = str(self._round)
        if self.rank:
            self._wait([key], 0)
            value = pickle.loads(self.store.get(key))
        else:
            self.store.set(key, pickle.dumps(value))  # type: ignore[arg-type]
        self.gather(None)  # rank 0 may host the store, so it goes on only once all have read
        if not self.rank:
            self.store.delete_key(key)
        return value

    def scatter(self, values: list[Any]) -> Any:
        """Give each rank its own item of rank 0's list."""
        self._round += 1
        if not self.rank:
            for rank in range(1, self.size):
                self.store.set(f"{self._round}/{rank}", pickle.dumps(values[rank]))  # type: ignore[arg-type]
            return values[0]
        self._wait([key := f"{self._round}/{self.rank}"], 0)
        value = pickle.loads(self.store.get(key))
        self.store.delete_key(key)
        return value

    def _wait(self, keys: list[str], first_rank: int) -> None:
        """Poll, because a blocking wait would hold the connection that other threads share."""
        began = time.monotonic()
        while not self.store.check(keys):
            waited = time.monotonic() - began
            # The others wait for rank 0, so it has to give up first, and name who is missing.
            if self.timeout is not None and waited > self.timeout + 2 * bool(self.rank):
                missing = [first_rank + i for i, k in enumerate(keys) if not self.store.check([k])]
                raise UserError(
                    f"Rank(s) {str(missing[:16])[1:-1]} did not arrive within {self.timeout:g} s. "
                    "Look at their logs, or raise comm.init_timeout_seconds."
                )
            time.sleep(min(0.001 + waited / 10, 0.25))
        heartbeat.tick()
