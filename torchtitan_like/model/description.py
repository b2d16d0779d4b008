"""What the model says of itself: its weights, its kinds of block and its FLOPs.

All of it is read from a model on the meta device, so it holds for a fork's model too.
"""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain

import torch
from torch import nn

from torchtitan_like.config.schema import PLAIN, Model, Tuning
from torchtitan_like.errors import UserError
from torchtitan_like.model import Llama
from torchtitan_like.model.context import Mixer
from torchtitan_like.model.styles import Plan, locate
from torchtitan_like.model.tuning import apply_tuning, check_patterns
from torchtitan_like.model.weights import Kind, WeightSpec, kind_and_init


@dataclass(frozen=True, eq=False)
class BlockSpec:
    """A kind of block. The layers that have the same modules and settings share one."""

    layer: int  # the first of those layers
    module: nn.Module  # that layer's, on the meta device
    weights: tuple[WeightSpec, ...]  # its parameters, named from within the block
    dim: int  # of its input
    make_context: nn.Module

    @cached_property
    def sparse(self) -> bool:
        return any(weight.kind == "expert" for weight in self.weights)

    @cached_property
    def mixers(self) -> list[Mixer]:
        return [module for module in self.module.modules() if isinstance(module, Mixer)]

    @lru_cache(maxsize=1024)  # noqa: B019 (the planner asks thousands of times)
    def size(self, kinds: tuple[Kind, ...], tp: int = 1) -> int:
        """Count the parameters of these kinds, on one of `tp` tensor-parallel ranks."""
        return sum(weight.size(tp) for weight in self.weights if weight.kind in kinds)


@dataclass(frozen=True, eq=False)
class Description:
    model: Llama  # on the meta device. It is shared, so nothing may change it.
    weights: dict[str, WeightSpec]  # the parameters and buffers, in the model's order
    blocks: tuple[BlockSpec, ...]  # one for each layer

    @cached_property
    def block_counts(self) -> Counter[BlockSpec]:
        return Counter(self.blocks)

    @cached_property
    def _outside_blocks(self) -> list[WeightSpec]:
        return [x for x in self.parameters if not x.name.startswith("layers.")]

    @property
    def parameters(self) -> list[WeightSpec]:
        return [weight for weight in self.weights.values() if weight.kind != "state"]

    def ends(self, first: bool = True, last: bool = True) -> list[WeightSpec]:
        """List the parameters outside the blocks: the model's, or those of a pipeline stage."""
        held = end_modules(self.model, first, last)
        return [weight for weight in self._outside_blocks if weight.name.split(".")[0] in held]

    @property
    def output(self) -> WeightSpec:
        """The matrix that makes the logits."""
        tied = self.model.shape.tie_embeddings
        return self.weights["tok_embeddings.weight" if tied else "output.weight"]

    @cached_property
    def active_in_blocks(self) -> int:
        """Count the blocks' parameters that multiply one token."""
        shape, total = self.model.shape, 0
        for block, count in self.block_counts.items():
            total += count * block.size(("matrix", "router"))
            if block.sparse:
                total += (
                    count * block.size(("expert",)) // shape.n_experts * shape.experts_per_token
                )
        return total

    @cached_property
    def active_after_blocks(self) -> int:
        """Count the other parameters that multiply one token. A lookup is no multiplication."""
        return self.output.size() + sum(x.size() for x in self.ends() if x.kind == "matrix")

    @cached_property
    def trained_share(self) -> float:
        """The share of the blocks' parameters that get a gradient."""
        weights = [weight for block in self.blocks for weight in block.weights]
        return sum(x.size() for x in weights if x.trainable) / sum(x.size() for x in weights)

    @cached_property
    def _passes(self) -> Counter[tuple[BlockSpec, bool]]:
        """Count the layers by their block, and by whether the backward goes down that far."""
        trains = any(weight.trainable for weight in self.ends(last=False))
        counts = Counter[tuple[BlockSpec, bool]]()
        for block in self.blocks:
            trains = trains or any(weight.trainable for weight in block.weights)
            counts[block, trains] += 1
        return counts

    @cached_property
    def matmul_flops(self) -> int:
        """Count a token's FLOPs in all weights' matmuls. A frozen weight gets no gradient."""
        shape, after = self.model.shape, [x for x in self.ends() if x.kind == "matrix"]
        matmuls = sum((2 + x.trainable) * x.size() for x in [*after, self.output])
        for (block, has_backward), count in self._passes.items():
            for weight in (x for x in block.weights if x.kind in ("matrix", "router", "expert")):
                active = weight.size()
                if weight.kind == "expert":
                    active = active // shape.n_experts * shape.experts_per_token
                matmuls += count * active * (1 + has_backward + weight.trainable)
        return 2 * matmuls

    def mixing_flops(self, length: int) -> int:
        """Count the FLOPs of all blocks' mixers, in a forward and backward over one document."""
        return sum(
            count * mixer.flops(length) // (1 if has_backward else 3)
            for (block, has_backward), count in self._passes.items()
            for mixer in block.mixers
        )


@lru_cache(maxsize=64)
def describe(shape: Model, tuning: Tuning = PLAIN) -> Description:
    """Describe the plain model, or with `tuning` the one that a run trains."""
    with torch.device("meta"):
        model = Llama(shape)
    if tuning != PLAIN:
        check_patterns(model, tuning)
    weights = _weight_specs(apply_tuning(model, tuning))
    in_layer: dict[str, list[WeightSpec]] = {layer: [] for layer in model.layers}
    for weight in weights.values():
        if weight.name.startswith("layers.") and weight.kind != "state":
            _, layer, name = weight.name.split(".", 2)
            in_layer[layer].append(replace(weight, name=name))
    kinds: dict[tuple, BlockSpec] = {}
    blocks = []
    for layer, block in model.layers.items():
        spec = BlockSpec(int(layer), block, tuple(in_layer[layer]), shape.dim, model.make_context)
        blocks.append(kinds.setdefault((spec.weights, _settings(block)), spec))
    return Description(model, weights, tuple(blocks))


def whole_plan(model: Llama) -> Plan:
    """Join the model's tensor-parallel plan and its blocks', under full paths."""
    plan = dict(model.PLAN)
    for layer, block in model.layers.items():
        own: Plan = getattr(block, "PLAN", {})
        plan |= {f"layers.{layer}.{path}": style for path, style in own.items()}
    return plan


def end_modules(model: Llama, first: bool, last: bool) -> set[str]:
    """Name the whole model's attributes, apart from `layers`, whose weights a stage holds."""
    names = [name for name, _ in model.named_children()]
    before, after = names[: names.index("layers")], names[names.index("layers") + 1 :]
    held: set[str] = set()
    if first:
        held.update(before, (name for name, _ in model.named_parameters(recurse=False)))
    if last:
        held.update(after)
    if last and model.shape.tie_embeddings:
        held.add("tok_embeddings")
    return held


def _weight_specs(model: Llama) -> dict[str, WeightSpec]:
    styles = {
        (style.path, name): style
        for _, style in locate(whole_plan(model), model)
        for name in style.parameters
    }
    specs = {}
    first_names: dict[int, str] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for attribute, tensor in own:
            name = f"{path}.{attribute}" if path else attribute
            if first_names.setdefault(id(tensor), name) != name:
                raise UserError(
                    f"{name} is the same tensor as {first_names[id(tensor)]}, but sharding would "
                    "make them two. Keep the weight in one module, and call that module twice."
                )
            kind, init = kind_and_init(name, tensor, module)
            style = styles.get((path, attribute))
            specs[name] = WeightSpec(
                name,
                tuple(tensor.shape),
                kind,
                init,
                trainable=tensor.requires_grad,
                split_dim=style.split_dim(attribute) if style else None,
                in_region=style.in_region if style else False,
                in_fp8=tensor.dtype == torch.float8_e4m3fn,
            )
    return specs


def _settings(block: nn.Module) -> tuple:
    """List what can make two blocks with the same weights compute differently."""
    return tuple(
        (type(module), *(repr(item) for item in vars(module).items() if item[0][0] != "_"))
        for module in block.modules()
    )
