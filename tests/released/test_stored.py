"""A checkpoint and a token store that b5615ec wrote give the figures that it gave."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch

from tests import faults
from tests.released.record import write_mixture
from tests.support import Case, assert_ran, flags, keys, launch, read_metrics
from tests.unit.checkpoint.conftest import one_rank  # noqa: F401
from torchtitan_like.checkpoint.stored import Stored
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.tools import export_hf, generate, prepare_data
from train import train

RELEASE = Path(__file__).parent / "b5615ec"
RECORD = json.loads((RELEASE / "run.json").read_text())

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def job(tmp_path):
    """The recorded job, with the checkpoint that two ranks wrote after step 20 of 24."""
    shutil.copytree(RELEASE / "checkpoint", tmp_path / "run/checkpoint")
    places = keys(training__dataset_path=RELEASE / "store", job__dump_folder=tmp_path / "run")
    return RECORD["flags"] | {name: str(path) for name, path in places.items()}


def assert_same_figures(lines, recorded):
    for line, expected in zip(lines, recorded, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_one_rank_resumes_with_no_warning(job):
    with faults.messages() as said:
        train(load_config(flags(job)))
    assert_same_figures(read_metrics(job["job.dump_folder"]), RECORD["resumed"])
    assert not [line for line in said if "otherwise" in line or "optimizer is not" in line]


@pytest.mark.slow
def test_two_ranks_resume_on_another_layout(job, tmp_path):
    outcome = launch(2, {"tp": Case(job | keys(tp=2))}, tmp_path)["tp"]
    assert_ran(outcome)
    assert_same_figures(outcome.metrics, RECORD["resumed"])


def test_the_same_flags_train_the_same_from_the_start(job, tmp_path):
    job |= keys(job__dump_folder=tmp_path / "new", batch=8, validation__enable=False)
    # The rate is high, so later steps would magnify the rounding of another layout or CPU.
    train(load_config(flags(job | keys(training__steps=8, lr_scheduler__total_steps=24))))
    assert_same_figures(read_metrics(tmp_path / "new"), RECORD["from_start"][:8])


def test_a_run_keeps_the_tokens_and_the_order_that_it_began_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixture(tmp_path)
    shutil.copytree(RELEASE / "mixture-checkpoint", "run/checkpoint")
    record = json.loads((RELEASE / "mixture.json").read_text())
    for steps in (4, 6):  # the second resume is from a checkpoint of today's
        with faults.messages() as said:
            train(load_config(flags(record["flags"] | keys(training__steps=steps))))
        for warning in ("data.reader_version 1", "data.order_version 1", "is also trained on"):
            assert any(warning in line for line in said)
    assert_same_figures(read_metrics("run"), record["resumed"])
    with pytest.raises(UserError, match=r"rows\.tsv, line 2"):
        train(load_config(flags(record["flags"] | keys(job__dump_folder="new"))))


def test_it_exports_the_same_files(job, tmp_path):
    export_hf.main([job["job.dump_folder"], str(tmp_path / "hf")])
    ours = safetensors.torch.load_file(tmp_path / "hf/model.safetensors")
    theirs = safetensors.torch.load_file(RELEASE / "exported.safetensors")
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    config = json.loads((tmp_path / "hf/config.json").read_text())
    context = {"max_position_embeddings": 131072}  # Llama 3.1's, where the release wrote half
    assert config.items() >= (RECORD["exported_config"] | context).items()


def test_it_generates_the_same_text(job, capsys):
    generate.main([job["job.dump_folder"], *RECORD["generate"]["options"]])
    assert capsys.readouterr().out == RECORD["generate"]["output"]


def test_its_state_was_written_by_its_one_rule():
    assert set(Stored(RELEASE / "checkpoint/step-20").rules.values()) == {"AdamW"}


def test_the_same_text_gives_the_same_tokens(tmp_path):
    tokenizer = f"--tokenizer={RELEASE / 'store/tokenizer'}"
    prepare_data.main([str(RELEASE / "text.jsonl"), f"--output={tmp_path}", tokenizer])
    for name in ("tokens.bin", "documents.bin"):
        assert (tmp_path / name).read_bytes() == (RELEASE / "store" / name).read_bytes()
