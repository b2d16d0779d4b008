"""On every layout, packed documents get the scores that the plain model gives each one alone."""

from functools import cache

import pytest
import torch

from tests.scoring import scores_one_by_one
from tests.support import Case, assert_ran, keys, launch, small_job

pytestmark = pytest.mark.slow

JOB = keys(model__vocab_size=257, model__n_layers=2, model__tie_embeddings=True, optimizer__lr=0.01)
SPARSE = keys(model__n_experts=4, model__experts_per_token=2, model__expert_ffn_dim=24)
LAYOUTS = {
    2: {
        "fsdp": keys(batch=4, model__tie_embeddings=False),
        "tp-unfolded": keys(tp=2, fold=False, parallelism__disable_loss_parallel=True),
        "pp-v-shape": keys(pp=2, schedule="ZBVZeroBubble", batch=4, model__n_layers=4),
        "ep": SPARSE | keys(ep=2, batch=4),
    },
    4: {
        "tp-cp": keys(tp=2, cp=2),
        "pp-cp": keys(pp=2, cp=2, microbatch=4),
        "replicas-tp": keys(replicate=2, tp=2, sp=False, batch=4),
    },
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        jobs = {name: small_job(folder / name, JOB | of) for name, of in LAYOUTS[ranks].items()}
        cases = {name: Case(job, "tests.scoring:scoring_at_the_end") for name, job in jobs.items()}
        return jobs, launch(ranks, cases, folder)

    return on


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in LAYOUTS for name in LAYOUTS[n]])
def test_every_rank_gets_the_plain_models_scores(outcomes, ranks, name):
    job, outcome = (each[name] for each in outcomes(ranks))
    assert_ran(outcome)
    for notes in outcome.notes:
        logprobs, are_likeliest = scores_one_by_one(job, outcome.tensors["master"], notes["rows"])
        torch.testing.assert_close(notes["scores"][0], logprobs, rtol=0, atol=1e-5)
        assert notes["scores"][1].tolist() == are_likeliest.tolist()
        assert 0 < are_likeliest.sum() < len(are_likeliest)
