"""Tensor parallelism: applies the model's plan, and refuses a plan that would be wrong.

The plans are beside the model in model/__init__.py, and their styles are in model/styles.py.
"""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import parallelize_module

from torchtitan_like.cluster.collectives import Group, ReduceFromRegion
from torchtitan_like.cluster.shards import local, region
from torchtitan_like.config.schema import Model, Parallelism, Tuning
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe, whole_plan
from torchtitan_like.model.loss import Loss
from torchtitan_like.model.narrow import (
    Sample,
    WithoutRandomness,
    differs,
    first_found,
    narrow_shape,
    random_model,
)
from torchtitan_like.model.styles import Colwise, Edges, Gathered, Rowwise, locate
from torchtitan_like.parallel.halves import HalvedEdges, apply_halves

_OR_TURN_OFF = "(docs/forking.md), or set parallelism.tensor_parallel_degree = 1."


def edges_of(mesh: DeviceMesh, layout: Parallelism) -> Edges:
    token_dim = 0 if layout.fold_batch_sequence else 1
    return Edges(Group.of(mesh), token_dim if layout.sequence_parallel else None)


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh, layout: Parallelism) -> None:
    if mesh.size() == 1:
        return
    inside = outside = edges_of(mesh, layout)  # for the modules inside the blocks, and the others
    if layout.overlap == "halves" and layout.sequence_parallel:
        outside = HalvedEdges(inside.group, inside.token_dim)
    plan = {
        key: style.under(inside if key.startswith("layers.") else outside)
        for key, style in locate(whole_plan(model), model)
    }
    for key in [key for key, style in plan.items() if key != style.path]:
        style = plan.pop(key)  # it names a single parameter, which torch's plans cannot
        parallelize_module(model.get_submodule(style.path), mesh, style)
    parallelize_module(model, mesh, {**plan})


def check_plan(shape: Model, degree: int) -> None:
    """Refuse a weight that the plan does not name, or that it splits in a way that cannot work."""
    description = describe(shape)
    covered: set[str] = set()
    for key, style in locate(whole_plan(description.model), description.model):
        if isinstance(style, Colwise | Rowwise | Gathered) and not style.in_region:
            raise UserError(
                f"The PLAN makes {key} {type(style).__name__}, but no module around it is a "
                f"Region, so nothing would sum the ranks' results. Add that {_OR_TURN_OFF}"
            )
        covered.update(f"{style.path}.{name}".removeprefix(".") for name in style.parameters)
    for weight in description.parameters:
        if weight.name not in covered:
            raise UserError(
                f"Tensor parallelism has no plan for {weight.name}. Give it a style in the PLAN "
                f"of its block or of the model {_OR_TURN_OFF}"
            )
        if weight.in_region and weight.split_dim is not None:
            size = weight.shape[weight.split_dim]
            if size % degree:
                raise UserError(
                    f"The PLAN splits {size} features of {weight.name}, which do not divide by "
                    f"parallelism.tensor_parallel_degree ({degree}). Choose a degree that does."
                )


def check_split_model(
    shape: Model, tuning: Tuning, mesh: DeviceMesh, layout: Parallelism, device: torch.device
) -> None:
    """Split a narrow copy over the real ranks, and compare it with the same copy whole.

    On local tensors, code that reads across a split dim runs without an error, on a part of it.
    """
    whole = random_model(
        narrow_shape(shape, mesh.size()), device, each_kind_once=True, tuning=tuning
    )
    whole.loss = _LinearLoss(whole.shape)
    split = deepcopy(whole)
    apply_tensor_parallel(split, mesh, layout)
    if is_halved := layout.overlap == "halves":
        apply_halves(split)
    edges = edges_of(mesh, layout)
    split.loss.summed_over = edges.group  # type: ignore[assignment]
    inputs = Sample.random(whole, 2, 4 * mesh.size()).as_inputs(layout.fold_batch_sequence)
    expected, found = _Trace(whole), _Trace(split)
    with WithoutRandomness():
        whole_loss = whole(*inputs)
        whole_loss.backward()
        try:
            split_loss = split(*inputs)
            split_loss.backward()
        except RuntimeError as error:
            raise UserError(
                f"{found.running[-1]} fails under tensor parallelism: {error}. A rank has only "
                f"some heads or tokens, so take sizes from the tensors, check the PLAN "
                f"{_OR_TURN_OFF}"
            ) from None

    findings = []
    # A halved block's layers each have two results, so only the gradients and the loss compare.
    results = [] if is_halved else zip(found.results, expected.results, strict=True)
    for (path, result), (_, target) in results:
        if edges.token_dim is not None and result.shape != target.shape:
            target = target.chunk(edges.group.size, edges.token_dim)[edges.group.rank]
        findings.append((f"the result of {path}", differs(result, target)))
    for (name, ours), theirs in zip(split.named_parameters(), whole.parameters(), strict=True):
        if ours.grad is None or theirs.grad is None or ".experts." in name:
            continue  # FSDP is what sums an expert's gradient over these ranks
        own = theirs.grad[tuple(slice(each.start, each.stop) for each in region(ours))]
        # The floor is for a gradient that is only rounding, such as that of the keys' bias.
        findings.append((f"the gradient of {name}", differs(local(ours.grad), own, floor=1e-4)))
    if wrong := first_found(findings):
        raise UserError(
            f"Tensor parallelism would change {wrong}. Inside a Region a rank has only some "
            "heads or features, so code that reads across them belongs in a Gathered module. "
            f"Outside, it may have only some tokens. Change the code or the PLAN {_OR_TURN_OFF}"
        )
    if differs(split_loss, whole_loss, floor=1e-3):  # the floor is for a loss whose terms cancel
        raise UserError(
            "Tensor parallelism would change the loss that the model's own forward returns. Under "
            "sequence parallelism a rank has only some tokens there, so a term that the forward "
            "adds to the loss misses the others. Set parallelism.sequence_parallel = false "
            f"{_OR_TURN_OFF}"
        )


class _LinearLoss(Loss):
    """A loss that is a sum over the vocabulary, so that each rank can take its part alone."""

    summed_over: Group | None = None  # the ranks that split the vocabulary

    def forward(
        self, hidden: Tensor, weight: Tensor, labels: Tensor | None, bias: Tensor | None = None
    ) -> Tensor:
        assert labels is not None
        logits = super().forward(hidden, weight, None, bias)
        loss = (logits.sin() * labels.cos()[..., None]).mean(dim=tuple(range(labels.dim()))).sum()
        return loss if self.summed_over is None else ReduceFromRegion.apply(loss, self.summed_over)


class _Trace:
    """Follows a forward through the blocks' layers and the modules outside the blocks."""

    def __init__(self, model: Llama) -> None:
        self.running = ["The model's own forward"]
        self.results: list[tuple[str, Tensor]] = []
        for path, module in model.named_modules():
            depth = 2 if path.startswith("layers.") else 0
            if path and path.count(".") <= depth:
                module.register_forward_pre_hook(partial(self._start, path))
                module.register_forward_hook(self._end)

    def _start(self, path: str, _module: nn.Module, _inputs: tuple) -> None:
        self.running.append(path)

    def _end(self, _module: nn.Module, _inputs: tuple, result: Any) -> None:
        path, result = self.running.pop(), result[0] if isinstance(result, tuple) else result
        if isinstance(result, Tensor) and result.dim() > 1:
            self.results.append((path, result.detach()))
