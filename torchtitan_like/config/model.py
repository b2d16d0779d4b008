"""The [model] section of the schema."""

from dataclasses import dataclass
from typing import Literal

from torchtitan_like.config.families import FAMILIES
from torchtitan_like.config.keys import FROM_FLAVOR, key


@dataclass(frozen=True, kw_only=True)
class Model:
    """The model and its tokenizer. The flavor gives a shape, and each shape key overrides it."""

    name: Literal["llama2", "llama3", "qwen3", *FAMILIES] = key(  # type: ignore[valid-type]
        "llama3", "The family that the flavor belongs to."
    )
    flavor: str = key(
        "debugmodel",
        "llama3: debugmodel, 1B, 3B, 8B, 70B, 405B. llama2: 7B, 13B, 70B. qwen3: debugmodel, 0.6B, "
        "1.7B, 4B, 8B, 14B, 32B, and with experts debugmodel_moe, 30B-A3B, 235B-A22B. "
        "docs/families.md has the other families'. hf takes the shape from model.hf_assets_path. "
        "A run that starts from trained weights takes their shape.",
    )
    architecture: Literal["llama", *FAMILIES] = key(  # type: ignore[valid-type]
        "llama",
        "The family whose block the model has. The flavor or the trained weights set it. "
        "docs/keys.md lists a family's own keys, which are in [model.FAMILY].",
    )
    hf_assets_path: str | None = key(
        None, "Folder or Hub name with the tokenizer, and for hf the config.json."
    )
    tokenizer_path: str | None = key(
        None,
        'Tokenizer file, or "bytes". Default: that of model.hf_assets_path, of the token store, or '
        "of the weights that the run starts from.",
    )
    block: Literal["auto", "native", "te_modules", "te_layer"] = key(
        "auto",
        "What computes a block: plain torch, Transformer Engine's modules, or its whole layer. "
        "auto is te_modules for a dense model in FP8, and native otherwise.",
    )
    init: Literal["gpt2", "torchtitan", "identity"] = key(
        "torchtitan",
        "The initial weights. gpt2 gives the embedding a deviation of 0.02, like the matrices; "
        "torchtitan gives it 1. identity does too, and starts each block as the identity.",
    )
    dim: int = key(FROM_FLAVOR, "Width of the residual stream.", at_least=1)
    n_layers: int = key(FROM_FLAVOR, "Number of transformer blocks.", at_least=1, at_most=10000)
    n_heads: int = key(FROM_FLAVOR, "Query heads.", at_least=1)
    n_kv_heads: int = key(
        FROM_FLAVOR, "Key and value heads; n_heads where the flavor has none.", at_least=1
    )
    head_dim: int = key(FROM_FLAVOR, "Size of a head; dim / n_heads unless given.", at_least=2)
    ffn_dim: int = key(FROM_FLAVOR, "Hidden width of the feed-forward layer.", at_least=1)
    vocab_size: int = key(FROM_FLAVOR, "Rows of the embedding and output layers.", at_least=2)
    tie_embeddings: bool = key(FROM_FLAVOR, "The output layer shares the embedding's weight.")
    norm_eps: float = key(FROM_FLAVOR, "RMSNorm's epsilon.", above=0)
    rope_theta: float = key(FROM_FLAVOR, "Base of the rotary frequencies.", above=0)
    rope_scaling: Literal["llama3", "yarn", "linear"] = key(
        "llama3", "Which of RoPE's frequencies are slowed for a longer context. linear slows all."
    )
    rope_scaling_factor: float = key(
        FROM_FLAVOR,
        "Factor by which RoPE scaling slows the frequencies; 1 turns scaling off.",
        at_least=1,
    )
    rope_low_freq_factor: float = key(
        FROM_FLAVOR,
        "For llama3: a frequency with fewer turns than this in the original context is slowed.",
        above=0,
    )
    rope_high_freq_factor: float = key(
        FROM_FLAVOR,
        "For llama3: a frequency with more turns than this in the original context is kept.",
        above=0,
    )
    rope_beta_slow: float = key(
        1.0,
        "For YaRN: a frequency with fewer turns than this in the original context is slowed.",
        above=0,
    )
    rope_beta_fast: float = key(
        32.0,
        "For YaRN: a frequency with more turns than this in the original context is kept.",
        above=0,
    )
    rope_truncate: bool = key(
        True,
        "For YaRN: round the limits of rope_beta_slow and rope_beta_fast to whole frequencies.",
    )
    rope_attention_factor: float | None = key(
        None, "For YaRN: factor on queries and keys. Default: 1 + ln(scaling factor) / 10.", above=0
    )
    rope_original_seq_len: int = key(
        FROM_FLAVOR, "The context length before RoPE scaling.", at_least=1
    )
    qk_norm: bool = key(False, "RMSNorm on each head's queries and keys, before RoPE.")
    qkv_bias: bool = key(False, "Biases on the query, key and value projections.")
    wo_bias: bool = key(False, "A bias on attention's output projection.")
    ffn_bias: bool = key(False, "Biases on the feed-forward layer's three projections.")
    sliding_window: int | None = key(
        None,
        "How many tokens a token attends to, itself included. Default: all before it.",
        at_least=1,
    )
    window_layers: tuple[int, ...] = key(
        (), "The layers that have model.sliding_window, counted from 0. Default: all."
    )
    n_experts: int = key(0, "Routed experts in a layer. 0 is a dense model.", at_least=0)
    experts_per_token: int = key(2, "How many routed experts a token goes through.", at_least=1)
    expert_ffn_dim: int | None = key(
        None, "Hidden width of an expert. Default: model.ffn_dim.", at_least=1
    )
    n_shared_experts: int = key(0, "Further experts, which every token goes through.", at_least=0)
    dense_layers: tuple[int, ...] = key(
        (), "The layers that have a plain feed-forward layer and no experts, counted from 0."
    )
    router_scores: Literal["softmax", "sigmoid"] = key(
        "softmax", "What turns the router's logits into scores, of which a token takes the highest."
    )
    router_renormalize: bool = key(True, "Scale the scores of a token's experts to add up to 1.")
    balance: Literal["aux_loss", "bias", "none"] = key(
        "aux_loss",
        "What keeps the experts' loads even: a loss on each sample, or a bias on the scores that "
        "follows each step's counts.",
    )
    aux_loss_weight: float = key(0.003, "Weight of each layer's auxiliary loss.", above=0)
    bias_rate: float = key(0.001, "How far an expert's bias moves in a step.", above=0)

    def is_sparse(self, layer: int) -> bool:
        return self.n_experts > 0 and layer not in self.dense_layers

    def window(self, layer: int) -> int:
        """Return a layer's sliding window, or 0 if it has none."""
        has_one = layer in self.window_layers or not self.window_layers
        return self.sliding_window if self.sliding_window and has_one else 0

    @property
    def has_dense_layers(self) -> bool:
        return not self.n_experts or bool(self.dense_layers)

    @property
    def q_dim(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def kv_dim(self) -> int:
        return self.n_kv_heads * self.head_dim

    @property
    def expert_dim(self) -> int:
        return self.expert_ffn_dim or self.ffn_dim

    @property
    def shared_dim(self) -> int:
        """The hidden width of the shared experts, which are computed as one."""
        return self.n_shared_experts * self.expert_dim
