"""`parallelism.overlap` trains the same model, and all ranks issue their collectives in one order.

Compiling takes most of a case's time, and the halves and the dispatch do not depend on it. So most
cases leave the compiler out. Three go through Inductor as far as its order of kernels, and then run
its graph. tests/gpu/test_overlap.py runs its generated code.
"""

from collections import Counter
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import train
from tests.distributed.test_layouts import BY_OP, with_data
from tests.faults import idle_experts
from tests.support import Case, assert_ran, assert_same_training, flags, keys, launch
from torchtitan_like.config import load_config
from torchtitan_like.emulation.calls import intercepting
from torchtitan_like.estimate.rank_plan import plan_rank
from torchtitan_like.model import Llama
from torchtitan_like.model.context import ContextBuilder
from torchtitan_like.parallel import join_matmuls
from torchtitan_like.runtime import compile_checks
from torchtitan_like.runtime.axes import Axes
from torchtitan_like.runtime.step import Step
from torchtitan_like.tools.plan.traffic import traffic

pytestmark = pytest.mark.slow

SHORT = keys(model__n_layers=2, training__steps=2, training__global_batch_size=4, batch=4)
SHORT |= keys(validation__enable=False)
COMPILED = keys(compile__enable=True, compile__components="model")
REORDER, HALVES = COMPILED | keys(overlap="reorder"), COMPILED | keys(overlap="halves")
FULL = keys(recompute="full")
KEPT = keys(parallelism__fsdp_kept_blocks=1, batch=1)
KEPT |= keys(parallelism__fsdp_reduce_scatter="microbatch")

# ranks -> name -> (job, layout, the context manager that it runs in)
LAYOUTS = {
    2: {
        "tp-plain": ("tied", HALVES | keys(tp=2, sp=False), "uncompiled"),
        "tp-one-sample": ("options", HALVES | BY_OP | keys(tp=2, batch=1), "uncompiled"),
        "ep-tp": ("aux", HALVES | keys(ep=2, tp=2), "uncompiled"),
        "ep-idle-rank": ("bias", REORDER | keys(ep=2, batch=2), "uncompiled_with_idle_experts"),
        "kept": ("tied", KEPT | keys(optimizer__offload="cpu"), "uncompiled"),
        "kept-cp": ("tied", KEPT | FULL | keys(cp=2), "uncompiled"),
        "tp-inductor": ("tied", HALVES | keys(tp=2), "scheduled"),
        "tp-async": ("tied", COMPILED | keys(tp=2, async_tp=True), "scheduled_and_fused"),
        # The graphs of these two ranks differ, and Inductor must not order them differently.
        "ep-cp-inductor": ("aux", COMPILED | FULL | keys(ep=2, cp=2), "scheduled"),
    },
    4: {
        "tp-pp": ("tied", HALVES | FULL | keys(tp=2, pp=2, microbatch=2), "uncompiled"),
        "ep-pp": ("aux", REORDER | keys(ep=2, pp=2, batch=2, microbatch=1), "uncompiled"),
        "ep-cp-tp": ("aux", HALVES | FULL | keys(ep=4, tp=2, cp=2), "uncompiled"),
        "ep-kept": (
            "aux",
            REORDER | KEPT | keys(ep=2, training__global_batch_size=4),
            "uncompiled",
        ),
    },
}
CASES = [(ranks, name) for ranks, layouts in LAYOUTS.items() for name in layouts]


@contextmanager
def recording():
    """Note the steps' collectives in order, as (axis, op, the shape of a row), and their sizes."""
    notes, forward_backward = {"calls": [], "bytes": [], "graphs": []}, Step.forward_backward

    def recorded(self, batch):
        axes = Axes(self.world)

        def note(call):
            if call.peer is None:
                notes["calls"].append((axes.of(call), call.op, tuple(call.inputs[0].shape[1:])))
                notes["bytes"].append(call.size)

        with intercepting(note):
            return forward_backward(self, batch)

    with patch.object(Step, "forward_backward", recorded):
        yield notes


@contextmanager
def uncompiled():
    with patch.object(train, "apply_compile", lambda *_: None), recording() as notes:
        yield notes


@contextmanager
def uncompiled_with_idle_experts():
    with idle_experts(), uncompiled() as notes:
        yield notes


@contextmanager
def with_attention_outside_its_block():
    """That layer would gather the two halves' tokens in the wrong order."""

    def predict(self, hidden, labels):
        block = next(iter(self.layers.values()))
        return plain(self, hidden + block.attention(hidden, contexts[-1]), labels)

    def build(self, *arguments):
        contexts.append(build_plain(self, *arguments))
        return contexts[-1]

    plain, build_plain, contexts = Llama.predict, ContextBuilder.forward, []
    with patch.object(Llama, "predict", predict), patch.object(ContextBuilder, "forward", build):
        yield


@contextmanager
def scheduled():
    """Also note each graph's calls in Inductor's final order, as (op, result, first input)."""
    from torch._inductor.graph import GraphLowering

    from torchtitan_like.parallel import overlap

    def without_generating_code(graph):
        graph.init_wrapper_code()  # which torch 2.16 reads afterwards
        graph._update_scheduler()
        calls = [each.node for each in graph.scheduler.nodes if each.is_extern()]
        notes["graphs"].append(
            [
                (str(call.op_overload), call.get_name(), call.inputs[0].get_name())
                for call in calls
                if call.op_overload
            ]
        )
        return SimpleNamespace(call=lambda inputs: graph.module(*inputs))

    with (
        recording() as notes,
        patch.object(GraphLowering, "compile_to_module", without_generating_code),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        # At these costs, this narrow model's matmuls and collectives compare as a large model's do.
        patch.multiple(overlap, _FLOPS_PER_BYTE=8, _ATTENDED_KEYS=16),
    ):
        yield notes


@contextmanager
def scheduled_and_fused():
    """Async-TP's graphs. torch's plain versions of its fused ops stand in for the GPU's."""
    from torch.distributed import _symmetric_memory as fused

    library = torch.library.Library("symm_mem", "IMPL")
    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):
        library.impl(name, getattr(fused, f"_{name}_fallback"), "CPU")
    with (
        scheduled() as notes,
        fused._test_mode(),
        patch.object(torch.distributed, "is_nccl_available", lambda: True),  # Inductor asks
        patch.object(compile_checks, "has_peer_memory", lambda _: True),
        patch.object(fused, "enable_symm_mem_for_group", lambda _: None),
        patch.object(join_matmuls, "_LARGEST", 0),  # as in a wide model
    ):
        yield notes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    references = {
        (job, around): (job, {}, around)
        for layouts in LAYOUTS.values()
        for job, _, around in layouts.values()
        if not around.startswith("scheduled")
    }

    @cache
    def on(ranks):
        folder = tmp_path_factory.mktemp(f"overlap{ranks}")
        cases = {
            name: Case(with_data(folder / str(index), job, SHORT | layout), f"{__name__}:{around}")
            for index, (name, (job, layout, around)) in enumerate(
                LAYOUTS.get(ranks, references).items()
            )
        }
        if ranks == 2:
            job = with_data(folder / "fork", "tied", SHORT | HALVES | keys(tp=2))
            cases["fork"] = Case(job, f"{__name__}:with_attention_outside_its_block")
        return launch(ranks, cases, folder)

    return on


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_matches_one_process(outcomes, ranks, name):
    job, _, around = LAYOUTS[ranks][name]
    reference = outcomes(1)[job, "uncompiled" if around.startswith("scheduled") else around]
    assert_same_training(outcomes(ranks)[name], reference)


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_all_ranks_of_a_stage_issue_their_collectives_in_one_order(outcomes, ranks, name):
    assert_ran(outcome := outcomes(ranks)[name])
    in_stage = ranks // LAYOUTS[ranks][name][1].get("parallelism.pipeline_parallel_degree", 1)
    for rank, notes in enumerate(outcome.notes):
        assert len(notes["calls"]) > 10
        assert notes["calls"] == outcome.notes[rank - rank % in_stage]["calls"]


@pytest.mark.parametrize(("ranks", "name"), [(2, "tp-inductor"), (2, "kept"), (4, "ep-kept")])
def test_the_planner_predicts_the_calls_and_their_bytes(outcomes, tmp_path, ranks, name):
    assert_ran(outcome := outcomes(ranks)[name])
    job, layout, _ = LAYOUTS[ranks][name]
    config = load_config(flags(with_data(tmp_path, job, SHORT | layout)), ranks)
    calls, sizes = Counter(), Counter()
    for notes in outcome.notes:
        for (axis, op, _), size in zip(notes["calls"], notes["bytes"], strict=True):
            calls[axis, op] += 1
            sizes[axis, op] += size
    del calls["other", "all_reduce"]  # the count of tokens, and the loss
    predicted_calls, predicted_sizes = Counter(), Counter()
    for axis, op, count, size in traffic(plan_rank(config, 4, 0)):
        predicted_calls[axis, op] += count * ranks * config.training.steps
        predicted_sizes[axis, op] += count * ranks * config.training.steps * size
    assert predicted_calls == calls
    for key, size in predicted_sizes.items():
        # How many ranks a token goes to depends on the router. Here it would be 1.6 times as many
        # bytes if each of its rows went by itself.
        assert size == pytest.approx(sizes[key], rel=0.1 if key[1] == "all_to_all" else 0), key


def test_the_experts_calls_are_told_from_fsdps_on_the_same_ranks(outcomes):
    calls = outcomes(2)["ep-idle-rank"].notes[0]["calls"]
    assert {axis for axis, op, _ in calls if op == "all_to_all"} == {"ep"}
    assert {axis for axis, op, _ in calls if op == "all_gather"} == {"ep", "fsdp"}


def test_a_region_that_runs_outside_its_block_is_refused(outcomes):
    assert "would change this model's gradients" in outcomes(2)["fork"].refusal


def matmuls_beside_each_collective(calls):
    """For each all-gather and reduce-scatter, count the matmuls between its start and its wait."""
    waits = {source: index for index, (op, _, source) in enumerate(calls) if "wait_tensor" in op}
    return [
        sum("mm" in between for between, _, _ in calls[start : waits[result]])
        for start, (op, result, _) in enumerate(calls)
        if "all_gather" in op or "reduce_scatter" in op
    ]


def test_only_a_blocks_first_and_last_collectives_run_beside_no_matmul(outcomes):
    assert_ran(outcome := outcomes(2)["tp-inductor"])
    forward, backward = map(matmuls_beside_each_collective, outcome.notes[0]["graphs"])
    assert len(forward) == 2 * 4 and all(forward[1:-1]), forward
    # The backward has two more for each half, since it gathers the two regions' inputs again.
    assert len(backward) == 2 * 6 and all(backward[1:]), backward


def test_what_async_tp_does_not_fuse_runs_beside_a_matmul(outcomes):
    assert_ran(outcome := outcomes(2)["tp-async"])
    forward, backward = outcome.notes[0]["graphs"]
    assert sum("symm_mem.fused" in op for op, _, _ in forward) == 4
    unfused = [call for call in backward if "symm_mem.fused" not in call[0]]
    beside = matmuls_beside_each_collective(unfused)
    # Each of the two regions gathers its input again, and reduce-scatters that input's gradient.
    assert len(beside) == 4 and all(beside), beside


def test_inductor_keeps_the_order_of_the_experts_all_to_alls(outcomes):
    """It numbers results in the traced order. Two of these have one shape, so a swap is silent."""
    assert_ran(outcome := outcomes(2)["ep-cp-inductor"])
    for notes in outcome.notes:
        for calls, count in zip(notes["graphs"], (3, 5), strict=True):
            order = [
                int(result.removeprefix("buf")) for op, result, _ in calls if "all_to_all" in op
            ]
            assert len(order) == count and order == sorted(order)
