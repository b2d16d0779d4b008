"""Offload in one process. tests/distributed/test_layouts.py has it on the other layouts."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import train as entry
from tests.support import BASE_JOB, flags, keys, relative_error, small_job
from tests.unit.checkpoint.conftest import probes_once  # noqa: F401
from torchtitan_like.cluster import machine
from torchtitan_like.config import load_config
from torchtitan_like.data import Batch
from torchtitan_like.errors import UserError
from torchtitan_like.optim import offload

JOB = keys(model__n_layers=2, batch=2, training__max_norm=0.01, lr_scheduler__total_steps=3)
OFFLOAD = keys(optimizer__offload="cpu")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(offload, "OFFLOAD_CHUNK_VALUES", 5000)


def trained(folder, settings):
    return entry.train(load_config(flags(small_job(folder, JOB | settings)))).weights


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(mine.master, other.master, atol=1e-7, rtol=0)
        assert relative_error(mine.state["exp_avg_sq"], other.state["exp_avg_sq"]) < 1e-5
        assert mine.parameters[0].equal(mine.master)


def test_offloaded_state_is_separate_and_twelve_bytes_a_parameter(tmp_path):
    for weight in trained(tmp_path, OFFLOAD | keys(training__steps=1)):
        assert weight.master.data_ptr() != weight.parameters[0].data_ptr()
        storages = [each.untyped_storage() for each in (weight.master, *weight.state.values())]
        assert (
            sum({s.data_ptr(): s.nbytes() for s in storages}.values()) == 12 * weight.master.numel()
        )


def test_a_share_of_the_state_is_offloaded_from_the_end(tmp_path, monkeypatch):
    resident = trained(tmp_path / "resident", {})
    monkeypatch.setattr(entry, "offload_share", lambda config, world: 0.4)
    weights = trained(tmp_path / "split", keys(optimizer__offload="auto"))
    assert_same(weights, resident)
    assert [w.offloaded for w in weights] == sorted(w.offloaded for w in weights)
    sizes = [
        sum(w.master.numel() for w in weights if w.offloaded == side) for side in (True, False)
    ]
    assert 0.4 <= sizes[0] / sum(sizes) < 0.5


def test_a_checkpoint_moves_between_offload_on_and_off(tmp_path):
    for steps, settings in enumerate([OFFLOAD, {}, OFFLOAD], start=1):
        saving = keys(checkpoint__enable=True, training__steps=steps)
        resumed = trained(tmp_path / "resumed", settings | saving)
    assert_same(resumed, trained(tmp_path / "whole", {}))


def test_each_module_waits_for_its_own_weights(tmp_path, monkeypatch):
    waits, wait_for = [], offload.Offload.wait_for

    def noted(self, path, *hook_arguments):
        if hook_arguments and self.pending:
            _, (_, grads) = self.pending[path]
            waits.append((path, len(grads)))
        wait_for(self, path)

    monkeypatch.setattr(offload.Offload, "wait_for", noted)
    trained(tmp_path, OFFLOAD | keys(batch=8, training__steps=2))
    assert waits == [("", 2), ("layers.0", 9), ("layers.1", 9), ("output", 1)]


def test_a_paced_update_runs_one_module_ahead_of_the_forward(tmp_path, monkeypatch):
    left, wait_for = [], offload.Offload.wait_for

    def noted(self, path, *hook_arguments):
        wait_for(self, path)
        if hook_arguments:
            left.append((path, list(self.pending), list(self.queued)))

    monkeypatch.setattr(offload.Offload, "wait_for", noted)
    monkeypatch.setattr("torchtitan_like.optim.optimizer.PACED_ON", {"cpu"})
    paced = trained(tmp_path / "a", OFFLOAD | keys(batch=8, training__steps=2))
    assert left[4:] == [
        ("", ["layers.0"], ["layers.1", "output"]),
        ("layers.0", ["layers.1"], ["output"]),
        ("layers.1", ["output"], []),
        ("output", [], []),
    ]
    resident = trained(tmp_path / "b", keys(batch=8, training__steps=2))
    for ours, theirs in zip(paced, resident, strict=True):
        torch.testing.assert_close(ours.master, theirs.master, atol=1e-7, rtol=0)


def test_nothing_is_launched_before_the_next_tokens_are_on_their_way(monkeypatch):
    monkeypatch.setattr("torchtitan_like.optim.optimizer.PACED_ON", {"cpu"})
    trainer = entry.build(load_config(flags(BASE_JOB | JOB | OFFLOAD)))
    text = torch.arange(8 * 32).view(8, 32)
    trainer.step.forward_backward(Batch(text, text))
    before = [weight.master.clone() for weight in trainer.weights]
    trainer.optimizer.step(1e-2, 1, 1)
    assert all(w.master.equal(old) for w, old in zip(trainer.weights, before, strict=True))
    trainer.optimizer.wait()
    assert not any(w.master.equal(old) for w, old in zip(trainer.weights, before, strict=True))


@pytest.mark.parametrize("early", [1, 7, 256])
def test_a_prefetch_moves_copies_earlier_and_adds_none(tmp_path, monkeypatch, early):
    copies, copy, step = [], offload._copy, entry.Optimizer.step
    at_steps = []
    monkeypatch.setattr(offload, "_copy", lambda *both: copies.append(copy(*both)))
    monkeypatch.setattr(
        entry.Optimizer, "step", lambda *given: (at_steps.append(len(copies)), step(*given))
    )
    weights = trained(tmp_path / "a", OFFLOAD | keys(optimizer__offload_prefetch=early))
    chunks = sum(-(-weight.master.numel() // 5000) for weight in weights)
    assert at_steps == [2 * chunks * done + min(early, chunks) for done in range(3)]
    assert len(copies) == 2 * chunks * 3
    assert_same(weights, trained(tmp_path / "b", {}))


def test_weights_restored_after_a_skipped_step_replace_the_prefetched():
    job = BASE_JOB | JOB | OFFLOAD | keys(optimizer__offload_prefetch=4)
    trainer, text = entry.build(load_config(flags(job))), torch.arange(8 * 32).view(8, 32)
    trainer.step.forward_backward(Batch(text, text))
    trainer.optimizer.grad_norm()
    trainer.optimizer.wait()
    trainer.weights[0].master.numpy()[:] = 0.5
    trainer.optimizer.refresh_copies()
    trainer.optimizer.step(0, 1, 1)
    trainer.optimizer.wait()
    assert trainer.weights[0].master.eq(0.5).all()


@given(
    early=st.integers(1, 9),
    calls=st.lists(
        st.tuples(
            st.sampled_from(["prefetch", "update", "write"]),
            st.lists(st.integers(0, 2), unique=True),
        ),
        max_size=12,
    ),
)
@example(
    early=4, calls=[("prefetch", [0, 1]), ("update", [1]), *[("update", [0])] * 2, ("update", [1])]
)
def test_an_update_never_reads_an_outdated_prefetch(early, calls):
    """Whatever a fork does between them: skip some weights, reorder them, or write to one."""
    states = [list(torch.zeros(2, size)) for size in (2, 1, 5)]
    expected = [0] * len(states)
    link = offload.Offload(torch.device("cpu"), rows=2, largest=2, early=early)
    for call, picked in calls:
        if call == "prefetch":
            link.prefetch(states[index] for index in picked)
            continue
        for index in picked:
            expected[index] += 1
            if call == "write":
                states[index][1].add_(1)
            else:
                grad = torch.ones_like(states[index][0])
                link.stream(lambda grad, _, moment: moment.add_(grad), grad, states[index], [])
    assert [moment.unique().tolist() for _, moment in states] == [[each] for each in expected]


@pytest.mark.parametrize("share", [0, 0.4, 1])
def test_a_cast_gets_each_steps_new_masters_without_reading_the_host(tmp_path, monkeypatch, share):
    seen = []
    casts = {"layers.1": lambda masters: seen.append((masters, deepcopy(masters)))}
    monkeypatch.setattr(entry.fp8, "parameter_casts", lambda *_: casts)
    monkeypatch.setattr(entry, "offload_share", lambda config, world: share)
    weights = [w for w in trained(tmp_path, {}) if w.name.startswith("layers.1.")]
    assert len(seen) == 1 + 3  # the initial weights, and each step's
    for weight in weights:
        given, values = (each[weight.name] for each in seen[-1])
        assert values.equal(weight.master)
        assert (given.data_ptr() != weight.master.data_ptr()) == weight.offloaded


def test_bf16_gradients_are_an_explicit_choice(tmp_path):
    bf16 = keys(precision="bfloat16", training__steps=1, model__n_layers=1)
    exact = trained(tmp_path / "a", bf16)
    rounded = trained(tmp_path / "b", bf16 | keys(training__gradient_dtype="bfloat16"))
    for ours, theirs in zip(rounded, exact, strict=True):
        assert 1e-4 < relative_error(ours.state["exp_avg"], theirs.state["exp_avg"]) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [16, 128])
def test_the_error_of_summing_gradients_in_bf16(tmp_path, microbatches):
    """On real text, from the initial weights. `pytest -s` shows the figures in docs/offload.md."""

    def gradients(name, **settings):
        job = keys(
            training__steps=1,
            training__global_batch_size=microbatches,
            training__dataset="builtin",
            training__max_norm=1e9,
            batch=1,
            optimizer__beta1=0,
            job__dump_folder=tmp_path / name,
        )
        small = {key: value for key, value in BASE_JOB.items() if key != "model.vocab_size"}
        weights = entry.train(load_config(flags(small | job | keys(**settings)))).weights
        return [weight.state["exp_avg"] for weight in weights]

    exact, summed_in_fp32 = gradients("a"), gradients("b", precision="bfloat16")
    summed_in_bf16 = gradients("c", precision="bfloat16", training__gradient_dtype="bfloat16")
    wide, narrow = (max(map(relative_error, x, exact)) for x in (summed_in_fp32, summed_in_bf16))
    print(f"{microbatches} microbatches: {wide:.2%} in fp32, {narrow:.2%} in BF16")
    # Each sum is off by up to 2^-9 of its value, and such errors add up as a random walk.
    assert wide < narrow < wide + microbatches**0.5 * 2**-9


def test_too_little_host_memory_is_found_before_allocating(tmp_path, monkeypatch):
    memory = SimpleNamespace(total=2**40, available=2**30)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "_cgroup_limits", list)
    with pytest.raises(UserError, match=r"needs 13\.8 GiB of host memory .* 1\.0 GiB is free"):
        entry.train(load_config(["--model.flavor=1B", "--optimizer.offload=cpu"]))
