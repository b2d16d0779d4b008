"""A run that is cut up, or moved between layouts, is the run that never stopped."""

import shutil
from functools import cache
from itertools import pairwise

import pytest

from tests.support import (
    ROOT,
    Case,
    assert_same_training,
    flags,
    keys,
    launch,
    small_job,
    torchrun,
    write_tokens,
)
from tests.unit.checkpoint.helpers import SAVING, assert_identical, flip

pytestmark = pytest.mark.slow

HELPERS = "tests.unit.checkpoint.helpers"
# Step 4 is in the warm-up and step 8 in the decay. Vocabulary 257 gives shards of unequal size.
JOB = SAVING | keys(training__steps=12, lr_scheduler__warmup_steps=6, model__vocab_size=257)
JOB |= keys(model__n_layers=2, data__holdout_fraction=0)
TIED = keys(model__tie_embeddings=True, model__n_layers=4)
ASYNC = keys(checkpoint__async_mode="async")
FSDP = keys(batch=4)
COMPILE = keys(compile__enable=True, compile__backend="eager", model__n_layers=1)

AUX = keys(model__n_experts=4, model__expert_ffn_dim=24, optimizer__eps=1e-4)
BIAS, MUON = AUX | keys(model__balance="bias"), keys(optimizer__name="Muon")
UNMOVED = {"untied": {}, "tied": TIED, "aux": AUX, "bias": BIAS, "muon": MUON}

# name -> (settings, the layout of steps 1 to 4 on two ranks, of 5 to 8 on four, and then one rank)
MOVES = {
    "fsdp, fsdp x tp": ({}, FSDP, keys(tp=2, batch=4)),
    "tp, hsdp": (ASYNC, keys(tp=2), keys(replicate=2, batch=2)),
    "replicas, tp x pp": ({}, keys(replicate=2, batch=4), keys(tp=2, pp=2, microbatch=4)),
    "tied pp, tp x cp": (TIED | ASYNC, keys(pp=2, microbatch=4), keys(tp=2, cp=2)),
    "aux ep 2, ep 4 x tp": (AUX, keys(ep=2, batch=4), keys(ep=4, tp=2, batch=4)),
    "bias pp, ep 2 x fsdp": (BIAS | ASYNC, keys(pp=2, microbatch=4), keys(ep=2, batch=2)),
    "muon tp, hsdp": (MUON, keys(tp=2), keys(replicate=2, batch=2)),
    "tied interleaved, fsdp x pp": (
        TIED,
        keys(pp=2, microbatch=4, schedule="Interleaved1F1B"),
        keys(pp=2, batch=4, microbatch=2),
    ),
}


def job_in(folder, settings):
    job = small_job(folder, JOB | settings)
    # With 32 samples a run resumes on the edges of epochs, and with 27 inside the second and third.
    samples = 27 if "model.tie_embeddings" in settings else 32
    write_tokens(job["training.dataset_path"], 257, count=samples * 32 + 1)
    return job


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("checkpoints")


@pytest.fixture(scope="module")
def on(root):
    """The outcomes of one launch. Each goes on from the one before: two ranks, four, one."""

    def case(name, settings, steps=12, around=None):
        job = job_in(root / name, settings) | keys(training__steps=steps)
        return Case(job, around and f"{HELPERS}:{around}")

    def two():
        cases = {"whole": case("whole", FSDP | keys(checkpoint__enable=False))}
        for mode, settings in {"sync": FSDP, "async": FSDP | ASYNC}.items():
            cases |= {f"{mode} to {n}": case(mode, settings, n) for n in (4, 8, 12)}
            signal = "sigterm_in_step_5" if mode == "sync" else "sigusr1_in_step_5"
            for name, fault in {"disk": "disk_fills_after_step_4", "signal": signal}.items():
                cases[f"{mode} {name}"] = case(f"{mode} {name}", settings, around=fault)
                cases[f"{mode} {name} again"] = case(f"{mode} {name}", settings)
        for name, layout, steps in [("1", FSDP, 2), ("2", FSDP | ASYNC, 5), ("3", keys(tp=2), 6)]:
            cases[f"extras {name}"] = case("extras", layout, steps, "counting_extras")
        return cases | {
            n: case(n, s | first, 4, "small_pieces") for n, (s, first, _) in MOVES.items()
        }

    def four():
        shutil.copytree(root / "sync", root / "flipped")
        flip(root / "flipped/run/checkpoint/step-12/weights-1-0.distcp")
        cases = {name: case(name, s | second, 8) for name, (s, _, second) in MOVES.items()}
        flipped = Case(job_in(root / "flipped", keys(batch=2)), "tests.faults:messages")
        return cases | {"flipped": flipped}

    def one():
        cases = {name: case(name, settings) for name, (settings, _, _) in MOVES.items()}
        cases |= {f"compiled {n}": case("compiled", COMPILE, n) for n in (4, 6)}
        cases["compiled whole"] = case("compiled whole", COMPILE, 6)
        return cases | {name: case(name, settings) for name, settings in UNMOVED.items()}

    @cache
    def outcomes(ranks):
        if before := dict(pairwise([1, 4, 2])).get(ranks):
            outcomes(before)
        return launch(ranks, {2: two, 4: four, 1: one}[ranks](), root / f"ranks{ranks}")

    return outcomes


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_twelve_steps_equal_three_times_four(on, mode):
    assert [len(on(2)[f"{mode} to {steps}"].metrics) for steps in (4, 8, 12)] == [4, 8, 12]
    assert_identical(on(2)[f"{mode} to 12"], on(2)["whole"])


def test_a_compiled_run_resumes(on):
    assert on(1)["compiled 6"].metrics[:4] == on(1)["compiled 4"].metrics
    assert_identical(on(1)["compiled 6"], on(1)["compiled whole"])


@pytest.mark.parametrize("name", MOVES)
def test_a_run_moves_between_layouts(on, name):
    assert not any(on(2)[name].errors + on(4)[name].errors)
    assert on(1)[name].metrics[:8] == on(4)[name].metrics  # resumed, and not run again
    assert on(4)[name].metrics[:4] == on(2)[name].metrics
    assert_same_training(on(1)[name], on(1).get(name.split()[0], on(1)["untied"]))


def test_replicas_are_stored_once(on, root):
    on(2)
    sizes = [
        sum(path.stat().st_size for path in (root / name).glob("run/checkpoint/step-4/*.distcp"))
        for name in ("replicas, tp x pp", "fsdp, fsdp x tp")
    ]
    assert 0.8 < sizes[0] / sizes[1] < 1.2


def test_damage_that_one_rank_finds_sends_all_back(on):
    outcome = on(4)["flipped"]
    assert any("weights-1-0.distcp does not match" in line for line in outcome.notes[0])
    assert any("Resuming from" in line and "step-8" in line for line in outcome.notes[0])
    assert_same_training(outcome, on(2)["whole"])


@pytest.mark.parametrize("resumes", [False, True])
def test_a_folder_that_the_ranks_do_not_share_is_refused(on, root, tmp_path, resumes):
    """Each rank starts in a folder of its own, where the same relative path is another place."""
    for rank in "01":
        (tmp_path / rank).mkdir()
    if resumes:
        on(2)
        shutil.copytree(root / "sync/run", tmp_path / "0/run")
    before = sorted(tmp_path.glob("0/run/checkpoint/*"))
    job = job_in(tmp_path, FSDP | keys(job__dump_folder="run", training__steps=16))
    (tmp_path / "on_its_node.py").write_text(
        "import os, runpy\nos.chdir(os.environ['RANK'])\n"
        f"runpy.run_path({str(ROOT / 'train.py')!r}, run_name='__main__')"
    )
    done = torchrun(2, "on_its_node.py", *flags(job), cwd=tmp_path)
    assert done.returncode != 0
    assert "run/checkpoint is not the same folder on rank 1 as on rank 0" in done.stderr
    assert "damaged" not in done.stderr
    assert sorted(tmp_path.glob("?/run/checkpoint/*")) == before


@pytest.mark.parametrize(("mode", "name"), [("sync", "SIGTERM"), ("async", "SIGUSR1")])
def test_a_signal_to_one_rank_saves_and_stops_all(on, root, mode, name):
    stopped = on(2)[f"{mode} signal"]
    assert stopped.errors == [None, None] and len(stopped.metrics) == 5
    assert f"Rank 1 got {name}: saving step 5 and stopping." in stopped.notes[0]
    assert (root / f"{mode} signal/run/checkpoint/step-5").is_dir()
    assert_identical(on(2)[f"{mode} signal again"], on(2)["whole"])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_full_disk_on_one_rank_stops_all_and_loses_nothing(on, mode):
    failed, again = on(2)[f"{mode} disk"], on(2)[f"{mode} disk again"]
    assert all("step-8 could not be saved: File too large" in error for error in failed.errors)
    assert again.metrics[:4] == failed.metrics[:4]
    assert_identical(again, on(2)["whole"])


def test_extras_resume_on_their_own_layout_and_are_reset_aloud_on_another(on):
    resumed, moved = on(2)["extras 2"].notes, on(2)["extras 3"].notes
    assert [notes["count"] for notes in resumed] == [5, 105]
    assert resumed[1]["history"] == [[0, 0, 0], [5, 5, 5]]
    assert [notes["count"] for notes in moved] == [1, 101]
    assert not any("reset" in line for line in resumed[0]["said"])
    assert any("reset" in line and "'tp1'" in line for line in moved[0]["said"])
