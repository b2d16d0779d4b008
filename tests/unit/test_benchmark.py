"""The benchmark times what the shipped configs train."""

import math
from types import SimpleNamespace

import pytest

import benchmarks
from benchmarks import VARIANTS
from benchmarks.launch import Finished
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError

# Only for `benchmarks`: torch's own imports need the real `find_spec`.
EVERY_PEER_INSTALLED = SimpleNamespace(util=SimpleNamespace(find_spec=lambda name: True))


def test_the_fp8_variant_is_the_shipped_fp8_config():
    timed = load_config(["--job.config_file=llama_8b.toml", *VARIANTS["fp8"].split()], 1)
    shipped = load_config(["--job.config_file=llama_8b_fp8.toml"], 1)
    assert shipped.fp8.params and shipped.fp8.output
    assert (timed.model, timed.training, timed.fp8) == (
        shipped.model,
        shipped.training,
        shipped.fp8,
    )


@pytest.mark.parametrize(
    ("workload", "captured"), [("100m", {"megatron-bf16-graphs": True}), ("moe-l4", {})]
)
def test_a_peer_gets_graphs_only_where_it_can_capture(monkeypatch, tmp_path, workload, captured):
    graphed = {}

    def launch(module, flags, folder, ranks):
        name = folder.name.removeprefix(f"{workload}-")
        graphed[name] = load_config(flags, ranks).compile.cuda_graphs

    monkeypatch.setattr(benchmarks, "launch", launch)
    monkeypatch.setattr(benchmarks, "importlib", EVERY_PEER_INSTALLED)
    list(benchmarks._run_workload(workload, ["graphs", "bf16"], [], benchmarks.PEERS, tmp_path))
    plain = dict.fromkeys(("bf16", "torchtitan-bf16", "megatron-bf16"), False)
    assert graphed == {"graphs": True} | plain | captured


@pytest.mark.parametrize(
    ("workload", "flags", "peers"),
    [
        ("fsdp8", "--parallelism.tensor_parallel_degree 2", {"torchtitan-bf16", "megatron-bf16"}),
        ("fsdp8", "--parallelism.pipeline_parallel_degree 2", set()),
        ("fsdp8", "--parallelism.data_parallel_replicate_degree 2", set()),
        (
            "fsdp8",
            f"{benchmarks.WORKLOADS['moe-l4']} --parallelism.expert_parallel_degree 8",
            set(),
        ),
        ("8b-l8", "--optimizer.offload cpu", {"deepspeed-bf16"}),
        ("tp8", "--optimizer.offload cpu", set()),
    ],
)
def test_a_peer_runs_only_beside_a_layout_that_it_is_given(
    monkeypatch, tmp_path, workload, flags, peers
):
    monkeypatch.setattr(benchmarks, "launch", lambda *_: None)
    monkeypatch.setattr(benchmarks, "importlib", EVERY_PEER_INSTALLED)
    runs = benchmarks._run_workload(workload, ["bf16"], flags.split(), benchmarks.PEERS, tmp_path)
    assert {run.trainer for run in runs} == {"bf16"} | peers


@pytest.mark.parametrize("bad", [None, math.nan, math.inf])
def test_a_run_whose_loss_is_not_finite_gives_no_speed(monkeypatch, capsys, bad):
    def launch(module, flags, folder, ranks):
        losses = {5: 9.0, 10: bad if folder.name.endswith("muon") else 8.0, 15: 7.0}
        rest = {"tokens_per_second": 1234, "peak_memory_gib": 1}
        return Finished([{"step": step, "loss": loss} | rest for step, loss in losses.items()], 1)

    monkeypatch.setattr(benchmarks, "launch", launch)
    with pytest.raises(UserError, match="Not every run"):
        benchmarks.main(["1b", "--variants", "bf16", "muon", "--alone"])
    good, diverged = (row.split() for row in capsys.readouterr().out.splitlines()[-2:])
    assert (good[:3], good[-1]) == (["1b", "bf16", "1,234"], "7.000")
    assert diverged == ["1b", "muon", "failed"]


@pytest.mark.parametrize("workload", benchmarks.WORKLOADS)
def test_all_trainers_get_one_text_one_scheme_and_the_same_links(monkeypatch, tmp_path, workload):
    jobs = []

    def launch(module, flags, folder, ranks):
        jobs.append(load_config([word for word in flags if word not in ("varlen", "flex")], ranks))

    monkeypatch.setattr(benchmarks, "launch", launch)
    monkeypatch.setattr(benchmarks, "importlib", EVERY_PEER_INSTALLED)
    list(benchmarks._run_workload(workload, ["bf16"], [], benchmarks.PEERS, tmp_path))
    ours, *peers = jobs
    assert ours.training.dataset == "builtin" or ours.training.dataset_path
    assert (ours.model.init, ours.model.tokenizer_path) == ("torchtitan", "bytes")
    assert (ours.comm.mode == "emulated") == (workload in benchmarks.RANKS)
    assert not ours.checkpoint.enable and not ours.validation.enable
    assert workload != "100m" or ours.training.global_batch_size == 8
    alone = ("8b", "8b-shipped", "8b-tuning", "qwen-tuning", "moe-node")
    assert bool(peers) == (workload not in alone)
    for peer in peers:
        assert (peer.model, peer.training, peer.comm) == (ours.model, ours.training, ours.comm)
        assert peer.activation_checkpoint.mode != "auto"
