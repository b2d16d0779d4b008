"""A small model of `transformers` for each file in families/, with sizes that no real one has."""

from tests.theirs import their_model

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
WINDOW_FIRST = dict(sliding_window=5, layer_types=[SLIDING, FULL])
DEEPSEEK = dict(num_key_value_heads=4, n_routed_experts=12, num_experts_per_tok=3)
DEEPSEEK |= dict(moe_intermediate_size=24, kv_lora_rank=20, first_k_dense_replace=1)
DEEPSEEK |= dict(qk_rope_head_dim=8, head_dim=8, qk_nope_head_dim=12, v_head_dim=10)
QWEN = dict(layer_types=[LINEAR, FULL], partial_rotary_factor=0.375, linear_conv_kernel_dim=3)
QWEN |= dict(linear_num_key_heads=4, linear_num_value_heads=8)
QWEN |= dict(linear_key_head_dim=6, linear_value_head_dim=10)
# A document's first result is q . k times a value, and the norm behind it would blow the rounding
# of a product near zero up to 4e-5 of a gradient.
QWEN |= dict(rms_norm_eps=1e-3)

MODELS = {
    "smollm3": (
        "SmolLM3",
        dict(no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=7, mlp_bias=True),
    ),
    "olmo2": ("Olmo2", dict(attention_bias=True)),
    "olmo3": (
        "Olmo3",
        WINDOW_FIRST
        | dict(max_position_embeddings=64)
        | dict(
            rope_parameters={
                SLIDING: dict(rope_type="default", rope_theta=50.0),
                FULL: YARN | dict(rope_theta=50.0),
            }
        ),
    ),
    "gemma3": (
        "Gemma3",
        WINDOW_FIRST
        | dict(query_pre_attn_scalar=37, rope_theta=300.0, rope_local_base_freq=20.0)
        | dict(rope_scaling=dict(rope_type="linear", factor=3.0)),
    ),
    "deepseek": (
        "DeepseekV3",
        DEEPSEEK
        | dict(q_lora_rank=28, n_group=4, topk_group=2, n_shared_experts=2, rms_norm_eps=1e-2)
        | dict(rope_theta=50.0, max_position_embeddings=64)
        | dict(rope_scaling=YARN | dict(mscale=2.0, mscale_all_dim=0.7)),
    ),
    "deepseek-plain": (
        "DeepseekV3",
        DEEPSEEK
        | dict(q_lora_rank=None, n_group=1, topk_group=1, n_shared_experts=0)
        | dict(rope_interleave=False, norm_topk_prob=False, attention_bias=True),
    ),
    "gpt-oss": (
        "GptOss",
        WINDOW_FIRST
        | dict(num_local_experts=6, num_experts_per_tok=2, intermediate_size=40, swiglu_limit=1.5)
        | dict(max_position_embeddings=64)
        | dict(rope_parameters=YARN | dict(rope_theta=50.0, truncate=False)),
    ),
    "qwen3.5": ("Qwen3_5", QWEN | dict(tie_word_embeddings=True)),
    "qwen3.5-moe": (
        "Qwen3_5Moe",
        QWEN
        | dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24)
        | dict(shared_expert_intermediate_size=20),
    ),
    # Our own block, with sigmoid routing and shared experts
    "glm": (
        "Glm4Moe",
        dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=24)
        | dict(partial_rotary_factor=1.0, use_qk_norm=True, attention_bias=True),
    ),
}
SPARSE = ("deepseek", "deepseek-plain", "gpt-oss", "qwen3.5-moe", "glm")


def their_family(folder, name, **changes):
    """Without a padding id, whose embedding `transformers` would give no gradient."""
    architecture, own = MODELS[name]
    common = dict(initializer_range=0.15, pad_token_id=None, bos_token_id=None, eos_token_id=None)
    return their_model(folder, architecture, **common | own | changes)
