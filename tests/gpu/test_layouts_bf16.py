"""On NCCL and in BF16, a layout's gradients are as close to fp32's as one rank's are."""

import json
import pickle
import re
from pathlib import Path

import pytest

from tests.gpu.parity import FP32, assert_losses_close, launcher, worst_error_ratio
from tests.support import assert_ran, assert_same_training, keys

COMPILE = keys(compile__enable=True)
BLOCKS = COMPILE | keys(compile__components="model")
ASYNC_TP = keys(tp=2, async_tp=True) | COMPILE
BY_OP = keys(recompute="selective", activation_checkpoint__selective_ac_option="op")

LAYOUTS = {
    "two": {
        "fsdp": keys(batch=2),
        "fsdp-once": keys(batch=1, parallelism__fsdp_reduce_scatter="step"),
        "replicas": keys(replicate=2, batch=4),
        "tp-accumulate": keys(tp=2, batch=2, fold=False),
        "pp": keys(pp=2, microbatch=2),
        "pp-v-shape": keys(pp=2, microbatch=2, schedule="ZBVZeroBubble"),
        "cp": keys(cp=2),
    },
    "compiled": {
        "async-tp": ASYNC_TP,
        "cp-compile-recompute": keys(cp=2, compile__components="model") | COMPILE | BY_OP,
    },
    "overlapped": {
        "cp-compile": keys(cp=2) | BLOCKS,
        "pp-v-shape-compile": keys(pp=2, microbatch=2, schedule="ZBVZeroBubble") | BLOCKS,
    },
    "recomputed": {
        "async-tp-recompute": ASYNC_TP | keys(recompute="full", compile__components="model"),
    },
    "four": {
        "fsdp-tp": keys(tp=2, batch=4),
        "tp-pp": keys(tp=2, pp=2, microbatch=2, schedule="Interleaved1F1B"),
    },
}
TRAINS = keys(optimizer__lr=1e-3, optimizer__beta1=0.9, training__max_norm=0.1)
TIED = FP32 | keys(model__tie_embeddings=True, model__n_layers=3)
LAUNCHES = {
    "one": (
        1,
        {
            "fp32": FP32,
            "bf16": {},
            "tied": TIED,
            "accumulate-compiled": keys(batch=2) | COMPILE,
            "torch-adamw": FP32 | TRAINS,
            "compiled-adamw": FP32 | TRAINS | COMPILE | keys(compile__components="optimizer"),
            "syncs": (
                keys(training__steps=5, metrics__log_freq=10, validation__enable=False)
                | COMPILE
                | keys(compile__components="optimizer"),
                "device_syncs",
            ),
            "profiled": keys(
                training__steps=4,
                profiling__profile_freq=4,
                profiling__enable_profiling=True,
                profiling__enable_memory_snapshot=True,
            ),
        },
    ),
    "two": (
        2,
        LAYOUTS["two"]
        | {"cp-fp32": keys(cp=2) | FP32, "broken": (keys(tp=2), "removed_reduction")},
    ),
    "compiled": (2, LAYOUTS["compiled"]),
    "overlapped": (
        2,
        LAYOUTS["overlapped"]
        | {"traced": (keys(cp=2, training__steps=2) | BLOCKS, "order_of_kernels")},
    ),
    "recomputed": (2, LAYOUTS["recomputed"]),
    "four": (4, LAYOUTS["four"]),
    "three": (3, {"tied-pp": TIED | keys(pp=3, microbatch=2)}),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return launcher(tmp_path_factory, LAUNCHES)


@pytest.mark.parametrize(
    ("launch", "name"),
    [("one", "accumulate-compiled")] + [(k, name) for k, each in LAYOUTS.items() for name in each],
)
def test_matches_one_rank(run, launch, name):
    outcome, one = run(launch)[name], run("one")
    assert worst_error_ratio(outcome, one["bf16"], one["fp32"]) <= 1.5
    assert_losses_close(outcome, one["fp32"], 1e-3)


def test_a_removed_reduction_fails_the_check(run):
    broken, one = run("two")["broken"], run("one")
    assert not any(broken.errors)
    del broken.tensors["unequal replicas"]  # that alone gives it away; so must the error
    assert worst_error_ratio(broken, one["bf16"], one["fp32"]) > 10


def test_each_context_parallel_gather_runs_beside_compute(run):
    assert_ran(traced := run("overlapped")["traced"])
    for *_, order in traced.notes:
        print(order)
        beside = re.findall("G([^W]*)W", order)
        assert len(beside) == 2 * order.count("R") > 0
        assert all(re.search("[ma]", each) for each in beside), order


def test_context_parallelism_in_fp32(run):
    assert_same_training(run("two")["cp-fp32"], run("one")["fp32"], tolerance=1e-4)


def test_the_two_ends_of_a_pipeline_exchange_a_tied_gradient(run):
    assert_same_training(run("three")["tied-pp"], run("one")["tied"], tolerance=1e-4)


def test_async_tp_fuses(run):
    log = "\n".join(run("compiled")["async-tp"].notes[0])
    print(log)
    assert ("4", "4") in re.findall(r"async-TP fused (\d+) of (\d+)", log)


def test_the_compiled_update_is_torchs(run):
    assert_same_training(run("one")["compiled-adamw"], run("one")["torch-adamw"])


def test_a_step_that_logs_nothing_waits_once(run):
    outcome = run("one")["syncs"]
    assert_ran(outcome)
    assert [len(waits) for waits in outcome.notes[0][1:4]] == [1, 1, 1], outcome.notes[0]


def test_traces_and_snapshots(run):
    outcome = run("one")["profiled"]
    assert_ran(outcome)
    trace, snapshot = (Path(m[6:]) for m in outcome.notes[0] if m.startswith("wrote "))
    assert any(
        event.get("cat") == "kernel" for event in json.loads(trace.read_text())["traceEvents"]
    )
    assert pickle.loads(snapshot.read_bytes())["segments"]
