"""The memory estimate beside the CPU allocator's own record of real steps."""

import gc
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage
from torch.profiler import ProfilerActivity, profile

from tests.support import BASE_JOB, Case, assert_ran, flags, keys, launch, small_job
from torchtitan_like.config import load_config
from torchtitan_like.estimate import memory_floor, peak_memory
from torchtitan_like.estimate.activations import block_bytes
from torchtitan_like.estimate.rank_plan import plan_rank
from torchtitan_like.model import Llama
from torchtitan_like.model.tuning import apply_tuning
from torchtitan_like.optim import Optimizer
from torchtitan_like.parallel.compile import _recomputing_inputs

pytestmark = pytest.mark.slow

JOB = keys(
    model__dim=128,
    model__ffn_dim=448,
    model__vocab_size=2048,
    training__seq_len=64,
    training__loss_chunk_tokens=128,
    training__steps=1,
    parallelism__fsdp_reduce_scatter="microbatch",
)
TWICE = keys(batch=4, training__global_batch_size=16)
SPARSE = keys(model__n_experts=8, model__expert_ffn_dim=128, model__dense_layers=0)
LORA = keys(lora__rank=8)
LAUNCHES = {
    1: {
        "plain": {},
        "whole-logits-tied": keys(training__loss_chunk_tokens=4096, model__tie_embeddings=True),
        "bf16-accumulated": keys(precision="bfloat16", batch=1, training__global_batch_size=2),
        "experts": SPARSE,
        "lora-fp8-storage": LORA | SPARSE | keys(training__frozen_dtype="float8"),
        "recompute-full": keys(recompute="full"),
        "recompute-by-op": keys(
            recompute="selective", activation_checkpoint__selective_ac_option="op"
        ),
    },
    2: {
        "fsdp": TWICE,
        "fsdp-once": TWICE | keys(parallelism__fsdp_reduce_scatter="step"),
        "fsdp-lora": TWICE | LORA,
        "fsdp-kept": TWICE | keys(parallelism__fsdp_kept_blocks=3),
        "tp": keys(tp=2),
        "ep": SPARSE | TWICE | keys(ep=2),
        "cp": keys(cp=2, training__global_batch_size=16),
        "1f1b": keys(pp=2, microbatch=2),
        "interleaved": keys(pp=2, microbatch=2, schedule="Interleaved1F1B"),
    },
}


class _FusedNorm(torch.autograd.Function):
    """RMSNorm that keeps only its input, as the GPU's kernel does and the CPU's steps do not."""

    @staticmethod
    def forward(ctx, x, shape, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return torch.rms_norm(x, shape, weight, eps)

    @staticmethod
    def backward(ctx, grad):
        x, weight = (each.detach().requires_grad_() for each in ctx.saved_tensors)
        with torch.enable_grad():
            out = torch.rms_norm(x, weight.shape, weight, ctx.eps)
        x_grad, weight_grad = torch.autograd.grad(out, (x, weight), grad)
        return x_grad, None, weight_grad, None


@contextmanager
def peak_bytes():
    """The most that the allocator held, from before the model until its one update is done."""
    gc.collect()  # or the last job's tensors would be freed within this one's record
    notes, profiler = [], profile(activities=[ProfilerActivity.CPU], profile_memory=True)
    with (
        patch.object(F, "rms_norm", _FusedNorm.apply),
        patch.object(Optimizer, "zero_grad", lambda self: profiler.stop()),
    ):
        profiler.start()
        yield notes
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    notes.append(peak)


@pytest.mark.parametrize("ranks", LAUNCHES)
def test_the_estimate_is_near_the_real_peak_and_the_floor_below_it(ranks, tmp_path):
    jobs = {name: small_job(tmp_path / name, JOB | s) for name, s in LAUNCHES[ranks].items()}
    probe = "tests.distributed.test_estimate_memory:peak_bytes"
    outcomes = launch(ranks, {name: Case(job, probe) for name, job in jobs.items()}, tmp_path)
    ratios = {}
    for name, job in jobs.items():
        assert_ran(outcomes[name])
        config = load_config(flags(job), ranks)
        itemsize = 2 if config.training.mixed_precision_param == "bfloat16" else 4
        for stage in range(config.parallelism.pipeline_parallel_degree):
            (real,) = outcomes[name].notes[stage]
            assert memory_floor(config, itemsize, stage).total < real, name
            estimated = peak_memory(config, itemsize, stage, offloaded=0)
            ratios[name, stage] = round((estimated.total - estimated.overhead) / real, 3)
    print(ratios)
    # gloo's threads let go of a collective's buffers in their own time, which moves the real peak
    # by some 5% from run to run.
    loose = {"fsdp", "tp", "cp", "ep"}
    if hasattr(PipelineStage, "release_fwd_send_outputs"):  # the estimate keeps a stage's outputs
        loose.add("interleaved")
    for (name, _), ratio in ratios.items():
        assert abs(ratio - 1) < (0.15 if name.partition("-")[0] in loose else 0.1), ratios


@pytest.mark.parametrize(
    "settings",
    [
        keys(model__qk_norm=True),
        keys(model__n_experts=8),
        LORA,
        LORA | keys(fp8__enable=True, fp8__emulate=True),
    ],
)
def test_a_compiled_block_keeps_what_is_estimated(settings):
    """Against the partitioner that Inductor uses, which decides what a compiled block keeps."""
    job = JOB | keys(model__n_layers=1, compile__enable=True) | settings
    config = load_config(flags(BASE_JOB | job))
    model, saved = apply_tuning(Llama(config.model), config.tuning), {}
    block, context = model.layers["0"], model.make_context(torch.arange(64).expand(8, 64))

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    compiled = torch.compile(block, backend="aot_eager_decomp_partition", fullgraph=True)
    if config.lora.rank:
        compiled = partial(_recomputing_inputs, compiled)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = compiled(torch.randn(8 * 64, 128, requires_grad=True), context)
    assert result.stream.requires_grad
    for given in (*block.parameters(), *context.rope["full"]):
        saved.pop(given.untyped_storage().data_ptr(), None)
    share = plan_rank(config, 4, 0)
    ((kind, _),) = share.parts[0].blocks
    assert block_bytes(share, kind) == pytest.approx(sum(saved.values()), rel=0.05)
