"""Replays a step from CUDA graphs, so that the host does not launch each of its kernels.

One graph has the forward and backward passes, and another the update. Between them the gradient
norm is found as it always is, which clips or skips the update. A graph knows only addresses: each
step's inputs are copied into the tensors that were captured, and the gradients stay where the
capture left them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.optim.rule import Rule
from torchtitan_like.optim.weights import sharded_grad
from torchtitan_like.parallel.balance import Balance
from torchtitan_like.parallel.stages import Stage
from torchtitan_like.runtime.rehearsal import rehearsal
from torchtitan_like.runtime.step import Inputs, Step


def uses_cuda_graphs(config: Config, device: torch.device) -> bool:
    if not config.compile.cuda_graphs or device.type != "cuda":
        return False
    if config.compile.cuda_graphs != "auto" or not config.model.n_experts:
        return True
    # Except in BF16 on Hopper and Blackwell, torch's grouped matmul has the host read the groups'
    # sizes, which a graph cannot capture.
    is_bf16 = compute_dtype(config.training, device) == torch.bfloat16
    return is_bf16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


class GraphedStep(Step):
    """Its first step compiles the kernels, its second is a rehearsal, and its third captures."""

    def __init__(
        self, parts: dict[Stage, Llama], config: Config, world: World, balance: Balance | None
    ) -> None:
        super().__init__(parts, config, world, balance)
        self._stream = torch.cuda.Stream()  # the default one cannot be captured
        self._max_documents = -1  # which sizes the mask, and so is fixed in a graph
        self._has_updated = False
        self._is_optional = config.compile.cuda_graphs == "auto"
        self._is_capturable: bool | None = None  # until the rehearsal
        self.close()

    def close(self) -> None:
        """Drop the graphs. NCCL cannot shut a group down while one has its collectives."""
        self._passes: torch.cuda.CUDAGraph | None = None
        self._updates: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._scalars: list[Tensor] = []
        self._loss: Any = None
        self._grads: list[tuple[nn.Parameter, Tensor | None]] = []

    def _calibration_pass(self, inputs: Inputs, normaliser: Tensor) -> None:
        self._run_uncaptured([inputs], normaliser)  # it has one microbatch, unlike a real step
        for part in self.parts.values():
            part.zero_grad()

    def _run(self, inputs: list[Inputs], normaliser: Tensor) -> Tensor:
        has_grown = self._grow_mask(max(each.max_documents for each in inputs))
        inputs = [each._replace(max_documents=self._max_documents) for each in inputs]
        if has_grown or self._is_capturable is False:
            return self._run_uncaptured(inputs, normaliser)
        if self._is_capturable is None:
            return self._rehearse(inputs, normaliser)

        given = (x for each in inputs for x in each if isinstance(x, Tensor) and x.numel())
        tensors = [*given, normaliser]
        if self._passes is None:
            self._inputs = tensors
            self._passes = self._capture(partial(self._record, inputs, normaliser), "the passes")
        else:
            torch._foreach_copy_(self._inputs, tensors)
        self._passes.replay()
        for parameter, grad in self._grads:
            parameter.grad = grad
        return self._loss

    def _rehearse(self, inputs: list[Inputs], normaliser: Tensor) -> Tensor:
        """Run a real step without a graph, and find out whether a graph could replay it."""
        # The rehearsal also sees other threads wait for the GPU, which is harmless. So where the
        # user requires graphs, it ignores all waits, and the capture fails on any real one.
        with rehearsal(self.parts.values(), finds_waits=self._is_optional) as findings:
            loss = self._run_uncaptured(inputs, normaliser)
        cause = next((each[0] for each in self.world.gather(findings) if each), None)
        if cause and not self._is_optional:
            raise UserError(
                f"compile.cuda_graphs cannot capture the passes, since the host {cause} in each "
                'step. Set compile.cuda_graphs = "auto" or false.'
            )
        if cause:
            log.info(f"going on without CUDA graphs, since the host {cause} in each step")
        self._is_capturable = cause is None
        return loss

    def _run_uncaptured(self, inputs: list[Inputs], normaliser: Tensor) -> Tensor:
        self.close()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            loss = super()._run(inputs, normaliser)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss

    def _record(self, inputs: list[Inputs], normaliser: Tensor) -> None:
        """Run the passes, and note the tensors in which each replay will leave its results."""
        self._loss = super()._run(inputs, normaliser)
        (model,) = self.parts.values()
        self._grads = [(parameter, sharded_grad(parameter)) for parameter in model.parameters()]

    def _grow_mask(self, documents: int) -> bool:
        """Make the mask's size hold that many documents, and tell whether the size is new."""
        grows = documents > self._max_documents
        if documents and self.world.exchange:  # ranks have to capture their collectives together
            grows = bool(self.world.sum(torch.tensor(int(grows), device=self.world.device)))
        if grows:
            with_room = documents * 3 // 2 + 8 if documents else 0
            self._max_documents = max(self._max_documents, with_room)
        return grows

    def _launch_update(self, apply: Callable, *updates: dict[Rule, Callable]) -> None:
        # A compiled update reads its rate from a tensor. A graph would freeze any other's.
        scalars: list = [getattr(x, "scalars", None) for each in updates for x in each.values()]
        if not (self._passes and self._has_updated and all(map(torch.is_tensor, scalars))):
            self._has_updated = True
            return apply(*updates)
        if self._updates is None:
            self._scalars = scalars
            self._updates = self._capture(partial(apply, *updates), "the update")
        else:
            torch._foreach_copy_(self._scalars, scalars)
        self._updates.replay()

    def _capture(self, work: Callable[[], None], what: str) -> torch.cuda.CUDAGraph:
        graph, pool = torch.cuda.CUDAGraph(), self._passes.pool() if self._passes else None
        try:
            with (
                # torch does not restore the current stream after a capture that fails.
                torch.cuda.stream(torch.cuda.current_stream()),
                # Other threads, such as NCCL's and a checkpoint's, may use the GPU meanwhile.
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                work()
        except RuntimeError as error:
            if "captur" not in (cause := str(error.__context__ or error)).lower():
                raise
            raise UserError(
                f"compile.cuda_graphs cannot capture {what}: {cause.splitlines()[0]} A graph "
                "cannot wait for the GPU, as `.item()` does. Set compile.cuda_graphs = false."
            ) from None
        log.info(f"captured {what} in a CUDA graph")
        return graph
