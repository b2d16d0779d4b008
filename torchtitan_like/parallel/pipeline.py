"""Pipeline parallelism: cutting the model into stages, and running torch's schedules over them.

A stage is a `Llama` without the modules that other stages hold, so its weights keep their names.
`stages.py` decides where the cuts are. A rank runs one stage, or several under an interleaved or
V-shaped schedule. Only the residual stream travels between stages. Every rank has the batch, so
each stage makes its own context from the positions.

Training uses torch's schedules (`make_schedule`). They cut a local batch into microbatches, order
each rank's forwards and backwards, and do the sends. Three things are left to us:

- The last stage returns the summed loss, and not logits, so the schedule's loss only normalises it.
- A tied embedding has a copy on the first stage and one on the last. `sum_tied_gradients` gives
  both the same gradient, so that they stay equal.
- A schedule is bound to the shapes that it trains on, and validation has others. So validation
  follows `forward_ticks`, a small schedule of forwards only.

A zero-bubble schedule (arXiv:2401.10241) splits a backward in two: first the input's gradient, for
which the stage before is waiting, and later the weights', in time that would otherwise be lost.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from traceback import walk_tb
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class

from torchtitan_like.cluster.shards import local
from torchtitan_like.cluster.world import World
from torchtitan_like.config.pipeline_rules import ONE_STAGE_SCHEDULES
from torchtitan_like.config.schema import Model
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.model.description import end_modules
from torchtitan_like.model.narrow import (
    Sample,
    WithoutRandomness,
    differs,
    narrow_shape,
    random_model,
)
from torchtitan_like.model.styles import stored
from torchtitan_like.parallel.stages import Stage


def cut_to_stage(model: Llama, stage: Stage) -> Llama:
    """Drop what other stages hold. A tied embedding stays on the last stage as well."""
    held = end_modules(model, stage.first, stage.last) | {"layers"}
    for name, module in list(model.named_children()):
        if name not in held and module.state_dict():
            delattr(model, name)
    for name in list(model.layers):
        if int(name) not in stage.layers:
            del model.layers[name]
    model.first, model.last = stage.first, stage.last
    return model


def check_stages(shape: Model, plan: list[Stage], fold: bool, device: torch.device) -> None:
    """Refuse a model whose stages, run one after another, do not compute what it does whole."""
    or_turn_off = "(docs/forking.md), or set parallelism.pipeline_parallel_degree = 1."
    whole = random_model(narrow_shape(shape), device)
    for name in whole.state_dict():
        if "." not in name:
            raise UserError(
                f"A pipeline cannot tell which stage holds {name}. Put it in a module that is made "
                f"before `layers` for the first stage, or after it for the last {or_turn_off}"
            )
    x, *rest = Sample.random(whole, 2, 8).as_inputs(fold)
    # Each stage is cut from a copy that shares the whole model's blocks, to save memory.
    shared = {id(block): block for block in whole.layers.values()}
    with WithoutRandomness():
        expected = whole(x, *rest)
        for stage in plan:
            part = cut_to_stage(deepcopy(whole, dict(shared)), stage)
            try:
                x = part(x, *rest)
            except (AttributeError, NameError) as error:
                raise UserError(
                    f"Pipeline stage {stage.index} needs something that another stage holds: "
                    f"{error}. The first stage has the modules that are made before `layers`, and "
                    f"the last those after it. Move the module {or_turn_off}"
                ) from None
            except (RuntimeError, IndexError, TypeError, ValueError) as error:
                raise UserError(
                    f"On pipeline stage {stage.index}, {_failed_module(part, error)} fails: "
                    f"{error}. A later stage gets the residual stream in place of the token ids, "
                    f"so use the ids only before the first layer {or_turn_off}"
                ) from None
    if differs(x, expected, tolerance=1e-5):
        raise UserError(
            "A pipeline would change the model's loss. Only the residual stream passes from one "
            f"stage to the next, so the forward must carry nothing else across layers {or_turn_off}"
        )


def _failed_module(model: Llama, error: Exception) -> str:
    """Name the innermost module that was running when `error` was raised."""
    paths = {id(module): path for path, module in model.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in walk_tb(error.__traceback__))
    running = [paths[owner] for owner in owners if owner in paths]
    return running[-1] or "the model's own forward"


class _Runner(PipelineStage):
    """torch's stage, with workarounds for bugs of torch 2.11 to 2.14."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._graphs: dict[int, GradientEdge] = {}

    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        # In a V shape, 2.11's warm-up sends to the sender. gloo cannot, and needs no warming.
        return [] if self.device.type == "cpu" else super()._get_init_p2p_neighbors_ops()  # type: ignore[misc]

    def _warmup_backward_result(self, received_result: Tensor | None = None) -> Tensor:
        # From 2.13 on, stages vote on whether to trust our shapes. A fake group's votes are zeros.
        vote = super()._warmup_backward_result(received_result)  # type: ignore[misc]
        return torch.ones_like(vote) if dist.get_backend(self.group) == "fake" else vote

    def backward_one_chunk(  # type: ignore[override]
        self, chunk: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if not full_backward and not self.dw_builder and hasattr(self, "fwd_cache"):
            outputs, inputs = self.fwd_cache[chunk]
            # The first of a zero-bubble schedule's two backwards takes every input for a tensor.
            self.fwd_cache[chunk] = outputs, [x for x in inputs if isinstance(x, Tensor)]
            # Until the second, nothing in 2.11 keeps the nodes of autograd.Functions alive, and the
            # second starts from those.
            self._graphs[chunk] = get_gradient_edge(outputs[0])
        super().backward_one_chunk(chunk, loss, full_backward, last_backward)

    def backward_weight_one_chunk(self, chunk: int, last_backward: bool = False) -> None:  # type: ignore[override]
        super().backward_weight_one_chunk(chunk, last_backward)
        self._graphs.pop(chunk, None)
        # This backward stores each gradient with whatever strides it has, and the fused AdamW would
        # then silently read other elements. autograd's own accumulation makes them contiguous.
        for weight in self.submod.parameters():
            if weight.grad is not None and not local(weight.grad).is_contiguous():
                weight.grad = weight.grad.clone(memory_format=torch.contiguous_format)


def make_schedule(
    name: str,
    parts: dict[Stage, Llama],
    stage_count: int,
    world: World,
    microbatches: int,
    tokens: Tensor,
    hidden: Tensor,
    loss_fn: Callable[[Tensor, Tensor], Tensor],
    whole_backward: bool,
) -> Any:
    """Build the schedule. `tokens` and `hidden` are shaped like a microbatch's ids and stream.

    With `whole_backward`, a zero-bubble schedule's backward for the inputs does the weights' too.
    A compiled block is one node to autograd, and would otherwise do all of its work both times.
    """
    stages = []
    hidden = hidden.requires_grad_()
    for stage, part in parts.items():
        # Given the shapes, torch does not run the model on made-up inputs to find them.
        runner = _Runner(
            part,
            stage.index,
            stage_count,
            world.device,
            input_args=tokens if stage.first else hidden,
            output_args=torch.empty((), requires_grad=True) if stage.last else hidden,
            group=world.pp.get_group(),
            dw_builder=_no_weight_backward if whole_backward else None,
        )
        stages.append(runner)
    return get_schedule_class(name)(
        stages[0] if name in ONE_STAGE_SCHEDULES else stages,
        n_microbatches=microbatches,
        loss_fn=loss_fn,
        scale_grads=False,  # the loss has its one normaliser already
    )


def _no_weight_backward() -> Callable[[], None]:
    """Make the second half of a backward, for a stage whose first half has done everything."""
    return lambda: None


def sum_tied_gradients(parts: dict[Stage, Llama], plan: list[Stage], world: World) -> None:
    """Give each copy of a tied embedding the gradient from both of its uses."""
    ends = [part for part in parts.values() if part.first or part.last]
    if not ends or not ends[0].shape.tie_embeddings:
        return
    copies: list[Any] = [stored(part, "tok_embeddings.weight") for part in ends]
    if not copies[0].requires_grad:
        return
    ours, *others = (local(copy.grad) for copy in copies)
    if others:  # a V shape ends on the rank where it starts
        others[0].copy_(ours.add_(others[0]))
    elif ours.numel():
        peer = plan[-1 if ends[0].first else 0].rank
        theirs = torch.empty_like(ours, device=world.device)
        sent = ours.to(world.device)
        transfer_all(world, [(dist.isend, sent, peer), (dist.irecv, theirs, peer)])
        ours.add_(theirs.to(ours.device))


def transfer_all(world: World, transfers: list[tuple[Callable, Tensor, int]]) -> None:
    """Run (isend or irecv, tensor, peer) as one batch, in which they cannot block each other."""
    group = world.pp.get_group()
    ops = [dist.P2POp(op, tensor, group=group, group_peer=peer) for op, tensor, peer in transfers]
    for work in dist.batch_isend_irecv(ops) if ops else ():
        work.wait()


def forward_ticks(
    plan: list[Stage], admit: Callable[[int], bool]
) -> Iterator[list[tuple[Stage, int]]]:
    """Schedule forward passes: yield the (stage, batch) that each rank runs, tick by tick.

    In a tick, each rank runs one stage on the oldest batch that is waiting for it. If none waits
    for the first rank, `admit(number)` is asked whether there is a further batch. Every rank works
    out the same ticks, and so knows when to send and when to receive.
    """
    next_stage: dict[int, int] = {}  # of each batch in flight, the oldest first
    admitted = 0
    while True:
        tasks: dict[int, tuple[Stage, int]] = {}
        for number, index in next_stage.items():
            tasks.setdefault(plan[index].rank, (plan[index], number))
        if plan[0].rank not in tasks and admit(admitted):
            tasks[plan[0].rank], admitted = (plan[0], admitted), admitted + 1
        if not tasks:
            return
        yield list(tasks.values())
        for stage, number in tasks.values():
            next_stage[number] = stage.index + 1
            if stage.last:
                del next_stage[number]
