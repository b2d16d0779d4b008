"""A step's forward and backward passes, by plain accumulation or through a pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_like.cluster.collectives import Group
from torchtitan_like.cluster.machine import compute_dtype
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.data.batch import IGNORE, PADDING, Batch
from torchtitan_like.fp8 import DelayedScales
from torchtitan_like.log import heartbeat
from torchtitan_like.model import Llama
from torchtitan_like.model.description import describe
from torchtitan_like.model.probe import check_mixing
from torchtitan_like.optim import Optimizer
from torchtitan_like.optim.rule import Rule
from torchtitan_like.parallel import pipeline
from torchtitan_like.parallel.balance import Balance
from torchtitan_like.parallel.context import all_tokens, own_tokens
from torchtitan_like.parallel.fsdp import keep_gathered, reshard, sync_replicas
from torchtitan_like.parallel.stages import Stage, plan_stages


class Inputs(NamedTuple):
    """The arguments of the model's forward, for one microbatch or local batch."""

    tokens: Tensor  # [*tokens]: [batch, seq], or [batch*seq] when folded
    positions: Tensor  # [batch, seq]
    labels: Tensor  # [*tokens]
    later_labels: Tensor  # [*tokens, lookahead]
    max_documents: int  # 0 where each sample is one document


class Uploaded(NamedTuple):
    """A batch, and what this rank has of it on the device."""

    batch: Batch
    inputs: list[Inputs]
    own_labels: Tensor  # how many of the inputs' labels are not IGNORE


class Step:
    """Gradient accumulation, on a rank that has the whole depth of the model."""

    def __init__(
        self, parts: dict[Stage, Llama], config: Config, world: World, balance: Balance | None
    ) -> None:
        self.parts, self.world, self.balance = parts, world, balance
        self.cp = Group.of(world.cp)
        self.local_batch_size = config.training.local_batch_size
        self.max_norm = config.training.max_norm
        self.fold = config.parallelism.fold_batch_sequence
        self.reduces_once = config.parallelism.fsdp_reduce_scatter == "step"
        self.lookahead = describe(config.model).model.lookahead
        self.shape, self.may_mask = config.model, config.training.document_mask
        self._uploaded: Uploaded | None = None
        self.scales = DelayedScales([*parts.values()], config)
        for part in parts.values():
            part.register_forward_hook(lambda *_: heartbeat.tick())
        if world.fake:
            from torchtitan_like.runtime.lone_rank import even_out_routing

            even_out_routing(parts.values(), config)

    def upload_ahead(self, batch: Batch) -> Uploaded:
        """Do the part of `forward_backward` that needs neither the weights nor another rank."""
        if self._uploaded is None or self._uploaded.batch is not batch:
            inputs = self._split(batch, self.local_batch_size)
            own_labels = (torch.stack([each.labels for each in inputs]) != IGNORE).sum()
            self._uploaded = Uploaded(batch, inputs, own_labels)
        return self._uploaded

    def forward_backward(self, batch: Batch) -> Tensor:
        """Leave the gradients of the step's mean loss on the parameters, and return that loss.

        `batch` is this rank's slice of the global batch. All ranks return the same value.
        """
        _, inputs, own_labels = self.upload_ahead(batch)
        self._uploaded = None
        # The one normaliser: every token of the step counts the same, on any layout.
        labels = self.world.sum(own_labels) // (self.world.tp.size() * self.world.pp.size())
        normaliser = labels.clamp(min=1)  # a step of chat may have no label, and then a loss of 0
        self.scales.calibrate(partial(self._calibration_pass, inputs[0], normaliser))
        if self.balance:
            self.balance.start()
        loss = self._run(inputs, normaliser)
        return self.world.sum(loss.clone()) / self.world.tp.size()

    def model_metrics(self) -> dict[str, Tensor]:
        """Return what the model measured in the last passes. All ranks call this, once a step."""
        return self.balance.finish() if self.balance else {}

    def update(self, optimizer: Optimizer, lr: float, grad_norm: Tensor) -> None:
        """Update the weights, and after `model_metrics` the state that has no gradient.

        Nothing changes if the norm is not finite.
        """
        optimizer.step(lr, grad_norm, self.max_norm, self._launch_update)
        if self.balance:
            self.balance.update_bias(self.parts.values(), only_if=grad_norm.isfinite())

    def _launch_update(self, apply: Callable, *updates: dict[Rule, Callable]) -> None:
        apply(*updates)

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """Return the mean loss over all ranks' batches."""
        loss, count = self.summed_loss(batches)
        return loss / max(count, 1)

    @torch.no_grad()
    def summed_loss(self, batches: Iterable[Batch]) -> tuple[float, int]:
        """Return the loss and the count of labels, each summed over all ranks' batches."""
        total = torch.zeros(2, dtype=torch.float64, device=self.world.device)
        with self.evaluating():
            for loss, labels in self._evaluate(batches):
                total += torch.stack([loss, (labels != IGNORE).sum()])
        loss, count = (self.world.sum(total) / self.world.tp.size()).tolist()
        return loss, round(count)

    @torch.no_grad()
    def token_logprobs(self, batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
        """Return each label's log-probability, and whether the label is the likeliest token.

        `batches` are this rank's, and every rank needs as many. Their labels may also be
        [samples, seq_len, choices], to score several successors of a token. Both results are on
        the CPU, with one value for each label that is not IGNORE, in the order of the labels.
        """
        batches = [replace(each, labels=torch.atleast_3d(each.labels)) for each in batches]
        world, found = self.world, []
        with self.evaluating():
            # Only the last stage gets any scores, and a context-parallel rank only its tokens'.
            for (own, _), batch in zip(self._evaluate(batches), batches, strict=False):
                own = own.view(len(batch.labels), -1, batch.labels.shape[2], 2)
                whole = all_tokens(own, self.cp) if self.cp.size > 1 else own
                found.append(whole[batch.labels != IGNORE])
        count = sum(int((batch.labels != IGNORE).sum()) for batch in batches)
        scores = torch.cat(found) if found else torch.zeros(count, 2, device=world.device)
        if world.pp.size() > 1 and count:
            dist.all_reduce(scores, group=world.pp.get_group())
        return scores[:, 0].cpu(), scores[:, 1].cpu() == 1

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the model in eval mode, and afterwards free the weights that FSDP has gathered."""
        with _in_eval_mode(self.parts.values()):
            yield
        for part in self.parts.values():
            reshard(part)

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
            is_last = microbatch is inputs[-1]
            sync_replicas(model, now=is_last, shards_too=self.reduces_once)
            keep_gathered(model, for_next_microbatch=not is_last)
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
        """Keep this rank's share of the context, move it to the device, cut it, and fold."""
        device, tokens, labels = self.world.device, batch.tokens, batch.labels
        if batch.positions is None:
            positions = torch.arange(tokens.shape[1]).expand_as(tokens)
            counts = torch.zeros(len(tokens), dtype=torch.int64)
        else:
            if not self.may_mask:  # chat data to validate on, which the checks at the start missed
                check_mixing(self.shape, device, fold=self.fold, documents=True)
                self.may_mask = True
            positions = batch.positions
            counts = (positions == 0).sum(dim=1).clamp(min=1)
        next_tokens = labels if labels.dim() == 2 else labels[..., 0]
        later = labels_ahead(next_tokens, positions, self.lookahead)
        columns = (
            _upload(own_tokens(x, self.cp.rank, self.cp.size), device).split(size)
            for x in (tokens, positions, labels, later)
        )
        documents = (int(each.sum()) for each in counts.split(size))
        inputs = [Inputs(*row) for row in zip(*columns, documents, strict=True)]
        return [_folded(each) for each in inputs] if self.fold else inputs


def _upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory, or the host would wait for the kernels that it has queued."""
    x = x.contiguous()
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x


@contextmanager
def _in_eval_mode(parts: Iterable[Llama]) -> Iterator[None]:
    """Turn dropout and the like off, and afterwards give each module the mode that it had.

    Transformer Engine's layers are outside the module tree, and so stay in training mode.
    """
    modes = {module: module.training for part in parts for module in part.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def _folded(inputs: Inputs) -> Inputs:
    return inputs._replace(
        tokens=inputs.tokens.flatten(),
        labels=inputs.labels.flatten(0, 1),
        later_labels=inputs.later_labels.flatten(0, 1),
    )


def labels_ahead(labels: Tensor, positions: Tensor, count: int) -> Tensor:
    """Give each token the labels of the next `count` tokens: [batch, seq] -> [batch, seq, count].

    Those beyond the token's document or sample are IGNORE.
    """
    later = labels.new_full((*labels.shape, count), IGNORE)
    for distance in range(1, count + 1):
        here, there = positions[:, :-distance], positions[:, distance:]
        in_document = (here != PADDING) & (there == here + distance)
        later[:, :-distance, distance - 1] = labels[:, distance:].where(in_document, IGNORE)
    return later


class PipelineStep(Step):
    """One run of a pipeline schedule for each local batch. Only the last stage has a loss."""

    def __init__(
        self,
        parts: dict[Stage, Llama],
        config: Config,
        world: World,
        balance: Balance | None,
    ) -> None:
        super().__init__(parts, config, world, balance)
        self.plan = plan_stages(config.model, config.parallelism, config.training.seq_len)
        self.dtype, self.dim = compute_dtype(config.training, world.device), config.model.dim
        self.microbatch_size = config.microbatch_size
        self.token_shards = config.parallelism.token_shards
        self.normaliser = torch.ones((), device=world.device)
        shape = (config.microbatch_size, config.training.seq_len // world.cp.size())
        tokens = torch.empty(shape, dtype=torch.int64, device="meta")
        tokens = tokens.flatten() if self.fold else tokens
        self.schedule = pipeline.make_schedule(
            config.parallelism.pipeline_parallel_schedule,
            parts,
            len(self.plan),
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
        for local_batch in inputs:
            losses: list[Tensor] = []
            # The schedule cuts each tensor along dim 0, which also cuts folded ones by sample.
            self.schedule.step(
                *([local_batch.tokens] if first else []),
                positions=local_batch.positions,
                labels=local_batch.labels,
                later_labels=local_batch.later_labels,
                max_documents=local_batch.max_documents,
                target=local_batch.labels,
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
                with (
                    torch.set_grad_enabled(trains),
                    nullcontext() if trains else _in_eval_mode([part]),
                ):
                    out = part(inputs.tokens if stage.first else hidden, *inputs[1:])
                if trains:
                    out.backward(torch.zeros_like(out))
                    part.zero_grad()
                reshard(part)

    def _evaluate(self, batches: Iterable[Batch]) -> Iterator[tuple[Tensor, Tensor]]:
        """Run the stages by hand, since a schedule is bound to the shapes that it trains on."""
        rank, upcoming = self.world.pp.get_local_rank(), iter(batches)
        in_flight: dict[int, Inputs] = {}
        arrived: dict[int, Tensor] = {}

        def admit(number: int) -> bool:
            if batch := next(upcoming, None):
                (in_flight[number],) = self._split(batch, len(batch.tokens))
            return batch is not None

        for tasks in pipeline.forward_ticks(self.plan, admit):
            transfers: list[tuple[Callable, Tensor, int]] = []
            for stage, number in tasks:
                inputs = in_flight.pop(number) if stage.last else in_flight[number]
                target = stage.rank if stage.last else self.plan[stage.index + 1].rank
                if stage.rank == rank:
                    part, x = self.parts[stage], inputs.tokens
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
