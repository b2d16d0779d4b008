"""On every layout, packed documents get the scores that the plain model gives each one alone."""

from functools import cache

import pytest
import torch

from tests.scoring import log_table, plain_model, scores_one_by_one
from tests.support import Case, assert_ran, keys, launch, small_job
from tests.tasks import write_tasks

pytestmark = pytest.mark.slow

JOB = keys(model__vocab_size=257, model__n_layers=2, model__tie_embeddings=True, optimizer__lr=0.01)
TASKS = keys(
    model__tokenizer_path="bytes", validation__tasks="choice,letter", validation__seq_len=160
)
TASKS |= keys(validation__local_batch_size=2)  # several batches, with a sample that is empty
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
    pytest.importorskip("lm_eval")

    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"ranks{ranks}")
        tasks = TASKS | keys(validation__task_path=write_tasks(folder / "tasks"))
        jobs = {
            name: small_job(folder / name, JOB | tasks | of) for name, of in LAYOUTS[ranks].items()
        }
        cases = {name: Case(job, "tests.tasks:scoring_with_tasks") for name, job in jobs.items()}
        return jobs, launch(ranks, cases, folder)

    return on


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in LAYOUTS for name in LAYOUTS[n]])
def test_every_rank_gets_the_plain_models_scores(outcomes, ranks, name):
    job, outcome = (each[name] for each in outcomes(ranks))
    assert_ran(outcome)
    model = plain_model(job, outcome.tensors["master"])
    for notes in outcome.notes:
        logprobs, are_likeliest = scores_one_by_one(model, notes["rows"])
        torch.testing.assert_close(notes["scores"][0], logprobs, rtol=0, atol=1e-5)
        assert notes["scores"][1].tolist() == are_likeliest.tolist()
        assert 0 < are_likeliest.sum() < len(are_likeliest)


@pytest.mark.parametrize(("ranks", "name"), [(n, name) for n in LAYOUTS for name in LAYOUTS[n]])
def test_so_do_the_requests_of_validation_tasks(outcomes, ranks, name):
    job, outcome = (each[name] for each in outcomes(ranks))
    assert_ran(outcome)
    model, answers = plain_model(job, outcome.tensors["master"]), outcome.notes[0]["answers"]
    assert len(answers) == 2 * 7 * 3 and "task/letter/acc" in outcome.metrics[-1]
    for _, context, continuation, logprob, _ in answers:
        before = list(context.rstrip().encode()) or [255]  # the id that ends a text
        after = list((context + continuation).encode()[len(context.rstrip().encode()) :])
        table = log_table(model, torch.tensor([*before, *after[:-1]]))[-len(after) :]
        assert logprob == pytest.approx(table[range(len(after)), after].sum().item(), abs=1e-4)
