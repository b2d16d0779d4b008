"""The FP8 code that needs no GPU: torchao's emulation and the output layer."""

import pytest

from tests.support import Case, assert_ran, keys, launch, relative_error, small_job

pytestmark = pytest.mark.slow
pytest.importorskip("torchao")

# The weights stand still, and the first moment is the unclipped gradient.
GRADIENTS = keys(training__steps=1, training__max_norm=1e9, optimizer__lr=0, optimizer__beta1=0)
VALIDATE = keys(validation__enable=True, data__holdout_fraction=0.1)
FP8 = keys(fp8__enable=True, fp8__emulate=True, model__block="native")
COMPILE = keys(compile__enable=True, compile__backend="aot_eager", compile__components="model,loss")

ONE = {
    "current": FP8,
    "e4m3": FP8 | keys(fp8__format="e4m3"),
    "rowwise": FP8 | keys(fp8__recipe="rowwise"),
    "output": FP8 | keys(fp8__output=True),
}
SKIPS = {
    "only-last-layer": FP8 | keys(fp8__first_layers_bf16=3),
    "only-w2": FP8 | keys(fp8__first_layers_bf16=3, fp8__skip_modules="attention,w1,w3"),
}
TWO = {
    "fsdp": ("current", keys(batch=2)),
    "tp": ("output", keys(tp=2)),
    "tp-unfolded-compiled": ("current", keys(tp=2, fold=False, recompute="full") | COMPILE),
    "tp-rowwise": ("rowwise", keys(tp=2)),
    "pp": ("current", keys(pp=2, microbatch=4)),
}


def run(ranks, settings, folder):
    job = GRADIENTS | VALIDATE
    return launch(
        ranks, {n: Case(small_job(folder / n, job | s)) for n, s in settings.items()}, folder
    )


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return run(1, {"fp32": {}} | ONE | SKIPS, tmp_path_factory.mktemp("one"))


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    settings = {name: ONE[base] | layout for name, (base, layout) in TWO.items()}
    return run(2, settings, tmp_path_factory.mktemp("two"))


def errors(outcome, exact):
    assert_ran(outcome)
    gradients = outcome.tensors["exp_avg"]
    return {n: relative_error(gradients[n], g) for n, g in exact.tensors["exp_avg"].items()}


@pytest.mark.parametrize("name", ONE)
def test_gradients_are_rounded_and_no_worse(one, name):
    assert 0.02 < max(errors(one[name], one["fp32"]).values()) < 0.25


def test_the_output_layer_is_in_fp8_only_when_asked(one):
    assert errors(one["output"], one["current"])["output.weight"] > 0.01


def test_validation_is_not_in_fp8(one):
    assert one["output"].metrics[0]["val_loss"] == one["fp32"].metrics[0]["val_loss"]
    assert one["output"].metrics[0]["loss"] != one["fp32"].metrics[0]["loss"]


def test_skipped_layers_and_modules_are_not_rounded(one):
    last, w2, everything = (errors(one[name], one["fp32"]) for name in (*SKIPS, "current"))
    assert last["layers.0.attention.wq.weight"] < everything["layers.0.attention.wq.weight"] / 2
    assert w2["layers.3.attention.wq.weight"] < last["layers.3.attention.wq.weight"] / 2
    assert w2["layers.3.feed_forward.w2.weight"] > 0.02


@pytest.mark.parametrize("name", TWO)
def test_a_layout_is_as_close_to_fp32_as_one_rank(one, two, name):
    allowed = errors(one[TWO[name][0]], one["fp32"])
    for parameter, error in errors(two[name], one["fp32"]).items():
        assert error <= 1.5 * allowed[parameter], parameter
