"""Which update rule each weight gets. Weights with equal rules form a parameter group."""

from collections.abc import Callable
from dataclasses import dataclass

from torchtitan_like.config.schema import Optimizer
from torchtitan_like.config.weights import kind_and_init
from torchtitan_like.optim import adamw


@dataclass(frozen=True)
class Rule:
    """An update, with its state, rate and decay.

    `make_update` takes the arguments of `adamw.make_update`, and returns one step's update. An
    elementwise update is called as `update(grad, master, *state, *copies)` on flat pieces of a
    rank's shard. Any other is called as `update(weight, grad, master, *state)` on the whole shard,
    by all ranks in the same order, so it may run collectives.
    """

    name: str = "AdamW"  # saved with the state
    make_update: Callable[..., Callable] = adamw.make_update
    state: tuple[str, ...] = adamw.STATE  # fp32 tensors shaped like the weight, starting at zero
    elementwise: bool = True
    lr_scale: float = 1.0  # multiplies the schedule's rate
    decay_scale: float = 1.0  # multiplies optimizer.weight_decay


def rule_for(name: str, settings: Optimizer) -> Rule:
    kind, _ = kind_and_init(name)
    return Rule(settings.name, decay_scale=float(kind not in settings.weight_decay_exempt))
