"""The weight table: one row for each of the model's weights, readable without torch.

Everything that lists weights reads it: initialization, tensor parallelism, weight decay, the
estimates, Transformer Engine's blocks and Hugging Face's files. The model itself is plain code,
and a test holds the two to each other.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torchtitan_like.config.schema import Model

Kind = Literal["matrix", "norm", "bias", "embedding", "output", "router", "expert", "state"]
MUON_KINDS = ("matrix", "expert")
# A `residual` matrix adds to the residual stream, whose variance should not grow with depth.
Init = Literal["normal", "residual", "ones", "zeros"]


@dataclass(frozen=True)
class WeightSpec:
    module: str  # its path, within the block if it is in one
    dims: tuple[str, ...]  # attributes of the [model] section. A matrix is [out, in].
    tp_dim: int | None  # the dim that tensor parallelism splits; None is replicated
    init: Init
    kind: Kind
    hf_module: str  # the path in Hugging Face's model
    te_group: str | None = None  # Transformer Engine stacks a group's rows, in the table's order
    needs: str | None = None  # the switch in [model] without which there is no such weight

    @property
    def name(self) -> str:
        return self._parameter_of(self.module)

    @property
    def hf_name(self) -> str:
        return self._parameter_of(self.hf_module)

    def shape(self, model: Model, tp: int = 1) -> tuple[int, ...]:
        """Return the whole shape, or that of the largest shard on `tp` tensor-parallel ranks."""
        sizes = [getattr(model, name) for name in self.dims]
        sizes[0] *= model.n_experts if self.kind == "expert" else 1  # their rows are stacked
        return tuple(-(-size // tp) if i == self.tp_dim else size for i, size in enumerate(sizes))

    def size(self, model: Model, tp: int = 1) -> int:
        return math.prod(self.shape(model, tp))

    def _parameter_of(self, module: str) -> str:
        return f"{module}.{'bias' if self.kind in ('bias', 'state') else 'weight'}"


_Row = WeightSpec
BLOCK = (
    _Row("attention_norm", ("dim",), None, "ones", "norm", "input_layernorm", "attention_norm"),
    _Row("attention.wq", ("q_dim", "dim"), 0, "normal", "matrix", "self_attn.q_proj", "qkv"),
    _Row("attention.wk", ("kv_dim", "dim"), 0, "normal", "matrix", "self_attn.k_proj", "qkv"),
    _Row("attention.wv", ("kv_dim", "dim"), 0, "normal", "matrix", "self_attn.v_proj", "qkv"),
    _Row("attention.wo", ("dim", "q_dim"), 1, "residual", "matrix", "self_attn.o_proj", "proj"),
    _Row("ffn_norm", ("dim",), None, "ones", "norm", "post_attention_layernorm", "ffn_norm"),
    _Row("feed_forward.w1", ("ffn_dim", "dim"), 0, "normal", "matrix", "mlp.gate_proj", "fc1"),
    _Row("feed_forward.w3", ("ffn_dim", "dim"), 0, "normal", "matrix", "mlp.up_proj", "fc1"),
    _Row("feed_forward.w2", ("dim", "ffn_dim"), 1, "residual", "matrix", "mlp.down_proj", "fc2"),
)
_bias = partial(_Row, tp_dim=0, init="zeros", kind="bias")
_qkv_bias = partial(_bias, te_group="qkv_bias", needs="qkv_bias")
_ffn_bias = partial(_bias, needs="ffn_bias")
_qk_norm = partial(_Row, dims=("head_dim",), tp_dim=None, init="ones", kind="norm", needs="qk_norm")
OPTIONAL = (
    _qkv_bias("attention.wq", ("q_dim",), hf_module="self_attn.q_proj"),
    _qkv_bias("attention.wk", ("kv_dim",), hf_module="self_attn.k_proj"),
    _qkv_bias("attention.wv", ("kv_dim",), hf_module="self_attn.v_proj"),
    _Row("attention.wo", ("dim",), None, "zeros", "bias", "self_attn.o_proj", "wo_bias", "wo_bias"),
    _qk_norm("attention.q_norm", hf_module="self_attn.q_norm", te_group="q_norm"),
    _qk_norm("attention.k_norm", hf_module="self_attn.k_norm", te_group="k_norm"),
    _ffn_bias("feed_forward.w1", ("ffn_dim",), hf_module="mlp.gate_proj"),
    _ffn_bias("feed_forward.w3", ("ffn_dim",), hf_module="mlp.up_proj"),
    _ffn_bias("feed_forward.w2", ("dim",), tp_dim=None, hf_module="mlp.down_proj"),
)
_UP, _DOWN = ("expert_dim", "dim"), ("dim", "expert_dim")
# A layer with experts has these in place of `feed_forward`. Hugging Face numbers each expert.
SPARSE = (
    _Row("moe.router", ("n_experts", "dim"), None, "normal", "router", "mlp.gate"),
    _Row("moe.experts.w1", _UP, None, "normal", "expert", "mlp.experts.{}.gate_proj"),
    _Row("moe.experts.w3", _UP, None, "normal", "expert", "mlp.experts.{}.up_proj"),
    _Row("moe.experts.w2", _DOWN, None, "residual", "expert", "mlp.experts.{}.down_proj"),
    *(
        replace(
            spec,
            module=spec.module.replace("feed_forward", "shared_experts"),
            dims=tuple(name.replace("ffn_dim", "shared_dim") for name in spec.dims),
            hf_module="",
            needs="n_shared_experts",
        )
        for spec in BLOCK
        if spec.module.startswith("feed_forward")
    ),
)
# Buffers, which no gradient changes. Each rank holds them whole in fp32, from zero, and saves them.
STATE = (_Row("moe", ("n_experts",), None, "zeros", "state", ""),)
EMBEDDING, FINAL_NORM, OUTPUT = ENDS = (
    _Row("tok_embeddings", ("vocab_size", "dim"), 0, "normal", "embedding", "model.embed_tokens"),
    _Row("norm", ("dim",), None, "ones", "norm", "model.norm"),
    _Row("output", ("vocab_size", "dim"), 0, "normal", "output", "lm_head"),
)
BLOCK_MATRICES = tuple(spec for spec in BLOCK if spec.kind == "matrix")
_BY_NAME = {spec.name: spec for spec in (*BLOCK, *OPTIONAL, *SPARSE, *STATE, *ENDS)}


def block_weights(model: Model, sparse: bool = False) -> list[WeightSpec]:
    """List the parameters of a dense block, or of one with experts."""
    rows = [*BLOCK, *OPTIONAL]
    if sparse:
        rows = [spec for spec in rows if not spec.module.startswith("feed_forward")] + [*SPARSE]
    return [spec for spec in rows if not spec.needs or getattr(model, spec.needs)]


def has_dense_layers(model: Model) -> bool:
    return not model.n_experts or bool(model.dense_layers)


def end_weights(model: Model, first: bool = True, last: bool = True) -> list[WeightSpec]:
    """List the weights outside the blocks: the model's, or those of a pipeline stage."""
    tied = model.tie_embeddings
    held = {EMBEDDING: first or (last and tied), FINAL_NORM: last, OUTPUT: last and not tied}
    return [spec for spec in ENDS if held[spec]]


def block_matmul_parameters(model: Model, tp: int = 1, sparse: bool = False) -> int:
    """Count the parameters of a block's matmuls, apart from its routed experts."""
    matrices = (spec for spec in block_weights(model, sparse) if spec.kind in ("matrix", "router"))
    return sum(spec.size(model, tp) for spec in matrices)


def expert_parameters(model: Model) -> int:
    """Count the parameters of one routed expert."""
    return sum(spec.size(model) for spec in SPARSE if spec.kind == "expert") // (
        model.n_experts or 1
    )


def active_matmul_parameters(model: Model) -> int:
    """Count the parameters that multiply one token, in all blocks."""
    sparse = sum(map(model.is_sparse, range(model.n_layers)))
    routed = model.experts_per_token * expert_parameters(model)
    in_sparse = block_matmul_parameters(model, sparse=True) + routed
    return sparse * in_sparse + (model.n_layers - sparse) * block_matmul_parameters(model)


def muon_matrices(model: Model, layers: Iterable[int]) -> Counter[tuple[int, ...]]:
    """Count the whole matrices that Muon orthogonalises in these layers, by shape."""
    shapes: Counter[tuple[int, ...]] = Counter()
    for sparse, count in Counter(map(model.is_sparse, layers)).items():
        for spec in (x for x in block_weights(model, sparse) if x.kind in MUON_KINDS):
            each = model.n_experts if spec.kind == "expert" else 1
            shapes[tuple(getattr(model, name) for name in spec.dims)] += count * each
    return shapes


def newton_schulz_cost(shape: tuple[int, ...]) -> int:
    """Count the multiply-adds of one of Muon's iterations on a matrix."""
    return min(shape) ** 2 * (2 * max(shape) + min(shape))


def kind_and_init(name: str) -> tuple[Kind, Init]:
    """Look a parameter up by its full name. One that a fork has added is judged by its name."""
    if spec := _BY_NAME.get(name.split(".", 2)[2] if name.startswith("layers.") else name):
        return spec.kind, spec.init
    if name.endswith("norm.weight"):
        return "norm", "ones"
    if name.endswith("bias"):
        return "bias", "zeros"
    return "matrix", "residual" if name.endswith(("wo.weight", "w2.weight")) else "normal"
