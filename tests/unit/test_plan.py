"""The planner, through its command line."""

import json
import shlex
import tomllib
from types import SimpleNamespace

import pytest

from tests.support import run_python
from torchtitan_like.config import load_config
from torchtitan_like.errors import UserError
from torchtitan_like.tools import plan

SMALL = "--job.config_file llama_8b.toml --training.global_batch_size 4 --training.seq_len 2048"


def planned(capsys, line):
    plan.main([*shlex.split(line), "--json"])
    return json.loads(capsys.readouterr().out)


def configs(layouts, file, gpus):
    return [load_config([f"--job.config_file={file}", *x["overrides"]], gpus) for x in layouts]


@pytest.mark.slow
def test_layouts_are_legal_distinct_ranked_and_at_one_global_batch(capsys):
    layouts = planned(capsys, f"{SMALL} --gpus 4 --compile.no-enable")
    jobs = configs(layouts, "llama_8b.toml", 4)
    assert len(set(jobs)) == len(jobs)
    assert {(job.training.global_batch_size, job.training.seq_len) for job in jobs} == {(4, 2048)}
    seconds = [layout["step_seconds"] for layout in layouts]
    assert seconds == sorted(seconds)
    assert {job.parallelism.tensor_parallel_degree for job in jobs} == {1, 2, 4}
    assert len({job.parallelism.pipeline_parallel_schedule for job in jobs}) >= 4
    assert {job.optimizer.offload for job in jobs} == {"none", "auto"}
    for layout, job in zip(layouts, jobs, strict=True):
        assert sum(layout["memory_gib_by_kind"].values()) == pytest.approx(layout["memory_gib"])
        assert layout["memory_gib"] < 79
        assert (layout["bubble"] > 0) == (job.parallelism.pipeline_parallel_degree > 1)
        assert (layout["bytes_by_axis"]["tp"] > 0) == (job.parallelism.tensor_parallel_degree > 1)


def test_offload_takes_as_long_as_the_host_link_needs(capsys):
    job = f"{SMALL} --gpus 1 --optimizer.offload cpu --training.local_batch_size 1 --top 1"
    slow, fast = (planned(capsys, f"{job} --host-link {x}")[0]["step_seconds"] for x in (10, 20))
    assert slow - fast == pytest.approx(12 * 8_030_261_248 * (1 / 10e9 - 1 / 20e9))


def test_a_files_prefetch_holds_nothing_and_a_flags_is_kept(capsys, tmp_path):
    file = tmp_path / "job.toml"
    file.write_text('[optimizer]\noffload = "cpu"\noffload_prefetch = 8\n')
    for flag, expected in [
        ("", ("none", 0)),
        ("--optimizer.offload=auto --optimizer.offload_prefetch=0", ("auto", 0)),
        ("--optimizer.offload=cpu", ("cpu", 8)),
        ("--optimizer.offload_prefetch=6", ("cpu", 6)),
    ]:
        jobs = configs(planned(capsys, f"--job.config_file {file} --gpus 1 {flag}"), file, 1)
        assert {(job.optimizer.offload, job.optimizer.offload_prefetch) for job in jobs} == {
            expected
        }


@pytest.mark.slow
def test_the_printed_flags_pass_a_dry_run_as_a_shell_splits_them(tmp_path):
    """The file's own layout is for more GPUs, and its stages for another pipeline."""
    file = tmp_path / "my job.toml"
    file.write_text(
        '[job]\nextends = "llama_70b.toml"\n[parallelism]\npipeline_parallel_degree = 2\n'
        'pipeline_parallel_split_points = ["layers.40"]\n'
    )
    held = ["--parallelism.pipeline_parallel_degree", "3", "--training.local_batch_size", "8"]
    words = ["--job.config_file", file, "--job.description", "it's $HOME; *", *held]
    done = run_python("scripts/plan.py", *words, "--gpus", "24", "--top", "1")
    assert done.returncode == 0, done.stderr
    assert "estimate" in done.stdout
    pasted = shlex.split(done.stdout.splitlines()[-1])
    dry = run_python("train.py", *pasted, "--job.dry_run", env={"WORLD_SIZE": "24"})
    assert dry.returncode == 0, dry.stderr
    assert "warning" not in dry.stderr
    resolved = tomllib.loads(dry.stdout)
    assert resolved["job"]["description"] == "it's $HOME; *"
    assert resolved["parallelism"]["pipeline_parallel_degree"] == 3
    assert resolved["training"]["global_batch_size"] == 512


def test_a_flag_holds_its_key(capsys):
    held = "--parallelism.tensor_parallel_degree 2 --activation_checkpoint.mode full"
    layouts = planned(capsys, f"{SMALL} --gpus 4 {held} --top 5")
    jobs = configs(layouts, "llama_8b.toml", 4)
    assert len(jobs) == 5
    assert {job.parallelism.tensor_parallel_degree for job in jobs} == {2}
    assert {job.activation_checkpoint.mode for job in jobs} == {"full"}


def test_a_global_batch_that_follows_the_layout_is_a_local_batch_for_each_gpu(capsys, tmp_path):
    file = tmp_path / "job.toml"
    file.write_text("[training]\nlocal_batch_size = 1\n[parallelism]\ntensor_parallel_degree = 8")
    layouts = planned(capsys, f"--job.config_file {file} --gpus 2 --top 1")
    assert configs(layouts, file, 2)[0].training.global_batch_size == 2


def test_an_older_flag_holds_its_key_on_gpus_that_the_files_layout_is_not_for(capsys, tmp_path):
    file = tmp_path / "job.toml"
    file.write_text("[parallelism]\ndata_parallel_replicate_degree = 8")
    held = "--training.tensor_parallel_degree 2 --training.data_parallel_degree -1"
    layouts = planned(capsys, f"--job.config_file {file} --gpus 2 {held}")
    assert {job.parallelism.tensor_parallel_degree for job in configs(layouts, file, 2)} == {2}


def test_the_hardware_matters(capsys):
    def best(options):
        return planned(capsys, f"{SMALL} --gpus 1 --top 1 {options}")[0]

    h100, b200 = best(""), best("--gpu b200")
    assert h100["host_memory_gib"] > 0 == b200["host_memory_gib"]
    assert best("--gpu-memory 200")["host_memory_gib"] == 0
    assert b200["step_seconds"] < h100["step_seconds"] < best("--gpu-tflops 300")["step_seconds"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--gpus 1 --model.flavor 70B", r"No layout fits .* needs [\d.]+ GiB more than the 78\.1"),
        ("--gpus 1 --host-memory 8", r"GiB more than a node's own 8 \(--host-memory\)"),
        ("--gpus 4099", "No layout of 4099 GPU.* training.global_batch_size"),
        (
            "--gpus 3 --parallelism.tensor_parallel_degree 3",
            r"Most often: .*tensor_parallel_degree \(3\)",
        ),
        ("--gpus 1 --gpu H1000", "not known. Did you mean H100"),
        ("--gpus 1 --gpu A100 --fp8.enable", "A100 has no FP8"),
        ("--gpus 1 --training.seq_lenn 4", "Did you mean training.seq_len"),
        ("--gpus 2 --experimental.pipeline_parallel_microbatches 4", "microbatches cannot be held"),
    ],
)
def test_a_refusal_says_why(line, message):
    with pytest.raises(UserError, match=message):
        plan.main(shlex.split(f"{SMALL} {line}"))


@pytest.mark.parametrize("option", ["--gpus 0", "--gpus 1.5", "--gpus 8 --network nan"])
def test_a_number_that_makes_no_sense_is_refused(option, capsys):
    with pytest.raises(SystemExit):
        plan.main(option.split())
    assert "above 0" in capsys.readouterr().err


def test_a_small_model_is_not_given_needless_recompute_and_the_run_is_timed(capsys):
    job = "--job.config_file llama_100m.toml --model.n_layers 30 --training.global_batch_size 64"
    (best,) = planned(capsys, f"{job} --gpus 8 --top 1")
    assert "--activation_checkpoint.mode=none" in best["overrides"]
    assert best["run_seconds"] == pytest.approx(700 * sum(best["seconds_by_kind"].values()))
    flops = 6 * (30 * 768 * (2 * 768 + 2 * 256 + 3 * 2048) + 768 * 16384) + 12 * 30 * 768 * 1024
    assert best["mfu"] == pytest.approx(best["tokens_per_second"] * flops / 989e12)


def test_of_equal_times_the_simpler_layout_is_first():
    def layout(seconds, techniques, memory):
        totals = (SimpleNamespace(total=x) for x in (seconds, memory))
        return SimpleNamespace(timing=next(totals), memory=next(totals), techniques=techniques)

    ranked = [layout(1, 3, 9), layout(2 + 1e-9, 0, 9), layout(2, 1, 1), layout(2, 1, 2)]
    assert plan.search._ranked(ranked[::-1]) == ranked


def test_the_expert_degree_is_searched_and_trades_weights_for_tokens(capsys):
    held = "--parallelism.tensor_parallel_degree 1 --parallelism.pipeline_parallel_degree 1"
    layouts = planned(capsys, f"--job.config_file debug_moe.toml --gpus 4 {held}")
    for layout, job in zip(layouts, configs(layouts, "debug_moe.toml", 4), strict=True):
        split, moved = job.parallelism, layout["bytes_by_axis"]
        assert (moved["ep"] > 0) == (split.expert_parallel_degree > 1)
        assert (moved["expert_fsdp"] > 0) == (split.expert_parallel_degree == 2)
    jobs = configs(layouts, "debug_moe.toml", 4)
    assert {job.parallelism.expert_parallel_degree for job in jobs} == {1, 2, 4}


@pytest.mark.parametrize(
    "job",
    [
        f"{SMALL} --gpus 4 --compile.no-enable",
        "--job.config_file qwen3_30b_a3b.toml --model.n_layers 6 --gpus 16 "
        "--training.global_batch_size 8 --node-size 4",
    ],
)
@pytest.mark.slow
def test_a_search_that_ends_early_finds_the_same_fastest_layouts(capsys, monkeypatch, job):
    searches, find = [], plan.find_layouts
    monkeypatch.setattr(plan, "find_layouts", lambda *x: searches.append(x[0]) or find(*x))
    best, passes = planned(capsys, f"{job} --top 3"), {}
    every = find(searches[0])
    assert [x["step_seconds"] for x in best] == [x.timing.total for x in every[:3]]
    assert len(find(searches[0], 3)) < len(every)
    for layout in (each for each in every if each.fits):
        bound = plan.search.least_seconds(searches[0], layout.changes, passes)
        assert 0 < bound <= layout.timing.total


def test_the_configs_own_layout_is_shown_with_a_range(capsys):
    job = f"{SMALL} --gpus 4 --top 1"
    plan.main(shlex.split(job))
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert next(row for row in rows if row[:1] == ["own"])[1:6] == ["1", "1", "4", "1", "1"]
    (best,) = planned(capsys, job)
    shortest, longest = best["step_seconds_range"]
    assert shortest < best["step_seconds"] < longest
    assert best["own_layout"]["step_seconds"] >= best["step_seconds"]
    plan.main(shlex.split(f"{SMALL} --job.config_file llama_70b.toml --model.n_layers 2 --gpus 4"))
    assert "own layout is not legal" in capsys.readouterr().out


def test_a_plan_takes_the_links_that_it_is_given(capsys):
    job = f"{SMALL} --gpus 4 --top 1 --parallelism.tensor_parallel_degree 4"
    plain, same, slow = (
        planned(capsys, f"{job} {links}")[0]["step_seconds"]
        for links in ("", "--links h100", "--links a100")
    )
    assert plain == pytest.approx(same) and slow > plain
    with pytest.raises(UserError, match="Drop the others"):
        planned(capsys, f"{job} --links h100 --network 25")


@pytest.mark.slow
def test_measured_layouts_are_ranked_again(capsys, monkeypatch):
    """The CPU stands in for the GPU, so its times are only something to rank by."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(plan, "_measuring_gpu", lambda: "CPU")
    job = "--model.n_layers 2 --training.seq_len 32 --training.global_batch_size 4 --gpus 4"
    first, second, third = planned(capsys, f"{job} --measure 2 --top 3")
    assert first["emulated"]["step_seconds"] <= second["emulated"]["step_seconds"]
    assert third["emulated"] is None and first["own_layout"]["emulated"]["step_seconds"] > 0
