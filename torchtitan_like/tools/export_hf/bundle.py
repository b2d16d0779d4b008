"""Copies a module of this package, with all that it imports from here, into one flat folder.

`transformers` loads remote code only from files that lie side by side and import each other
relatively. So `model/attention.py` becomes `model__attention.py`, and the imports are rewritten.
"""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

from torchtitan_like.errors import UserError

_PACKAGE = "torchtitan_like"
_ROOT = Path(__file__).resolve().parents[2]
_REPLACED = {
    # Each copy that a process loads has its own custom ops, and leaves the trainer's alone.
    f'"{_PACKAGE}::': '"exported_" + str(abs(hash(__package__))) + "::',
    f'f"{_PACKAGE}.families.': 'f"{__package__}.families__',
}


def bundle(entry: str, file_name: str, also: Iterable[str] = ()) -> dict[str, str]:
    """Return the files by name. `also` lists modules that are imported by a computed name."""
    sources: dict[str, str] = {}
    waiting = [entry, *also]
    while waiting:
        if (module := waiting.pop()) not in sources:
            sources[module], imported = _rewritten(module)
            waiting += imported
    main = sources.pop(entry)
    main += "\n\nif False:  # transformers fetches the files that this one names\n"
    main += "".join(f"    from .{_flat(module)} import __file__\n" for module in sorted(sources))
    return {file_name: main} | {f"{_flat(module)}.py": text for module, text in sources.items()}


def _flat(module: str) -> str:
    return module.removeprefix(f"{_PACKAGE}.").replace(".", "__")


def _path(module: str) -> Path | None:
    stem = _ROOT.joinpath(*module.split(".")[1:])
    return next((x for x in (stem.with_suffix(".py"), stem / "__init__.py") if x.is_file()), None)


def _rewritten(module: str) -> tuple[str, list[str]]:
    """Return a module's source for the flat folder, and the package's modules that it needs.

    A name that only annotates functions is not imported. Those would bring in most of the trainer.
    """
    path = _path(module)
    assert path is not None
    text = path.read_text("utf-8")
    tree, lines, imported, drops_names = ast.parse(text), text.splitlines(), [], False
    used = {node.id for node in _without_signatures(tree) if isinstance(node, ast.Name)}
    is_package = path.name == "__init__.py"  # which may import a name only to pass it on
    annotating = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - used
    for node in sorted(_own_imports(tree, path), key=lambda node: -node.lineno):
        statements = []
        for alias in node.names:
            inner = f"{node.module}.{alias.name}"
            if (alias.asname or alias.name) in annotating and not is_package:
                drops_names = True
            elif _path(inner) and alias.name.islower():  # a module, also where case is ignored
                statements.append(f"from . import {_flat(inner)} as {alias.asname or alias.name}")
                imported.append(inner)
            else:
                statements.append(f"from .{_flat(str(node.module))} import {ast.unparse(alias)}")
                imported.append(str(node.module))
        statements = statements or (["pass"] if node.col_offset else [])
        lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + x for x in statements]
    if drops_names:
        behind_docstring = tree.body[0].end_lineno if ast.get_docstring(tree) else 0
        lines.insert(behind_docstring or 0, "from __future__ import annotations")
    text = "\n".join(lines) + "\n"
    for old, new in _REPLACED.items():
        text = text.replace(old, new)
    return text, imported


def _own_imports(tree: ast.AST, path: Path) -> Iterator[ast.ImportFrom]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == _PACKAGE:
            yield node
        elif (isinstance(node, ast.ImportFrom) and node.level) or (
            isinstance(node, ast.Import) and any(x.name.startswith(_PACKAGE) for x in node.names)
        ):
            raise UserError(
                f"The import in line {node.lineno} of {path} cannot be exported. Write it as "
                f"`from {_PACKAGE}.MODULE import NAME`."
            )


def _without_signatures(node: ast.AST) -> Iterator[ast.AST]:
    """Walk a tree, except for the annotations of functions' arguments and results."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.arg) and child is not getattr(node, "returns", None):
            yield from _without_signatures(child)
