"""One compilation serves all blocks. One for each would be slow, and fail at the ninth."""

import importlib.util

import pytest

from tests.support import (
    Case,
    assert_ran,
    flags,
    keys,
    launch,
    read_metrics,
    run_python,
    small_job,
    write_documents,
    write_tokens,
)

pytestmark = pytest.mark.slow

JOB = keys(
    model__n_layers=2,
    training__steps=1,
    batch=4,
    compile__enable=True,
    compile__backend="eager",
    compile__components="model",
)
FP8 = keys(fp8__enable=True, fp8__emulate=True, model__block="native")
BY_OP = keys(recompute="selective", activation_checkpoint__selective_ac_option="op")
# Each step has other boundaries, and another number of them.
MASKED = keys(training__document_mask=True, data__eos_id=0, training__steps=5)
SPARSE = keys(model__n_experts=4, model__expert_ffn_dim=32, training__steps=3)
# name -> (graphs, settings)
LAYOUTS = {
    "fsdp-fp8": (1, FP8),
    "tp-plain-unfolded": (1, keys(tp=2, sp=False, fold=False)),
    "tp-recompute-op": (1, keys(tp=2, compile__backend="aot_eager") | BY_OP),
    "tp-recompute-some": (2, keys(tp=2, recompute="selective", model__n_layers=4)),
    "tp-validate": (2, keys(tp=2, validation__enable=True, data__holdout_fraction=0.1)),
    "cp": (1, keys(cp=2)),
    "fsdp-documents": (1, MASKED),
    "cp-documents": (1, MASKED | keys(cp=2, recompute="full")),
    "pp": (1, keys(pp=2, schedule="Interleaved1F1B", model__n_layers=4)),
    "experts": (1, SPARSE),
    "ep-documents": (1, SPARSE | MASKED | keys(ep=2, recompute="full")),
    "ep-tp-fp8": (1, SPARSE | FP8 | keys(ep=2, tp=2, model__n_shared_experts=2)),
    "fp8-tp": (1, FP8 | keys(tp=2, recompute="full")),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compile")
    cases = {
        name: Case(small_job(folder / name, JOB | settings), "tests.faults:compiled_graphs")
        for name, (_, settings) in LAYOUTS.items()
    }
    for case in cases.values():
        write_documents(case.settings["training.dataset_path"])
    return launch(2, cases, folder)


@pytest.mark.parametrize("name", LAYOUTS)
def test_blocks_share_their_graph(outcomes, name):
    if "fp8" in name and not importlib.util.find_spec("torchao"):
        pytest.skip("needs torchao")
    assert_ran(outcomes[name])
    assert outcomes[name].notes == [[LAYOUTS[name][0]]] * 2


@pytest.mark.parametrize(
    ("file", "ranks", "layers"), [("llama_70b.toml", 64, 10), ("llama_405b.toml", 512, 32)]
)
def test_the_large_configs_run(tmp_path, file, ranks, layers):
    """Narrow, as the first rank alone, and without async-TP, which needs GPUs."""
    job = keys(
        job__config_file=file,
        job__dump_folder=tmp_path / "run",
        model__dim=64,
        model__n_layers=layers,
        model__n_heads=8,
        model__head_dim=8,
        model__ffn_dim=64,
        model__vocab_size=256,
        training__dataset_path=write_tokens(tmp_path / "tokens.npy", count=50_000),
        data__eos_id=0,
        training__seq_len=16,
        training__steps=1,
        training__global_batch_size=-1,
        validation__enable=False,
        compile__backend="eager",
        comm__mode="fake_backend",
        async_tp=False,
    )
    done = run_python("train.py", *flags(job), env={"WORLD_SIZE": str(ranks)})
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1]
