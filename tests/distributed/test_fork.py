"""Forks are trained right, or refused by name before training.

The changes of docs/forking.md and of forks.md are applied from those pages to a copy of the code.
"""

import importlib
import re
import shutil
from functools import partial
from unittest.mock import patch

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
    write_documents,
)
from tests.theirs import batch_of, their_loss

pytestmark = pytest.mark.slow

JOB = keys(model__n_layers=2, training__steps=2, optimizer__eps=1e-4, model__init="torchtitan")
COMPILED = keys(compile__enable=True, compile__backend="aot_eager", compile__components="model")
MASKED = keys(training__document_mask=True, data__eos_id=0)
MUON = keys(optimizer__name="Muon")
LAYOUTS = {
    "fsdp": keys(batch=2),
    "tp": keys(tp=2),
    "cp": keys(cp=2),
    "pp": keys(pp=2, microbatch=2),
}
FORKS = {
    "short-convolution": keys(model__conv_taps=4) | MASKED,
    "multi-token": keys(model__mtp_weight=0.3) | MASKED,
    "latent-attention": keys(model__latent_dim=24) | MASKED,
    "linear-attention": keys(model__linear_attention=True),
    "wide-norm": keys(model__wide_q_norm=True) | MUON,
    "renamed-mlp": keys(model__second_mlp="mlp"),
    "frozen": keys(model__frozen="tok_embeddings,wk,1.ffn_norm"),
    "soft-cap": keys(model__logit_cap=2),
    "extra-term": keys(model__first_try="extra_term"),
    "padding-row": keys(model__first_try="padding_idx"),
    "undeclared-conv1d": keys(model__first_try="conv1d") | MUON,
}
FORKS["all"] = FORKS["short-convolution"] | FORKS["multi-token"] | FORKS["frozen"]
FORKS["all"] |= keys(model__wide_q_norm=True, model__residual_scale=0.3, training__z_loss=1e-2)
FORKS["all"] |= keys(optimizer__ademamix=True, model__tie_embeddings=True, model__n_layers=4)
MATCHING = {
    f"{fork}-{name}": (fork, layout)
    for fork in FORKS
    for name, layout in LAYOUTS.items()
    if fork != "all" and (fork, name) not in [("undeclared-conv1d", "cp"), ("extra-term", "tp")]
} | {
    "all-tp-compiled": ("all", keys(tp=2, sp=False, fold=False, recompute="full") | COMPILED),
    "extra-term-tp-whole-tokens": ("extra-term", keys(tp=2, sp=False)),
    "all-cp-compiled": ("all", keys(cp=2) | COMPILED),
    "all-fsdp-offload": ("all", keys(batch=2, optimizer__offload="cpu")),
    "all-zero-bubble": ("all", keys(pp=2, microbatch=2, schedule="ZBVZeroBubble")),
}


def first_try(name, **layout):
    return keys(model__first_try=name, **layout)


MIXES = r"layers\.0\.attention reads other tokens outside a Mixer"
LINEAR = FORKS["linear-attention"]
REFUSED = {
    "conv1d-cp": (first_try("conv1d", cp=2), f"context_parallel_degree .*{MIXES}"),
    "linear-cp": (first_try("linear_attention", cp=2), f"context_parallel_degree .*{MIXES}"),
    "linear-masked": (first_try("linear_attention", tp=2) | MASKED, f"document_mask .*{MIXES}"),
    "mixer-masked": (LINEAR | MASKED | keys(tp=2), r"attend, since .*handles_documents is False"),
    "false-claim": (
        LINEAR | MASKED | first_try("false_claims", tp=2),
        r"layers\.0\.attention\.attend sets handles_documents, but",
    ),
    "shifted-labels-cp": (first_try("shifted_labels", cp=2), "the model's own forward reads other"),
    "across-samples": (first_try("shift_folded", batch=4), r"layers\.0\.attention, one sample"),
    "undeclared-norm-tp": (
        first_try("wide_norm", tp=2),
        r"change the result of layers\.0\.attention",
    ),
    "unplanned-tp": (keys(model__second_mlp="other", tp=2), r"no plan for layers\.0\.other\.w1"),
    "no-region-tp": (
        keys(model__second_mlp="mlp_without_region", tp=2),
        r"layers\.0\.mlp_without_region\.w1 Colwise, but no module around it is a Region",
    ),
    "max-norm-tp": (first_try("max_norm", tp=2), "cannot split tok_embeddings, .* max_norm"),
    "by-frequency-tp": (first_try("scale_grad_by_freq", tp=2), "cannot split tok_embeddings"),
    "extra-term-tp": (first_try("extra_term", tp=2), "change the loss that the model's own"),
    "skip-pp": (first_try("embedding_skip", pp=2), "Only the residual stream passes"),
    "late-ids-pp": (first_try("late_ids", pp=2), "stage 1, late_embeddings fails: .* token ids"),
    "head-pp": (first_try("head_before_layers", pp=2), "stage 1 needs .* 'head'"),
}


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    root = tmp_path_factory.mktemp("fork")
    for name in ("torchtitan_like", "tests", "scripts"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "train.py", root)
    page = "".join(
        (ROOT / x).read_text() for x in ("docs/forking.md", "tests/distributed/forks.md")
    )
    for name, hunk in re.findall(r"^--- (.+)\n((?:(?!--- )[-+ ].*\n)+)", page, re.MULTILINE):
        lines, path = hunk.splitlines(keepends=True), root / name
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        text = path.read_text() if path.exists() else ""
        assert text.count(old) == 1, f"{name} does not have the guide's lines, once:\n{old}"
        path.write_text(text.replace(old, new))
    return root


def python(fork, *arguments):
    return run_python(*arguments, cwd=fork, env={"PYTHONPATH": str(fork)})


@pytest.fixture(scope="module")
def outcomes(fork, tmp_path_factory):
    def run(ranks, jobs):
        folder, cases = tmp_path_factory.mktemp(f"ranks{ranks}"), {}
        for name, settings in jobs.items():
            cases[name] = Case(small_job(folder / name, JOB | settings))
            write_documents(cases[name].settings["training.dataset_path"])
        with patch.object(support, "run_python", partial(run_python, cwd=fork)):
            return launch(ranks, cases, folder)

    still = {"frozen, at the start": FORKS["frozen"] | keys(optimizer__lr=0)}
    split = {name: FORKS[of] | layout for name, (of, layout) in MATCHING.items()}
    return run(1, FORKS | still) | run(2, split | {name: job for name, (job, _) in REFUSED.items()})


@pytest.mark.parametrize("name", MATCHING)
def test_a_layout_matches_one_process(outcomes, name):
    assert_same_training(outcomes[name], outcomes[MATCHING[name][0]])


@pytest.mark.parametrize("name", REFUSED)
def test_a_layout_that_would_be_wrong_refuses_by_name(outcomes, name):
    assert re.search(REFUSED[name][1], outcomes[name].refusal or ""), outcomes[name].errors


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_frozen_weight_keeps_its_values_and_has_no_state(outcomes, layout):
    start, end = outcomes["frozen, at the start"].tensors, outcomes[f"frozen-{layout}"].tensors
    unchanged = {name for name, x in end["master"].items() if x.equal(start["master"][name])}
    frozen = {
        "tok_embeddings",
        "layers.0.attention.wk",
        "layers.1.attention.wk",
        "layers.1.ffn_norm",
    }
    assert unchanged == {f"{name}.weight" for name in frozen}
    assert end["exp_avg"].keys() == end["master"].keys() - unchanged


@pytest.mark.parametrize(
    "check",
    [
        "z_loss",
        "soft_cap",
        "ademamix",
        "multi_token_prediction",
        "dropout_is_only_in_training",
        "latent_attention_is_counted",
        "a_second_feed_forward_layer_is_in_the_estimate",
        "sampling_equals_the_forward",
        "sampling_is_refused",
    ],
)
def test_against_a_reference(fork, check):
    done = python(fork, "tests/distributed/fork_references.py", check)
    assert done.returncode == 0, done.stderr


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


def test_an_export_with_the_forks_code_has_the_forks_loss(fork, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    job = small_job(tmp_path, keys(checkpoint__enable=True, optimizer__lr=0, training__steps=1))
    changes = keys(model__conv_taps=4, model__residual_scale=9, model__logit_cap=0.2)
    done = python(fork, "train.py", *flags(job | changes))
    assert done.returncode == 0, done.stderr
    done = python(fork, "scripts/export_hf.py", tmp_path / "run", tmp_path / "own", "--remote-code")
    assert done.returncode == 0, done.stderr
    monkeypatch.syspath_prepend(tmp_path)  # test_remote_code.py loads it as users do
    model_class = importlib.import_module("own.modeling_torchtitan_like").TorchtitanLikeForCausalLM
    loss = their_loss(model_class.from_pretrained(tmp_path / "own"), batch_of(job)).item()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss, abs=1e-5)


def test_the_fork_resumes_and_samples_but_is_not_exported_as_a_llama(fork, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{n} " for n in range(5000)))
    job = keys(checkpoint__enable=True, training__dataset_path=tmp_path / "text.txt")
    job = small_job(tmp_path, keys(model__vocab_size=512)) | job
    changes = flags(keys(model__conv_taps=4, model__frozen="wk", optimizer__ademamix=True))
    for steps in (2, 3):
        done = python(fork, "train.py", *flags(job), *changes, f"--training.steps={steps}")
        assert done.returncode == 0, done.stderr
    assert "Resuming" in done.stderr
    assert len(read_metrics(tmp_path / "run")) == 3
    done = python(fork, "scripts/generate.py", tmp_path / "run", "--prompt=1 2", "--max-tokens=3")
    assert done.stdout.startswith("1 2"), done.stderr
    done = python(fork, "scripts/export_hf.py", tmp_path / "run", tmp_path / "exported")
    assert "layers.0.attention.conv.weight has no name in Hugging Face's model" in done.stderr
    assert not (tmp_path / "exported").exists()
    done = python(fork, "train.py", *flags(job), "--training.steps=4", "--model.conv_taps=0")
    assert done.returncode and re.search("conv_taps|conv.weight", done.stderr), done.stderr


def test_a_forks_key_comes_back_unset_and_is_not_ignored_by_other_code(fork, tmp_path):
    own = shutil.copytree(fork, tmp_path / "own")
    schema, field = own / "torchtitan_like/config/model.py", "    conv_taps: int"
    cap = '    cap: float | None = key(2.0, "A cap.")\n'
    schema.write_text(schema.read_text().replace(field, cap + field))
    job = flags(small_job(tmp_path, keys(checkpoint__enable=True)))
    for steps in (1, 2):
        done = python(own, "train.py", *job, "--model.cap=", f"--training.steps={steps}")
        assert done.returncode == 0, done.stderr
    assert "trained otherwise" not in done.stderr
    done = run_python("scripts/export_hf.py", tmp_path / "run", tmp_path / "exported")
    assert re.search(r"model\.\w+ .* not a known key", done.stderr)
