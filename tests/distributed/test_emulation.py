"""Emulated runs on a CPU, which has the values and the model's times, but waits for no link."""

import csv
import json

import pytest

from tests.support import flags, keys, read_metrics, run_python, small_job, torchrun
from tests.warm_studies import run_study
from torchtitan_like.emulation.links import MEASURED_OPS, Span
from torchtitan_like.emulation.preset_files import read_links

pytestmark = pytest.mark.slow

WRAPPER = ("-m", "torchtitan_like.emulation")


@pytest.mark.parametrize(
    ("options", "expected"),
    [((), ()), (("--keep-gathered", "--uneven-routing"), ("keep", "uneven"))],
)
def test_each_collective_of_an_unchanged_program_gets_real_values(options, expected):
    program = ("tests/emulated_values.py", "cpu", *expected)
    done = run_python(*WRAPPER, "--ranks=4", "--rank=1", *options, *program)
    assert done.stdout == "all checked\n", done.stderr[-3000:]
    assert "not real" in done.stderr and "world: 0.0" in done.stderr


def test_a_run_reports_its_links_and_no_loss_and_saves_nothing(tmp_path):
    job = keys(comm__mode="emulated", comm__links="a100", checkpoint__enable=True, tp=2)
    job |= keys(batch=1, replicate=8, validation__enable=True, validation__freq=2)
    job = small_job(tmp_path, job | keys(validation__steps=1))
    job["validation.dataset_path"] = tmp_path / "held_out.npy"
    job["validation.dataset_path"].write_bytes((tmp_path / "tokens.npy").read_bytes())
    done = run_python("train.py", *flags(job), env={"WORLD_SIZE": "16"})
    assert done.returncode == 0, done.stderr[-3000:]
    assert "step 3/3  emulated" in done.stderr and "grad norm" not in done.stderr
    assert not list((tmp_path / "run").rglob("*.distcp"))
    lines = read_metrics(tmp_path / "run")
    assert "emulated/val_loss" in lines[1]
    # The replicas lie in two nodes, and sum half of each block, of each end, and the last norm.
    block = (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96) // 2 + 2 * 64
    cost = read_links("a100").cost
    sizes = [block] * 4 + [256 * 64 // 2] * 2 + [64]
    by_hand = sum(cost("all_reduce", 4 * size, Span(8, 4)).seconds for size in sizes)
    for line in lines:
        assert not [name for name in line if "loss" in name and not name.startswith("emulated/")]
        assert line["link_seconds/replicate"] == pytest.approx(by_hand)
        assert line["link_seconds/tp"] == pytest.approx(lines[0]["link_seconds/tp"])


def test_a_real_runs_folder_is_left_as_it_is(tmp_path):
    job = small_job(tmp_path, keys(batch=2, training__steps=1))
    assert run_python("train.py", *flags(job)).returncode == 0
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    done = run_python("train.py", *flags(job), "--comm.mode=emulated", env={"WORLD_SIZE": "4"})
    assert done.returncode == 1 and "holds a real run" in done.stderr
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before


def test_routing_is_even_without_expert_parallelism(tmp_path):
    job = keys(comm__mode="emulated", batch=1, model__n_experts=8, model__expert_ffn_dim=16)
    done = run_python("train.py", *flags(small_job(tmp_path, job)), env={"WORLD_SIZE": "8"})
    assert done.returncode == 0, done.stderr[-3000:]
    last = read_metrics(tmp_path / "run")[-1]
    assert last["emulated/expert_load_min"] == last["emulated/expert_load_max"] == 1


def test_under_the_wrapper_a_trainer_that_was_not_told_saves_nothing(tmp_path):
    job = small_job(tmp_path, keys(batch=2, checkpoint__enable=True))
    done = run_python(*WRAPPER, "--ranks=4", "train.py", *flags(job))
    assert done.returncode == 0, done.stderr[-3000:]
    assert "emulated/loss" in read_metrics(tmp_path / "run")[-1]
    assert not list((tmp_path / "run").rglob("*.distcp"))


@pytest.mark.parametrize(
    ("settings", "rank", "message"),
    [
        (keys(comm__links="h100"), 0, 'only comm.mode = "emulated" uses it'),
        (keys(comm__even_routing=False), 0, "comm.even_routing is off, but only"),
        (keys(comm__mode="emulated", comm__links="h10"), 0, "Did you mean h100"),
        (keys(comm__mode="emulated"), 1, "RANK is 1, but the job has ranks 0 to 0"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, settings, rank, message):
    done = run_python("train.py", *flags(small_job(tmp_path, settings)), env={"RANK": str(rank)})
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


def test_a_study_of_many_ranks_runs_on_one_and_replays_its_pipelines(tmp_path):
    study = tmp_path / "study.toml"
    pipeline = "parallelism.pipeline_parallel_degree = 4\ntraining.local_batch_size = 4\n"
    study.write_text(
        '[[variant]]\nname = "FSDP"\ntraining.local_batch_size = 1\n'
        f'[[variant]]\nname = "1F1B"\n{pipeline}'
        f'[[variant]]\nname = "V"\n{pipeline}'
        'parallelism.pipeline_parallel_schedule = "ZBVZeroBubble"\n'
    )
    job = small_job(tmp_path, keys(training__steps=4, training__global_batch_size=16))
    job |= keys(model__n_layers=8)
    for own in ("job.dump_folder", "training.local_batch_size", "metrics.log_freq"):
        del job[own]
    arguments = (study, "--emulate=16", f"--output={tmp_path}/out", *flags(job))
    run_study(*arguments)
    with (tmp_path / "out" / "results.csv").open() as file:
        rows = {row["name"]: row for row in csv.DictReader(file)}
    for name, row in rows.items():
        assert (row["status"], row["ranks"], row["final_loss"]) == ("finished", "16", ""), row
        parts = (float(row[f"{part}_seconds"]) for part in ("compute", "bubble", "host"))
        assert sum(parts) == pytest.approx(float(row["step_seconds"]))
        assert float(row["tokens_per_second"]) == pytest.approx(32 / float(row["step_seconds"]))
        assert (float(row["bubble_seconds"]) > 0) == (name != "FSDP")
    # Of the four stages, the two in the middle are alike.
    folder = tmp_path / "out" / rows["1F1B"]["folder"]
    assert sorted(path.name for path in folder.glob("rank-*")) == ["rank-12", "rank-4"]
    order = json.loads((folder / "collectives.json").read_text())["pipeline"]["order"]
    assert ["".join(kind[0] for _, kind, _ in rank) for rank in order] == [
        "ffffbbbb",
        "fffbfbbb",
        "ffbfbfbb",
        "fbfbfbfb",
    ]
    report = (tmp_path / "out" / "report.md").read_text()
    assert "Emulated" in report and "step_time.png" in report and "last loss" not in report
    assert (tmp_path / "out" / "step_time.png").exists()
    assert run_python("scripts/ablate.py", *arguments).stderr.count("finished before") == 3


def test_measured_links_can_be_emulated(tmp_path):
    """Four ranks pose as two nodes of two."""
    script, path = tmp_path / "two_nodes.py", tmp_path / "new" / "links.toml"
    script.write_text(
        "import os, sys\nfrom torchtitan_like.tools.cli import main\n"
        "os.environ['LOCAL_WORLD_SIZE'] = '2'\nmain(['measure_links', *sys.argv[1:]])\n"
    )
    done = torchrun(4, script, path, "--largest=1")
    assert done.returncode == 0, done.stderr[-3000:]
    links = read_links(str(path))
    assert "Measured on 2 node(s) of 2 x CPU" in path.read_text()
    assert (links.node.gpus, tuple(links.node.times)) == (2, MEASURED_OPS)
    assert [size for size, _ in links.node.times["send"]] == [2**power for power in range(15, 21)]
    assert links.network.bandwidth != read_links("h100").network.bandwidth

    alone = run_python("scripts/measure_links.py", tmp_path / "other.toml")
    assert alone.returncode == 1 and "Start this with torchrun" in alone.stderr
