"""Study files, and the reports made from runs that are already in the output folder."""

import csv
import html
import importlib.util
import json
import sys

import pytest

from tests.tasks import write_tasks
from torchtitan_like.checkpoint.folder import lock_folder
from torchtitan_like.config import load_config
from torchtitan_like.emulation.preset_files import as_toml, read_links
from torchtitan_like.errors import UserError
from torchtitan_like.tools import ablate
from torchtitan_like.tools.ablate.launch import failure_reason, folder_of, run_variant
from torchtitan_like.tools.ablate.schedule import Devices
from torchtitan_like.tools.ablate.study import SHIPPED_STUDIES, read_study

STUDY = """\
ranks = 2
baseline = "TP, mode=none"
[settings]
training.steps = 4
[[variant]]
name = "Größe"
training.local_batch_size = 2
[[variant]]
name = "TP"
[variant.parallelism]
tensor_parallel_degree = 2
[grid]
"activation_checkpoint.mode" = ["none", "full"]
"""


RECIPES = 'kind = "recipes"\n'


def study_of(folder, text, encoding="utf-8", words=()):
    (folder / "study.toml").write_bytes(text.encode(encoding))
    return read_study(str(folder / "study.toml"), list(words))


def test_variants_cross_with_the_grid_at_the_baselines_global_batch(tmp_path):
    variants = study_of(tmp_path, STUDY, words=["--training.steps", "7"]).variants
    assert [
        (v.name, v.config.data_parallel_degree, v.config.activation_checkpoint.mode)
        for v in variants
    ] == [
        ("Größe, mode=none", 2, "none"),
        ("Größe, mode=full", 2, "full"),
        ("TP, mode=none", 1, "none"),
        ("TP, mode=full", 1, "full"),
    ]
    assert {(v.config.training.global_batch_size, v.config.training.steps) for v in variants} == {
        (8, 7)
    }


def test_a_study_reads_the_same_as_windows_saves_it(tmp_path):
    assert study_of(tmp_path, STUDY.replace("\n", "\r\n"), "utf-8-sig") == study_of(tmp_path, STUDY)


@pytest.mark.parametrize(
    "name", ["layouts", "folding", "pipeline_schedules", "fp8", "experts", "optimizers", "sparse"]
)
def test_every_variant_of_a_shipped_study_is_legal(name):
    study = read_study(f"{name}.toml", [])
    assert study.path.parent == SHIPPED_STUDIES
    assert [variant.refusal for variant in study.variants] == [""] * len(study.variants)
    assert len({variant.config for variant in study.variants}) == len(study.variants) > 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no variants"),
        ("rank = 2\n[[variant]]", "not a key of a study. Did you mean ranks"),
        ("[training]\nsteps = 3\n[[variant]]", r"go under \[settings\]"),
        ("[[variant]]\ntimeout_seconds = 3", "go at the top"),
        ("[[variant]]\ntensor_parallel_degree = 2", "Did you mean parallelism.tensor_parallel"),
        ('[[variant]]\ntraining.local_batch_size = "2"', "variant 1 of .* without quotes"),
        ("[[variant]]\noptimizer.lr = {}", "optimizer.lr in variant 1 .* must be a finite number"),
        ("[[variant]]\n[variant.optimiser]", "'optimiser' in variant 1 .* not a key"),
        ("[[variant]]\noptimizer.lr = 1\nOptimizer.LR = 2", "sets optimizer.lr twice"),
        ("[[variant]]\ndebug.seed = 1", "same job, seed, data and global batch"),
        ("[[variant]]\nvalidation.enable = true", "same job, seed, data"),
        ("[grid]\ntraining.global_batch_size = [8, 16]", "same job, seed, data"),
        ("seeds = 2\n[[variant]]", 'seeds in .* is for kind = "recipes"'),
        (RECIPES + "baseline = 'a'\n[[variant]]", 'is for kind = "layouts"'),
        (RECIPES + "[[variant]]\nvalidation.enable = false", "need validation.enable"),
        (
            RECIPES
            + "settings.validation.dataset_path = 'x'\ngrid.data.train_on = ['all', 'last']",
            "same data.train_on",
        ),
        (RECIPES + "[grid]\ntraining.seq_len = [8, 16]", "Set validation.seq_len"),
        (
            RECIPES
            + "settings.validation.tasks = ['a']\ngrid.validation.task_chat = [true, false]",
            "same validation.task_chat",
        ),
        (RECIPES + "[grid]\ndata.holdout_fraction = [0.1, 0.2]", "one validation.dataset_path"),
        ('[settings]\njob.dump_folder = "x"\n[[variant]]', "under --output"),
        ("[settings]\ntraining.steps = 2\n[[variant]]", "Train for more steps"),
        ("[variant]\nname = 'a'", r"Start each one with \[\[variant\]\]"),
        ("[[variant]]\nname = 'a'\n[[variant]]\nname = 'a'", "two variants named 'a'"),
        ('[[variant]]\nname = "a\\u001b[2J"', "one line of text"),
        ("baseline = 'bf61'\n[[variant]]\nname = 'bf16'", "Did you mean bf16"),
        ("[grid]\nranks = 2", "must list its values"),
        ("[grid]\nranks = [0]", "must be at least 1"),
        ("[[variant]]\nranks = 2\n[grid]\nranks = [1]", "in a variant and in its grid"),
        (f"[grid]\nranks = {[1] * 40}\nmodel.dim = {[64] * 40}", "1,600 variants"),
        ("config_file = 'nothing.toml'\n[[variant]]", "config_file in .* no file"),
    ],
)
def test_a_mistake_in_the_study_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        study_of(tmp_path, text)


@pytest.mark.parametrize("flag", ["--activation_checkpoint.mode=full", "--training.batch_size=4"])
def test_a_flag_may_not_flatten_what_the_study_varies(tmp_path, flag):
    with pytest.raises(UserError, match="differ in"):
        study_of(tmp_path, STUDY, words=[flag])


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        ("[rank1]: KeyError: 'x'\ntorch.errors.ChildFailedError:\n", "KeyError: 'x'"),
        ("a.ChildFailedError:\n  traceback : Signal 9 (SIGKILL) received by", "Signal 9 (SIGKILL)"),
    ],
)
def test_a_crash_is_known_by_its_cause_and_not_by_torchruns_summary(log, reason):
    assert failure_reason(log, 1) == reason


def test_the_fp8_studys_advice_for_timing_gives_legal_and_different_variants():
    header = (SHIPPED_STUDIES / "fp8.toml").read_text().partition("\n\n")[0]
    words = header.partition("add ")[2].replace("#", "").rstrip(".").split()
    for job in ("llama_8b.toml", "llama_8b_fp8.toml"):
        flags = [word.replace("llama_8b.toml", job) for word in words]
        configs = [variant.config for variant in read_study("fp8.toml", flags).variants]
        assert {config.training.seq_len for config in configs} == {8192}
        assert len({(config.model.block, config.fp8) for config in configs}) == len(configs)


HOSTILE = "=1+1 | <b>_x_ $\\bad$"


@pytest.fixture
def finished_study(tmp_path):
    """Three variants whose runs are on the disk: the baseline, a near one, and one with a NaN."""
    names = {"base": [4, 3, 2, 1], HOSTILE: [4, 3.005, 2, 1], "broken": [4, 3, None, 1]}
    text = "".join(f"[[variant]]\nname = '{name}'\n" for name in names)
    study = study_of(tmp_path, f"[settings]\ntraining.steps = 4\n{text}")
    for variant, losses in zip(study.variants, names.values(), strict=True):
        folder = folder_of(variant, study.options, tmp_path / "out")
        folder.mkdir(parents=True)
        lines = [
            {"step": step, "loss": loss, "grad_norm": 2, "peak_memory_gib": step}
            | {"tokens_per_second": 100 * step}
            for step, loss in enumerate(losses, start=1)
        ]
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        ranks = [{"pp": {"send": [9, 10]}}, {"pp": {"send": [1, 30]}, "tp": {"all_reduce": [2, 5]}}]
        facts = {"device": "CPU", "torch": "2", "ranks": ranks}
        (folder / "collectives.json").write_text(json.dumps(facts))
    return [str(study.path), "--output", str(tmp_path / "out")], tmp_path / "out"


def test_the_report_has_the_figures_and_keeps_text_as_text(finished_study, monkeypatch):
    argv, output = finished_study
    said, find_spec = [], importlib.util.find_spec
    monkeypatch.setattr(ablate.log, "warning", said.append)
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "matplotlib" else find_spec(name)
    )
    ablate.main(argv)
    assert "pip install matplotlib" in said[0]
    base, near, broken = csv.DictReader((output / "results.csv").read_text().splitlines())
    wanted = {"tokens_per_second": 350, "tokens_per_second_min": 300, "peak_memory_gib": 4}
    wanted |= {"collectives": 3, "collective_bytes": 35, "pp_bytes": 30, "loss_gap": 0.005}
    assert {name: float(near[name]) for name in wanted} == pytest.approx(wanted)
    assert [row["flagged"] for row in (base, near, broken)] == ["False", "False", "True"]
    assert near["name"] == f"'{HOSTILE}"
    report = (output / "report.md").read_text()
    assert r"| =1+1 \| \<b\>\_x\_ \$\\bad\$ | finished |" in report
    assert "| broken | FLAGGED |" in report
    assert ".png" not in report


@pytest.mark.slow
def test_the_plots_are_drawn_whatever_the_names(finished_study):
    image = pytest.importorskip("matplotlib.image")
    argv, output = finished_study
    ablate.main(argv)
    for name in ("loss.png", "speed_memory.png"):
        assert f"]({name})" in (output / "report.md").read_text()
        assert image.imread(output / name).std() > 0.01


@pytest.mark.slow
def test_validation_is_plotted_against_the_baseline(finished_study, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure").Figure
    argv, output = finished_study
    ablate.main(argv)
    assert not (output / "loss_validation.png").exists()

    for path in output.glob("runs/*/metrics.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        for line in lines[1::2]:
            line["val_loss"] = line["loss"]
        path.write_text("\n".join(map(json.dumps, lines)))
    drawn = {}
    monkeypatch.setattr(figure, "savefig", lambda self, path, dpi: drawn.update({path.name: self}))
    ablate.main(argv)
    base, near, _ = drawn["loss_validation.png"].axes[1].lines
    assert list(near.get_xdata()) == [2, 4] and list(base.get_ydata()) == [0, 0]
    assert list(near.get_ydata()) == pytest.approx([100 * 0.005 / 3, 0])


def test_a_report_that_is_not_ours_is_left_alone(finished_study, tmp_path):
    (tmp_path / "report.md").write_text("mine")
    with pytest.raises(UserError, match="would be overwritten"):
        ablate.main([finished_study[0][0], "--output", str(tmp_path)])
    assert (tmp_path / "report.md").read_text() == "mine"


def test_two_studies_do_not_share_a_folder(finished_study):
    argv, output = finished_study
    with ablate._holding(output), pytest.raises(UserError, match="Another study"):
        ablate.main(argv)


def test_the_folder_of_a_live_run_is_not_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtitan_like.tools.ablate.launch._LET_GO_SECONDS", 0.1)
    study = study_of(tmp_path, "[[variant]]")
    with lock_folder(tmp_path / "live", "job.dump_folder"):
        outcome = run_variant(study.variants[0], study.options, tmp_path / "live")
    assert "still running" in outcome.reason and (tmp_path / "live/.run-id").exists()


def test_recipes_may_differ_in_seed_batch_and_mixture(tmp_path):
    text = """seeds = 2
    settings.validation.dataset_path = "dev.txt"
    variant = [{name = "a", debug.seed = 10, data.mixture = ["x", "y"]}, {name = "b"}]
    grid.training.global_batch_size = [8, 16]"""
    variants = study_of(tmp_path, RECIPES + text).variants
    found = [(x.config.debug.seed, x.config.training.global_batch_size) for x in variants]
    assert found == [(10, 8), (11, 8), (10, 16), (11, 16), (0, 8), (1, 8), (0, 16), (1, 16)]
    assert variants[3].name == "a, global_batch_size=16, seed 11"
    assert all(load_config(x.flags) == x.config for x in variants)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["12. ", "## "])
def test_recipes_are_ranked_with_their_noise_and_a_description_stays_text(tmp_path, start):
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    ends = {"near": [2.1, 2.2, 2.3], "far": [2.3, 2.4, 2.5], "best": [2, 2.1, 2.2], "up": [1, 1, 9]}
    text = f'description = "{start}rates"\nsettings.training.steps = 4\n'
    study = study_of(tmp_path, RECIPES + text + "".join(f"[[variant]]\nname='{x}'\n" for x in ends))
    for variant in study.variants:
        (folder := folder_of(variant, study.options, tmp_path / "out")).mkdir(parents=True)
        lines = [
            {"step": n, "loss": 5, "tokens": 10 * n, "step_seconds": 60 if n == 1 else 2}
            | {"grad_norm": 1, "peak_memory_gib": 1, "tokens_per_second": 5, "step_flops": 100}
            for n in range(1, 5)
        ]
        lines[-1]["val_loss"] = ends[variant.recipe][variant.config.debug.seed]
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        facts = {"device": "CPU", "torch": "2", "ranks": [{}]}
        (folder / "collectives.json").write_text(json.dumps(facts))
    ablate.main([str(study.path), "--output", str(tmp_path / "out")])
    rows = list(csv.DictReader((tmp_path / "out/ranking.csv").read_text().splitlines()))
    assert [(row["name"], row["verdict"]) for row in rows] == [
        *[("best", "best"), ("near", "within the noise"), ("far", "worse")],
        ("up", "diverged in 1 of 3"),
    ]
    # Student's t with 4 degrees of freedom is 2.776, and each recipe's deviation is 0.1.
    wanted = {"val_loss": 2.4, "behind": 0.3, "noise": 0.2776 * (2 / 3) ** 0.5, "seconds": 8}
    assert {name: float(rows[2][name]) for name in wanted} == pytest.approx(wanted, rel=1e-3)
    page = markdown.render((tmp_path / "out/report.md").read_text())
    assert f"<p>{html.escape(start.lstrip())}rates</p>" in page and 'src="loss.png"' in page


def test_runs_get_gpus_of_their_own_while_there_are_any():
    devices = Devices(["4", "5", "6"])
    assert (devices.take("a", 2), devices.take("b", 1)) == (["4", "5"], ["6"])
    assert not devices.release("a")
    assert [devices.take(name, 1) for name in "cde"] == [["4"], ["5"], ["4"]]
    assert [devices.release(name) for name in "bcde"] == [False, True, False, True]


def ranked_by(tmp_path, rank_by):
    text = f"""rank_by = {json.dumps(rank_by)}
    settings.training.steps = 4
    settings.validation.tasks = ["choice", "letter", "ending"]
    settings.validation.task_path = "{write_tasks(tmp_path / "tasks")}"
    variant = [{{name = "a"}}, {{name = "b"}}, {{name = "c", model.n_layers = 1}}]"""
    return study_of(tmp_path, RECIPES + text)


@pytest.mark.slow
def test_recipes_are_ranked_by_tasks_with_the_errors_of_items_and_seeds(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setitem(sys.modules, "matplotlib", None)  # the plots take long
    accuracies = {"a": 0.3, "b": 0.5, "c": 0.45}

    def ranking(*rank_by):
        study = ranked_by(tmp_path, rank_by)
        for variant in study.variants:
            line = {"loss": 5, "tokens": 10, "step_seconds": 2, "step_flops": 100, "val_loss": 2}
            line |= {"grad_norm": 1, "peak_memory_gib": 1, "tokens_per_second": 5}
            accuracy = accuracies[variant.recipe] + 0.01 * (variant.config.debug.seed - 1)
            for task, error in {"choice": 0.03, "letter": 0.04}.items():
                line |= {f"task/{task}/acc": accuracy, f"task/{task}/acc_stderr": error}
            line["task/ending/perplexity"] = 10 * accuracy
            folder = folder_of(variant, study.options, tmp_path / "out")
            folder.mkdir(parents=True, exist_ok=True)
            lines = (json.dumps(line | {"step": step}) for step in range(1, 5))
            (folder / "metrics.jsonl").write_text("\n".join(lines))
            facts = {"device": "CPU", "torch": "2", "ranks": [{}]}
            (folder / "collectives.json").write_text(json.dumps(facts))
        ablate.run_study(study, tmp_path / "out", again=False)
        return list(csv.DictReader((tmp_path / "out/ranking.csv").read_text().splitlines()))

    rows = ranking("choice/acc", "letter/acc")
    verdicts = [("b", "best"), ("c", "within the noise"), ("a", "worse")]
    assert [(row["name"], row["verdict"]) for row in rows] == verdicts
    # The seeds alone, at a deviation of 0.01, would call c worse.
    of_seeds, of_items = 0.02776 * (2 / 3) ** 0.5, 1.96 * 0.025 * 2**0.5
    wanted = {"score": 0.45, "score_deviation": 0.01, "score_stderr": 0.025, "behind": 0.05}
    wanted |= {"noise": (of_seeds**2 + of_items**2) ** 0.5, "flops": 400}
    wanted |= {"ending/perplexity": 4.5, "letter/acc_stderr": 0.04}
    assert {name: float(rows[1][name]) for name in wanted} == pytest.approx(wanted, rel=1e-3)
    assert int(rows[1]["parameters"]) < int(rows[0]["parameters"]) == int(rows[2]["parameters"])
    assert "0.4500 ± 0.0400" in (tmp_path / "out/report.md").read_text()
    assert [row["name"] for row in ranking("ending/perplexity")] == ["a", "c", "b"]

    with pytest.raises(UserError, match="Did you mean choice/acc_norm"):
        ranked_by(tmp_path, ["choice/accnorm"])
    with pytest.raises(UserError, match="Keep one kind"):
        ranked_by(tmp_path, ["choice/acc", "ending/perplexity"])


def test_an_emulated_variant_runs_again_when_its_links_have_been_edited(tmp_path):
    links, path = tmp_path / "links.toml", tmp_path / "study.toml"
    path.write_text(f'[settings]\ncomm.links = "{links}"\n[[variant]]\nname = "only"\n')
    folders = set()
    for preset in ("h100", "a100"):
        links.write_text(as_toml(read_links(preset), "A comment."))
        study = read_study(str(path), [], emulated_ranks=4)
        folders.add(folder_of(study.variants[0], study.options, tmp_path))
    assert len(folders) == 2
