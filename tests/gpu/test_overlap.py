"""On NCCL, `parallelism.overlap` and `fsdp_kept_blocks` are as near to fp32 as one rank is."""

import importlib.util

import pytest

from tests.gpu.parity import FP32, GRADIENT_JOB, gradient_errors, launcher, worst_error_ratio
from tests.support import assert_same_training, keys, write_documents

COMPILED = keys(compile__enable=True, compile__components="model")
HALVES = COMPILED | keys(tp=2, overlap="halves")
MASKED = keys(training__document_mask=True, data__eos_id=0, batch=1)
SPARSE = keys(model__n_experts=8, model__expert_ffn_dim=128)
TORCHAO = keys(fp8__enable=True, model__block="native")
TE = keys(fp8__enable=True, fp8__params=True, model__init="torchtitan")
# These update their weights, so that a step which reads the last step's would show.
SHARDED = keys(batch=2, optimizer__lr=1e-3, training__steps=4, debug__deterministic=True)
KEPT = keys(parallelism__fsdp_kept_blocks=1, compile__cuda_graphs=True)
HAS_FP8 = all(map(importlib.util.find_spec, ("transformer_engine", "torchao")))
needs_fp8 = pytest.mark.skipif(not HAS_FP8, reason="needs Transformer Engine and torchao")


def routed(settings):
    """Each precision's rounding reroutes some tokens, which would hide a small error."""
    return SPARSE | settings, "decided_routing"


ONE_RANK = {
    "fp32": FP32,
    "bf16": {},
    "masked-fp32": MASKED | FP32,
    "masked": MASKED,
    "sparse-fp32": routed(FP32),
    "sparse": routed({}),
}
RECOMPUTED_CP = SHARDED | keys(cp=2, recompute="full")
KEPT_PAIRS = {"bf16": SHARDED, "bf16-kept": SHARDED | KEPT}
KEPT_PAIRS |= {"cp": RECOMPUTED_CP, "cp-kept": RECOMPUTED_CP | KEPT}
SENT_ONCE = COMPILED | keys(ep=2, batch=4, overlap="reorder")
LAUNCHES = {
    "one": (1, ONE_RANK),
    "tp": (2, {"halves": HALVES | MASKED}),
    "ep": (2, {"reorder": routed(SENT_ONCE)}),
    "ep-cp": (2, {"reorder": routed(SENT_ONCE | keys(cp=2, recompute="full"))}),
    "ep-pp": (4, {"reorder": routed(SENT_ONCE | keys(pp=2, microbatch=2))}),
    "kept": (2, KEPT_PAIRS),
    "tp-cp": (4, {"halves": HALVES | keys(cp=2)}),
}
if HAS_FP8:
    ONE_RANK["fp8"] = TORCHAO
    KEPT_PAIRS |= {"te": SHARDED | TE, "te-kept": SHARDED | TE | KEPT}
    LAUNCHES["fp8"] = 2, {"halves": HALVES | TORCHAO | keys(recompute="full")}
    in_a_pipeline = keys(tp=2, pp=2, microbatch=4, overlap="reorder")
    LAUNCHES["fp8-pp"] = 4, {"reorder": COMPILED | TORCHAO | in_a_pipeline}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    write_documents(text := tmp_path_factory.mktemp("text") / "tokens.npy", 512, every=100)
    job = GRADIENT_JOB | keys(validation__enable=False, training__dataset_path=str(text))
    return launcher(tmp_path_factory, LAUNCHES, job)


def test_the_halves_of_one_sample_with_masked_documents(run):
    one = run("one")
    assert worst_error_ratio(run("tp")["halves"], one["masked"], one["masked-fp32"]) <= 1.5


def test_halves_under_context_parallelism(run):
    one = run("one")
    assert worst_error_ratio(run("tp-cp")["halves"], one["bf16"], one["fp32"]) <= 1.5


@needs_fp8
@pytest.mark.parametrize(("launch", "case"), [("fp8", "halves"), ("fp8-pp", "reorder")])
def test_fp8_with_recompute_or_in_a_pipeline(run, launch, case):
    one = run("one")
    assert worst_error_ratio(run(launch)[case], one["fp8"], one["fp32"]) <= 1.5


@pytest.mark.parametrize("launch", ["ep", "ep-cp", "ep-pp"])
def test_tokens_that_are_sent_once_to_a_rank(run, launch):
    exact = run("one")["sparse-fp32"]
    errors = gradient_errors(run(launch)["reorder"], exact)
    allowed = gradient_errors(run("one")["sparse"], exact)
    assert all(error < 0.03 for error in errors.values()), errors
    # The three large features are nearly all of a norm's gradient, which makes its ratio chance.
    assert all(errors[x] <= 1.5 * allowed[x] for x in errors if "norm" not in x), (errors, allowed)


@pytest.mark.parametrize("name", ["bf16", "cp", pytest.param("te", marks=needs_fp8)])
def test_kept_blocks_in_a_cuda_graph_change_no_bit(run, name):
    assert_same_training(run("kept")[f"{name}-kept"], run("kept")[name], tolerance=0)
