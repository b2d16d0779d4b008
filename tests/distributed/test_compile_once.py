"""One compilation serves all blocks. One for each would be slow, and fail at the ninth."""

import importlib.util

import pytest

from tests.support import Case, assert_ran, keys, launch, small_job

pytestmark = pytest.mark.slow

JOB = keys(
    model__n_layers=10,
    training__steps=2,
    batch=4,
    compile__enable=True,
    compile__backend="eager",
    compile__components="model",
)
FP8 = keys(fp8__enable=True, fp8__emulate=True, model__block="native")
BY_OP = keys(recompute="selective", activation_checkpoint__selective_ac_option="op")
# name -> (graphs, settings)
LAYOUTS = {
    "fsdp": (1, {}),
    "tp": (1, keys(tp=2)),
    "tp-plain-unfolded": (1, keys(tp=2, sp=False, fold=False)),
    "tp-recompute": (1, keys(tp=2, recompute="full")),
    "tp-recompute-op": (1, keys(tp=2, compile__backend="aot_eager") | BY_OP),
    "tp-recompute-some": (2, keys(tp=2, recompute="selective")),
    "tp-validate": (2, keys(tp=2, validation__enable=True, data__holdout_fraction=0.1)),
    "cp": (1, keys(cp=2)),
    "pp": (1, keys(pp=2, schedule="Interleaved1F1B")),
    "fp8": (1, FP8),
    "fp8-tp": (1, FP8 | keys(tp=2, recompute="full")),
    "fp8-tp-rowwise": (1, FP8 | keys(tp=2, fp8__recipe="rowwise")),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compile")
    cases = {
        name: Case(small_job(folder / name, JOB | settings), "tests.faults:compiled_graphs")
        for name, (_, settings) in LAYOUTS.items()
    }
    return launch(2, cases, folder)


@pytest.mark.parametrize("name", LAYOUTS)
def test_blocks_share_their_graph(outcomes, name):
    if name.startswith("fp8") and not importlib.util.find_spec("torchao"):
        pytest.skip("needs torchao")
    assert_ran(outcomes[name])
    assert outcomes[name].notes == [[LAYOUTS[name][0]]] * 2
