"""train.py up to the point where it would import torch, the shipped configs, and the key list."""

import dataclasses
import tomllib

import pytest

from tests.unit.config.configs import ROOT, load, run_train, write
from torchtitan_like.config import to_toml
from torchtitan_like.config.help import markdown

SHIPPED = sorted(path.name for path in (ROOT / "train_configs").glob("*.toml"))
RANKS = {"30b": [8, 256], "70b": [64, 1024], "405b": [512, 8192], "8b": [8, 64]}


def dotted(table, prefix=""):
    for name, value in table.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name


def test_help_names_every_key():
    done = run_train("--job.config_file", "no such file", "--help")
    assert done.returncode == 0
    listed = [line.split()[0] for line in done.stdout.splitlines() if line.startswith("  --")]
    assert listed == [f"--{name}" for name in dotted(dataclasses.asdict(load()))]


def test_the_key_list_in_the_docs_is_current():
    assert (ROOT / "docs/keys.md").read_text() == markdown() + "\n", (
        "Run: python -m torchtitan_like.config.help > docs/keys.md"
    )


@pytest.mark.slow
def test_a_dry_run_prints_only_toml_and_needs_no_data_or_tokenizer(tmp_path):
    file = write(
        tmp_path / "old.toml",
        f"""
        job = {{description = "実験", dump_folder = "{tmp_path}/run"}}
        model = {{flavor = "8B", tokenizer_path = "gone/tokenizer.model"}}
        training = {{batch_size = 2, dataset = "c4", fp8_linear = true}}
        """,
    )
    env = {"WORLD_SIZE": "16", "PYTHONIOENCODING": "ascii"}
    done = run_train("--job.config_file", file, "--job.dry_run", env=env, python=["-Ximporttime"])
    assert done.returncode == 0, done.stderr
    printed = tomllib.loads(done.stdout)
    assert printed["training"]["global_batch_size"] == 32
    assert printed["job"]["description"] == "実験"
    assert "training.batch_size = 2  ->  training.local_batch_size = 2" in done.stderr

    lines = [line for line in done.stderr.splitlines() if line.startswith("import time:")]
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "tomli" in imported
    assert not imported & {"torchao", "transformer_engine", "transformers", "sentencepiece"}
    assert not (tmp_path / "run").exists()
    assert to_toml(load(file=write(tmp_path / "new.toml", done.stdout), ranks=16)) == done.stdout


@pytest.mark.slow
def test_a_dry_run_only_warns_about_memory():
    done = run_train("--model.flavor=405B", "--job.dry_run")
    assert done.returncode == 0
    assert "warning: A rank needs at least" in done.stderr
    assert tomllib.loads(done.stdout)["model"]["n_layers"] == 126


def test_only_the_first_rank_prints_a_dry_run():
    done = run_train("--job.dry_run", env={"WORLD_SIZE": "2", "RANK": "1"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("flag", "start"),
    [
        ("--training.stepz=3", "training.stepz"),
        ("--training.steps=many", "training.steps"),
        ("--job.config_file=gone.toml", "job.config_file"),
        ("--model.n_kv_heads=3", "model.n_heads"),
    ],
)
def test_a_mistake_is_one_line_and_a_failing_status(flag, start):
    done = run_train(flag)
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"error: {start}")


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_config_passes_and_its_resolved_form_stands_alone(tmp_path, name):
    for ranks in next((sizes for model, sizes in RANKS.items() if model in name), [1, 8]):
        config = load(file=name, ranks=ranks)
        again = load(file=write(tmp_path / "resolved.toml", to_toml(config)), ranks=ranks)
        job = dataclasses.replace(again.job, config_file=name, extends=config.job.extends)
        assert dataclasses.replace(again, job=job) == config
