"""Scoring and generating for tasks in the GPU's kernels, and Gram Newton-Schulz in its fp16."""

import importlib.util
from functools import cache

import pytest
import torch
from torch.utils.benchmark import Timer

from tests.gpu.parity import SHAPE
from tests.newton_schulz import SPECTRA, exactly, with_spectrum
from tests.scoring import assert_batches_generate_as_each_alone, plain_model, scores_one_by_one
from tests.support import Case, assert_ran, keys, launch, relative_error, small_job
from torchtitan_like.optim import muon

DEVICE = torch.device("cuda")
JOB = SHAPE | keys(model__init="torchtitan", training__steps=1)
LAYER = keys(model__block="te_layer")
# ranks -> name -> settings. Under TP, TE's layer has the tokens in another order.
CASES = {
    1: {
        "native": {},
        "cudnn": keys(training__document_mask=True, data__eos_id=0),
        "te-fp8": keys(fp8__enable=True, fp8__params=True, fp8__output=True),
    },
    2: {"tp": keys(tp=2), "te-tp": LAYER | keys(tp=2), "pp": keys(pp=2, microbatch=4)},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        jobs = {name: small_job(folder / name, JOB | of) for name, of in CASES[ranks].items()}
        cases = {name: Case(job, "tests.scoring:scoring_at_the_end") for name, job in jobs.items()}
        return jobs, launch(ranks, cases, folder, device=DEVICE.type)

    return on


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in CASES for name in CASES[n]])
def test_each_labels_logprob_is_that_of_the_plain_model_in_fp32(outcomes, ranks, name):
    if name.startswith("te-") and not importlib.util.find_spec("transformer_engine"):
        pytest.skip("needs Transformer Engine")
    job, outcome = (each[name] for each in outcomes(ranks))
    assert_ran(outcome)
    model = plain_model(job, outcome.tensors["master"])
    for notes in outcome.notes:
        expected, _ = scores_one_by_one(model, notes["rows"])
        # A score of another token would be off by their deviation, which is about 1.
        error = (notes["scores"][0] - expected).abs().mean()
        assert error < (0.1 if "fp8" in name else 0.03) * expected.std()


def test_a_batch_generates_what_each_prompt_does_alone():
    assert_batches_generate_as_each_alone("llama3", DEVICE)


@pytest.mark.parametrize("shape", [(4096, 1024), (512, 2048), (1024, 1024)])
def test_gram_newton_schulz_is_nearer_to_an_fp64_iteration(shape):
    given = torch.stack([with_spectrum(shape, name, DEVICE) for name in SPECTRA]).bfloat16()
    exact = exactly(given)
    results = muon.orthogonalise_by_gram(given.clone()), muon.orthogonalise(given)
    for index, name in enumerate(SPECTRA):
        by_gram, standard = (relative_error(x[index], exact[index]) for x in results)
        print(f"{shape}, {name}: {by_gram:.4f} by Gram, {standard:.4f} by the standard method")
        assert by_gram < min(standard, 0.2), name


def test_gram_newton_schulz_is_finite_on_the_largest_matrices_of_1b():
    given = torch.randn(4, 8192, 2048, device=DEVICE).bfloat16()
    results = {}
    for method in (muon.orthogonalise, muon.orthogonalise_by_gram):
        results[method] = method(given.clone())
        timer = Timer("method(x)", globals={"method": method, "x": given.clone()})
        print(f"{method.__name__}: {timer.timeit(10).mean * 1e3:.2f} ms for four matrices")
    assert relative_error(*(each.float() for each in results.values())) < 0.05
