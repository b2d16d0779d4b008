"""Which update rule each weight gets. Weights with equal rules form a parameter group."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torchtitan_like.config.schema import Config, Optimizer
from torchtitan_like.model.weights import MUON_KINDS, WeightSpec
from torchtitan_like.optim import adamw, muon


@dataclass(frozen=True)
class Rule:
    """An update, with its state, rate and decay.

    `make_update` takes the arguments of `adamw.make_update`, and returns one step's update. That is
    called as `update(grad, master, *state, *copies)` on flat pieces of a rank's shard.

    A rule that needs whole matrices first overwrites the gradient twice: through `make_momentum`'s
    `update(grad, *state)`, and then `precondition`. Its last update does not get the state.
    """

    name: str = "AdamW"  # saved with the state
    make_update: Callable[..., Callable] = adamw.make_update
    state: tuple[str, ...] = adamw.STATE  # fp32 tensors shaped like the weight, starting at zero
    lr_scale: float = 1.0  # multiplies the schedule's rate
    decay_scale: float = 1.0  # multiplies optimizer.weight_decay
    make_momentum: Callable[..., Callable] | None = None
    precondition: Callable | None = None  # maps whole matrices, [count, rows, columns]
    # The run's count of updates when the state was zero, which is later than 0 after a change of
    # optimizer. Bias correction counts from there.
    state_since: int = 0


MUON = Rule(
    "Muon",
    muon.make_update,
    muon.STATE,
    make_momentum=muon.make_momentum,
    precondition=muon.orthogonalise,
)
FROZEN = Rule("frozen", state=())  # the optimizer never calls its update


def rule_for(weight: WeightSpec, settings: Optimizer) -> Rule:
    if not weight.trainable and weight.kind != "state":
        return FROZEN
    kind = weight.kind
    if settings.name == "Muon" and kind in MUON_KINDS:
        by_gram = settings.newton_schulz == "gram"
        return replace(MUON, precondition=muon.orthogonalise_by_gram) if by_gram else MUON
    adam = "Adam" if settings.name == "Adam" else "AdamW"
    scale = {
        "embedding": settings.embedding_lr_scale,
        "output": settings.output_lr_scale,
        "norm": settings.norm_lr_scale,
    }.get(kind, 1.0)
    # AdamW multiplies its decay by the rate, so a scaled rate would scale the decay too.
    decay = 1 / scale if adam == "AdamW" else 1.0
    is_exempt = kind in settings.weight_decay_exempt
    return Rule(adam, lr_scale=scale, decay_scale=0.0 if is_exempt else decay)


def at_width(rule: Rule, weight: WeightSpec, config: Config) -> Rule:
    """Carry the rate and the decay from optimizer.base_dim to the model's width.

    A step should change a layer's outputs by as much at any width (muP, arXiv:2203.03466), so the
    rate of a weight that sums over the width falls as 1 / width. So does the share of each weight
    that decays in a step (arXiv:2512.05620). Theory gives Muon only the width's root, but with that
    the best rate drifts: see docs/recipes.md.
    """
    if config.optimizer.base_dim is None or rule == FROZEN:
        return rule
    growth, rate = config.model.dim / config.optimizer.base_dim, 1.0
    is_tied = weight.kind == "embedding" and config.model.tie_embeddings
    if weight.kind in (*MUON_KINDS, "router", "output") or is_tied:
        rate = 1 / growth
    # Adam adds its decay to the gradient, so that is no share of the weight, and stays as it is.
    decay = 1.0 if rule.name == "Adam" else 1 / (growth * rate)
    return replace(rule, lr_scale=rule.lr_scale * rate, decay_scale=rule.decay_scale * decay)
