"""A study through real launches of torchrun."""

import csv
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import tomli_w

from tests.support import ROOT, keys, read_metrics, run_python, small_job
from tests.warm_studies import run_study
from torchtitan_like.tools.ablate.launch import run_within

pytestmark = pytest.mark.slow


def write_study(folder, variants, **options):
    settings = small_job(folder, keys(model__n_layers=1, optimizer__weight_decay_exempt=[]))
    del settings["job.dump_folder"], settings["metrics.log_freq"]
    study = options | {"cpu": True, "settings": settings, "variant": variants}
    (folder / "study.toml").write_text(tomli_w.dumps(study))
    return ["scripts/ablate.py", folder / "study.toml", "--output", folder / "out"]


def rows(folder):
    lines = (folder / "out" / "results.csv").read_text().splitlines()
    return {row["name"]: row for row in csv.DictReader(lines)}


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_study_goes_on_past_what_fails_and_skips_what_has_finished(tmp_path, capsys):
    variants = [
        {"name": "one"},
        {"name": "illegal", "ranks": 4} | keys(tp=4),
        {"name": "fails"} | keys(profiling__enable_memory_snapshot=True),
        {"name": "tp", "ranks": 2} | keys(tp=2),
    ]
    _script, *arguments = write_study(tmp_path, variants)
    run_study(*arguments, "--validation.enable")
    table = capsys.readouterr().out
    one, illegal, fails, tp = rows(tmp_path).values()
    assert [row["status"] for row in (one, illegal, fails, tp)] == [
        *("finished", "illegal", "failed", "finished")
    ]
    assert "model.n_kv_heads" in illegal["reason"]
    assert fails["reason"].startswith("profiling.enable_memory_snapshot")
    assert fails["reason"] in table
    assert float(tp["loss_gap"]) < 1e-5
    last = read_metrics(tmp_path / "out" / tp["folder"])[-1]
    assert (float(tp["final_loss"]), float(tp["val_loss"])) == (last["loss"], last["val_loss"])
    assert float(one["val_loss"]) == pytest.approx(last["val_loss"], abs=1e-5)
    assert f"{last['val_loss']:.4f}" in table
    # Twelve collectives of 256 x 64 floats, three norms' gradients, and three floats for a token.
    assert (one["tp_bytes"], int(tp["tp_bytes"])) == ("0", 4 * (12 * 256 * 64 + 3 * 64 + 3 * 256))

    # With no time to run anything, only what has finished before can count as finished.
    variants[2] = {"name": "changed"} | keys(optimizer__lr=0.5)
    done = run_python(*write_study(tmp_path, variants, timeout_seconds=0.01), "--validation.enable")
    assert done.returncode == 0, done.stderr
    again = rows(tmp_path)
    assert (again["one"], again["tp"]) == (one, tp)
    assert again["changed"]["status"] == "timed out"


def test_a_time_out_ends_children_that_left_the_session_and_ignore_sigterm(tmp_path, monkeypatch):
    child = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(600)"
    parent = (
        "import subprocess, sys\n"
        f"child = subprocess.Popen([sys.executable, '-c', {child!r}], start_new_session=True)\n"
        "print(child.pid, flush=True)\n"
        "child.wait()"
    )
    path, started = tmp_path / "pid", []

    class Clock:
        """The time is up as soon as the child exists."""

        @staticmethod
        def monotonic():
            if not started and path.read_text().endswith("\n"):
                started.append(psutil.Process(int(path.read_text())))
            return 1000 * len(started)

    monkeypatch.setattr("torchtitan_like.tools.ablate.launch.time", Clock)
    with path.open("wb") as output:
        assert run_within([sys.executable, "-c", parent], dict(os.environ), output, 500) is None
    assert is_gone(started[0])


def test_a_stopped_study_ends_its_ranks_and_still_reports(tmp_path):
    command = [sys.executable, *write_study(tmp_path, [{"name": "first"}, {"name": "second"}])]
    study = psutil.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
    while not (children := study.children()):
        assert study.poll() is None, study.stderr.read()
        time.sleep(0.05)
    time.sleep(0.2)
    study.send_signal(signal.SIGTERM)
    assert "The same command goes on" in study.communicate(timeout=120)[1]
    assert all(map(is_gone, children))
    assert [row["status"] for row in rows(tmp_path).values()] == ["not run", "not run"]


def test_a_variant_ends_with_a_study_that_is_killed(tmp_path):
    endless = [{"name": "endless"}]
    command = [sys.executable, *write_study(tmp_path, endless), "--training.steps=1e6"]
    study = psutil.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL)
    while len(family := study.children(recursive=True)) < 2:
        assert study.poll() is None
        time.sleep(0.05)
    study.kill()
    study.wait()
    deadline = time.monotonic() + 60
    while (alive := [each for each in family if not is_gone(each)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for each in alive:
        each.kill()
    assert not alive


def test_recipes_run_side_by_side_and_are_ranked(tmp_path):
    variants = [
        {"name": "wild"} | keys(optimizer__lr=1e30),
        {"name": "muon"} | keys(optimizer__name="Muon", optimizer__lr=0.02),
    ]
    command = write_study(tmp_path, variants, kind="recipes", seeds=1, at_once=2)
    done = run_python(*command, "--data.holdout_fraction=0.1", "--training.steps=6")
    assert done.returncode == 0, done.stderr
    best, wild = csv.DictReader((tmp_path / "out/ranking.csv").read_text().splitlines())
    assert (best["verdict"], wild["verdict"]) == ("best", "diverged in 1 of 1")
    assert best["val_loss"] == rows(tmp_path)["muon, seed 0"]["val_loss"]
    assert "shared a device" in done.stdout and "FLAGGED" not in done.stdout
