"""Replays a step from CUDA graphs, so that the host does not launch each of its kernels.

One graph has the forward and backward passes, and another the update. Between them the loop reads
the loss and the gradient norm as it always does, and so can clip, or skip the update. A graph knows
only addresses: each step's inputs are copied into the tensors that were captured, and the gradients
stay where the capture left them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.stages import Stage
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.optim import Optimizer
from torchtitan_like.optim.rule import Rule
from torchtitan_like.runtime.step import Inputs, Step


def uses_cuda_graphs(config: Config, device: torch.device) -> bool:
    if not config.compile.cuda_graphs or device.type != "cuda":
        return False
    if config.compile.cuda_graphs != "auto" or not config.model.n_experts:
        return True
    # Otherwise torch's grouped matmul is a loop, for which the host reads the groups' sizes.
    is_bf16 = compute_dtype(config.training, device) == torch.bfloat16
    return is_bf16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


class GraphedStep(Step):
    """Runs one step as usual, which compiles and tunes its kernels, and captures the next."""

    def __init__(self, parts: dict[Stage, Llama], config: Config, world: World) -> None:
        super().__init__(parts, config, world)
        self._stream = torch.cuda.Stream()  # the default one cannot be captured
        self._max_documents = -1  # which sizes the mask, and so is fixed in a graph
        self._has_updated = self._is_calibrating = False
        self.close()

    def attach(self, optimizer: Optimizer) -> None:
        self._weights = optimizer.weights
        optimizer.apply = partial(self._update, optimizer.apply)  # type: ignore[method-assign]

    def close(self) -> None:
        """Drop the graphs. NCCL cannot shut a group down while one has its collectives."""
        self._passes: torch.cuda.CUDAGraph | None = None
        self._updates: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []
        self._scalars: list[Tensor] = []
        self._loss: Any = None
        self._grads: list[tuple[nn.Parameter, Tensor | None]] = []

    def _calibration_pass(self, inputs: Inputs, normaliser: Tensor) -> None:
        self._is_calibrating = True  # it has one microbatch, so it is not the step to capture
        super()._calibration_pass(inputs, normaliser)
        self._is_calibrating = False

    def _run(self, inputs: list[Inputs], normaliser: Tensor) -> Tensor:
        run, tensors = partial(super()._run, inputs, normaliser), [*sum(inputs, ()), normaliser]
        if self._is_calibrating or self._outgrows_mask():
            self.close()
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = run()
            torch.cuda.current_stream().wait_stream(self._stream)
            return loss

        def passes() -> None:
            self._loss = run()
            for weight in self._weights:
                _ = weight.grad  # which may reshard it
                self._grads += [(each, each.grad) for each in weight.parameters]

        if self._passes is None:
            self._inputs, self._passes = tensors, self._capture(passes, "the passes")
        else:
            torch._foreach_copy_(self._inputs, tensors)
        self._passes.replay()
        for parameter, grad in self._grads:
            parameter.grad = grad
        return self._loss

    def _outgrows_mask(self) -> bool:
        """Give the mask its fixed size, and tell whether that is new. The first always is."""
        (model,) = self.parts.values()
        needed = model.max_documents
        outgrows = needed > self._max_documents
        if needed and self.world.exchange:  # ranks have to capture their collectives together
            outgrows = bool(self.world.sum(torch.tensor(int(outgrows), device=self.world.device)))
        if outgrows:
            self._max_documents = max(self._max_documents, needed and needed * 3 // 2 + 8)
        model.max_documents = self._max_documents
        return outgrows

    def _update(self, apply: Callable, *updates: dict[Rule, Callable]) -> None:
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
            # Other threads, such as NCCL's and a checkpoint's, may use the GPU meanwhile.
            with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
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
