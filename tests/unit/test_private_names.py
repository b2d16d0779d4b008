"""Each private name of torch's and torchao's that the trainer relies on still exists.

Most are used only on a GPU, or would stop having an effect without any error.
"""

import ast
import importlib
import inspect
import pkgutil
import re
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


def used_names(source):
    """Yield what a source imports from the libraries, and each name that starts `torch.`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in LIBRARIES:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and re.fullmatch(r"torch[\w.]+", ast.unparse(node)):
            yield ast.unparse(node)


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def test_every_name_resolves():
    pytest.importorskip("torchao")
    names = {name for source in SOURCES.values() for name in used_names(source)}
    assert {"torch._scaled_mm", "torch.cuda.memory._dump_snapshot"} <= names
    assert not exists("torch._no_such_name")
    if not torch.distributed.is_nccl_available():
        names = {name for name in names if "nccl" not in name}
    assert [name for name in names if not exists(name)] == []


def test_every_inductor_option_is_known():
    pytest.importorskip("torchao")
    modules = [name for name, source in SOURCES.items() if "\n_INDUCTOR" in source]
    assert (
        len(modules) == sum("options=" in s and "torch.compile(" in s for s in SOURCES.values()) + 1
    )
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
    assert [name for name in ours if f".{name}(" not in theirs] == []
    assert "self.fwd_cache[" in theirs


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
    assert "self.body." in inspect.getsource(TritonKernel.codegen_body)
    monkeypatch.setattr(TritonKernel, "load", lambda kernel, name, index: name)
    fence_reloads.__wrapped__()
    kernel = SimpleNamespace(cse=CSE(), body=IndentedBuffer())
    kernel.cse.store_cache["stored"] = object()
    kernel.cse.invalidate(set())  # as at the end of a loop
    assert TritonKernel.load(kernel, "input", 0) == "input" and not kernel.body.getvalue()
    TritonKernel.load(kernel, "stored", 0)
    assert kernel.body.getvalue() == "tl.debug_barrier()\n"
