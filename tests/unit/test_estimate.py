"""The estimator's arithmetic, and what the trainer does with it."""

import re
import shlex
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

import train as entry
from tests.support import flags, keys, small_job
from torchtitan_like import estimate
from torchtitan_like.cluster import machine
from torchtitan_like.config import load_config
from torchtitan_like.config.keys import Auto
from torchtitan_like.config.schema import ActivationCheckpoint
from torchtitan_like.errors import UserError
from torchtitan_like.estimate import GIB, activations
from torchtitan_like.estimate.advice import changed, ways_to_fit
from torchtitan_like.estimate.constants import GPUS
from torchtitan_like.estimate.rank_plan import distinct_ranks, plan_rank
from torchtitan_like.log import log
from torchtitan_like.runtime import memory
from torchtitan_like.tools.plan.speed import Cluster, step_time

H100 = GPUS["H100"]
LLAMA_8B = keys(model__flavor="8B", training__seq_len=8192, batch=1, compile__enable=True)
BASE = load_config(flags(LLAMA_8B), 1)


def llama_8b(ranks=1, **short):
    rest = keys(parallelism__data_parallel_shard_degree=-1, training__global_batch_size=-1)
    return changed(BASE, rest | keys(**short), ranks)


def suggestions(text):
    return [shlex.split(way) for way in re.findall(r"(--\S.*?) \([\d.]+ GiB\)", text)]


@settings(max_examples=15)
@given(st.integers(1, 8), st.sampled_from(["GPipe", "Interleaved1F1B"]), st.integers(16, 40))
def test_the_ranks_hold_the_model_and_none_needs_more_than_the_worst(pp, schedule, layers):
    config = llama_8b(pp, pp=pp, schedule=schedule, batch=2 * pp, model__n_layers=layers)
    held = sum(plan_rank(config, 2, rank).parameters for rank in range(pp))
    assert held == estimate.parameter_count(config.model)
    peaks = [estimate.peak_memory(config, 2, rank, 0).total for rank in range(pp)]
    assert estimate.worst_memory(config, 2, H100.memory).total == max(peaks)
    assert all(estimate.memory_floor(config, 2, rank).total < peaks[rank] for rank in range(pp))


@pytest.mark.parametrize("schedule", ["1F1B", "Interleaved1F1B", "InterleavedZeroBubble"])
@pytest.mark.parametrize(("pp", "microbatches"), [(2, 8), (4, 4), (4, 12)])
@pytest.mark.parametrize("compiled", [False, True])
def test_microbatches_in_flight_are_those_of_torchs_schedule(schedule, pp, microbatches, compiled):
    config = llama_8b(pp, pp=pp, schedule=schedule, batch=microbatches, compile__enable=compiled)
    frees = "I" if compiled else "W"  # a compiled block has its whole backward at the first turn
    for rank, actions in enumerate(get_schedule_ops(schedule, pp, microbatches)):
        flying = most = 0
        for action in filter(None, actions):
            flying += {"F": 1, "B": -1, frees: -1}.get(action.computation_type.value, 0)
            most = max(most, flying)
        assert sum(activations.in_flight(plan_rank(config, 2, rank))) == most


def test_a_pipeline_of_equal_stages_has_the_textbook_bubble():
    shape = {"model__vocab_size": 2, "pp": 4, "batch": 12}
    for schedule, share in (("1F1B", 3 / 15), ("Interleaved1F1B", 3 / 27)):
        config = llama_8b(4, schedule=schedule, **shape)
        timing = step_time(config, Cluster(H100))
        assert timing.bubble / (timing.total - timing.update) == pytest.approx(share)
        assert len(distinct_ranks(config)) == 3


def test_only_traffic_between_nodes_feels_the_network():
    def slowdown(config):
        fast, slow = (step_time(config, Cluster(H100, network=x)).total for x in (50e9, 1e9))
        return slow / fast

    assert slowdown(llama_8b(8, tp=8)) == 1
    assert slowdown(llama_8b(64)) > 2


def test_auto_offloads_no_more_than_it_must():
    config = llama_8b(optimizer__offload="auto", recompute="full")
    shares = [estimate.offload_share(config, 2, 0, gib * GIB) for gib in (20, 60, 80, 200)]
    assert 1 == shares[0] > shares[1] > shares[2] > shares[3] == 0
    peak = estimate.peak_memory(config, 2, 0, shares[2])
    assert 0.9 * 80 * GIB < peak.total < 0.95 * 80 * GIB
    assert peak.host == pytest.approx(shares[2] * 12 * 8_030_261_248)


@pytest.mark.parametrize(("ranks", "batch"), [(1, 1), (8, 4)])
def test_each_suggestion_loads_fits_and_keeps_the_global_batch(ranks, batch):
    job = flags(LLAMA_8B | keys(batch=batch))
    ways = suggestions(ways_to_fit(load_config(job, ranks), 2, H100.memory))
    assert ways
    for way in ways:
        config = load_config([*job, *way], ranks)
        assert config.training.global_batch_size == ranks * batch
        assert estimate.worst_memory(config, 2, H100.memory).total < H100.memory


def test_a_prefetch_trades_memory_for_time_and_is_the_first_thing_to_give_up():
    plain, some, most = (
        llama_8b(optimizer__offload="cpu", optimizer__offload_prefetch=chunks)
        for chunks in (0, 20, 256)
    )
    before, after = (estimate.peak_memory(job, 2, 0, 1).buffers for job in (plain, some))
    assert after - before == 16 * 192 * 2**20
    assert step_time(some, Cluster(H100)).update < step_time(plain, Cluster(H100)).update
    assert suggestions(ways_to_fit(most, 2, H100.memory))[0] == ["--optimizer.offload_prefetch=4"]


def test_offload_is_not_suggested_to_a_host_without_room():
    assert "--optimizer.offload" in ways_to_fit(BASE, 2, H100.memory)
    assert "Use more GPUs" in ways_to_fit(BASE, 2, H100.memory, host_room=16 * GIB)


def test_the_trainer_warns_between_the_floor_and_the_estimate(monkeypatch):
    config = llama_8b(batch=2, model__n_layers=8, precision="bfloat16")
    floor, peak = estimate.memory_floor(config, 2, 0), estimate.peak_memory(config, 2, 0, 0)
    pp = SimpleNamespace(get_local_rank=lambda: 0)
    world = SimpleNamespace(device=torch.device("cpu"), size=1, pp=pp, gather=lambda x: [x])

    def warnings_with(room):
        said = []
        monkeypatch.setattr(machine, "host_memory", lambda: room)
        monkeypatch.setattr(log, "warning", said.append)
        memory.check_memory(config, world)
        memory.report_memory(config, world)
        return said

    assert warnings_with(peak.total + 1) == []
    (warning,) = warnings_with(floor.total + 1)
    assert "probably run out of memory" in warning
    assert suggestions(warning)
    with pytest.raises(UserError, match=r"needs at least .*--activation_checkpoint\.mode"):
        warnings_with(floor.total - 1)


def test_running_out_of_memory_suggests_less_than_the_job_took(tmp_path, monkeypatch):
    def build(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0. More")

    monkeypatch.setattr(entry, "build", build)
    monkeypatch.setattr(estimate.constants, "WORKSPACES", 0)  # they would dwarf so small a job
    job = flags(small_job(tmp_path))
    with pytest.raises(UserError, match=r"Tried to allocate 2\.00 GiB") as caught:
        entry.train(load_config(job))
    ways = suggestions(str(caught.value))
    before, *after = (
        estimate.peak_memory(load_config([*job, *way]), 4, 0, 0).total for way in [[], *ways]
    )
    assert after
    assert max(after) < 0.91 * before


def recomputed(option, layers):
    settings = ActivationCheckpoint(mode="selective", selective_ac_option=option)
    return [layer for layer in range(layers) if settings.covers(layer)]


@given(st.integers(1, 40), st.integers(0, 40))
def test_a_share_of_the_blocks_is_recomputed_evenly(some, others):
    assert recomputed("3", 7) == [2, 5]
    assert recomputed("3/8", 8) == [2, 5, 7]
    chosen = recomputed(f"{some}/{some + others}", 2 * (some + others))
    gaps = [later - earlier for earlier, later in pairwise(chosen)]
    assert len(chosen) == 2 * some
    assert max(gaps) - min(gaps) <= 1


@pytest.mark.parametrize("offload", ["none", "auto"])
@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_auto_recomputes_the_fewest_blocks_that_fit(ranks, offload):
    job = keys(optimizer__offload=offload, training__global_batch_size=16)

    def fits(count):
        share = keys(activation_checkpoint__selective_ac_option=f"{count or 1}/32")
        config = llama_8b(ranks, recompute="selective" if count else "none", **job | share)
        need = estimate.worst_memory(config, 2, H100.memory).total
        return need <= estimate.usable_memory(config, H100.memory) - 0.05 * H100.memory + 1

    chosen = estimate.fit_recompute(llama_8b(ranks, recompute="auto", **job), 2, H100.memory)
    count = sum(map(chosen.activation_checkpoint.covers, range(32)))
    assert count == next(filter(fits, range(32)), 32)


@pytest.mark.parametrize(
    ("ranks", "job", "chosen"),
    [
        (8, keys(model__n_layers=8), "step"),
        (8, {}, "microbatch"),  # whole gradients would take 30 GiB
        (8, keys(model__n_layers=8, training__global_batch_size=8), "microbatch"),
        (8, keys(model__n_layers=8, training__mixed_precision_reduce="bfloat16"), "microbatch"),
        (8, keys(model__n_layers=8, replicate=8), "microbatch"),
        (1, keys(model__n_layers=8), "microbatch"),
    ],
)
def test_auto_reduces_once_a_step_where_that_fits_and_saves_traffic(ranks, job, chosen):
    auto = keys(parallelism__fsdp_reduce_scatter="auto", training__global_batch_size=32)
    fitted = estimate.fit_memory(llama_8b(ranks, **auto | job), 2, H100.memory)
    assert fitted.parallelism.fsdp_reduce_scatter == chosen


def test_a_kept_block_costs_its_gathered_weights():
    few, more = (llama_8b(8, parallelism__fsdp_kept_blocks=count) for count in (1, 11))
    few, more = (estimate.peak_memory(job, 2, 0, 0).buffers for job in (few, more))
    assert more - few == 10 * 2 * (2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336)


def test_auto_keeps_as_many_blocks_as_fit_and_only_then_gradients():
    job = keys(parallelism__fsdp_kept_blocks=Auto(0), parallelism__fsdp_reduce_scatter="auto")
    job = llama_8b(8, training__global_batch_size=32, **job)
    layouts = [estimate.fit_memory(job, 2, gib * GIB).parallelism for gib in (40, 72, 100, 141)]
    none, some, every, spacious = (each.fsdp_kept_blocks for each in layouts)
    assert 0 == none < some < every == spacious == 32
    assert [each.fsdp_reduce_scatter for each in layouts] == [*["microbatch"] * 3, "step"]


@pytest.mark.parametrize(("ranks", "graphs", "offload"), [(1, False, "auto"), (16, "auto", "none")])
def test_auto_takes_cuda_graphs_where_nothing_has_to_be_offloaded(ranks, graphs, offload):
    job = keys(compile__cuda_graphs="auto", optimizer__offload="auto", validation__enable=True)
    fitted = estimate.fit_memory(llama_8b(ranks, recompute="auto", **job), 2, H100.memory)
    assert (fitted.compile.cuda_graphs, fitted.optimizer.offload) == (graphs, offload)


def test_auto_gives_cuda_graphs_up_for_a_job_that_fits_only_without_them():
    job = keys(compile__cuda_graphs="auto", validation__enable=True, lora__rank=16)
    config = llama_8b(1, recompute="auto", validation__local_batch_size=8, **job)
    assert estimate.fit_memory(config, 2, H100.memory).compile.cuda_graphs == "auto"
    assert estimate.fit_memory(config, 2, 28 * GIB).compile.cuda_graphs is False
    assert estimate.worst_memory(config, 2, 28 * GIB).total < 26 * GIB


def test_auto_keeps_no_blocks_where_resharding_is_asked_for():
    job = keys(parallelism__fsdp_kept_blocks=Auto(0))
    asked = job | keys(parallelism__fsdp_reshard_after_forward="always")
    fitted = [estimate.fit_memory(llama_8b(8, **each), 2, H100.memory) for each in (job, asked)]
    assert [each.parallelism.fsdp_kept_blocks > 0 for each in fitted] == [True, False]


def test_the_advice_takes_back_reducing_once_a_step():
    job = keys(parallelism__fsdp_reduce_scatter="step", training__global_batch_size=32)
    advice = ways_to_fit(llama_8b(8, **job), 2, H100.memory, on_gpu=True, host_room=1e12)
    assert "--parallelism.fsdp_reduce_scatter=microbatch" in advice


def test_the_trainer_recomputes_what_auto_chose(tmp_path, monkeypatch):
    job = keys(training__seq_len=512, training__loss_chunk_tokens=512, training__steps=1)
    half = load_config(flags(small_job(tmp_path, job | keys(recompute="selective"))))
    room = (estimate.peak_memory(half, 4, 0, 0).total + GIB) / 0.95 + 1
    monkeypatch.setattr(machine, "host_memory", lambda: room)
    said = []
    monkeypatch.setattr(log, "info", said.append)
    trainer = entry.train(changed(half, keys(recompute="auto"), 1))
    assert "recomputing 2 of 4 blocks" in said
    blocks = trainer.parts[0].layers.values()
    assert ["forward" in vars(block) for block in blocks] == [False, True, False, True]
