"""Packs the requests as masked documents, and sums each request's log-probabilities."""

import math
from typing import NamedTuple

import numpy as np
import torch

from torchtitan_like.data.batch import IGNORE, PADDING, Batch
from torchtitan_like.data.packing import best_fit
from torchtitan_like.errors import UserError
from torchtitan_like.log import SlowWork
from torchtitan_like.runtime.step import Step

_BATCHES_AT_ONCE = 32  # enough to fill a pipeline, and few enough to hold on the host
_DOCUMENTS_IN_A_SAMPLE = 4  # of the longest. That packs well, and keeps a CPU's dense mask small.


class Document(NamedTuple):
    inputs: np.ndarray  # ids
    # The number of each request that reads these inputs, with the ids that follow the last of them.
    answers: list[tuple[int, np.ndarray]]


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool  # whether each of the tokens is the likeliest in its place


class Packed(NamedTuple):
    batch: Batch
    requests: np.ndarray  # [labels]: the request of each label that is not ignored, in order


def log_likelihoods(step: Step, documents: list[Document], batch_tokens: int) -> list[Likelihood]:
    """Answer each request. All ranks call this with the same documents, and get every answer."""
    if not documents:
        return []
    world = step.world
    count = 1 + max(number for document in documents for number, _ in document.answers)
    multiple = 16 * world.cp.size() * world.tp.size()  # so that any layout can split a sample
    seq_len, batches = plan_batches(documents, batch_tokens, multiple, world.dp_size)
    own = batches[world.dp_rank :: world.dp_size]
    sums, progress = torch.zeros(count, 2, dtype=torch.float64), SlowWork("Scoring", len(own))
    for start in range(0, len(own), _BATCHES_AT_ONCE):
        packed = [pack(samples, seq_len) for samples in own[start : start + _BATCHES_AT_ONCE]]
        logprobs, are_likeliest = step.token_logprobs([each.batch for each in packed])
        requests = torch.from_numpy(np.concatenate([each.requests for each in packed]))
        sums.index_add_(0, requests, torch.stack([logprobs, ~are_likeliest], dim=1).double())
        progress.show(start + len(packed))
    sums = world.sum(sums.to(world.device)) / (world.size // world.dp_size)
    if sums.isnan().any():
        raise UserError(
            "The model's logits on the tasks are not finite. Use an earlier checkpoint."
        )
    return [Likelihood(logprob, misses == 0) for logprob, misses in sums.tolist()]


def plan_batches(
    documents: list[Document], batch_tokens: int, multiple: int, ranks: int
) -> tuple[int, list[list[list[Document]]]]:
    """Return the samples' length, which divides by `multiple`, and each batch's samples.

    All batches have one shape, so a compiled model compiles once. Their number divides by `ranks`,
    since ranks that share weights must run as many forward passes.
    """
    lengths = np.array([len(document.inputs) for document in documents])
    longest = int(lengths.max())
    seq_len = max(longest, min(_DOCUMENTS_IN_A_SAMPLE * longest, batch_tokens), 1)
    seq_len = math.ceil(seq_len / multiple) * multiple
    sample_of = best_fit(lengths, seq_len)
    needed = int(sample_of.max()) + 1
    count = ranks * math.ceil(needed / (ranks * max(batch_tokens // seq_len, 1)))
    size = math.ceil(needed / count)
    samples: list[list[Document]] = [[] for _ in range(count * size)]
    for document, sample in zip(documents, sample_of.tolist(), strict=True):
        samples[sample].append(document)
    # Dealt out in turn, because the first samples have the longest documents.
    return seq_len, [samples[first::count] for first in range(count)]


def pack(samples: list[list[Document]], seq_len: int) -> Packed:
    choices = max((len(each.answers) for sample in samples for each in sample), default=1)
    tokens = np.zeros((len(samples), seq_len), np.int64)
    positions = np.full_like(tokens, PADDING)
    positions[:, 0] = 0  # also in a sample with no document
    labels = np.full((*tokens.shape, choices), IGNORE)
    requests = np.zeros_like(labels)
    for row, sample in enumerate(samples):
        stop = 0
        for inputs, answers in sample:
            start, stop = stop, stop + len(inputs)
            tokens[row, start:stop], positions[row, start:stop] = inputs, np.arange(len(inputs))
            for choice, (number, ids) in enumerate(answers):
                place = (row, slice(stop - len(ids), stop), choice)
                labels[place], requests[place] = ids, number
    batch = Batch(*map(torch.from_numpy, (tokens, labels, positions)))
    return Packed(batch, requests[labels != IGNORE])
