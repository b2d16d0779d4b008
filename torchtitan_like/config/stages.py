"""Which modules each pipeline stage holds, and which rank runs it."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from torchtitan_like.config.schema import Model, Parallelism
from torchtitan_like.config.weights import OUTPUT, active_matmul_parameters
from torchtitan_like.errors import UserError

ONE_STAGE_SCHEDULES = ("GPipe", "1F1B")


@dataclass(frozen=True)
class Stage:
    index: int
    rank: int  # along the pipeline axis
    layers: range
    first: bool  # holds the embedding
    last: bool  # holds the final norm and the output layer


def plan_stages(model: Model, layout: Parallelism, seq_len: int) -> list[Stage]:
    """List the stages in order. Without a pipeline, one stage holds everything."""
    degree, schedule = layout.pipeline_parallel_degree, layout.pipeline_parallel_schedule
    if degree == 1:
        return [Stage(0, 0, range(model.n_layers), first=True, last=True)]
    if layout.module_fqns_per_model_part:
        key, cuts = "module_fqns_per_model_part", _listed_cuts(model, layout)
    elif layout.pipeline_parallel_split_points:
        key = "pipeline_parallel_split_points"
        cuts = _cuts_at(layout.pipeline_parallel_split_points, model, key)
    else:
        key, cuts = "pipeline_parallel_layers_per_stage", _balanced_cuts(model, layout, seq_len)

    count = len(cuts) + 1
    if schedule in ONE_STAGE_SCHEDULES:
        fits, needed = count == degree, f"{degree}"
    elif schedule == "ZBVZeroBubble":
        fits, needed = count == 2 * degree, f"{2 * degree}"
    else:
        fits, needed = count % degree == 0 and count > degree, f"{2 * degree}, {3 * degree}, ..."
    if not fits:
        raise UserError(
            f"parallelism.{key} gives {count} stages, but {schedule} with "
            f"parallelism.pipeline_parallel_degree = {degree} needs {needed}. Change one of them."
        )

    def rank(index: int) -> int:
        return min(index, count - 1 - index) if schedule == "ZBVZeroBubble" else index % degree

    return [
        Stage(index, rank(index), range(start, end), index == 0, index == count - 1)
        for index, (start, end) in enumerate(pairwise([0, *cuts, model.n_layers]))
    ]


def _cuts_at(points: tuple[str, ...], model: Model, key: str) -> tuple[int, ...]:
    known = {f"layers.{i}": i for i in range(model.n_layers)} | {"norm": model.n_layers}
    cuts = [known.get(point, -1) for point in points]
    if -1 in cuts or cuts != sorted(set(cuts)):
        raise UserError(
            f"parallelism.{key} starts stages at {', '.join(points)}. Start them in rising order, "
            f"at layers.0 to layers.{model.n_layers - 1} or at norm."
        )
    return tuple(cuts)


def _listed_cuts(model: Model, layout: Parallelism) -> tuple[int, ...]:
    parts = layout.module_fqns_per_model_part
    whole = ["tok_embeddings", *(f"layers.{i}" for i in range(model.n_layers)), "norm", "output"]
    if [name for part in parts for name in part] != whole or not all(parts):
        raise UserError(
            "parallelism.module_fqns_per_model_part must list tok_embeddings, layers.0 to "
            f"layers.{model.n_layers - 1}, norm and output, each once and in that order, "
            "with no empty stage."
        )
    return _cuts_at(tuple(part[0] for part in parts[1:]), model, "module_fqns_per_model_part")


def _balanced_cuts(model: Model, layout: Parallelism, seq_len: int) -> tuple[int, ...]:
    degree, schedule = layout.pipeline_parallel_degree, layout.pipeline_parallel_schedule
    first = layout.pipeline_parallel_first_stage_less_layers
    last = layout.pipeline_parallel_last_stage_less_layers
    count = degree if schedule in ONE_STAGE_SCHEDULES else 2 * degree
    if layout.pipeline_parallel_layers_per_stage:
        # torchtitan's count, in which the two ends weigh one layer each unless set.
        ends = sum(1 if weight is None else weight for weight in (first, last))
        count = math.ceil((model.n_layers + ends) / layout.pipeline_parallel_layers_per_stage)
    if count > model.n_layers + 2:
        raise UserError(
            f"model.n_layers ({model.n_layers}) is too few for the {count} stages of {schedule} "
            f"with parallelism.pipeline_parallel_degree = {degree}. Use fewer stages."
        )

    # Costs are multiply-adds for a token, in units of one block. The embedding is only a lookup.
    block = active_matmul_parameters(model) / model.n_layers + model.q_dim * seq_len
    output = OUTPUT.size(model) / block if last is None else last
    return _balance_layers(model.n_layers, count, first or 0, output)


@lru_cache  # the planner asks for the same few, thousands of times
def _balance_layers(n_layers: int, count: int, embedding: float, output: float) -> tuple[int, ...]:
    """Cut the layers into `count` stages so that the costliest stage is as cheap as possible."""
    extra = [0.0] * count
    extra[0] += embedding
    extra[-1] += output
    layers = [int(0 < index < count - 1) for index in range(count)]  # no stage may be empty
    for _ in range(n_layers - sum(layers)):
        # Among equals the later stage gets the layer: it keeps fewer microbatches in flight.
        layers[min(range(count), key=lambda i: (layers[i] + extra[i], -i))] += 1
    return tuple(accumulate(layers))[:-1]
