"""Each family and feature has `transformers`' loss and gradients, and exports the same logits."""

import json

import pytest
import torch

from tests.support import Case, assert_ran, keys, launch, relative_error, small_job, write_documents
from tests.theirs import GRADIENT_ONLY, batch_of, importing, their_loss_and_gradients, their_model
from torchtitan_like.tools import export_hf, generate
from torchtitan_like.tools.trained import open_trained

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

LONGER = dict(original_max_position_embeddings=16, factor=4.0)
YARN = dict(rope_theta=50.0, max_position_embeddings=64)
WINDOWED = dict(use_sliding_window=True, sliding_window=5)
EXPERTS = dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=24)
MODELS = {
    "mixtral": ("Mixtral", dict(num_local_experts=4)),
    "qwen3-moe": ("Qwen3Moe", EXPERTS | dict(norm_topk_prob=True)),
    "qwen3-moe-some-dense": ("Qwen3Moe", EXPERTS | dict(mlp_only_layers=[0])),
    "qwen2": ("Qwen2", dict(tie_word_embeddings=True)),
    "qwen2-later-windows": ("Qwen2", WINDOWED | dict(max_window_layers=1)),
    "qwen3": ("Qwen3", dict(rms_norm_eps=1e-2)),
    "qwen3-biases-first-window": (
        "Qwen3",
        WINDOWED | dict(attention_bias=True, layer_types=["sliding_attention", "full_attention"]),
    ),
    "mistral": ("Mistral", dict(sliding_window=11)),
    "mistral-no-window": ("Mistral", dict(sliding_window=None)),
    "llama-biases": ("Llama", dict(attention_bias=True, mlp_bias=True)),
    "llama-linear": ("Llama", dict(rope_scaling=dict(rope_type="linear", factor=3.0))),
    "llama-yarn": ("Llama", YARN | dict(rope_scaling=dict(rope_type="yarn", **LONGER))),
    "qwen3-yarn-options": (
        "Qwen3",
        YARN
        | dict(
            rope_scaling=LONGER
            | dict(rope_type="yarn", beta_fast=2.0, beta_slow=0.3, truncate=False)
            | dict(mscale=2.0, mscale_all_dim=0.5)
        ),
    ),
}
MASKED = keys(training__document_mask=True, data__eos_id=0)
# name -> (ranks, settings)
LAYOUTS = {
    "one": (1, keys(checkpoint__enable=True)),
    "masked": (1, MASKED),
    "pp": (2, keys(pp=2, microbatch=4)),
    "tp-cp": (4, keys(tp=2, cp=2)),
}
CASES = [(model, layout) for model in MODELS for layout in LAYOUTS]
CASES += [("mistral", "tp-cp-masked"), ("qwen3-biases-first-window", "tp-cp-masked")]
CASES += [("mixtral", "ep"), ("qwen3-moe", "ep")]
LAYOUTS["ep"] = (4, keys(ep=2, batch=2))
LAYOUTS["tp-cp-masked"] = (4, MASKED | keys(tp=2, cp=2, fold=False))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root, jobs, outcomes = tmp_path_factory.mktemp("families"), {}, {}
    models = {
        name: their_model(root / name, family, **{"initializer_range": 0.15, **changes})
        for name, (family, changes) in MODELS.items()
    }
    for name, layout in CASES:
        job = small_job(root / f"{name} {layout}")
        write_documents(job["training.dataset_path"])
        jobs[name, layout] = importing(job, root / name) | GRADIENT_ONLY | keys(training__steps=1)
    for ranks in (1, 2, 4):
        cases = {
            (name, layout): Case(job | LAYOUTS[layout][1])
            for (name, layout), job in jobs.items()
            if LAYOUTS[layout][0] == ranks
        }
        outcomes |= launch(ranks, cases, root / f"on {ranks}")
    return models, jobs, outcomes


@pytest.fixture(scope="module")
def references():
    """Their loss and gradients, by the model and by whether documents are masked."""
    return {}


@pytest.mark.parametrize(("name", "layout"), CASES)
def test_the_loss_and_gradients_are_those_of_transformers(runs, references, name, layout):
    models, jobs, outcomes = runs
    assert_ran(outcome := outcomes[name, layout])
    is_masked = "masked" in layout
    if (name, is_masked) not in references:
        batch = batch_of(jobs[name, layout] | (MASKED if is_masked else {}))
        if is_masked:
            lengths = batch.document_lengths()
            assert min(lengths) == 1 and max(lengths) > 16
        references[name, is_masked] = their_loss_and_gradients(models[name], batch)
    loss, gradients = references[name, is_masked]
    assert outcome.metrics[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert outcome.tensors["exp_avg"].keys() == gradients.keys()
    for key, theirs in gradients.items():
        assert relative_error(outcome.tensors["exp_avg"][key], theirs) < 1e-5, key


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_an_export_has_the_same_logits_with_the_sources_config_and_without(runs, name, tmp_path):
    models, jobs, _ = runs
    trained, ids = open_trained(jobs[name, "one"]["job.dump_folder"]), torch.randint(257, (2, 32))
    source = json.loads(trained.stored.source_files()["config.json"])
    export_hf.export(trained, tmp_path / "carried", "float32")
    assert (
        json.loads((tmp_path / "carried/config.json").read_text()).items()
        >= {
            key: value for key, value in source.items() if isinstance(value, int | float | str)
        }.items()
    )
    trained.stored.source_files = dict  # as for a model that was trained from scratch
    export_hf.export(trained, tmp_path / "described", "float32")
    for folder in ("carried", "described"):
        theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / folder, output_loading_info=True
        )
        assert not any(info.values()), info
        torch.testing.assert_close(theirs(ids).logits, models[name](ids).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["mistral", "qwen3-biases-first-window", "llama-yarn", "mixtral"])
def test_greedy_sampling_past_the_window(runs, name):
    models, jobs, _ = runs
    trained = open_trained(jobs[name, "one"]["checkpoint.initial_load_path"])
    ours, prompt = generate.load_model(trained, torch.device("cpu")), list(range(3, 18))
    theirs = models[name].generate(
        torch.tensor([prompt]), max_new_tokens=15, do_sample=False, eos_token_id=None
    )
    everything = type("Tokenizer", (), {"vocab_size": 257, "eos_id": None})
    samples = generate.sample(ours, prompt, everything, 0, 0, 0)
    assert [next(samples) for _ in range(15)] == theirs[0, 15:].tolist()
