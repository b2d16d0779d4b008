"""Chooses the part of a dataset that is kept for validation.

The choice depends only on the dataset and the size to hold out, and not on the seed, so all runs on
one dataset validate on the same text. Checkpoints rely on it, as they do on the order.
"""

import hashlib
from dataclasses import replace

import numpy as np

from torchtitan_like.data.splits import ChatSplit, Split

_MOST_RUNS = 1024  # of neighbouring documents, so that a dataset of any size opens at once
_LEAST_STRETCH = 4096  # tokens, where the documents are unknown or too long to take whole


def spread(whole: Split, size: int) -> tuple[Split, Split]:
    """Hold out about `size` tokens from all over the dataset, in whole documents where it can."""
    total = len(whole.tokens)
    if not size:
        return tail(whole, 0)
    if isinstance(whole, ChatSplit):
        is_last = np.diff(whole.conversations, append=-1) != 0
        edges = np.append(0, whole.ends[is_last])  # of the conversations
        held = edges[_runs_of_documents(len(edges) - 1, size / total)]
        return _parts(whole, held)
    runs = _runs_of_documents(whole.tokens.documents, size / total)
    edges = np.array([*whole.tokens.each(whole.tokens.document_start, runs.ravel().tolist())])
    held = edges.astype(np.int64).reshape(-1, 2)
    if not size / 2 <= np.diff(held).sum() <= 2 * size:
        held = _runs(total, size, min(max(size // _LEAST_STRETCH, 1), _MOST_RUNS))
    kept, rest = _parts(whole, held)
    return kept, replace(rest, whole=True)


def tail(whole: Split, size: int) -> tuple[Split, Split]:
    """Hold out the last `size` tokens, or the whole conversations among them."""
    total = len(whole.tokens)
    at = total - size
    if isinstance(whole, ChatSplit):
        at = int(whole.ends[whole.ends.searchsorted(at)])
    return _parts(whole, np.array([[at, total]]))


def _runs_of_documents(documents: int, share: float) -> np.ndarray:
    count = min(max(round(documents * share), 1), max(documents - 1, 0))
    return _runs(documents, count, min(count, _MOST_RUNS))


def _runs(total: int, count: int, runs: int) -> np.ndarray:
    """Choose `count` of `total` items, as [runs, 2] of start and stop.

    The items are cut into as many equal parts as there are runs, and a hash places one in each.
    """
    chosen = np.zeros((runs, 2), np.int64)
    for number in range(runs):
        low, high = total * number // runs, total * (number + 1) // runs
        length = min(count * (number + 1) // runs - count * number // runs, high - low)
        hashed = int.from_bytes(hashlib.sha256(f"holdout {total} {number}".encode()).digest())
        start = low + hashed % (high - low - length + 1)
        chosen[number] = start, start + length
    return chosen


def _parts(whole: Split, held: np.ndarray) -> tuple[Split, Split]:
    """Make the part to train on from what lies between the held-out spans."""
    kept = np.concatenate([[0], held.ravel(), [len(whole.tokens)]]).reshape(-1, 2)
    kept, held = (spans[spans[:, 0] < spans[:, 1]] for spans in (kept, held))
    return replace(whole, spans=kept), replace(whole, spans=held)
