"""Keeps the import paths and names of earlier releases working.

An old path gives the present module itself, so patching one patches the other. Nothing is imported
until it is asked for, because reading a config must not import torch.
"""

import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_PREFIX = "torchtitan_like."

# Old module -> present module, and "present module:old name" -> "module:present name".
MOVED = {
    "collectives": "cluster.collectives",
    "config.checkpoint": "config.schema",
    "config.command_line": "runtime.command_line",
    "config.fp8": "config.schema",
    "config.toml_file": "config.sources",
    "config.torchtitan.tables": "config.help",
    "data.readers.hub": "tools.prepare_data.hub",
    "estimate.counts": "estimate.rank_plan",
    "estimate.share": "estimate.rank_plan",
    "fp8.te_maths": "fp8.reference",
    "fp8.te_step": "fp8.te_stage",
    "fp8.te_swiglu": "fp8.te_layers",
    "loss": "model.loss",
    "machine": "cluster.machine",
    "metrics": "runtime.metrics",
    "profiling": "runtime.profiling",
    "run": "runtime.run",
    "shards": "cluster.shards",
    "step": "runtime.step",
    "tools.export_hf.maths": "fp8.reference",
    "world": "cluster.world",
    "cluster.collectives:GatherForAll": "cluster.collectives:AllGatherFromRegion",
    "cluster.collectives:GatherForParts": "cluster.collectives:AllGatherToRegion",
    "cluster.collectives:ShareForParts": "cluster.collectives:CopyToRegion",
    "cluster.collectives:SumToAll": "cluster.collectives:ReduceFromRegion",
    "cluster.collectives:SumToShards": "cluster.collectives:ReduceScatterFromRegion",
    "cluster.machine:after_out_of_memory": "runtime.memory:after_out_of_memory",
    "cluster.machine:check_memory": "runtime.memory:check_memory",
    "cluster.machine:device_capacity": "runtime.memory:device_capacity",
    "cluster.machine:fit_recompute": "runtime.memory:fit_memory",
    "cluster.machine:offload_share": "runtime.memory:offload_share",
    "cluster.machine:peak_memory": "runtime.memory:peak_memory",
    "cluster.machine:ranks_here": "config.launcher:ranks_here",
    "config.hugging_face:config_json": "tools.export_hf:config_json",
    "tools.export_hf:config_json": "tools.export_hf.settings:config_json",
    "config.load:ACCEPTED": "config.torchtitan.keys:ACCEPTED",
    "config.load:SECTIONS": "config.torchtitan.keys:SECTIONS",
    "config.stages:block_matmul_parameters": "config.weights:block_matmul_parameters",
    "config.torchtitan:key_tables": "config.help:key_tables",
    "config.torchtitan.keys:OUR_KEYS": "config.schema:KEYS",
    "estimate.rank_plan:Part": "estimate.rank_plan:StagePlan",
    "estimate.rank_plan:Share": "estimate.rank_plan:RankPlan",
    "estimate.rank_plan:reshards": "released:reshards",
    "estimate.rank_plan:share_of": "estimate.rank_plan:plan_rank",
    "model:ATTENTION_KERNELS": "model.attention:ATTENTION_KERNELS",
    "optim.rule:Peaks": "optim.fused:Amax",
    "optim.rule:STATE": "optim.adamw:STATE",
    "optim.rule:make_update": "optim.adamw:make_update",
    "optim.rule:update_each": "optim.fused:update_each",
    "parallel.compile:check_compile": "runtime.compile_checks:check_compile",
    "parallel.compile:has_peer_memory": "runtime.compile_checks:has_peer_memory",
    "parallel.pipeline:transfer": "released:transfer",
    "parallel.tensor:Border": "parallel.tensor:TpRegion",
}
# Where the constants that have left a module are.
_REST = {
    "config.load": "released",
    "config.sources": "released",
    "estimate.constants": "tools.plan.constants",
}
MAX_FILES, MAX_NESTING = 32, 16
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
BACKSLASH_ADVICE = "Write a Windows path with forward slashes."


def reshards(layout: Any) -> bool:
    return layout.reshards


def transfer(world: Any, peer: int, *, send: Any = None, receive: Any = None) -> None:
    """Send to, or receive from, another rank along the pipeline axis."""
    dist = pkgutil.resolve_name("torch.distributed")
    both = [(op, x, peer) for op, x in ((dist.isend, send), (dist.irecv, receive)) if x is not None]
    _present("parallel.pipeline:transfer_all")(world, both)


class MadeOnFirstUse:
    """A dataclass field that holds a function until it is read, and from then on its result."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self.name] = value

    def __get__(self, owner: Any, _: type) -> Any:
        if owner is not None and callable(vars(owner)[self.name]):
            vars(owner)[self.name] = vars(owner)[self.name]()
        return self if owner is None else vars(owner)[self.name]


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        short = name.removeprefix(_PREFIX)
        if short in MOVED:
            return ModuleSpec(name, _MovedModule(name, ""))
        if short in _REST or any(old.startswith(f"{short}:") for old in MOVED):
            if spec := PathFinder.find_spec(name, path):
                spec.loader = _ModuleWithOldNames(name, str(spec.origin))
            return spec
        return None


class _MovedModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = _present(MOVED[self.name.removeprefix(_PREFIX)] + ":")


class _ModuleWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._old_name
        super().exec_module(module)

    def _old_name(self, name: str) -> Any:
        short = self.name.removeprefix(_PREFIX)
        if f"{short}:{name}" in MOVED:
            return _present(MOVED[f"{short}:{name}"])
        if short in _REST and name.isupper():
            return _present(f"{_REST[short]}:{name}")
        raise AttributeError(f"module {self.name!r} has no attribute {name!r}")


def _present(path: str) -> Any:
    return pkgutil.resolve_name(_PREFIX + path)
