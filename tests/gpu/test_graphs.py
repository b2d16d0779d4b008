"""A job that is replayed from CUDA graphs trains what it does without them."""

import importlib.util

import numpy as np
import pytest

from tests.gpu.parity import SHAPE, launcher
from tests.support import assert_ran, assert_same_training, keys, write_tokens

JOB = SHAPE | keys(training__steps=8, batch=4, training__max_norm=0.5, data__eos_id=0)
JOB |= keys(validation__enable=True, validation__freq=3, data__holdout_fraction=0.1)
JOB |= keys(debug__deterministic=True, training__varlen_kernel="flash")
GRAPHS, MASK = keys(compile__cuda_graphs=True), keys(training__document_mask=True)
UPDATE = keys(compile__enable=True, compile__components="optimizer")
MUON = keys(optimizer__name="Muon", optimizer__lr=2e-3)
LOOSE = keys(debug__deterministic=False, training__varlen_kernel="auto", optimizer__eps=1e-3)
SPARSE = keys(model__n_experts=8, model__expert_ffn_dim=128)
SAVING = keys(checkpoint__enable=True, checkpoint__interval=4)
DENSE_SAMPLE = 51  # the first rank has it in step 5
SKIPS = "messages_and_nan_at_step_3"

# launch -> (ranks, {case: (settings, around)})
PAIRS = {
    "one": (
        1,
        {
            "masked-muon": (MASK | MUON | UPDATE, SKIPS),
            "saved": (UPDATE | SAVING, "messages"),
            "eager-update": (keys(model__tie_embeddings=True, batch=8), SKIPS),
            "dropout": ({}, "dropout"),
            "recompute": (keys(recompute="full"), "messages"),
            "experts": (SPARSE | MUON, "messages"),
        },
    ),
    "compiled": (1, {"compiled": (LOOSE | MASK | keys(compile__enable=True, batch=8), "messages")}),
    "compiled-two": (
        2,
        {"compiled-cp": (LOOSE | MASK | keys(compile__enable=True, cp=2), "messages")},
    ),
    "two": (
        2,
        {
            "fsdp": (MASK | MUON | UPDATE | keys(batch=2), SKIPS),
            "fsdp-once": (keys(batch=2, parallelism__fsdp_reduce_scatter="step"), "messages"),
            "replicas": (keys(replicate=2, batch=2), "messages"),
            "tp": (keys(tp=2), "messages"),
            "cp": (MASK | keys(cp=2), "messages"),
        },
    ),
}
FP8 = keys(fp8__enable=True)
SHIPPED = FP8 | UPDATE | keys(fp8__params=True, fp8__output=True, model__init="torchtitan")
FP8_PAIRS = {
    "fp8": (
        1,
        {
            "fp8-masked": (SHIPPED | MASK, SKIPS),
            "fp8-saved": (SHIPPED | SAVING, "messages"),
            "te-bf16": (keys(model__block="te_modules"), "messages"),
            "fp8-layer": (FP8 | keys(model__block="te_layer", fp8__attention="mha"), "messages"),
            "fp8-current": (FP8 | keys(fp8__recipe="current", fp8__attention="dpa"), "messages"),
            "fp8-block": (FP8 | keys(fp8__recipe="block"), "messages"),
            "fp8-native": (FP8 | keys(model__block="native"), "messages"),
            "fp8-recompute": (SHIPPED | keys(recompute="full"), "messages"),
        },
    ),
    "fp8-two": (
        2,
        {
            "fp8-fsdp": (SHIPPED | MASK | MUON | keys(batch=2), SKIPS),
            "fp8-tp": (SHIPPED | keys(tp=2), "messages"),
            "fp8-cp": (FP8 | keys(cp=2), "messages"),
        },
    ),
}
CASES = {
    case: (name, *entry)
    for name, (_, cases) in (PAIRS | FP8_PAIRS).items()
    for case, entry in cases.items()
}
COMPILED = keys(compile__enable=True, compile__components="model,loss,optimizer")
# cuDNN's masked kernel adds in no fixed order, and FP8's rounding magnifies that.
COMPILED_FP8 = {
    name: (settings | LOOSE | MASK | COMPILED, "messages")
    for name, settings in {"te": SHIPPED, "torchao-experts": FP8 | SPARSE}.items()
}
COMPILED_FP8_PAIRS = {"compiled-fp8": (1, COMPILED_FP8)}
HAS_FP8 = all(map(importlib.util.find_spec, ("transformer_engine", "torchao")))


def write_text_with_a_dense_stretch(path):
    """Few documents, but for one sample that has very many."""
    ids = np.load(write_tokens(path, 511, count=256 * 62)) + 1
    ids[::200] = 0
    ids[DENSE_SAMPLE * 256 : (DENSE_SAMPLE + 1) * 256 : 4] = 0
    np.save(path, ids)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    text = write_text_with_a_dense_stretch(tmp_path_factory.mktemp("text") / "tokens.npy")
    settings = {"off": UPDATE, "on": GRAPHS, "auto": UPDATE | keys(compile__cuda_graphs="auto")}
    counting = {name: (job, "counts_its_calls") for name, job in settings.items()}
    reading = {name: (job, "host_reads_a_value") for name, job in settings.items()}
    launches = {"reads": (1, reading), "counts": (1, counting)}
    pairs = PAIRS | FP8_PAIRS | COMPILED_FP8_PAIRS if HAS_FP8 else PAIRS
    for name, (ranks, cases) in pairs.items():
        graphed = {
            f"{case} graphed": (job | GRAPHS, around) for case, (job, around) in cases.items()
        }
        resumed = {
            f"{case}+resumed": job | keys(checkpoint__load_step=4)
            for case, (job, _) in graphed.items()
            if "checkpoint.enable" in job
        }
        launches[name] = ranks, cases | graphed | resumed
    outcomes = launcher(tmp_path_factory, launches, JOB | keys(training__dataset_path=str(text)))
    return lambda name: outcomes(name) or pytest.skip("needs Transformer Engine and torchao")


def assert_same(outcome, reference, tolerance=0):
    for each in (outcome, reference):
        assert_ran(each)
        for line in each.metrics:
            line["grad_norm"] = line["grad_norm"] or -1  # a skipped step's
    assert_same_training(outcome, reference, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_graphs_change_no_bit(run, case):
    launch, settings, around = CASES[case]
    graphed = run(launch)[f"{case} graphed"]
    # cuDNN's backward adds in no fixed order.
    assert_same(graphed, run(launch)[case], 1e-2 if case.startswith("compiled") else 0)
    if around != "dropout":
        captures = 2 if "training.document_mask" in settings else 1  # the mask grows once
        assert graphed.notes[0].count("captured the passes in a CUDA graph") == captures
        updates = graphed.notes[0].count("captured the update in a CUDA graph")
        assert updates == captures * ("compile.enable" in settings)
        assert any("skipped step 3" in note for note in graphed.notes[0]) == (around == SKIPS)


@pytest.mark.parametrize("case", COMPILED_FP8)
def test_compiled_fp8_learns_as_it_does_without_graphs(run, case):
    graphed, plain = (run("compiled-fp8")[name] for name in (f"{case} graphed", case))
    assert_ran(graphed)
    assert_ran(plain)
    assert "captured the update in a CUDA graph" in graphed.notes[0]
    for key, tolerance in {"loss": 5e-3, "grad_norm": 5e-2}.items():
        expected = [line[key] for line in plain.metrics]
        assert [line[key] for line in graphed.metrics] == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(("launch", "case"), [("one", "saved"), ("fp8", "fp8-saved")])
def test_a_resume_is_exact(run, launch, case):
    assert_same(run(launch)[f"{case} graphed+resumed"], run(launch)[case])


@pytest.mark.parametrize(
    ("launch", "cause"),
    [("reads", "waits for the GPU at"), ("counts", "changes model.layers.0.feed_forward.calls")],
)
def test_a_fork_that_needs_the_host_is_not_frozen_in_a_graph(run, launch, cause):
    outcomes = run(launch)
    assert_same(outcomes["auto"], outcomes["off"])
    assert any(
        f"without CUDA graphs, since the host {cause}" in x for x in outcomes["auto"].notes[0]
    )
    (error,) = outcomes["on"].errors
    assert error.startswith("compile.cuda_graphs cannot capture the passes"), error
    assert "left on another stream" not in outcomes["on"].notes[0]
