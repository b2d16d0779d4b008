"""The changes of docs/forking.md, applied from that page to a copy of the code."""

import re
import shutil
from functools import partial

import pytest

from tests import support
from tests.support import (
    ROOT,
    Case,
    assert_same_training,
    flags,
    keys,
    launch,
    read_metrics,
    run_python,
    small_job,
)
from tests.theirs import batch_of, their_loss

pytestmark = pytest.mark.slow

CHANGES = [
    "--model.gate_rank=16",
    "--model.residual_scale=0.3",
    "--training.z_loss=1e-2",
    "--optimizer.ademamix",
]


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    root = tmp_path_factory.mktemp("fork")
    for name in ("torchtitan_like", "tests", "scripts"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "train.py", root)
    page = (ROOT / "docs/forking.md").read_text()
    for name, hunk in re.findall(r"^--- (.+)\n((?:(?!--- )[-+ ].*\n)+)", page, re.MULTILINE):
        lines, path = hunk.splitlines(keepends=True), root / name
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        text = path.read_text() if path.exists() else ""
        assert text.count(old) == 1, f"{name} does not have the guide's lines, once:\n{old}"
        path.write_text(text.replace(old, new))
    return root


def python(fork, *arguments):
    return run_python(*arguments, cwd=fork, env={"PYTHONPATH": str(fork)})


def test_each_change_takes_effect_and_a_layout_still_matches(fork, tmp_path, monkeypatch):
    def case(name, changes, **settings):
        return Case(small_job(tmp_path / name, keys(**settings)), more_flags=changes)

    monkeypatch.setattr(support, "run_python", partial(run_python, cwd=fork))
    all_but = {x: case(x, [change for change in CHANGES if change != x]) for x in CHANGES}
    one = launch(1, all_but | {"all": case("all", CHANGES)}, tmp_path / "one")
    split = case("split", CHANGES, tp=2, batch=2, optimizer__offload="cpu")
    plain = case("plain", CHANGES, tp=2, batch=4, sp=False)
    for outcome in launch(4, {"split": split, "plain": plain}, tmp_path / "four").values():
        assert_same_training(outcome, one["all"])
    for name in CHANGES:
        assert abs(one[name].metrics[-1]["loss"] - one["all"].metrics[-1]["loss"]) > 1e-5, name


def test_the_extended_export_has_the_forks_loss_in_transformers(fork, tmp_path):
    transformers = pytest.importorskip("transformers")
    job = small_job(tmp_path, keys(checkpoint__enable=True, optimizer__lr=0, training__steps=1))
    done = python(fork, "train.py", *flags(job), "--model.residual_scale=9")
    assert done.returncode == 0, done.stderr
    done = python(fork, "scripts/export_hf.py", tmp_path / "run", tmp_path / "exported")
    assert done.returncode == 0, done.stderr
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert type(theirs).__name__ == "GraniteForCausalLM"
    loss = their_loss(theirs, batch_of(job)).item()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss, abs=1e-5)


def test_the_fork_resumes_and_samples_but_is_not_exported_as_a_llama(fork, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} " for n in range(5000)))
    job = keys(checkpoint__enable=True, training__dataset_path=tmp_path / "text.txt")
    job = small_job(tmp_path, keys(model__vocab_size=512)) | job
    for steps in (2, 3):
        done = python(fork, "train.py", *flags(job), *CHANGES, f"--training.steps={steps}")
        assert done.returncode == 0, done.stderr
    assert "Resuming" in done.stderr
    assert len(read_metrics(tmp_path / "run")) == 3
    done = python(fork, "scripts/generate.py", tmp_path / "run", "--prompt=1 2", "--max-tokens=3")
    assert done.stdout.startswith("1 2"), done.stderr
    done = python(fork, "scripts/export_hf.py", tmp_path / "run", tmp_path / "exported")
    assert "layers.0 differs in its result" in done.stderr
    assert not (tmp_path / "exported").exists()
    done = python(fork, "train.py", *flags(job), "--training.steps=4")
    assert "absent here" in done.stderr
    assert "model.gate_rank is 0 here and 16 there" in done.stderr


def test_a_forks_key_comes_back_unset_and_is_not_ignored_by_other_code(fork, tmp_path):
    own = shutil.copytree(fork, tmp_path / "own")
    schema, field = own / "torchtitan_like/config/schema.py", "    gate_rank: int"
    cap = '    cap: float | None = key(2.0, "A cap.")\n'
    schema.write_text(schema.read_text().replace(field, cap + field))
    job = flags(small_job(tmp_path, keys(checkpoint__enable=True)))
    for steps in (1, 2):
        done = python(own, "train.py", *job, "--model.cap=", f"--training.steps={steps}")
        assert done.returncode == 0, done.stderr
    assert "trained otherwise" not in done.stderr
    done = run_python("scripts/export_hf.py", tmp_path / "run", tmp_path / "exported")
    assert re.search(r"model\.(cap|gate_rank|residual_scale) .* not a known key", done.stderr)
