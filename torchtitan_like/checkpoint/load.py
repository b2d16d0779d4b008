"""Reads a checkpoint's or a Hugging Face model's tensors into this rank's shards."""

from functools import partial
from itertools import chain

import torch

from torchtitan_like.checkpoint.compatible import Source
from torchtitan_like.checkpoint.state import (
    Shard,
    State,
    buffer_shards,
    extra_shards,
    optimizer_shards,
    row_blocks,
)
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.cluster.shards import local, region
from torchtitan_like.cluster.world import World
from torchtitan_like.data.vocabulary import untrained
from torchtitan_like.errors import UserError
from torchtitan_like.log import heartbeat, log
from torchtitan_like.model import Llama
from torchtitan_like.optim.weights import Weight, allocate

TABLES = ("tok_embeddings.weight", "output.weight")  # they have a row for each token


def load_tensors(
    source: Source, state: State, world: World, new_tokens: dict[str, int], *, resumes: bool
) -> None:
    """Load the weights, and for a run that `resumes`, the optimizer's state and FP8's scales."""
    state.optimizer.wait()
    shards = buffer_shards(state)
    if isinstance(source, Stored) and resumes and not source.manifest.weights_only:
        state.optimizer.updates = source.manifest.updates
        shards += _stored_moments(source, state)
        if _extras_fit(source, state, world):
            shards += extra_shards(state, world.rank)
    elif updates := updates_in_torchtitans(source):
        state.optimizer.updates = updates
        shards += optimizer_shards(state)
    with world.sync_errors():
        # `check_weights` lets a vocabulary grow, and adapters or a router's bias be new.
        for weight in (each for each in state.weights if each.name in source.tensors.shapes):
            if weight.name in TABLES:
                _read_table(source, weight, new_tokens)
            else:
                weight.fill(partial(source.tensors.read, weight.name))
            heartbeat.tick()
        for shard in shards:
            if source.tensors.shapes.get(shard.name) == shard.shape:
                source.tensors.read(shard.name, shard.region, shard.values)
            elif shard.kind != "weights":
                raise UserError(
                    f"{source.folder} has no {shard.name} of shape {shard.shape}. Take only "
                    "its weights, with checkpoint.initial_load_path and a new job.dump_folder."
                )
            heartbeat.tick()
    state.optimizer.refresh_copies()


def updates_in_torchtitans(source: Source) -> int | None:
    """Count the updates of a checkpoint of torchtitan whose optimizer the run takes over."""
    return getattr(source, "updates", None)


@torch.no_grad()
def load_for_inference(source: Source, model: Llama, device: torch.device) -> None:
    """Give a model on the meta device its memory, and read this rank's shards into it."""
    allocate(model, device)
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    for name, weight in tensors.items():
        values, read = local(weight.detach()), partial(source.tensors.read, name)
        if weight.dtype == torch.float8_e4m3fn:
            from torchtitan_like.model.frozen_fp8 import fill_rounded

            scales = local(tensors[f"{name}_scale"].detach())
            fill_rounded(values, scales, weight.shape, region(weight), read)
        elif not name.endswith(".weight_scale"):
            read(region(weight), values)


def _stored_moments(stored: Stored, state: State) -> list[Shard]:
    """List the optimizer's shards, but for those that a weight's new rule has added."""
    written = stored.rules
    changed = {each.name for each in state.weights if each.rule.name != written[each.name]}
    return [
        shard
        for shard in optimizer_shards(state)
        if shard.name in stored.tensors.shapes or shard.name.split(".", 2)[2] not in changed
    ]


def _read_table(source: Source, table: Weight, new_tokens: dict[str, int]) -> None:
    """Read a table. Rows that it has gained, and new tokens' rows of zeros, get the mean row."""
    (rows, columns), count = table.region, source.tensors.shapes[table.name][0]
    kept = range(rows.start, max(rows.start, min(rows.stop, count)))
    source.tensors.read(table.name, (kept, columns), table.master[: len(kept)])
    if found := untrained_rows(source, table.name, new_tokens):
        log.info(f"{', '.join(found)}: the rows of zeros in {table.name} start from the mean row.")
    ids = [*found.values(), *range(kept.stop, rows.stop)]
    if own := [id - rows.start for id in ids if id in rows]:
        table.master[own] = _mean_row(source, table.name, columns).to(table.master)


def untrained_rows(source: Source, table: str, tokens: dict[str, int]) -> dict[str, int]:
    """Pick the tokens whose row in a stored table is all zeros."""
    count, width = source.tensors.shapes[table]

    def read_row(id: int) -> torch.Tensor:
        source.tensors.read(table, (range(id, id + 1), range(width)), row := torch.empty(1, width))
        return row

    return untrained(tokens, count, read_row)


def _mean_row(source: Source, table: str, columns: range) -> torch.Tensor:
    count = source.tensors.shapes[table][0]
    total = torch.zeros(len(columns), dtype=torch.float64)
    for block in row_blocks((range(count), columns)):
        source.tensors.read(table, block, values := torch.empty(*map(len, block)))
        total += values.sum(dim=0, dtype=torch.float64)
    return total / count


def _extras_fit(stored: Stored, state: State, world: World) -> bool:
    tag, shapes = stored.manifest.extras_tag, stored.tensors.shapes
    ours = extra_shards(state, world.rank)
    fit = tag == state.extras_tag and all(shapes.get(each.name) == each.shape for each in ours)
    answers = world.gather((fit, bool(ours)))
    fit, wanted = all(fit for fit, _ in answers), any(wanted for _, wanted in answers)
    if not fit and (wanted or tag is not None):
        log.warning(
            f"The FP8 scales are reset: the checkpoint has {'none' if tag is None else repr(tag)}, "
            f"and this run {repr(state.extras_tag) if wanted else 'none'}."
        )
    return fit
