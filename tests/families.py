"""References for families/: small models of `transformers` with odd sizes, and maths by hand."""

import torch

from tests.support import relative_error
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


def attention_by_hand(q, k, v, positions, window=0, sinks=None):
    """In fp64. The queries are the last of the keys' tokens, and `positions` are theirs."""
    q, k, v = (
        q.double(),
        *(x.double().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v)),
    )
    places = torch.arange(k.shape[1], device=q.device)
    distance = places[-q.shape[1] :, None] - places
    reach = positions.clamp(max=window - 1) if window else positions
    hidden = (distance < 0) | (distance > reach[:, None, :, None])
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = scores.masked_fill(hidden, -torch.inf).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.double().exp()[:, None, None]
    return torch.einsum("bhqk,bkhd->bqhd", weights / total, v)


def delta_rule_by_token(q, k, v, log_decay, write):
    """In fp64, as the paper's recurrence."""
    q, k = (x.double().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, results = q.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(v.shape[1]):
        state = state * log_decay[:, t, :, None, None].double().exp()
        change = write[:, t, :, None] * (v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * change[:, :, None]
        results.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * k.shape[3] ** -0.5)
    return torch.stack(results, dim=1)


def worst_error(ours, by_hand, inputs):
    """Compare the results of two functions of `inputs`, and their gradients."""
    given, exact = (
        [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
        for dtype in (None, float)
    )
    found, wanted = ours(*given), by_hand(*exact)
    grad = torch.randn_like(found)
    found = (found, *torch.autograd.grad(found, given, grad))
    wanted = (wanted, *torch.autograd.grad(wanted, exact, grad.double()))
    return torch.tensor([*map(relative_error, found, wanted)]).max().item()  # which keeps a NaN
