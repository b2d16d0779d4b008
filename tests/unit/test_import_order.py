"""Imports point one way, so each part can be read knowing only the parts before it."""

import ast

import pytest

from tests.support import ROOT

ORDER = [
    {"errors", "log", "config", "estimate"},
    {"model", "world", "collectives", "shards", "machine"},
    {"data", "loss", "parallel"},
    {"fp8"},
    {"step", "optim", "checkpoint", "metrics", "profiling"},
    {"run"},
    {"train"},
    {"tools"},
]
LEVEL = {name: level for level, names in enumerate(ORDER) for name in names}
PACKAGE = ROOT / "torchtitan_like"


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("part", [p.stem for p in PACKAGE.iterdir() if p.stem[0] != "_"])
def test_a_part_imports_only_what_comes_before_it(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for top, *rest in imports(path):
            if top == "torchtitan_like":
                assert LEVEL[rest[0]] <= LEVEL[part], f"{path} imports {rest[0]}"
            assert not (top == "torch" and LEVEL[part] == 0), f"{path} imports torch"
            assert top not in ("transformer_engine", "torchao") or part == "fp8", path
