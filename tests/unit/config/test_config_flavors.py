import pytest

from tests.unit.config.configs import load, refusal
from torchtitan_like.config.flavors import FLAVORS
from torchtitan_like.estimate import parameter_count

# The sizes of Meta's released weights: Llama 2, 3.1, and 3.2 for 1B and 3B.
PUBLISHED = {
    ("llama2", "7B"): 6_738_415_616,
    ("llama2", "13B"): 13_015_864_320,
    ("llama2", "70B"): 68_976_648_192,
    ("llama3", "1B"): 1_235_814_400,
    ("llama3", "3B"): 3_212_749_824,
    ("llama3", "8B"): 8_030_261_248,
    ("llama3", "70B"): 70_553_706_496,
    ("llama3", "405B"): 405_853_388_800,
    ("llama3", "debugmodel"): 6_163_712,  # torchtitan v0.2.2's
    # Qwen3's, with a tied table counted once.
    ("qwen3", "0.6B"): 596_049_920,
    ("qwen3", "1.7B"): 1_720_574_976,
    ("qwen3", "4B"): 4_022_468_096,
    ("qwen3", "8B"): 8_190_735_360,
    ("qwen3", "14B"): 14_768_307_200,
    ("qwen3", "32B"): 32_762_123_264,
    ("qwen3", "30B-A3B"): 30_532_122_624,
    ("qwen3", "235B-A22B"): 235_093_634_560,
    ("qwen3", "debugmodel_moe"): 8 * ((6144 + 64 * (3 * 768 + 1) + 2) * 256 + 256) + 4097 * 256,
    ("qwen3", "debugmodel"): 8 * (6144 * 256 + 3 * 3072 * 256 + 2 * 256 + 2 * 128) + 2049 * 256,
}


@pytest.mark.parametrize(("family", "flavor"), [(f, name) for f in FLAVORS for name in FLAVORS[f]])
def test_a_flavor_has_the_published_number_of_parameters(family, flavor):
    model = load(f"--model.name {family} --model.flavor {flavor}").model
    assert parameter_count(model) == PUBLISHED[family, flavor]


def test_the_head_size_and_kv_heads_follow_an_overridden_shape():
    model = load("--model.dim 96 --model.n_heads 4").model
    assert (model.head_dim, model.n_kv_heads) == (24, 4)
    model = load("--model.flavor 8B --model.n_heads 16 --model.head_dim 64").model
    assert (model.head_dim, model.n_kv_heads) == (64, 8)


@pytest.mark.parametrize("flavor", ["8B_flex", "8B_varlen"])
def test_torchtitans_masked_flavors_are_the_8b_with_the_mask(flavor):
    assert load(f"--model.flavor {flavor}") == load("--model.flavor 8B --training.document_mask")


def test_a_shape_that_cannot_be_is_refused():
    assert "model.dim (66) does not divide" in refusal("--model.dim 66 --model.n_heads 4")
    assert "Choose from 7B, 13B, 70B" in refusal("--model.name llama2 --model.flavor 8B")
    assert "model.hf_assets_path" in refusal("--model.flavor hf")
