"""Each private name of torch's and torchao's that the trainer relies on still exists.

Most are used only on a GPU, or would stop having an effect without any error.
"""

import ast
import importlib
import inspect
import pkgutil
import re
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.pipelining import PipelineStage

from tests.support import ROOT
from torchtitan_like.parallel.compile import _OVERLAP, fence_reloads
from torchtitan_like.parallel.pipeline import _Runner

PACKAGE = ROOT / "torchtitan_like"
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
    for path in PACKAGE.rglob("*.py")
    if not re.search(r"/te_|_peer", path.as_posix())  # these import packages that need a GPU
}
LIBRARIES = ("torch", "torchao", "torchdata")


def imported(tree):
    """Return the full name of each name that a source binds to a part of the libraries."""
    names = {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            names |= {x.asname or x.name: f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            names |= {x.asname: x.name for x in node.names if x.asname}
    return {short: full for short, full in names.items() if full.partition(".")[0] in LIBRARIES}


@cache
def uses(source):
    """List each library name that a source has, with the call of it, if that is the use."""
    tree = ast.parse(source)
    names = imported(tree)
    found = [(name, None) for name in names.values()]
    for node in ast.walk(tree):
        call = node if isinstance(node, ast.Call) else None
        if call or isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(call.func if call else node).split(".")
            if first in names and all(part.isidentifier() for part in rest):
                found.append((".".join([names[first], *rest]), call))
    return found


def bad_calls(source):
    """Yield each library function that a source calls with arguments that it does not take."""
    for name, call in uses(source):
        if call and exists(name):
            parent, _, last = name.rpartition(".")  # a function may hide a module of its name
            try:
                signature = inspect.signature(getattr(pkgutil.resolve_name(parent), last))
            except ValueError:  # it is written in C++
                continue
            positional = [each for each in call.args if not isinstance(each, ast.Starred)]
            keywords = {each.arg: each for each in call.keywords if each.arg}
            is_whole = len(positional) + len(keywords) == len(call.args) + len(call.keywords)
            try:
                (signature.bind if is_whole else signature.bind_partial)(*positional, **keywords)
            except TypeError as error:
                yield f"{name}: {error}"


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_name_resolves():
    pytest.importorskip("torchao")
    importlib.import_module("torchtitan_like.parallel.expert")  # which registers an operator
    names = {name for source in SOURCES.values() for name, _ in uses(source)}
    assert {"torch._scaled_mm", "torch.cuda.memory._dump_snapshot"} <= names
    assert not exists("torch._no_such_name")
    if not torch.distributed.is_nccl_available():
        names = {name for name in names if "nccl" not in name}
    assert [name for name in names if not exists(name)] == []


def test_every_call_fits_its_functions_signature():
    pytest.importorskip("torchao")
    calls = "from torch import nn\nnn.Linear(1, 2)\nnn.Linear(1)\nnn.Linear(*sizes, no_such=1)"
    assert len(list(bad_calls(calls))) == 2
    assert [each for source in SOURCES.values() for each in bad_calls(source)] == []


def test_every_inductor_option_is_known():
    pytest.importorskip("torchao")
    modules = [name for name, source in SOURCES.items() if "\n_INDUCTOR" in source]
    assert modules
    for name in modules:
        torch.compile(torch.sin, options=importlib.import_module(name)._INDUCTOR)
    torch.compile(torch.sin, options=_OVERLAP)
    passes = _OVERLAP["reorder_for_compute_comm_overlap_passes"]
    assert all(exists(f"torch._inductor.comms.{name}") for name in passes)
    with pytest.raises(RuntimeError, match="Unexpected optimization option"):
        torch.compile(torch.sin, options={"no_such_option": True})


def test_every_overridden_method_of_a_pipeline_stage_is_still_called():
    import torch.distributed.pipelining.schedules as schedules

    theirs = inspect.getsource(schedules) + inspect.getsource(inspect.getmodule(PipelineStage))
    ours = {name for name, value in vars(_Runner).items() if callable(value)} - {"__init__"}
    if torch.__version__ < "2.13":
        ours.remove("_warmup_backward_result")
    if torch.__version__ < "2.15":
        assert "self.fwd_cache[" in theirs
    else:
        ours -= {"_warmup_backward_result", "_get_init_p2p_neighbors_ops"}
    assert [name for name in ours if f".{name}(" not in theirs] == []


def test_the_attributes_that_are_read_from_objects():
    from torch.distributed.tensor import DTensor
    from torchdata.nodes import IterableWrapper, Prefetcher

    assert "_local_tensor" in DTensor.__slots__
    assert torch.zeros(1).add_(1)._version == 1
    node = Prefetcher(IterableWrapper([1]), 1)
    node.reset()
    node._it._shutdown()


def test_inductor_gets_a_barrier_before_a_kernel_reloads_what_it_stored(monkeypatch):
    from torch._inductor.codegen.common import CSE
    from torch._inductor.codegen.triton import TritonKernel
    from torch._inductor.utils import IndentedBuffer

    assert list(inspect.signature(TritonKernel.load).parameters) == ["self", "name", "index"]
    monkeypatch.setattr(TritonKernel, "load", lambda kernel, name, index: name)
    fence_reloads.__wrapped__()
    kernel = SimpleNamespace(cse=CSE(), body=IndentedBuffer())
    kernel.cse.store_cache["stored"] = object()
    kernel.cse.invalidate(set())  # as at the end of a loop
    assert TritonKernel.load(kernel, "input", 0) == "input" and not kernel.body.getvalue()
    TritonKernel.load(kernel, "stored", 0)
    assert kernel.body.getvalue() == "tl.debug_barrier()\n"
