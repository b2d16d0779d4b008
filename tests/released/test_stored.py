"""What each release stored gives the figures that the release gave, under today's defaults."""

import hashlib
import json
import logging
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import tomli

from tests.released.record import SAMPLING, write_mixture
from tests.support import Case, assert_ran, flags, keys, launch, read_metrics
from tests.unit.checkpoint.conftest import one_rank, probes_once  # noqa: F401
from torchtitan_like.checkpoint.record import Record
from torchtitan_like.checkpoint.upgrade import upgrade_settings
from torchtitan_like.config import load_config
from torchtitan_like.config.schema import DEFAULTS
from torchtitan_like.config.sources import dotted
from torchtitan_like.errors import UserError
from torchtitan_like.tools import export_hf, generate, prepare_data, show_samples
from train import train

FIRST, SECOND = (Path(__file__).parent / name for name in ("b5615ec", "0804229"))
FIRST_RUN = json.loads((FIRST / "run.json").read_text())
FIRST_MIXTURE = json.loads((FIRST / "mixture.json").read_text())
SECOND_RUNS = json.loads((SECOND / "runs.json").read_text())

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def first(tmp_path, monkeypatch):
    """Work in a copy of b5615ec's files. Two ranks wrote its checkpoint, after step 20 of 24."""
    monkeypatch.chdir(shutil.copytree(FIRST, tmp_path / "first"))
    shutil.copytree("checkpoint", "run/checkpoint")


@pytest.fixture
def second(tmp_path, monkeypatch):
    """Work in a copy of 0804229's files. Each of its runs has a checkpoint of step 4."""
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "second"))


@pytest.fixture(autouse=True)
def whole_log(caplog):
    caplog.set_level(logging.INFO, "torchtitan_like")


def run(settings):
    train(load_config(flags(settings)))
    return read_metrics(settings["job.dump_folder"])


def assert_same_figures(lines, recorded):
    lines = [line for line in lines if line["step"] >= recorded[0]["step"]]
    for line, expected in zip(lines, recorded, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def warnings_of(caplog):
    return [each.message for each in caplog.records if each.levelno >= logging.WARNING]


def test_the_first_releases_run_resumes_on_one_rank_with_no_warning(first, caplog):
    assert_same_figures(run(FIRST_RUN["flags"]), FIRST_RUN["resumed"])
    assert caplog.records and not warnings_of(caplog)


@pytest.mark.slow
def test_the_first_releases_run_resumes_on_another_layout(first, tmp_path):
    paths = {"training.dataset_path": "store", "job.dump_folder": "run"}
    job = FIRST_RUN["flags"] | {name: str(Path(path).resolve()) for name, path in paths.items()}
    outcome = launch(2, {"tp": Case(job | keys(tp=2))}, tmp_path)["tp"]
    assert_ran(outcome)
    assert_same_figures(outcome.metrics, FIRST_RUN["resumed"])


def test_the_old_defaults_as_flags_train_the_same_from_the_start(first):
    old = keys(model__init="gpt2", optimizer__weight_decay_exempt="", data__holdout="tail")
    # The rate is high, so later steps would magnify the rounding of another layout or CPU.
    short = keys(training__steps=8, lr_scheduler__total_steps=24, validation__enable=False)
    lines = run(FIRST_RUN["flags"] | old | short | keys(job__dump_folder="new", batch=8))
    assert_same_figures(lines, FIRST_RUN["from_start"][:8])


@pytest.fixture
def first_mixture(first):
    write_mixture(Path())
    shutil.rmtree("run")
    shutil.copytree("mixture-checkpoint", "run/checkpoint")
    return FIRST_MIXTURE["flags"]


def with_stores(job):
    """Name the stores that the release's own prepare_data.py made of the run's raw text."""
    names = job["data.mixture"].split(",")
    return job | {"data.mixture": ",".join(f"{name}-store" for name in names)}


def test_a_run_on_text_that_is_now_read_otherwise_resumes_on_the_releases_stores(first_mixture):
    with pytest.raises(UserError, match=r"texts"):
        run(first_mixture)
    for steps in (4, 6):  # the second resume is from a checkpoint of today's
        lines = run(with_stores(first_mixture) | keys(training__steps=steps))
    assert_same_figures(lines, FIRST_MIXTURE["resumed"])


def test_the_first_releases_mixture_changes_once_the_run_has_saved_again(first_mixture):
    job = with_stores(first_mixture)
    other = job | {"data.mixture_weights": "1," * 20, "checkpoint.allow_data_change": True}
    with pytest.raises(UserError, match="until the run has saved once"):
        run(other)
    run(job | keys(training__steps=3))
    assert run(other)[-1]["step"] == 6


def test_the_first_releases_run_exports_and_samples_the_same(first, capsys):
    export_hf.main(["run", "hf"])
    ours = safetensors.torch.load_file("hf/model.safetensors")
    theirs = safetensors.torch.load_file("exported.safetensors")
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    config = json.loads(Path("hf/config.json").read_text())
    trained_on = {"max_position_embeddings": FIRST_RUN["flags"]["training.seq_len"]}
    assert config.items() >= (FIRST_RUN["exported_config"] | trained_on).items()
    capsys.readouterr()
    generate.main(["run", *FIRST_RUN["generate"]["options"]])
    assert capsys.readouterr().out == FIRST_RUN["generate"]["output"]


def test_the_first_releases_mixture_exports_and_samples(first_mixture, capsys):
    export_hf.main(["run", "hf"])
    assert safetensors.torch.load_file("hf/model.safetensors")["lm_head.weight"].shape == (256, 8)
    generate.main(["run", *SAMPLING])
    assert "the red" in capsys.readouterr().out


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_the_same_text_gives_the_same_tokens(release, tmp_path):
    tokenizer = f"--tokenizer={release / 'store/tokenizer'}"
    prepare_data.main([str(release / "text.jsonl"), f"--output={tmp_path}", tokenizer])
    for name in ("tokens.bin", "documents.bin"):
        assert (tmp_path / name).read_bytes() == (release / "store" / name).read_bytes()


@pytest.mark.parametrize("name", SECOND_RUNS)
def test_the_second_releases_runs_resume_under_their_commands(second, name, caplog):
    record = SECOND_RUNS[name]
    assert_same_figures(run(record["flags"]), record["resumed"])
    changed = {line.split()[0] for line in caplog.messages if " changed: " in line}
    assert changed <= {"parallelism.fsdp_reduce_scatter", "checkpoint.initial_load_required"}
    assert any("Resuming from" in line for line in caplog.messages)


def test_a_run_on_chat_that_is_now_read_otherwise_resumes_on_the_releases_store(second):
    record = json.loads(Path("context.json").read_text())
    with pytest.raises(UserError, match=r"training data differs.*CHANGELOG\.md"):
        run(record["flags"])
    lines = run(record["flags"] | keys(training__dataset_path="context-store"))
    assert_same_figures(lines, record["resumed"])


def test_a_run_by_epochs_still_has_them_at_another_batch_size(second):
    job = SECOND_RUNS["chat"]["flags"] | keys(training__global_batch_size=2, batch=2)
    samples_left = 4 * len(SECOND_RUNS["chat"]["resumed"])  # of which the last step needs a part
    assert 2 * (run(job)[-1]["step"] - 4) in (samples_left, samples_left - 2)


@pytest.mark.parametrize("name", ["muon", "mixture"])
def test_they_resume_from_their_folder_alone_and_again_from_todays_checkpoint(second, name):
    folder = keys(job__dump_folder=f"runs/{name}")
    run(folder)
    shutil.rmtree(f"runs/{name}/checkpoint/step-8")
    assert_same_figures(run(folder), SECOND_RUNS[name]["resumed"])


@pytest.mark.parametrize("name", SECOND_RUNS)
def test_the_second_releases_runs_export_sample_and_show_the_same(second, name, capsys):
    record = SECOND_RUNS[name]
    export_hf.main([f"runs/{name}", "hf"])
    exported = hashlib.sha256(Path("hf/model.safetensors").read_bytes()).hexdigest()
    assert exported == record["exported_sha256"]
    capsys.readouterr()
    generate.main([f"runs/{name}", *SAMPLING])
    assert capsys.readouterr().out == record["sample"]
    show_samples.main([f"runs/{name}", "--step=3", "--samples=2"])
    assert capsys.readouterr().out == record["batch"]


def test_the_formats_of_0_2_0_resume_export_and_sample(tmp_path, monkeypatch, capsys):
    """The run has checkpoint 2, of step 4, and chat packing 2, on a token store of version 3.

    Its template drops earlier reasoning, so some conversations are several documents. The recorded
    figures are those of the same run when it was never stopped.
    """
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.2.0", tmp_path / "copy"))
    export_hf.main(["run", "hf"])
    capsys.readouterr()
    generate.main(["run", *SAMPLING])
    from_checkpoint = capsys.readouterr().out
    generate.main(["hf", *SAMPLING])
    assert capsys.readouterr().out == from_checkpoint

    lines = run(keys(job__dump_folder="run"))
    assert lines[0]["step"] == 5
    assert_same_figures(lines, json.loads(Path("run.json").read_text())["resumed"])


def test_a_lora_checkpoint_of_0_2_0_resumes_and_samples_on_its_moved_base(second, capsys):
    release = Path(__file__).parent / "0.2.0"
    record = json.loads((release / "lora.json").read_text())
    shutil.copytree(release / "lora-run", "lora-run")
    generate.main(["lora-run", "--base=pretrained", *SAMPLING])
    assert capsys.readouterr().out == record["sample"]
    lines = run(keys(job__dump_folder="lora-run", checkpoint__base_path="pretrained"))
    assert_same_figures(lines, record["resumed"])


def test_the_first_releases_state_was_written_by_its_one_rule():
    assert Record(FIRST / "checkpoint/step-20").rules["norm.weight"] == "AdamW"


# The keys that 0804229's checkpoints lack, and that leave such a run as it is at any value here.
NEW_AND_HARMLESS = {
    *("job.config_file", "job.extends", "job.dry_run"),
    *("checkpoint.allow_model_change", "checkpoint.initial_load_required", "data.chat_date"),
    *("data.chat_columns", "data.chat_template_kwargs", "data.chat_accept_loss"),
    *("data.added_tokens", "data.cache_gib"),
    *("optimizer.output_lr_scale", "optimizer.norm_lr_scale", "optimizer.base_dim"),
    *("validation.tasks", "validation.task_path", "validation.task_limit"),
    *("validation.task_shots", "validation.task_chat"),
    *("lora.rank", "lora.alpha", "lora.targets", "lora.train_in_full", "checkpoint.base_path"),
    *("training.freeze", "training.frozen_dtype", "model.architecture"),
}


def test_upgrade_has_the_old_value_of_each_key_that_a_release_lacked():
    config = tomli.loads((SECOND / "runs/muon/checkpoint/step-4/config.toml").read_text())
    missing = DEFAULTS.keys() - upgrade_settings(dotted(config, "")).keys() - NEW_AND_HARMLESS
    of_one_start = ("parallelism.", "comm.")
    assert not {name for name in missing if not name.startswith(of_one_start)}
