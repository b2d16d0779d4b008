"""The collectives that the planner predicts, and that an emulated rank runs, are real ranks'."""

import json

import pytest

from tests.support import Case, assert_ran, flags, keys, launch, run_python, small_job
from torchtitan_like.config import load_config
from torchtitan_like.estimate.rank_plan import plan_rank
from torchtitan_like.tools.plan.traffic import traffic

pytestmark = pytest.mark.slow

RANKS = 4
BY_OP = keys(recompute="selective", activation_checkpoint__selective_ac_option="op")
SPARSE = keys(model__n_experts=4, model__expert_ffn_dim=24)
LAYOUTS = {
    "tp-options": keys(tp=2, batch=4, model__qk_norm=True, model__ffn_bias=True),
    "tp-plain-options": keys(tp=2, batch=4, sp=False, model__qk_norm=True, model__wo_bias=True),
    "experts-fsdp": SPARSE | keys(batch=2, model__dense_layers=0),
    "experts-tp": SPARSE | keys(tp=2, batch=4, model__n_shared_experts=1),
    "ep-fsdp": SPARSE | keys(ep=2, batch=1, recompute="selective"),
    "ep-tp-cp": SPARSE | keys(ep=4, tp=2, cp=2) | BY_OP,
    "ep-replicas": SPARSE | keys(ep=2, replicate=2, batch=1),
    "lora-fsdp-tp": keys(tp=2, batch=2, lora__rank=4, training__frozen_dtype="float8"),
    "fsdp-padded": keys(batch=1, model__vocab_size=257, model__ffn_dim=90),
    "hsdp-once": keys(batch=1, replicate=2, parallelism__fsdp_reduce_scatter="step"),
    "fsdp-bf16-tied": keys(batch=2, precision="bfloat16", model__tie_embeddings=True),
    "hsdp-always": keys(
        batch=1,
        replicate=2,
        parallelism__fsdp_reshard_after_forward="always",
        training__mixed_precision_reduce="bfloat16",
    ),
    "tp": keys(tp=2, batch=2, parallelism__fsdp_reshard_after_forward="never"),
    "tp-recomputed": keys(tp=2, batch=4, recompute="selective", fold=False),
    "tp-by-op": keys(tp=2, batch=4, replicate=2) | BY_OP,
    "tp-plain": keys(
        tp=2, batch=4, sp=False, recompute="full", parallelism__disable_loss_parallel=True
    ),
    "cp": keys(cp=4, recompute="selective"),
    "pp-fsdp": keys(pp=2, batch=2, model__tie_embeddings=True),
    "pp-always": keys(
        pp=2, batch=4, schedule="GPipe", parallelism__fsdp_reshard_after_forward="always"
    ),
    "pp-interleaved": keys(pp=2, batch=4, schedule="Interleaved1F1B"),
    "pp-v-tp": keys(pp=2, tp=2, microbatch=4, schedule="ZBVZeroBubble"),
}
# Only in a pipeline do the ranks differ.
EMULATED_RANKS = {name: (0, RANKS - 1) if name.startswith("pp") else (0,) for name in LAYOUTS}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, small = tmp_path_factory.mktemp("traffic"), keys(training__steps=2, model__n_layers=2)
    small |= keys(parallelism__fsdp_reduce_scatter="microbatch")  # `auto` depends on the machine
    jobs = {name: small_job(folder / name, small | layout) for name, layout in LAYOUTS.items()}
    probe = "torchtitan_like.tools.ablate.counted:counting_one_step"
    return jobs, launch(RANKS, {name: Case(job, probe) for name, job in jobs.items()}, folder)


@pytest.fixture(scope="module")
def emulated(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulated")
    jobs = {
        f"{name} {rank}": [rank, flags(job | keys(job__dump_folder=folder / f"{name}{rank}"))]
        for name, job in runs[0].items()
        for rank in EMULATED_RANKS[name]
    }
    (folder / "jobs.json").write_text(json.dumps(jobs))
    done = run_python("-m", "tests.emulated_ranks", RANKS, folder / "jobs.json")
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_emulated_rank_has_the_calls_and_bytes_of_a_real_one(runs, emulated, name):
    ranks = runs[1][name].notes[0]
    for rank in EMULATED_RANKS[name]:
        assert emulated[f"{name} {rank}"] == with_even_routing(ranks, rank)


def with_even_routing(ranks, rank):
    """A rank's rows depend on the routing, and their mean over the ranks does not."""
    counted = dict(ranks[rank])
    if "ep" in counted:
        each = [counts["ep"]["all_to_all"] for counts in ranks]
        counted["ep"] = {"all_to_all": [each[0][0], sum(size for _, size in each) / RANKS]}
    return counted


@pytest.mark.parametrize("name", LAYOUTS)
def test_predicted_calls_and_bytes_are_the_counted_ones(runs, name):
    job, outcome = (each[name] for each in runs)
    assert_ran(outcome)
    config = load_config(flags(job), RANKS)
    itemsize = 2 if config.training.mixed_precision_param == "bfloat16" else 4
    stages = config.parallelism.pipeline_parallel_degree
    for stage in range(stages):
        predicted = {}
        for axis, op, calls, size in traffic(plan_rank(config, itemsize, stage)):
            entry = predicted.setdefault(axis, {}).setdefault(op, [0, 0])
            entry[:] = entry[0] + calls, entry[1] + round(calls * size)
        counted = with_even_routing(outcome.notes[0], stage * RANKS // stages)
        assert counted.pop("other") == {"all_reduce": [2, 8 + 4]}  # the tokens' count, the loss
        assert predicted == counted
