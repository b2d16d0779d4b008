"""A step's forward and backward passes, by plain accumulation or through a pipeline."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.stages import Stage
from torchtitan_like.data.batch import IGNORE, Batch
from torchtitan_like.log import heartbeat
from torchtitan_like.model import Llama
from torchtitan_like.parallel import pipeline
from torchtitan_like.parallel.balance import Balance
from torchtitan_like.parallel.context import own_tokens
from torchtitan_like.parallel.fsdp import reshard, sync_replicas


class Inputs(NamedTuple):
    tokens: Tensor  # [*tokens]: [batch, seq], or [batch*seq] when folded
    positions: Tensor  # [batch, seq]
    labels: Tensor  # [*tokens]


class Step:
    """Gradient accumulation, on a rank that has the whole depth of the model."""

    def __init__(self, parts: dict[Stage, Llama], config: Config, world: World) -> None:
        self.parts, self.world = parts, world
        self.local_batch_size = config.training.local_batch_size
        self.fold = config.parallelism.fold_batch_sequence
        self.reduces_once = config.parallelism.fsdp_reduce_scatter == "step"
        # Runs before a step's passes. Its argument runs the first local batch and discards the
        # gradients, with which FP8 calibrates its first scales.
        self.prepare: Callable[[Callable[[], None]], None] = lambda calibration_pass: None
        # Values of this rank's that travel with the loss's all-reduce, and their sums afterwards.
        self.flags: Callable[[Batch], list[float]] = lambda batch: []
        self.summed_flags = torch.zeros(0, device=world.device)
        self.balance = Balance([*parts.values()], config, world) if config.model.n_experts else None
        self.outputs: dict[str, Tensor] = {}  # the last step's metrics from within the stages
        for part in parts.values():
            part.register_forward_hook(lambda *_: heartbeat.tick())

    def forward_backward(self, batch: Batch) -> Tensor:
        """Leave the gradients of the step's mean loss on the parameters, and return that loss.

        `batch` is this rank's slice of the global batch. All ranks return the same value.
        """
        inputs = self._split(batch, self.local_batch_size)
        # The one normaliser: every token of the step counts the same, on any layout.
        normaliser = self._count_tokens(inputs)
        self.prepare(partial(self._calibration_pass, inputs[0], normaliser))
        if self.balance:
            self.balance.start()
        loss = self._run(inputs, normaliser)
        self.outputs = self.balance.finish() if self.balance else {}
        flags = torch.tensor(self.flags(batch), dtype=loss.dtype).to(loss.device, non_blocking=True)
        sums = self.world.sum(torch.cat([loss[None], flags]))
        self.summed_flags = sums[1:]
        return sums[0] / self.world.tp.size()

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean loss over all ranks' batches."""
        loss, count = self.summed_loss(batches)
        return loss / max(count, 1)

    @torch.no_grad()
    def summed_loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """Return the loss and the count of labels, each summed over all ranks' batches."""
        total = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        for loss, labels in self._evaluate(batches):
            total += torch.stack([loss, (labels != IGNORE).sum()])
        for part in self.parts.values():
            reshard(part)
        loss, count = (self.world.sum(total) / self.world.tp.size()).tolist()
        return loss, round(count)

    def warm_up(self, training: Batch, validation: Batch | None) -> None:
        """Compile the graphs for batches like these, now and on all pipeline stages at once."""
        if validation is not None:  # the first step compiles its own, with all ranks in step
            self.evaluate([validation])

    def close(self) -> None:
        """Release what must not outlive the process group."""

    def _calibration_pass(self, inputs: Inputs, normaliser: Tensor) -> None:
        self._run([inputs], normaliser)
        for part in self.parts.values():
            part.zero_grad()

    def _run(self, inputs: list[Inputs], normaliser: Tensor) -> Tensor:
        (model,) = self.parts.values()
        total = torch.zeros((), device=self.world.device)
        for microbatch in inputs:
            sync_replicas(model, now=microbatch is inputs[-1], shards_too=self.reduces_once)
            loss = model(*microbatch) / normaliser
            loss.backward()
            total += loss.detach()
        return total

    def _evaluate(self, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each batch's summed loss and its labels, on the ranks that have the loss."""
        (model,) = self.parts.values()
        for batch in batches:
            (inputs,) = self._split(batch, len(batch.tokens))
            yield model(*inputs), inputs.labels

    def _split(self, batch: Batch, size: int) -> list[Inputs]:
        """Move to the device, keep this rank's share of the context, cut by samples, and fold."""
        device, cp = self.world.device, self.world.cp
        tokens, labels = (x.to(device, non_blocking=True) for x in (batch.tokens, batch.labels))
        if batch.positions is None:
            positions, documents = torch.arange(tokens.shape[1], device=device).expand_as(tokens), 0
        else:
            positions = batch.positions.to(device, non_blocking=True)
            # The most that any forward can have, counted here because this copy is on the host.
            in_sample = (batch.positions == 0).sum(dim=1).clamp(min=1)
            documents = int(in_sample.topk(size).values.sum())
        for part in self.parts.values():
            part.max_documents = documents
        columns = (
            own_tokens(x, cp.get_local_rank(), cp.size()).contiguous().split(size)
            for x in (tokens, positions, labels)
        )
        return [
            Inputs(x.flatten(), at, y.flatten()) if self.fold else Inputs(x, at, y)
            for x, at, y in zip(*columns, strict=True)
        ]

    def _count_tokens(self, inputs: list[Inputs]) -> Tensor:
        ours = torch.stack([(each.labels != IGNORE).sum() for each in inputs]).sum()
        count = self.world.sum(ours) // (self.world.tp.size() * self.world.pp.size())
        return count.clamp(min=1)  # a step of chat may have no label, and then has a loss of 0


class PipelineStep(Step):
    """One run of a pipeline schedule for each local batch. Only the last stage has a loss."""

    def __init__(
        self,
        parts: dict[Stage, Llama],
        plan: list[Stage],
        config: Config,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(parts, config, world)
        self.plan, self.dtype, self.dim = plan, dtype, config.model.dim
        self.microbatch_size = config.microbatch_size
        self.token_shards = config.parallelism.token_shards
        self.normaliser = torch.ones((), device=world.device)
        shape = (config.microbatch_size, config.training.seq_len // world.cp.size())
        tokens = torch.empty(shape, dtype=torch.int64, device="meta")
        tokens = tokens.flatten() if self.fold else tokens
        self.schedule = pipeline.make_schedule(
            config.parallelism.pipeline_parallel_schedule,
            parts,
            len(plan),
            world,
            microbatches=self.local_batch_size // config.microbatch_size,
            tokens=tokens,
            hidden=self._hidden_like(tokens),
            loss_fn=lambda summed_loss, _labels: summed_loss / self.normaliser,
            whole_backward=config.compiles_blocks,
        )

    def _run(self, inputs: list[Inputs], normaliser: Tensor) -> Tensor:
        self.normaliser = normaliser
        first = any(stage.first for stage in self.parts)
        total = torch.zeros((), device=self.world.device)
        for tokens, positions, labels in inputs:
            losses: list[Tensor] = []
            # The schedule cuts each tensor along dim 0, which also cuts folded ones by sample.
            self.schedule.step(
                *([tokens] if first else []),
                positions=positions,
                labels=labels,
                target=labels,
                losses=losses,
                return_outputs=False,
            )
            total += sum(loss.detach() for loss in losses)
        pipeline.sum_tied_gradients(self.parts, self.plan, self.world)
        return total

    def warm_up(self, training: Batch, validation: Batch | None) -> None:
        # Each stage runs by itself, on made-up activations. In the schedule, it would start to
        # compile only when the stage before it had finished.
        for batch, trains in ((training, True), (validation, False)):
            if batch is None:
                continue
            inputs = self._split(batch, self.microbatch_size if trains else len(batch.tokens))[0]
            for stage, part in self.parts.items():
                hidden = self._hidden_like(inputs.tokens).zero_().requires_grad_(trains)
                with torch.set_grad_enabled(trains):
                    out = part(inputs.tokens if stage.first else hidden, *inputs[1:])
                if trains:
                    out.backward(torch.zeros_like(out))
                    part.zero_grad()
                reshard(part)

    def _evaluate(self, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the stages by hand, since a schedule is bound to the shapes that it trains on."""
        rank, upcoming = self.world.pp.get_local_rank(), iter(batches)
        in_flight: dict[int, tuple[Inputs, int]] = {}
        arrived: dict[int, Tensor] = {}

        def admit(number: int) -> bool:
            if batch := next(upcoming, None):
                (inputs,) = self._split(batch, len(batch.tokens))
                in_flight[number] = inputs, next(iter(self.parts.values())).max_documents
            return batch is not None

        for tasks in pipeline.forward_ticks(self.plan, admit):
            transfers: list[tuple[Callable, Tensor, int]] = []
            for stage, number in tasks:
                inputs, documents = in_flight.pop(number) if stage.last else in_flight[number]
                target = stage.rank if stage.last else self.plan[stage.index + 1].rank
                if stage.rank == rank:
                    part, x = self.parts[stage], inputs.tokens
                    part.max_documents = documents
                    x = part(x if stage.first else arrived.pop(number), *inputs[1:])
                    if stage.last:
                        yield x, inputs.labels
                    elif target == rank:
                        arrived[number] = x
                    else:
                        transfers.append((dist.isend, x.contiguous(), target))
                elif target == rank:
                    arrived[number] = self._hidden_like(inputs.tokens)
                    transfers.append((dist.irecv, arrived[number], stage.rank))
            pipeline.transfer_all(self.world, transfers)

    def _hidden_like(self, tokens: Tensor) -> Tensor:
        *batch, length = tokens.shape
        return tokens.new_empty((*batch, length // self.token_shards, self.dim), dtype=self.dtype)


def make_step(
    parts: dict[Stage, Llama], plan: list[Stage], config: Config, world: World, dtype: torch.dtype
) -> Step:
    if len(plan) > 1:
        return PipelineStep(parts, plan, config, world, dtype)
    return Step(parts, config, world)
