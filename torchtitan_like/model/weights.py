"""A weight's kind and initial values, which the model states beside the weight's module."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor, nn

from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError

# The kind chooses the update rule and the weight decay, and whether the weight counts in the FLOPs.
# `state` is a buffer: each rank holds it whole in fp32, from zero, and a checkpoint saves it.
# A `scale` belongs to a frozen matrix that is held in FP8, and is made whenever that is loaded.
Kind = Literal[
    "matrix", "expert", "router", "embedding", "output", "norm", "bias", "other", "state", "scale"
]
MUON_KINDS = ("matrix", "expert")


class Normal(NamedTuple):
    """Initial values that do not depend on model.init. A `std` of 0 gives a constant."""

    mean: float
    std: float = 0.0


# model.init decides what the three names mean. A `residual` matrix adds to the residual stream,
# whose variance should not grow with depth. torchtitan shrinks the `depth_scaled` ones as well.
Init = Literal["normal", "residual", "depth_scaled"] | Normal
ZEROS, ONES = Normal(0.0), Normal(1.0)

_Declared = TypeVar("_Declared", nn.Module, Tensor)


def declare(target: _Declared, *, kind: Kind | None = None, init: Init | None = None) -> _Declared:
    """State the kind or the initial values of a parameter, a buffer, or a module's `weight`.

    The weights of torch's linear, convolution, embedding and norm layers have defaults. The values
    that a constructor gives are never used, since no rank may hold the whole model.
    """
    tensor = target if isinstance(target, Tensor) else target.weight
    given = {"kind": kind, "init": init}
    vars(tensor).update({f"declared_{key}": x for key, x in given.items() if x is not None})
    return target


@dataclass(frozen=True)
class WeightSpec:
    """A parameter or a buffer of the whole model. `description.py` collects them."""

    name: str
    shape: tuple[int, ...]
    kind: Kind
    init: Init
    trainable: bool
    split_dim: int | None  # the dim that tensor parallelism splits
    in_region: bool  # whether it lies inside a tensor-parallel region
    in_fp8: bool  # whether it is frozen and held in FP8

    def local_shape(self, tp: int) -> tuple[int, ...]:
        """Return the shape of the largest shard on `tp` tensor-parallel ranks."""
        sizes = enumerate(self.shape)
        return tuple(-(-size // tp) if dim == self.split_dim else size for dim, size in sizes)

    def size(self, tp: int = 1) -> int:
        return math.prod(self.local_shape(tp))


def kind_and_init(name: str, tensor: Tensor, module: nn.Module) -> tuple[Kind, Init]:
    """Read what is declared of one of `module`'s own tensors, and fill in the defaults."""
    if not isinstance(tensor, nn.Parameter):
        if getattr(tensor, "declared_kind", None) != "state":
            raise UserError(
                f"The model has a buffer, {name}, that would be neither initialized nor saved. "
                "Compute it in `forward`, as RoPE's tables are, or wrap it in "
                'declare(..., kind="state") to start it at zero and save it.'
            )
        return "state", ZEROS
    if tensor.dim() == 0:
        raise UserError(f"{name} is a scalar, which FSDP cannot shard. Give it the shape (1,).")
    default_kind, default_init = _defaults(name, tensor, module)
    kind = getattr(tensor, "declared_kind", default_kind)
    init = getattr(tensor, "declared_init", default_init)
    if init is None:
        raise UserError(
            f"{name} has no initial values, since those from its constructor are not used. Wrap it "
            "in declare(..., init=Normal(mean, std)), from model/weights.py."
        )
    return kind, init


def _defaults(name: str, tensor: Tensor, module: nn.Module) -> tuple[Kind, Init | None]:
    attribute = name.rpartition(".")[2]
    is_norm = isinstance(module, nn.RMSNorm | nn.LayerNorm | nn.GroupNorm)
    if attribute == "bias" and (is_norm or isinstance(module, nn.Linear | nn.Conv1d)):
        return "bias", ZEROS
    if attribute == "weight":
        if is_norm:
            return "norm", ONES
        if isinstance(module, nn.Embedding):
            return "embedding", "normal"
        if isinstance(module, nn.Linear):
            return "matrix", "normal"
        if isinstance(module, nn.Conv1d):
            return "other", Normal(0.0, math.prod(tensor.shape[1:]) ** -0.5)
    return "other", None


def initial_distribution(shape: Model, weight: WeightSpec) -> Normal:
    if isinstance(weight.init, Normal):
        return weight.init
    is_residual = weight.init == "residual"
    if shape.init == "gpt2":
        return Normal(0.0, 0.02 / math.sqrt(2 * shape.n_layers if is_residual else 1))
    if weight.kind in ("embedding", "output"):
        makes_logits = weight.kind == "output" or shape.tie_embeddings
        return Normal(0.0, shape.dim**-0.5 if makes_logits else 1.0)
    if shape.init == "identity":
        return Normal(0.0, 0.0 if is_residual else shape.dim**-0.5)
    if weight.init == "normal":
        return Normal(0.0, 0.02)
    top, *rest = weight.name.split(".")
    depth = int(rest[0]) + 1 if top == "layers" else shape.n_layers
    return Normal(0.0, 0.02 / math.sqrt(2 * depth))
