"""The benchmark times what the shipped configs train."""

import pytest

from torchtitan_like.config import load_config
from torchtitan_like.tools import benchmark
from torchtitan_like.tools.benchmark import VARIANTS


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

    monkeypatch.setattr(benchmark, "launch", launch)
    monkeypatch.setattr(benchmark.importlib.util, "find_spec", lambda name: True)
    list(benchmark._run_workload(workload, ["graphs", "bf16"], [], benchmark.PEERS, tmp_path))
    plain = dict.fromkeys(("bf16", "torchtitan-bf16", "megatron-bf16"), False)
    assert graphed == {"graphs": True} | plain | captured
