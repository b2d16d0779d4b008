"""Which sample comes at each position of the training stream, by arithmetic alone.

There is no state and no index, so any position costs the same to reach. Checkpoints rely on this
order: a change to it needs a new ORDER_VERSION.
"""

import functools
import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

ORDER_VERSION = 1
_BLOCK = 1024  # places permuted at once, which costs numpy little more than one does


class Place(NamedTuple):
    """How far a dataset has been read. It keeps this when the mixture around it changes."""

    stream: int  # which of the seed's shuffles it has
    taken: int  # samples, over all epochs


def shuffled(start: int, stop: int, size: int, seed: int, stream: int = 0) -> list[int]:
    """Take items `start` to `stop` of endless epochs, each a permutation of range(size)."""
    samples: list[int] = []
    while start < stop:
        epoch, place = divmod(start, size)
        offset = place % _BLOCK
        block = _permuted(place - offset, size, f"{seed} {stream} {epoch}")
        taken = block[offset : offset + stop - start]
        samples += taken
        start += len(taken)
    return samples


@functools.lru_cache(256)
def _permuted(first: int, size: int, key: str) -> tuple[int, ...]:
    """Permute a block of places with a Feistel network, cycle-walking those beyond `size`."""
    places = np.arange(first, min(first + _BLOCK, size), dtype=np.uint64)
    round_keys = np.frombuffer(hashlib.sha512(key.encode()).digest(), "<u8")  # eight rounds
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    bits, mask = np.uint64(half), np.uint64(2**half - 1)
    pending = np.arange(len(places))
    while len(pending):
        left, right = places[pending] >> bits, places[pending] & mask
        for round_key in round_keys:
            left, right = right, (left + _scramble(right ^ round_key)) & mask
        places[pending] = (left << bits) | right
        pending = pending[places[pending] >= size]
    return tuple(places.tolist())


def _scramble(x: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finaliser. numpy's own generators may change between its releases."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def whole_shares(weights: Sequence[float]) -> tuple[int, ...]:
    """Reduce `weights` to the smallest whole numbers, so 0.7, 0.3 mix just as 70, 30 do."""
    exact = [Fraction(str(weight)) for weight in weights]
    parts = [weight / sum(exact) for weight in exact]
    common = math.lcm(*(part.denominator for part in parts))
    return tuple(int(part * common) for part in parts)


def drawn(position: int, shares: Sequence[int]) -> list[int]:
    """Count how many of the first `position` samples each dataset gives.

    The first takes its share, rounded down, and the others divide the rest in the same way. So
    one more position raises exactly one count.
    """
    counts, rest = [], sum(shares)
    for share in shares:
        counts.append(position * share // rest)
        position, rest = position - counts[-1], rest - share
    return counts


def samples_at(
    start: int,
    stop: int,
    sizes: Sequence[int],
    shares: Sequence[int],
    seed: int,
    places: Sequence[Place] = (),
) -> list[tuple[int, int]]:
    """Pick the dataset, and the sample within it, for each position from `start` to `stop`.

    `places` has where each dataset is at position 0. By default, all are at their beginning.
    """
    before = drawn(start, shares)
    places = places or [Place(dataset, 0) for dataset in range(len(sizes))]
    queues = [
        iter(shuffled(taken + first, taken + last, size, seed, stream))
        for first, last, size, (stream, taken) in zip(
            before, drawn(stop, shares), sizes, places, strict=True
        )
    ]
    picks = []
    for position in range(start, stop):
        after = drawn(position + 1, shares)
        dataset = next(i for i, count in enumerate(after) if count > before[i])
        picks.append((dataset, next(queues[dataset])))
        before = after
    return picks
