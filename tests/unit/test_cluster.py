"""The parts of surviving a cluster that one process can check."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.numa import binding

from tests.unit.config.configs import load, refusal
from torchtitan_like.checkpoint import tensors
from torchtitan_like.checkpoint.state import Shard
from torchtitan_like.cluster import machine, start
from torchtitan_like.cluster.exchange import Exchange
from torchtitan_like.cluster.stall import Report, explain, oldest_unfinished
from torchtitan_like.config.schema import Training
from torchtitan_like.errors import UserError
from torchtitan_like.estimate.constants import find_gpu
from torchtitan_like.fp8 import support
from torchtitan_like.parallel.pipeline import forward_ticks


def on_threads(ranks, work, timeout=30):
    store = dist.HashStore()
    with ThreadPoolExecutor(ranks) as pool:
        return store, list(
            pool.map(lambda r: work(Exchange(store, r, ranks, timeout)), range(ranks))
        )


def test_an_exchange_delivers_in_order_and_leaves_no_keys():
    def work(exchange):
        rank, branch = exchange.rank, exchange.branch()
        return exchange.all_gather(rank), branch.scatter(["a", "b", "c"]), exchange.gather(-rank)

    store, results = on_threads(3, work)
    assert results == [([0, 1, 2], "a", [0, -1, -2]), ([0, 1, 2], "b", []), ([0, 1, 2], "c", [])]
    assert store.num_keys() == 0


def test_an_exchange_with_no_watchdog_names_the_missing_rank():
    with pytest.raises(UserError, match=r"Rank\(s\) 2 did not arrive within 0.2 s"):
        on_threads(3, lambda exchange: exchange.rank == 2 or exchange.gather(0), timeout=0.2)


def test_the_verdict_prefers_a_failure_then_silence_then_a_rank_that_is_not_waiting():
    hosts, waits, stuck = ["a", "a", "b"], Report(5, "all_reduce", "  w"), Report(4, None, "  s")
    failed = Report(5, None, "", "out of memory")
    assert explain(hosts, {0: stuck, 2: failed}) == "Rank 2 on b, in step 5, failed: out of memory"
    assert explain(hosts, {0: waits, 1: stuck}).startswith("Rank 2 on b, in step 4, did not")
    assert explain(hosts, {0: waits, 1: stuck, 2: stuck}).endswith("1 more: 2. It is at:\n  s")
    assert "suspect the network" in explain(hosts, {0: waits, 1: waits, 2: waits})


@pytest.mark.parametrize(
    ("record", "oldest"),
    [
        ("pp send 0->1, pp recv 0<-1, pp coalesced done, tp all_reduce done", None),
        ("pp send 0->1, tp all_reduce done, pp coalesced done, tp all_gather", "all_gather"),
        ("pp send 0->1, pp coalesced done, pp recv 0<-1, pp coalesced", "coalesced"),
        ("pp send 0->1, pp coalesced done, pp recv 0<-1, tp coalesced done", "recv"),
    ],
)
def test_a_finished_batch_of_sends_is_not_taken_for_a_wait(record, oldest):
    entries = [
        {
            "process_group": [group, "undefined"],
            "profiling_name": f"nccl:{name}",
            "retired": "done" in rest,
            "state": "completed" if "done" in rest else "scheduled",
        }
        for group, name, *rest in map(str.split, record.split(", "))
    ]
    assert oldest_unfinished(entries) == (oldest and f"nccl:{oldest}")


@pytest.mark.parametrize(
    ("hip", "capability", "precision", "message"),
    [("6.4", (9, 4), "float32", "AMD"), (None, (7, 5), "bfloat16", "T4 cannot compute")],
)
def test_a_gpu_without_our_kernels_is_refused(hip, capability, precision, message):
    training, gpu = Training(mixed_precision_param=precision), torch.device("cuda", 0)
    with (
        patch.object(torch.version, "hip", hip),
        patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        patch.object(torch.cuda, "get_device_name", lambda device: "T4"),
        pytest.raises(UserError, match=message),
    ):
        machine.check_gpu(training, gpu)


def test_a_second_save_plans_nothing_and_both_read_back(tmp_path):
    whole, calls = torch.arange(24.0).view(6, 4), []

    def work(exchange):  # ranks 0 and 2 are replicas
        rows = range(3, 6) if exchange.rank == 1 else range(3)
        writer = tensors.TensorWriter(SimpleNamespace(rank=exchange.rank, exchange=exchange))
        for save in (1, 2):
            pieces = [Shard("weights", "w", (6, 4), (rows, range(4)), save * whole[list(rows)])]
            writer.plan(pieces, None)
            folder = tmp_path / str(save)
            sums = writer.finish(folder, writer.write(folder, pieces, None))
        return sums

    def counted(name):
        function = getattr(tensors, name)
        return patch.object(tensors, name, lambda *a: calls.append(a[0]) or function(*a))

    with counted("_choose_writers"), counted("_index"):
        _, (sums, *_) = on_threads(3, work)
    assert len(list(filter(None, calls))) == 2 and len(sums) == 3
    for save in (1, 2):
        out = torch.empty(6, 4)
        tensors.Reader(tmp_path / str(save), sums).read("w", (range(6), range(4)), out)
        assert out.equal(save * whole)


def test_a_missing_shard_is_not_saved_in_silence():
    half = Shard("weights", "w", (6, 4), (range(3), range(4)), torch.zeros(3, 4))
    with pytest.raises(RuntimeError, match="do not add up to the whole of w"):
        tensors.TensorWriter(SimpleNamespace(rank=0, exchange=None)).plan([half], None)


@given(st.integers(2, 5), st.sampled_from(["plain", "loop", "v"]), st.integers(0, 30))
def test_a_pipeline_stays_full_while_it_validates(ranks, shape, batches):
    order = [*range(ranks)] + {"plain": [], "loop": [*range(ranks)], "v": [*range(ranks)][::-1]}[
        shape
    ]
    plan = [SimpleNamespace(index=i, rank=r, last=i == len(order) - 1) for i, r in enumerate(order)]
    ticks = list(forward_ticks(plan, lambda number: number < batches))
    assert all(len({stage.rank for stage, _ in tick}) == len(tick) for tick in ticks)
    for batch in range(batches):
        run = [stage.index for tick in ticks for stage, number in tick if number == batch]
        assert run == list(range(len(plan)))
    assert len(ticks) <= batches * len(plan) // ranks + len(plan)


@pytest.mark.parametrize("version", [1, 2])
def test_the_limit_of_a_nested_cgroup_counts_and_its_page_cache_is_free(
    tmp_path, monkeypatch, version
):
    line, root, limit, used, total = {
        1: ("4:memory:", "memory", "limit_in_bytes", "usage_in_bytes", "total_"),
        2: ("0::", "", "max", "current", ""),
    }[version]
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}/slurm/job_7/step_0\n")
    for group, most in {"slurm/job_7": 5000, "slurm/job_7/step_0": "max", "other": 1}.items():
        (folder := tmp_path / root / group).mkdir(parents=True)
        (folder / f"memory.{limit}").write_text(f"{most}\n")
        (folder / f"memory.{used}").write_text("4000\n")
        (folder / "memory.stat").write_text(f"{total}active_file 500\n{total}inactive_file 700\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    assert (machine.host_memory(), machine.free_host_memory()) == (5000, 2200)


def test_the_limit_on_open_files_is_raised_or_refused():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, before[1]))
        start.allow_descriptors(512)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * 512 + 64
        if before[1] > 0:
            with pytest.raises(UserError, match="ulimit -Hn"):
                start.allow_descriptors(before[1])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_a_rank_moves_to_the_cores_of_its_gpus_numa_node():
    before = os.sched_getaffinity(0)
    try:
        # With autospec, the stand-in takes only the arguments that this torch's function takes.
        name = "_node_get_logical_cpus_to_bind_to"
        with patch.object(binding, name, autospec=True, return_value={min(before)}):
            start.bind_to_numa_node(0)
        assert os.sched_getaffinity(0) == {min(before)}
    finally:
        binding._bind_all_threads_in_current_process_to_logical_cpus(logical_cpu_indices=before)


@pytest.mark.parametrize(
    ("recipe", "capability", "cuda", "message"),
    [("mxfp8", (12, 0), "13.0", "compute capability 12"), ("block", (9, 0), "12.8", "CUDA 12.9")],
)
def test_a_recipe_that_this_gpu_or_cuda_lacks_is_refused(recipe, capability, cuda, message):
    with (
        patch.object(torch.cuda, "get_device_capability", lambda device: capability),
        patch.object(torch.cuda, "get_device_name", lambda device: "GPU"),
        patch.object(torch.version, "cuda", cuda),
        pytest.raises(UserError, match=message),
    ):
        support.check_fp8(load(f"--fp8.enable --fp8.recipe {recipe}"), torch.device("cuda"))


def test_gpus_are_known_by_the_names_that_cuda_gives():
    names = {"NVIDIA H800": 989, "NVIDIA H20": 148, "NVIDIA H200": 989, "NVIDIA B300 SXM6 AC": 2250}
    assert {name: find_gpu(name).flops / 1e12 for name in names} == names


@pytest.mark.parametrize("value", ["0", "-1", "inf", "None"])
def test_each_guess_at_turning_clipping_off_is_told_how(value):
    assert "1e30 turns clipping off" in refusal(f"--training.max_norm={value}")


def test_the_8b_config_says_what_works_on_256_gpus():
    assert "context_parallel_degree" in refusal(file="llama_8b.toml", ranks=256)
    for ranks in (1, 8, 128):
        load(file="llama_8b.toml", ranks=ranks)
    load("--parallelism.context_parallel_degree 2", file="llama_8b.toml", ranks=256)
