"""Imports point one way, so each part can be read knowing only the parts before it."""

import ast
from functools import cache
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT

ORDER = [
    *(
        "errors",
        "log",
        "launcher",
        "storage",
        "config",
        "data",
        "emulation",
        "cluster",
        "model",
        "parallel",
        "optim",
    ),
    *("estimate", "fp8", "checkpoint", "formats", "families", "runtime", "train", "tools"),
]
WITHOUT_TORCH = ORDER[: ORDER.index("data")]
# Edges that the order alone would allow.
NEVER = {"cluster": {"data"}, "checkpoint": {"fp8"}}
# Edges against the order, for a run that names such a file, checkpoint or mode.
ON_DEMAND = {
    "config": {"formats", "checkpoint"},
    "data": {"formats"},
    "checkpoint": {"formats"},
}
PACKAGE = ROOT / "torchtitan_like"
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


@cache
def imports(path):
    """Dotted names, with what `from` takes as their last part. Those inside functions count."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names += (f"{node.module}.{alias.name}" for alias in node.names)
    return names


def own_imports(path):
    for name in imports(path):
        if name.startswith("torchtitan_like."):
            name = name.removeprefix("torchtitan_like.")
            yield name if name in MODULES else name.rpartition(".")[0]


@pytest.mark.parametrize("part", ORDER)
def test_a_part_imports_only_what_comes_before_it(part):
    allowed = set(ORDER[: ORDER.index(part) + 1]) - NEVER.get(part, set())
    allowed |= ON_DEMAND.get(part, set())
    for module, path in MODULES.items():
        if module.partition(".")[0] == part:
            assert {name.partition(".")[0] for name in own_imports(path)} <= allowed, path
            libraries = {name.partition(".")[0] for name in imports(path)}
            assert "torch" not in libraries or part not in WITHOUT_TORCH, path
            assert not libraries & {"transformer_engine", "torchao"} or part == "fp8", path


def test_every_part_has_a_place_in_the_order():
    assert {module.partition(".")[0] for module in MODULES} <= set(ORDER)


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter({name: set(own_imports(path)) for name, path in MODULES.items()}).prepare()


def test_the_model_knows_only_the_batch_of_the_data_and_only_its_loss_is_distributed():
    for module, path in MODULES.items():
        if module.partition(".")[0] == "model":
            others = {
                name
                for name in own_imports(path)
                if name.startswith(("data", "emulation", "cluster"))
            }
            assert not others or module in ("model.loss", "model.styles"), path
            assert {name for name in others if name.startswith("data")} <= {"data.batch"}
