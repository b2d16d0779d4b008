from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan_like.data.order import ORDER_VERSION, drawn, samples_at, shuffled, whole_shares


def test_the_order_is_frozen():
    """Checkpoints in the wild depend on these. A new order needs a new version beside this one."""
    assert ORDER_VERSION == 1
    assert shuffled(0, 20, 10, seed=0) == [
        3,
        0,
        9,
        8,
        6,
        2,
        5,
        7,
        1,
        4,
        2,
        4,
        9,
        0,
        6,
        7,
        3,
        5,
        1,
        8,
    ]
    assert shuffled(10**15, 10**15 + 3, 10**12 + 1, seed=42) == [
        850138265467,
        610810343924,
        631921294248,
    ]
    assert samples_at(3, 11, [5, 7, 1000], [5, 3, 2], seed=1) == [
        (0, 4),
        (2, 282),
        (0, 0),
        (1, 2),
        (0, 3),
        (1, 5),
        (0, 1),
        (2, 869),
    ]


@settings(max_examples=40)
@given(st.integers(1, 1100), st.integers(0, 2**64), st.integers(0, 10**9))
def test_every_epoch_is_a_permutation(size, seed, epoch):
    assert sorted(shuffled(epoch * size, (epoch + 1) * size, size, seed)) == list(range(size))


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(5, 40), st.integers(1, 9)), min_size=1, max_size=4),
    st.integers(0, 10**13),
    st.integers(0, 30),
)
def test_the_stream_does_not_depend_on_where_it_is_cut(datasets, start, cut):
    sizes, shares = zip(*datasets, strict=True)
    first = samples_at(start, start + cut, sizes, shares, 3)
    second = samples_at(start + cut, start + 30, sizes, shares, 3)
    assert first + second == samples_at(start, start + 30, sizes, shares, 3)


def test_epochs_seeds_and_datasets_have_unrelated_orders():
    n = 10000
    orders = [range(n), shuffled(0, n, n, 0), shuffled(n, 2 * n, n, 0), shuffled(0, n, n, 1)]
    orders += [shuffled(0, n, n, 0, stream=1), np.roll(orders[1], 1)]
    assert abs(np.corrcoef(orders) - np.eye(len(orders))).max() < 0.04  # four standard deviations


def test_each_sample_comes_first_equally_often():
    counts = Counter(shuffled(0, 1, 11, seed)[0] for seed in range(1100))
    assert sum((counts[i] - 100) ** 2 / 100 for i in range(11)) < 30  # chi-squared at p = 0.001


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=6), st.integers(0, 10**15))
def test_a_mixture_keeps_to_its_weights_at_every_position(shares, position):
    counts, following = drawn(position, shares), drawn(position + 1, shares)
    assert sorted(np.subtract(following, counts)) == [0] * (len(shares) - 1) + [1]
    for count, share in zip(counts, shares, strict=True):
        assert abs(count * sum(shares) - position * share) < len(shares) * sum(shares)


def test_weights_have_no_unit():
    assert whole_shares([0.7, 0.2, 0.1]) == whole_shares([70.0, 20.0, 10.0]) == (7, 2, 1)
