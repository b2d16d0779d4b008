"""Applies a function to whole gradient matrices, of which each rank holds only shards.

Each matrix gets one owner among its stage's ranks. In a round, an all-to-all brings every owner a
batch of one shape, and another takes the results to all ranks that hold them, replicas too. A
round's exchanges run beside its neighbours' compute. Every rank works the same plan out by itself.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_like.cluster.shards import regions
from torchtitan_like.cluster.world import World
from torchtitan_like.config.schema import MUON_BATCH_VALUES
from torchtitan_like.config.weights import kind_and_init, newton_schulz_cost
from torchtitan_like.optim.weights import Weight

Box = tuple[range, ...]  # rows and columns


class _Stack(NamedTuple):
    """One matrix, or some neighbouring experts: the unit that gets an owner."""

    weight: Weight
    rows: range
    shape: tuple[int, int]  # of each matrix
    holders: dict[Box, list[int]]  # its pieces, each with the ranks that have it


class _Piece(NamedTuple):
    weight: Weight | None  # in its gradient, or else in the owner's batch
    where: tuple[slice, ...]


@dataclass
class _Round:
    """This rank's part. Each list of pieces is under the rank at the other end."""

    shape: tuple[int, int] = (1, 1)  # of the matrices that it owns
    rows: int = 0  # of all of them
    sent: dict[int, list[_Piece]] = field(default_factory=lambda: defaultdict(list))
    gathered: dict[int, list[_Piece]] = field(default_factory=lambda: defaultdict(list))
    scattered: dict[int, list[_Piece]] = field(default_factory=lambda: defaultdict(list))
    received: dict[int, list[_Piece]] = field(default_factory=lambda: defaultdict(list))


class WholeMatrices:
    def __init__(self, weights: list[Weight], experts: int, world: World, dtype: torch.dtype):
        self.world, self.options = world, {"dtype": dtype, "device": world.device}
        self.ranks = world.stage.mesh.tolist()
        stacks = list(_stacks(weights, experts, self.ranks))
        self.rounds = _plan(_deal(stacks, self.ranks), world.rank)

    def apply(self, function: Callable[[Tensor], Tensor]) -> None:
        """Overwrite the gradients with `function` of them. It maps [count, rows, columns]."""

        def start(number: int) -> Callable[[], Tensor]:
            own = self.rounds[number]
            batch = torch.empty(own.rows, own.shape[1], **self.options)  # type: ignore[call-overload]
            return self._exchange(own.sent, own.gathered, batch)

        arriving, leaving = start(0), None
        for number, own in enumerate(self.rounds):
            batch = arriving()
            if number + 1 < len(self.rounds):
                arriving = start(number + 1)
            if own.rows:
                batch = function(batch.view(-1, *own.shape)).flatten(0, 1)
            if leaving:
                leaving()
            leaving = self._exchange(own.scattered, own.received, batch)
        assert leaving is not None
        leaving()

    def _exchange(self, outgoing: dict, incoming: dict, batch: Tensor) -> Callable[[], Tensor]:
        """Start an all-to-all, and return the function that waits for it and unpacks it."""

        def views(pieces: dict[int, list[_Piece]]) -> tuple[list[Tensor], list[int]]:
            found: list[Tensor] = []
            sizes = dict.fromkeys(self.ranks, 0)
            for rank in sorted(pieces):
                own = [(weight.grad if weight else batch)[where] for weight, where in pieces[rank]]
                found, sizes[rank] = found + own, sum(map(Tensor.numel, own))
            return found, [*sizes.values()]

        (sources, sent), (targets, received) = views(outgoing), views(incoming)
        work: Any = None
        if len(self.ranks) > 1:
            out, into = (batch.new_empty(sum(sizes)) for sizes in (sent, received))
            _copy(_cut_like(out, sources), sources)
            group, sources = self.world.stage.get_group(), _cut_like(into, targets)
            work = dist.all_to_all_single(into, out, received, sent, group, async_op=True)

        def finish() -> Tensor:
            if work:
                work.wait()
            _copy(targets, sources)
            return batch

        return finish


def _cut_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in tensors]) if tensors else ()
    return [part.view(each.shape) for part, each in zip(parts, tensors, strict=True)]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _stacks(weights: list[Weight], experts: int, ranks: list[int]) -> Iterator[_Stack]:
    known: dict[tuple, list[tuple[range, dict[Box, list[int]]]]] = {}  # all layers are cut alike
    for weight in weights:
        count = experts if kind_and_init(weight.name)[0] == "expert" else 1
        shape = (weight.shape[0] // count, weight.shape[1])
        if (key := (weight.name.split(".", 2)[-1], weight.shape)) not in known:
            # As many as make a batch, and as stay within one rank's shard if any can.
            aligned, most = count // math.gcd(count, len(ranks)), _batch_rows(shape) // shape[0]
            height = shape[0] * max(n for n in range(1, most + 1) if aligned % n == 0)
            held = regions(weight.parameters[0]) or {ranks[0]: weight.region}
            cuts = (range(top, top + height) for top in range(0, weight.shape[0], height))
            known[key] = [(rows, _holders(rows, held)) for rows in cuts]
        yield from (_Stack(weight, rows, shape, holders) for rows, holders in known[key])


def _batch_rows(shape: tuple[int, int]) -> int:
    return shape[0] * max(MUON_BATCH_VALUES // math.prod(shape), 1)


def _holders(rows: range, held: dict[int, Box]) -> dict[Box, list[int]]:
    holders: dict[Box, list[int]] = defaultdict(list)
    for rank, (own, columns) in held.items():
        if columns and (shared := range(max(own.start, rows.start), min(own.stop, rows.stop))):
            holders[shared, columns].append(rank)
    return holders


def _deal(stacks: list[_Stack], ranks: list[int]) -> dict[int, list[list[_Stack]]]:
    """Give the costliest stack left to the idlest of its holders. Return each rank's batches."""
    work = dict.fromkeys(ranks, 0)
    batches: dict[int, list[list[_Stack]]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda x: (newton_schulz_cost(x.shape), x.shape), reverse=True):
        holders = (rank for each in stack.holders.values() for rank in each)
        owner = min(holders, key=lambda rank: (work[rank], rank))
        work[owner] += newton_schulz_cost(stack.shape) * len(stack.rows) // stack.shape[0]
        batch: list[_Stack] = batches[owner][-1] if batches[owner] else []
        fits = sum(len(each.rows) for each in [*batch, stack]) <= _batch_rows(stack.shape)
        if not (batch and batch[0].shape == stack.shape and fits):
            batches[owner].append(batch := [])
        batch.append(stack)
    return batches


def _plan(batches: dict[int, list[list[_Stack]]], us: int) -> list[_Round]:
    rounds = [_Round() for _ in range(max(map(len, batches.values())))]
    for owner, owned in batches.items():
        for own, batch in zip(rounds, owned, strict=False):
            top = 0
            for stack in batch:
                for box, holders in stack.holders.items():
                    if us != owner and us not in holders:
                        continue
                    sender = min(holders, key=lambda rank: abs(rank - owner))
                    if us in holders:
                        origin = (each.start for each in stack.weight.region)
                        own.received[owner].append(piece := _Piece(stack.weight, _at(box, *origin)))
                        own.sent[owner] += [piece] * (us == sender)
                    if us == owner:
                        piece = _Piece(None, _at(box, stack.rows.start - top, 0))
                        own.gathered[sender].append(piece)
                        for rank in holders:
                            own.scattered[rank].append(piece)
                top += len(stack.rows)
            if us == owner:
                own.shape, own.rows = batch[0].shape, top
    return rounds


def _at(box: Box, *origin: int) -> tuple[slice, ...]:
    return tuple(slice(x.start - at, x.stop - at) for x, at in zip(box, origin, strict=True))
