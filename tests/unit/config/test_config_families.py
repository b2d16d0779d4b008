"""The families' flavors, their own keys, and what they refuse."""

import pytest
import torch

from tests.unit.config.configs import load, refusal
from torchtitan_like.config import load_config
from torchtitan_like.config.families import FAMILIES
from torchtitan_like.config.flavors import flavors_of
from torchtitan_like.config.load import to_toml
from torchtitan_like.estimate import parameter_count
from torchtitan_like.formats.hugging_face.config import describe_model

# In billions, of the text model, as its makers or its files give them
SIZES = {
    "smollm3": {"3B": 3.08},
    "olmo": {"2-1B": 1.48, "2-7B": 7.30, "2-13B": 13.7, "2-32B": 32.2, "3-7B": 7.30, "3-32B": 32.2},
    "gemma3": {"270M": 0.268, "1B": 1.00, "4B": 3.88, "12B": 11.8, "27B": 27.0},
    "deepseek_v3": {"16B-A3B": 16.0, "671B": 671},
    "gpt_oss": {"20B": 20.9, "120B": 117},
}
FLAVORS = [(name, flavor) for name in FAMILIES for flavor in flavors_of(name)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flavor"), [x for x in FLAVORS if "debug" not in x[1]])
def test_a_flavor_has_its_published_size(name, flavor):
    billions = parameter_count(load(f"--model.name {name} --model.flavor {flavor}").model) / 1e9
    if name in SIZES:
        assert billions == pytest.approx(SIZES[name][flavor], rel=0.004)
    else:  # only its name is published, and that counts a vision tower too
        assert billions == pytest.approx(float(flavor.partition("B")[0]), rel=0.07)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "flavor"), [x for x in FLAVORS if "debug" in x[1]])
def test_a_debug_model_has_as_many_parameters_in_transformers(name, flavor):
    transformers = pytest.importorskip("transformers")
    model = load(f"--model.name {name} --model.flavor {flavor}").model
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**describe_model(model))
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert theirs.num_parameters() == parameter_count(model)


def test_a_flavors_pattern_of_layers_follows_the_depth():
    assert load("--model.name gemma3 --model.n_layers 7").model.window_layers == (0, 1, 2, 3, 4, 6)
    assert load("--model.name qwen3_5 --model.n_layers 2").model.qwen3_5.delta_layers == (0, 1)


def test_a_familys_own_key_is_typed_and_comes_back_from_the_written_config(tmp_path):
    config = load("--model.name smollm3 --model.smollm3.layers_without_rope 0,2")
    assert config.model.smollm3.layers_without_rope == (0, 2)
    (tmp_path / "job.toml").write_text(text := to_toml(config))
    assert "[model.smollm3]" in text
    assert load_config([f"--job.config_file={tmp_path}/job.toml"]).model == config.model


def test_fp8_takes_the_native_block_since_no_other_computes_a_family():
    assert load("--model.name olmo --fp8.enable").model.block == "native"


DEEPSEEK, QWEN = "--model.name deepseek_v3 --model.", "--model.name qwen3_5 --model."
SPARSE_QWEN = "--model.flavor debugmodel_moe " + QWEN
TP, CP = "--parallelism.tensor_parallel_degree 2", "--parallelism.context_parallel_degree 2"


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        ("--model.gemma3.score_divisor 64", "is for another family than this model's, llama"),
        ("--model.name gemma3 --model.gemma3.score_divider 8", "mean model.gemma3.score_divisor"),
        ("--model.name gemma3 --model.gemma3.score_divisor 0", "must be at least 1"),
        ("--model.name gemma3 --model.n_experts 4", "gemma3 always has 0"),
        ("--model.name smollm3 --model.smollm3.layers_without_rope 4", "layers go from 0 to 3"),
        (f"{DEEPSEEK}n_kv_heads 2", "keys for every head"),
        (f"{DEEPSEEK}deepseek_v3.rope_dim 192", "rope_dim (192) must be even and below"),
        (f"{DEEPSEEK}dense_layers 1", "are its first layers"),
        (f"{DEEPSEEK}deepseek_v3.expert_groups 3", "expert_groups (3) must divide"),
        (f"{DEEPSEEK}experts_per_token 9", "groups_per_token (4) must be"),
        (f"{QWEN}qwen3_5.delta_layers 4", "layers go from 0 to 3"),
        (f"{QWEN}qwen3_5.value_heads 6", "value_heads (6) does not divide"),
        (f"{QWEN}qwen3_5.rope_share 0.02", "RoPE 1 of"),
        (f"{QWEN}qwen3_5.key_heads 2 {TP} {CP}", "both split Gated DeltaNet's heads"),
        (f"{QWEN}qwen3_5.shared_ffn_dim 8", "is for a sparse model"),
        (f"{SPARSE_QWEN}qwen3_5.shared_ffn_dim 9 {TP}", "shared_ffn_dim (9) does not divide"),
    ],
)
def test_what_cannot_work_is_refused_by_key(flags, part):
    assert part in refusal(flags, ranks=4)
