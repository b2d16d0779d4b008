"""Each technique runs on emulated links. `benchmark.py emulation` checks their times."""

import importlib.util
import json
import os
from collections import Counter

import pytest

from tests.support import flags, keys, read_metrics, run_python, small_job, write_tokens

pytestmark = pytest.mark.slow

RANKS = 16
JOB = keys(
    model__dim=1024,
    model__n_layers=2,
    model__n_heads=8,
    model__n_kv_heads=4,
    model__ffn_dim=1024,
    training__seq_len=512,
    training__steps=4,
    training__global_batch_size=32,
    training__loss_chunk_tokens=512,
    batch=2,
    precision="bfloat16",
    comm__mode="emulated",
)
COMPILED = keys(compile__enable=True)
EXPERTS = keys(model__n_experts=16, model__expert_ffn_dim=128, ep=8)
TE = keys(model__block="te_modules", fp8__enable=True)
# Each job, with the axes on which it must report link time
CASES = {
    "hsdp-muon": (keys(replicate=2, optimizer__name="Muon"), {"fsdp", "replicate", "optimizer"}),
    "offload": (keys(optimizer__offload="cpu"), {"fsdp"}),
    "tp-compiled": (COMPILED | keys(tp=2), {"fsdp", "tp"}),
    "cp-compiled": (COMPILED | keys(cp=2), {"fsdp", "cp"}),
    "experts-compiled": (COMPILED | EXPERTS, {"fsdp", "ep", "expert_fsdp"}),
    "te-tp-cp": (TE | keys(tp=2, cp=2), {"fsdp", "tp", "cp"}),
    "graphs": (COMPILED | keys(tp=2, compile__cuda_graphs=True), {"fsdp", "tp"}),
    "pipeline": (keys(pp=2), {"fsdp", "pp"}),
}


def on_gpu(*arguments, **more):
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")} | more
    done = run_python(*arguments, env=env, cold=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def train(folder, settings):
    job = small_job(folder, JOB | settings)
    write_tokens(folder / "tokens.npy", count=300_000)
    return on_gpu("train.py", *flags(job), WORLD_SIZE=str(RANKS))


def test_each_collective_gets_real_values():
    wrapper = ("-m", "torchtitan_like.emulation", "--ranks=4", "--rank=1")
    done = on_gpu(*wrapper, "tests/emulated_values.py", "cuda")
    assert done.stdout == "all checked\n" and "exposed" in done.stderr


@pytest.mark.parametrize("name", CASES)
def test_each_step_is_finite_and_reports_its_axes(tmp_path, name):
    settings, axes = CASES[name]
    if "model.block" in settings and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    done = train(tmp_path, settings)
    print(done.stderr)
    lines = read_metrics(tmp_path / "run")
    assert all(line["emulated/loss"] is not None and line["emulated/grad_norm"] for line in lines)
    for axis in axes:
        assert 0 <= lines[-1][f"exposed_seconds/{axis}"] <= lines[-1][f"link_seconds/{axis}"]
        assert lines[-1][f"link_seconds/{axis}"] > 0
    assert ("captured the passes" in done.stderr) == (name == "graphs")


def test_the_link_time_of_an_update_is_in_the_next_line_even_across_a_validation(tmp_path):
    validating = keys(validation__enable=True, validation__freq=2, data__holdout_fraction=0.1)
    train(tmp_path, validating | keys(optimizer__name="Muon"))
    lines = read_metrics(tmp_path / "run")
    assert "emulated/val_loss" in lines[1]
    assert ["link_seconds/optimizer" in line for line in lines] == [False, True, True, True]


def test_a_trace_shows_the_collectives_and_the_copies_of_async_tp(tmp_path):
    job = COMPILED | keys(tp=2, async_tp=True, training__seq_len=2048)
    job |= keys(profiling__enable_profiling=True, profiling__profile_freq=4)
    train(tmp_path, job)
    assert read_metrics(tmp_path / "run")[-1]["emulated/loss"] is not None
    (trace,) = (tmp_path / "run").rglob("rank-0.json")
    names = Counter(event["name"] for event in json.loads(trace.read_text())["traceEvents"])
    assert names["emulated_collective"] and names["emulated all_gather on fsdp"]
    # Each fused op reads its one peer. There are four or more in each block of each microbatch.
    assert names["Memcpy HtoD (Pinned -> Device)"] >= 4 * 2 * 2
