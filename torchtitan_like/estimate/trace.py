"""Measures what a block keeps for its backward, by running the block on the meta device.

Autograd says which tensors an eager block keeps. What the compiler keeps follows from one rule: it
keeps what matmuls and attention read or make, and computes any other tensor again if it can do so
from those. The block is traced once, whole. The plan then says how a layout divides each tensor.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torchtitan_like.log import log
from torchtitan_like.model.context import Mixer
from torchtitan_like.model.description import BlockSpec
from torchtitan_like.model.styles import Region, locate

_GROUPED = torch.ops.torchtitan_like.grouped_mm.default
_ROUTER = torch.ops.torchtitan_like.fp32_linear.default
_ATTENTION = F.scaled_dot_product_attention
_COSTLY = {F.linear, _GROUPED, _ROUTER, _ATTENTION, F.conv1d, torch.einsum}
_COSTLY |= {torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__}


class Degrees(NamedTuple):
    tp: int
    token_shards: int  # the degree of sequence parallelism
    cp: int


class BlockBytes(NamedTuple):
    """Bytes for each token of a rank's microbatch, before sequence parallelism splits those."""

    eager: float  # all that an uncompiled block keeps
    # A compiled block keeps the next three. FP8 can do without the second.
    essential: float
    linear_inputs: float
    expert_inputs: float
    gathered_inputs: float  # the part of `linear_inputs` that enters a tensor-parallel region
    by_op: float  # the results that recomputing by op keeps: attention's, and every other matmul's
    by_op_unread: float  # the part of those that no backward reads, which the compiler drops
    widest: float  # the largest result of a linear layer
    queries: float
    keys: float
    regions: int  # how many tensor-parallel regions the block has


@dataclass(eq=False)
class _Value:
    """The memory of one tensor, which its views share."""

    tensor: Tensor  # held, so that its storage's address is not used again
    made_by: Callable | None = None
    sources: list["_Value"] = field(default_factory=list)
    has_split_features: bool = False
    split: Literal["tokens", "features"] | None = "tokens"
    in_whole_sample: bool = False  # it is in a mixer that gathers its inputs
    kept_by: set[Callable | None] = field(default_factory=set)

    def place(self, in_region: bool, in_whole_sample: bool) -> None:
        self.in_whole_sample = in_whole_sample
        if in_region:
            self.split = "features" if self.has_split_features else None

    def size(self, degrees: Degrees) -> float:
        ranks = {"tokens": degrees.token_shards, "features": degrees.tp, None: 1}[self.split]
        repeats = degrees.cp if self.in_whole_sample else 1
        return self.tensor.untyped_storage().nbytes() * repeats / ranks


class _Trace(TorchFunctionMode):
    def __init__(self, spec: BlockSpec, dtype: torch.dtype, seq_len: int) -> None:
        super().__init__()
        self.values: dict[int, _Value] = {}  # by storage
        self.kept: list[_Value] = []
        self.queries: list[_Value] = []
        self.keys: list[_Value] = []
        self.regions = 0
        self._running: Callable | None = None
        self._in_region = self._in_whole_sample = False

        block: Any = deepcopy(spec.module).to(dtype)
        context = spec.make_context(torch.empty(1, seq_len, dtype=torch.int64, device="meta"))
        tables = tree_leaves([context.positions, context.rope])
        self._given = {self._value(x) for x in (*block.parameters(), *block.buffers(), *tables)}
        self._summing = set()  # the weights whose matmul sums over the split features
        for weight, parameter in zip(spec.weights, block.parameters(), strict=True):
            self._value(parameter).has_split_features = weight.split_dim is not None
            if weight.split_dim == 1:
                self._summing.add(self._value(parameter))
        for _, style in locate(getattr(block, "PLAN", {}), block):
            if isinstance(style, Region):
                self._flag_while_running(block.get_submodule(style.path), "_in_region")
                self.regions += 1
        for module in block.modules():
            if isinstance(module, Mixer) and module.context_parallel == "gather_inputs":
                self._flag_while_running(module, "_in_whole_sample")

        x = torch.empty(1, seq_len, spec.dim, dtype=dtype, device="meta", requires_grad=True)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(self._keep, _same), self:
            block(x, context)

    def _flag_while_running(self, module: nn.Module, flag: str) -> None:
        module.register_forward_pre_hook(lambda *_: setattr(self, flag, True))
        module.register_forward_hook(lambda *_: setattr(self, flag, False))

    def _value(self, tensor: Tensor) -> _Value:
        with torch._C.DisableTorchFunction():
            return self.values.setdefault(tensor.untyped_storage()._cdata, _Value(tensor))

    def _keep(self, tensor: Tensor) -> None:
        value = self._value(tensor)
        if value not in self._given:
            if not value.kept_by:
                self.kept.append(value)
            value.kept_by.add(self._running)
            value.place(self._in_region, self._in_whole_sample)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        role = _role_of(func, args)
        sources, self._running = [self._value(x) for x in tensors], role
        known = set(self.values)
        if func is _ATTENTION:
            self.queries.append(sources[0])
            self.keys.append(sources[1])
            result = _FusedKernel.apply(True, *tensors[:3])
        elif func in (F.rms_norm, torch.rms_norm):
            result = _FusedKernel.apply(False, *tensors)
        else:
            result = func(*args, **(kwargs or {}))
        self._running = None
        is_split = any(x.has_split_features for x in sources) and not self._summing & {*sources}
        for x in tree_leaves(result):
            if isinstance(x, Tensor) and x.untyped_storage()._cdata not in known:
                value = self._value(x)
                value.made_by, value.sources, value.has_split_features = role, sources, is_split
                value.place(self._in_region, self._in_whole_sample)
        return result

    def kept_when_compiled(self) -> list[_Value]:
        kept = [x for x in self.kept if x.made_by in _COSTLY or x.kept_by & _COSTLY]
        at_hand = {*kept, *self._given}

        def is_cheap(value: _Value) -> bool:
            if value in at_hand:
                return True
            is_light = value.made_by is not None and value.made_by not in _COSTLY
            return is_light and all(map(is_cheap, value.sources))

        for value in self.kept:
            if not is_cheap(value):
                # Of a tensor that is only widened to fp32, the narrow one is enough.
                kept.append(value.sources[0] if value.made_by is Tensor.float else value)
                at_hand.add(kept[-1])
            at_hand.add(value)
        return kept


def _role_of(func: Any, args: tuple) -> Any:
    """Count the ops that are defined only where used, as for a frozen matrix, as plain matmuls."""
    name = getattr(func, "__name__", "").removesuffix(".default")
    if name == "widened_mm":
        return F.linear if args[3] is None else _GROUPED
    if name == "adapted_linear":
        return F.linear
    is_own_kernel = getattr(func, "namespace", None) == "torchtitan_like" and func not in _COSTLY
    return torch.matmul if is_own_kernel else func


def _same(packed: Any) -> Any:
    return packed


class _FusedKernel(torch.autograd.Function):
    """Stands for attention or a norm, whose GPU kernel keeps none of the steps in between."""

    @staticmethod
    def forward(ctx: Any, keeps_result: bool, *inputs: Tensor) -> Tensor:
        result = torch.empty_like(inputs[0])
        ctx.save_for_backward(*inputs, *([result] if keeps_result else []))
        return result


@lru_cache(maxsize=64)
def _trace(spec: BlockSpec, itemsize: int, seq_len: int) -> _Trace | None:
    try:
        return _Trace(spec, torch.float32 if itemsize == 4 else torch.bfloat16, seq_len)
    except (RuntimeError, NotImplementedError) as error:  # such as from `.item()`, or a GPU kernel
        log.warning(
            f"layers.{spec.layer} does not run on the meta device, so its activations are "
            f"estimated only roughly, from the shapes of its matrices: {str(error)[:200]}"
        )
        return None


@lru_cache(maxsize=1024)
def measure_block(spec: BlockSpec, itemsize: int, seq_len: int, degrees: Degrees) -> BlockBytes:
    if (trace := _trace(spec, itemsize, seq_len)) is None:
        return _from_shapes(spec, itemsize, degrees)

    def size(values: Iterable[_Value]) -> float:
        return sum(value.size(degrees) for value in values) / seq_len

    compiled = trace.kept_when_compiled()
    inputs = [x for x in compiled if x.made_by is not None and x.made_by not in _COSTLY]
    to_experts = [x for x in inputs if x.kept_by & {_GROUPED, _ROUTER}]
    to_linears = [x for x in inputs if F.linear in x.kept_by and x not in to_experts]
    made = list(trace.values.values())
    products = [x for x in made if x.made_by in (F.linear, _GROUPED)]
    by_op = products[::2] + [x for x in made if x.made_by is _ATTENTION]
    return BlockBytes(
        eager=size(trace.kept),
        essential=size(compiled) - size(to_linears) - size(to_experts),
        linear_inputs=size(to_linears),
        expert_inputs=size(to_experts),
        gathered_inputs=size(x for x in to_linears if x.split is None),
        by_op=size(by_op),
        by_op_unread=size(set(by_op) - _ancestors(trace.kept)),
        widest=max((size([x]) for x in products if x.made_by is F.linear and x.split), default=0),
        queries=size(trace.queries),
        keys=size(trace.keys),
        regions=trace.regions,
    )


def _ancestors(values: list[_Value]) -> set[_Value]:
    """Collect the values, and all that they were computed from."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += value.sources
    return found


def _from_shapes(spec: BlockSpec, itemsize: int, degrees: Degrees) -> BlockBytes:
    """Take each matrix's input and result as kept."""
    shapes = [x.local_shape(degrees.tp) for x in spec.weights if x.kind == "matrix"]
    results, inputs = ([itemsize * shape[dim] for shape in shapes] for dim in (0, 1))
    return BlockBytes(
        eager=sum(results) + sum(inputs),
        essential=sum(results),
        linear_inputs=sum(inputs),
        expert_inputs=0,
        gathered_inputs=0,
        by_op=sum(results[::2]),
        by_op_unread=0,
        widest=max(results, default=0),
        queries=0,
        keys=0,
        regions=2,
    )
