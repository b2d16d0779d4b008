"""The link model, its files, and the arithmetic on an emulated run's times."""

import math
import random

import pytest
import torch

from torchtitan_like.emulation.links import MIB, Span
from torchtitan_like.emulation.preset_files import SHIPPED, as_toml, preset_for, read_links
from torchtitan_like.emulation.replay import BACKWARD, FORWARD, Action, replay
from torchtitan_like.emulation.timeline import Interval, link_times
from torchtitan_like.errors import UserError
from torchtitan_like.runtime.lone_rank import _at_random
from torchtitan_like.tools.ablate.observed import covered

H100, NODE, GIB = read_links("h100"), Span(8, 8), 1024 * MIB


@pytest.mark.parametrize(
    ("op", "size", "span", "microseconds"),
    [
        ("all_gather", 32 * MIB, NODE, 119),  # a published point
        ("all_gather", 4, NODE, 20),
        ("reduce_scatter", 20 * MIB, NODE, (43 + 119) / 2),
        ("all_gather", 16 * GIB, NODE, 2 * 20820),
        ("all_reduce", GIB, NODE, 4053),
        ("all_gather", 56 * MIB, Span(2, 2), 119),  # as many bytes on a link as 32 MiB among eight
        ("all_reduce", 28 * MIB, Span(2, 2), 119),
        ("send", 28 * MIB, Span(2, 2), 119),
        ("send", 46e6, Span(2, 1), 20 + 3 + 1000),
        ("all_gather", 8 * 46e6, Span(8, 1), 20 + 7 * 15 + 7000),  # one card
        ("all_gather", 16 * 46e6, Span(16, 4), 20 + 15 * 15 + 15000 / 4),  # four cards
        ("all_to_all", 2 * 46e6, Span(16, 8), 20 + 3 + 1000),  # half of it leaves the node
        ("all_reduce", 0, Span(16384, 8), 20 + 2 * (7 + 11) * 3),  # a tree
    ],
)
def test_times_agree_with_hand_arithmetic(op, size, span, microseconds):
    assert H100.cost(op, size, span).seconds * 1e6 == pytest.approx(microseconds)


@pytest.mark.parametrize("op", ["all_gather", "all_reduce"])
@pytest.mark.parametrize("mib", [1, 64, 1024])
def test_more_nodes_never_make_a_collective_faster(op, mib):
    cost = read_links("h100").cost
    times = [cost(op, mib * 2**20, Span(2**power, 8)).seconds for power in range(4, 15)]
    assert times == sorted(times)


def test_a_collective_loads_only_the_links_that_it_crosses():
    inside, across = (H100.cost("all_gather", 8 * GIB, span) for span in (NODE, Span(8, 1)))
    assert (inside.node_load, inside.network_load) == (pytest.approx(1), 0)
    assert (across.node_load, across.network_load) == (0, pytest.approx(1, abs=0.01))
    assert H100.cost("recv", GIB, Span(2, 1))[2:] == (0, 0)


def test_a_group_is_placed_by_its_ranks():
    assert Span.of(range(0, 64, 2), 0, 8) == (32, 4)
    assert Span.of([6, 7, 8], 8, 8) == (3, 1)


@pytest.mark.parametrize("name", ["a100", "b200", "h100"])
def test_a_preset_survives_being_written(tmp_path, name):
    links, path = read_links(name), tmp_path / "links.toml"
    path.write_text(as_toml(links, "two\nlines"))
    again = read_links(str(path))
    assert (again.node, again.network) == (links.node, links.network)


def test_a_file_of_the_first_format_is_read(tmp_path):
    (path := tmp_path / "links.toml").write_text(
        "format = 1\n[node]\ngpus = 2\nsms = 4\n[node.times]\nall_gather = [[1, 50]]\n[network]\n"
        "gigabytes_per_second = 1\nsms = 2\nlatency_microseconds = 7\nring_step_microseconds = 9\n"
    )
    links = read_links(str(path))
    assert links.cost("all_gather", 2 * MIB, Span(2, 2))[:2] == (pytest.approx(100e-6), 4)
    assert links.cost("all_to_all", 2e6, Span(2, 1))[:2] == (pytest.approx(1057e-6), 2)


def test_a_gpu_gets_its_own_preset_or_the_h100s():
    names = ["NVIDIA A100-SXM4-80GB", "NVIDIA B200", "NVIDIA H200", ""]
    assert [preset_for(name) for name in names] == ["a100", "b200", "h100", "h100"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "its format is 2, and this version reads 1"),
        ("gpus = 8", "gpus = 1", "node.gpus must be a whole number from 2"),
        ("gpus = 8", "gpu = 8", r"\[node\] has the unknown key 'gpu'"),
        ("sms = 24", "sms = true", "node.sms must be a whole number"),
        ("all_gather =", "send =", "lacks all_gather"),
        ("[8, 43]", "[1, 43]", "sizes of node.times.all_gather must rise"),
        ("[8, 43]", "[8]", r"must be a list of \[MiB, microseconds\]"),
        ("[8, 43]", "[8, nan]", "must be a number above 0"),
        ("= 46 ", "= 0 ", "gigabytes_per_second must be a number above 0"),
        ("= 46 ", "= ", "is not valid TOML"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    (path := tmp_path / "bad.toml").write_text(
        (SHIPPED / "h100.toml").read_text().replace(old, new)
    )
    with pytest.raises(UserError, match=message):
        read_links(str(path))


def test_a_wait_is_charged_to_the_collectives_that_it_was_for():
    busy, exposed = link_times(
        [
            Interval(0, 100, "fsdp"),  # it runs beside everything else
            Interval(10, 14, "tp"),
            Interval(11, 15, None),
            Interval(20, 23, "ep", in_line=True),
            Interval(30, 35, "cp"),  # a wait for two in a row, and for a gap between them
            Interval(36, 40, "tp"),
            Interval(33, 41, None),
            Interval(50, 51, None),  # for nothing
            Interval(98, 101, None),
        ]
    )
    assert busy == {"fsdp": 100, "tp": 8, "ep": 3, "cp": 5}
    assert exposed == {"fsdp": 2, "tp": 3 + 4, "ep": 3, "cp": 2}


def one_forward_one_backward(stages, microbatches):
    order = []
    for stage in range(stages):
        ahead = min(stages - stage, microbatches)
        actions = [Action(stage, FORWARD, number) for number in range(ahead)]
        for number in range(microbatches):
            actions.append(Action(stage, BACKWARD, number))
            if number + ahead < microbatches:
                actions.append(Action(stage, FORWARD, number + ahead))
        order.append(actions)
    return order


@pytest.mark.parametrize(("stages", "microbatches"), [(1, 3), (2, 2), (4, 9), (8, 3)])
def test_a_replay_has_the_textbooks_bubble(stages, microbatches):
    seconds = {(s, kind): x for s in range(stages) for kind, x in ((FORWARD, 1), (BACKWARD, 2))}
    ends = replay(one_forward_one_backward(stages, microbatches), seconds, [0] * (stages - 1))
    assert ends == [3 * (microbatches + stages - 1) - 2 * rank for rank in range(stages)]


def test_a_replay_waits_for_sends_and_for_a_slow_stage():
    seconds = {(0, FORWARD): 1, (0, BACKWARD): 2, (1, FORWARD): 10, (1, BACKWARD): 20}
    assert replay(one_forward_one_backward(2, 3), seconds, [0.5]) == [94, 91.5]
    with pytest.raises(ValueError, match="cannot go on"):
        replay([[Action(0, BACKWARD, 0)], []], seconds, [0])


def test_the_kernels_time_is_the_union_of_theirs():
    rng = random.Random(0)
    for _ in range(50):
        spans = [sorted(rng.sample(range(60), 2)) for _ in range(rng.randrange(6))]
        assert covered(spans) == len({tick for span in spans for tick in range(*span)})


def test_emulated_tokens_reach_as_many_ranks_as_evenly_routed_ones():
    picks = _at_random(8, torch.empty(8192, 128))
    reached = torch.zeros(8192, 8).scatter(1, picks // 16, 1).sum(dim=1).mean()
    assert reached == pytest.approx(8 * (1 - math.comb(112, 8) / math.comb(128, 8)), rel=0.01)
    assert picks.flatten().bincount().tolist() == pytest.approx([512] * 128, rel=0.2)
