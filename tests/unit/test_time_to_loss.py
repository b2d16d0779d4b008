"""The race to a loss: which runs it starts, and its arithmetic against hand counts."""

import json
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import main
from benchmarks.launch import OURS
from benchmarks.time_to_loss import OUR_WEIGHTS, Group, Race, Settings, gap, verdict
from tests.support import flags, keys, small_job
from torchtitan_like.config import load_config
from torchtitan_like.config.schema import Optimizer
from torchtitan_like.errors import UserError
from torchtitan_like.optim.initialize import initialize

TARGET = Group("torchtitan", 120, [1.99, 2.01])


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ((2.1, 1.99, 1.9), "on 2.00 times fewer tokens, with 0.0100 to spare"),
        ((2.1, 1.99, 1.9), "error of 0.0100. At 3.00 times the speed, that is 6.00 times sooner."),
        ((1.99, 2.01, 1.9), "on 1.50 times fewer tokens"),  # the shortest run was lucky
        ((2.2, 2.1, 2.05), "does not reach 2.0000"),
    ],
)
def test_the_verdict_has_the_shortest_share_from_which_on_all_reach_the_target(losses, expected):
    recipes = [Group("", n, [loss] * 2) for n, loss in zip((48, 60, 80), losses, strict=True)]
    assert expected in verdict(TARGET, recipes, speeds=(100, 300))


@pytest.mark.parametrize(("shift", "ending"), [(0.014, ": no worse."), (0.015, ": worse.")])
def test_a_gap_is_held_to_its_standard_error(shift, ending):
    ours = Group("AdamW", 120, [loss + shift for loss in TARGET.losses])
    assert gap(ours, TARGET).endswith(f"standard error of 0.0141{ending}")


def test_text_that_would_repeat_and_a_run_too_short_to_time_are_refused(tmp_path):
    job = flags(small_job(tmp_path, keys(data__holdout_fraction=0.1)))
    with pytest.raises(UserError, match=r"One pass over .* has"):
        Race(job, Settings(), tmp_path).check()
    with pytest.raises(UserError, match="would have only 5 steps"):
        Race(job, Settings(tokens=2560), tmp_path).check()


@pytest.mark.parametrize(
    "flag", ["--training.document_mask", "--model.tie_embeddings", "--validation.no-enable"]
)
def test_a_job_whose_losses_could_not_be_compared_is_refused(tmp_path, flag):
    with pytest.raises(UserError, match=flag[2:].replace("no-", "")):
        Race([flag], Settings(), tmp_path)


@pytest.fixture
def launched():
    return {}


@pytest.fixture
def race(tmp_path, monkeypatch, launched):
    """Run the command with a stand-in for the trainers, which notes each job in `launched`."""
    monkeypatch.setitem(sys.modules, "torchtitan", json)  # any module, so that it is found
    monkeypatch.setattr(Race, "check", lambda _: None)

    def run(fails=""):
        def launch(module, words, folder):
            config = load_config([x for x in words if x != OUR_WEIGHTS], 1)
            launched[str(folder.relative_to(tmp_path))] = module, config
            loss = 2 + abs(config.optimizer.lr - 16e-3) + config.debug.seed / 100
            line = {"step": 20, "tokens_per_second": 30 if module == OURS else 10}
            line["val_loss"] = loss - 0.1 * (config.optimizer.name == "Muon")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "metrics.jsonl").write_text(json.dumps(line))
            return folder.name != fails

        monkeypatch.setitem(Race._train.__globals__, "launch", launch)
        options = "--seeds 2 --share 0.5 --decays 0.1 --corpora a=x b=y --from-our-weights"
        recipe = ["--optimizer.base_dim=32", "--model.init=identity"]
        main(["time-to-loss", *options.split(), f"--output={tmp_path}", *recipe])

    return run


@pytest.mark.slow
def test_only_the_peer_is_tuned_and_a_failed_seed_alone_runs_again(race, launched, capsys):
    with pytest.raises(UserError, match=r"did not finish: recipe 0\.5 seed 1\."):
        race(fails="recipe-0.5-seed-1")
    assert "sooner" not in capsys.readouterr().out
    assert len(launched) == 2 + 2 * (4 + 1 + 2 + 2 + 2)
    first_try = launched.copy()
    launched.clear()
    race()
    assert sorted(launched) == ["a/recipe-0.5-seed-1", "b/recipe-0.5-seed-1"]
    printed = capsys.readouterr().out
    assert printed.count("At 3.00 times the speed, that is 6.00 times sooner.") == 2
    assert "not tuned" not in printed and "says little" not in printed

    (peer, theirs), (module, ours) = (
        first_try[f"b/{name}-0.016-0.1-seed-1"] for name in ("torchtitan", "AdamW")
    )
    assert theirs == ours and module == OURS != peer
    assert ours.optimizer == Optimizer(lr=16e-3, beta2=0.98, weight_decay_exempt=())
    assert (ours.debug.seed, ours.training.steps, ours.lr_scheduler.warmup_steps) == (1, 2930, 293)
    recipe = first_try["b/recipe-0.5-seed-0"][1]
    assert (ours.model.init, recipe.model.init) == ("torchtitan", "identity")
    assert recipe.optimizer == replace(
        load_config(["--job.config_file=llama_600k.toml"], 1, resume=False).optimizer, base_dim=32
    )
    assert (recipe.training.dataset_path, recipe.lr_scheduler.warmup_steps) == ("y", 24)


@pytest.mark.slow
def test_torchtitan_with_our_weights_computes_our_logits():
    pytest.importorskip("torchtitan")
    from torchtitan.models.llama3 import Transformer, llama3_args

    from benchmarks.torchtitan_peer import _add_flavor, take_our_weights
    from torchtitan_like.model import Llama

    config = load_config(["--job.config_file=llama_5m.toml", "--model.n_kv_heads=1"], 1)
    _add_flavor(config, "sdpa")
    theirs, ours = Transformer(llama3_args["workload"]), Llama(config.model)
    take_our_weights(theirs, config)
    for name, weight in ours.requires_grad_(False).named_parameters():
        initialize(config, name, tuple(map(range, weight.shape)), weight)
    tokens = torch.randint(4096, (1, 512))
    expected = ours(tokens, torch.arange(512)[None])
    torch.testing.assert_close(theirs(tokens), expected, atol=1e-4, rtol=0)
