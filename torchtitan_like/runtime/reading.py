"""Brings a step's numbers to the host, with one all-reduce and one wait for the device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from torchtitan_like.cluster.world import World


class Reading:
    """Starts to read `values`, and the sums of all ranks' `terms`.

    The host can queue more work before it calls `wait`, which does not wait for that work.
    """

    def __init__(
        self, values: Mapping[str, Tensor], terms: Mapping[str, Tensor | float], world: World
    ) -> None:
        on_host = {name: float(x) for name, x in terms.items() if not isinstance(x, Tensor)}
        on_device = {name: x for name, x in terms.items() if isinstance(x, Tensor)}
        sent = torch.tensor([*on_host.values()], dtype=torch.float64)
        sent = sent.to(world.device, non_blocking=True)
        sums = world.sum(torch.cat([sent, torch.stack([*on_device.values()])]))
        self._value_names, self._sum_names = [*values], [*on_host, *on_device]
        self._numbers = torch.cat([torch.stack([*values.values()]), sums])
        self._copy = self._numbers.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream().record_event() if sums.is_cuda else None

    def on_device(self, name: str) -> Tensor:
        """Return a value or a sum as the device has it, without waiting."""
        return self._numbers[[*self._value_names, *self._sum_names].index(name)]

    def wait(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the values and the sums."""
        if self._copied:
            self._copied.synchronize()
        numbers = iter(self._copy.tolist())
        values = {name: next(numbers) for name in self._value_names}
        return values, {name: next(numbers) for name in self._sum_names}
