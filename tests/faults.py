"""Context managers for `Case.around`: faults to inject, and probes whose notes come back."""

import logging
import os
import warnings
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory
from torch.utils._python_dispatch import TorchDispatchMode

import train
from tests.support import write_tokens
from torchtitan_like import model
from torchtitan_like.cluster import collectives
from torchtitan_like.cluster.exchange import Exchange
from torchtitan_like.cluster.shards import local
from torchtitan_like.data import IGNORE
from torchtitan_like.estimate import rank_plan
from torchtitan_like.log import log
from torchtitan_like.model import moe
from torchtitan_like.model.description import describe
from torchtitan_like.model.styles import stored
from torchtitan_like.optim import initialize, offload, weights
from torchtitan_like.runtime import compile_checks, datasets, model_checks
from torchtitan_like.runtime.step import Step


@contextmanager
def removed_reduction():
    """Norm weights keep only their own rank's part of the gradient."""
    with (
        patch.object(collectives.CopyToRegion, "apply", lambda x, group: x),
        patch.object(model_checks, "check_split_model", lambda *_: None),  # which would find it
    ):
        yield


@contextmanager
def doubled_gradient():
    """The final norm's gradient is twice too large on all ranks, so replicas still agree."""
    forward_backward = Step.forward_backward

    def doubling(self, batch):
        loss = forward_backward(self, batch)
        local(stored(list(self.parts.values())[-1], "norm.weight").grad).mul_(2)
        return loss

    with patch.object(Step, "forward_backward", doubling):
        yield


@contextmanager
def masked_labels():
    """Samples count unequally, so a mean of means would not be the mean."""
    split = Step._split

    def masked(self, batch, size):
        hidden = batch.tokens < batch.tokens[:, :1]
        return split(self, replace(batch, labels=batch.labels.masked_fill(hidden, IGNORE)), size)

    with patch.object(Step, "_split", masked):
        yield


@contextmanager
def changing_the_model():
    """Forget what is known of the model, on the way into a change of its code and out of it."""
    caches = (describe, rank_plan._cached_parts, rank_plan._count_stage)
    try:
        for cache in caches:
            cache.cache_clear()
        yield
    finally:
        for cache in caches:
            cache.cache_clear()


@contextmanager
def biases():
    """The model as a fork might change it: every linear layer has a bias, and none is zero."""
    init, distribution = torch.nn.Linear.__init__, initialize.initial_distribution

    def with_bias(self, inputs, outputs, bias=False, **options):
        init(self, inputs, outputs, True, **options)

    def drawn(shape, weight):
        return (0.0, 0.03) if weight.kind == "bias" else distribution(shape, weight)

    with (
        changing_the_model(),
        patch.object(torch.nn.Linear, "__init__", with_bias),
        patch.object(initialize, "initial_distribution", drawn),
    ):
        yield


@contextmanager
def dropout():
    forward = model.FeedForward.forward

    def dropping(self, x):
        return torch.nn.functional.dropout(forward(self, x), 0.5)

    with patch.object(model.FeedForward, "forward", dropping):
        yield


@contextmanager
def _poisoned(steps):
    forward_backward, calls = Step.forward_backward, []

    def poisoned(self, batch):
        loss = forward_backward(self, batch)
        calls.append(None)
        if len(calls) in steps and dist.get_rank() == dist.get_world_size() - 1:
            grad = next(list(self.parts.values())[-1].layers.parameters()).grad
            getattr(grad, "_local_tensor", grad)[0] = torch.nan
        return loss

    with patch.object(Step, "forward_backward", poisoned):
        yield


def nan_at_step_3():
    return _poisoned({3})


@contextmanager
def messages_and_nan_at_step_3():
    with nan_at_step_3(), messages() as notes:
        yield notes


@contextmanager
def host_reads_a_value():
    forward = model.FeedForward.forward

    def reading(self, x):
        return forward(self, x) * (1 + 0 * x.max().item() if x.is_cuda else 1)

    with patch.object(model.FeedForward, "forward", reading), messages() as notes:
        yield notes
    if torch.cuda.is_available() and torch.cuda.current_stream() != torch.cuda.default_stream():
        notes.append("left on another stream")


@contextmanager
def on_a_busy_stream():
    """The caller is on a stream of its own, where each new weight is slowly filled with NaNs."""

    def after_slow_work(config, name, region, out):
        torch.cuda._sleep(50_000_000)
        out.fill_(torch.nan)  # as `torch.empty` does under debug.deterministic
        initialize.initialize(config, name, region, out)

    with (
        torch.cuda.stream(torch.cuda.Stream()),
        patch.object(weights, "initialize", after_slow_work),
    ):
        yield


@contextmanager
def counts_its_calls():
    """A fork whose feed-forward layers fade in over the first steps. Notes the log."""
    forward = model.FeedForward.forward

    def fading_in(self, x):
        if x.is_cuda and self.w1.out_features > 256:  # not in the checks on a narrow copy
            self.calls = getattr(self, "calls", 0) + 1
        return forward(self, x) * min(getattr(self, "calls", 20) / 20, 1)

    with patch.object(model.FeedForward, "forward", fading_in), messages() as notes:
        yield notes


def nan_from_step_3():
    return _poisoned(range(3, 100))


@contextmanager
def messages():
    notes = []
    handler = logging.Handler()
    handler.emit = lambda record: notes.append(record.getMessage())
    log.addHandler(handler)
    level = log.level
    log.setLevel(logging.INFO)
    try:
        yield notes
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


@contextmanager
def messages_and_graphs():
    """The log, and last of all how many graphs were compiled."""
    torch._dynamo.utils.counters.clear()
    with messages() as notes:
        yield notes
    notes.append(f"{torch._dynamo.utils.counters['stats']['unique_graphs']} graphs")


@contextmanager
def attention_dtypes():
    notes, rotate = [], model.rotate

    def watched(x, cos, sin):
        notes.append((str(x.dtype), str(cos.dtype)))
        return rotate(x, cos, sin)

    with patch.object(model, "rotate", watched), _cleared_after_checks(notes):
        yield notes


@contextmanager
def collectives_and_cats():
    """Counts the collectives, and the concatenations that feed on one or feed one."""
    notes = {"collectives": 0, "cats": 0}
    gathered, concatenated = [], []  # holding the tensors keeps their addresses unique

    def among(tensor, others):
        address = tensor.untyped_storage().data_ptr()
        return any(address == other.untyped_storage().data_ptr() for other in others)

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if "all_gather" in str(op):
                notes["collectives"] += 1
                gathered.append(result)
            elif "reduce_scatter" in str(op):
                notes["collectives"] += 1
                notes["cats"] += among(args[0], concatenated)
            elif op is torch.ops.aten.cat.default:
                notes["cats"] += among(args[0][0], gathered)
                concatenated.append(result)
            return result

    forward_backward = Step.forward_backward

    def counted(self, batch):
        with Counter():
            return forward_backward(self, batch)

    with patch.object(Step, "forward_backward", counted):
        yield notes


@contextmanager
def async_tp_on_cpu():
    """Inductor's real rewrite, with reference kernels for the fused ops, whose calls it notes."""
    library = torch.library.Library("symm_mem", "IMPL")
    with ExitStack() as stack:
        notes = stack.enter_context(messages())
        for op in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):

            def kernel(*args, op=op, **kwargs):
                notes.append(op)
                return getattr(_symmetric_memory, f"_{op}_fallback")(*args, **kwargs)

            library.impl(op, kernel, "CPU")
        stack.callback(library._destroy)
        # torch's kernels for the rest too: compiling C++ for it would take minutes.
        stack.enter_context(torch._inductor.config.patch(fallback_by_default=True))
        stack.enter_context(_symmetric_memory._test_mode())
        stack.enter_context(patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=_inductor_cache()))
        stack.enter_context(patch.object(dist, "is_nccl_available", lambda: True))
        stack.enter_context(patch.object(compile_checks, "has_peer_memory", lambda world: True))
        counts = torch._dynamo.utils.counters["inductor"]
        before = counts["fxgraph_cache_hit"]
        yield notes
        notes.append(f"{counts['fxgraph_cache_hit'] - before} graphs from the cache")


@contextmanager
def order_of_kernels():
    """Inductor's schedule for a step, a letter for each collective, wait, matmul and attention."""
    letters = {
        "_c10d_functional::all_gather_into_tensor": "G",
        "_c10d_functional::reduce_scatter_tensor": "R",
        "_c10d_functional::wait_tensor": "W",
        "aten::mm": "m",
        "aten::_scaled_dot_product_cudnn_attention": "a",
        "aten::_scaled_dot_product_cudnn_attention_backward": "a",
    }
    notes, forward_backward = [], Step.forward_backward

    def traced(self, batch):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss = forward_backward(self, batch)
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        notes.append("".join(letters.get(event.name, "") for event in events))
        return loss

    with patch.object(Step, "forward_backward", traced):
        yield notes


@contextmanager
def block_backwards():
    """A note each time that autograd runs a compiled block's backward."""
    notes, apply = [], train.apply_compile

    def watch(_block, _inputs, out):
        if out.stream.grad_fn:
            out.stream.grad_fn.register_hook(lambda *_: notes.append("backward"))

    def compile_and_watch(stage, *rest):
        apply(stage, *rest)
        for block in stage.layers.values():
            block.register_forward_hook(watch)

    with patch.object(train, "apply_compile", compile_and_watch):
        yield notes


def _changed_model(change):
    init = model.Llama.__init__

    def changed(self, *arguments):
        init(self, *arguments)
        change(self)

    return patch.object(model.Llama, "__init__", changed)


class _GatedEmbedding(torch.nn.Embedding):
    def forward(self, ids):
        return torch.embedding(self.weight * self.weight.sigmoid(), ids)


class _ZeroCentredNorm(torch.nn.RMSNorm):
    def forward(self, x):
        return torch.rms_norm(x, self.normalized_shape, 1 + self.weight, self.eps)


@contextmanager
def embedding_subclass():
    with _changed_model(lambda x: setattr(x.tok_embeddings, "__class__", _GatedEmbedding)):
        yield


@contextmanager
def norm_subclass():
    with _changed_model(lambda x: setattr(x.norm, "__class__", _ZeroCentredNorm)):
        yield


@contextmanager
def embedding_hook():
    """A hook whose backward needs the embedding's weight."""

    def rescale(table, _ids, rows):
        return 0.02 * rows * table.weight.square().mean().rsqrt()

    with _changed_model(lambda x: x.tok_embeddings.register_forward_hook(rescale)):
        yield


def _inductor_cache():
    """A folder for this rank in this test run, whose first graphs are sure to be compiled."""
    return f"{os.environ['XDG_CACHE_HOME']}/inductor-{os.getpid()}"


@contextmanager
def kept_by_blocks():
    """What each block's forward saves, weights apart, as a multiple of its input."""
    notes, apply = [], train.apply_compile

    def measured(block, forward, x, context):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
        ):
            out = forward(x, context)
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in saved}
        for given in (*block.parameters(), *context.rope["full"]):
            sizes.pop(local(given).data_ptr(), None)
        notes.append(sum(sizes.values()) / x.nbytes)
        return out

    def compile_and_measure(stage, *rest):
        apply(stage, *rest)
        for block in stage.layers.values():
            block.forward = partial(measured, block, block.forward)

    with patch.object(train, "apply_compile", compile_and_measure):
        yield notes


@contextmanager
def gathered_bytes():
    """The size of each of FSDP's all-gathers."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

    notes, gather = [], DefaultAllGather.__call__

    def counted(self, output_tensor, *args, **kwargs):
        notes.append(output_tensor.nbytes)
        return gather(self, output_tensor, *args, **kwargs)

    with patch.object(DefaultAllGather, "__call__", counted):
        yield notes


@contextmanager
def device_syncs():
    """For each step, the calls that made the host wait for the GPU."""
    notes, forward_backward = [], Step.forward_backward

    def marked(self, batch):
        notes.append([])
        torch.cuda.set_sync_debug_mode("warn")
        return forward_backward(self, batch)

    def note(message, category, filename, lineno, *rest):
        if "called a synchronizing" in str(message):
            notes[-1].append(f"{filename}:{lineno}")

    def waiting(event):
        if notes:
            notes[-1].append("an event")
        return synchronize(event)

    synchronize = torch.cuda.Event.synchronize
    with (
        patch.object(Step, "forward_backward", marked),
        patch.object(torch.cuda.Event, "synchronize", waiting),
        warnings.catch_warnings(action="always"),
    ):
        warnings.showwarning = note
        try:
            yield notes
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _rank_1_reads(path_for):
    open_corpus = datasets.open_corpus

    def redirected(model, training, *args, **kwargs):
        if dist.get_rank() == 1:
            training = replace(training, dataset_path=str(path_for(Path(training.dataset_path))))
        return open_corpus(model, training, *args, **kwargs)

    with patch.object(datasets, "open_corpus", redirected):
        yield


def other_data_on_rank_1():
    return _rank_1_reads(lambda path: write_tokens(path.with_name("other.npy"), vocab_size=255))


def no_data_on_rank_1():
    return _rank_1_reads(lambda path: path.with_name("nothing.npy"))


@contextmanager
def slow_offload():
    """Many chunks, each slow to move, so that a missing wait reads stale values."""
    copy = offload._copy

    def slowly(targets, sources):
        torch.cuda._sleep(2_000_000)
        copy(targets, sources)

    with patch.multiple(offload, _copy=slowly, OFFLOAD_CHUNK_VALUES=2**17):
        yield


@contextmanager
def compiled_graphs():
    stats, notes = torch._dynamo.utils.counters["stats"], []
    before = stats["unique_graphs"]
    yield notes
    notes.append(stats["unique_graphs"] - before)


@contextmanager
def timeline():
    """The order of this rank's steps, compilations, transfers, all-reduces and pickled gathers."""
    notes = []

    def noting(owner, name, event):
        original = getattr(owner, name)

        def noted(*args, **kwargs):
            notes.append(event(kwargs) if callable(event) else event)
            return original(*args, **kwargs)

        return patch.object(owner, name, noted)

    def on(kwargs):
        return f"all_reduce on {kwargs['group'].size() if 'group' in kwargs else 'world'}"

    with (
        noting(Step, "forward_backward", "step"),
        noting(torch._dynamo.output_graph.OutputGraph, "call_user_compiler", "compile"),
        noting(dist, "batch_isend_irecv", "transfer"),
        noting(dist, "all_reduce", on),
        noting(Exchange, "gather", "pickle"),
    ):
        yield notes


@contextmanager
def routing_margins():
    """For each sparse forward, the least share by which a token's picks beat the next expert."""
    notes, forward = [], moe.MoE.forward

    def watched(self, x):
        out, routing = forward(self, x)
        if not torch.compiler.is_compiling() and not x.is_meta:
            logits = self.router(x.flatten(0, -2)).detach()
            scores = logits.sigmoid() if self.sigmoid else logits.softmax(dim=1)
            best = (scores if self.bias is None else scores + self.bias).topk(self.k + 1).values
            notes.append((1 - best[:, -1] / best[:, -2]).abs().min().item())
        return out, routing

    with patch.object(moe.MoE, "forward", watched), _cleared_after_checks(notes):
        yield notes


def _cleared_after_checks(notes):
    """The checks at the start run a narrow copy of the model, which is no part of the job."""
    check = train.check_model
    return patch.object(train, "check_model", lambda *given: (check(*given), notes.clear()))


@contextmanager
def idle_experts():
    """The bias keeps every token from the later half of the experts, and so from their ranks."""
    allocate = weights.allocate

    def lopsided(stage, *devices):
        allocate(stage, *devices)
        for bias in stage.buffers():
            bias[len(bias) // 2 :] = -10

    with patch.object(weights, "allocate", lopsided):
        yield


@contextmanager
def decided_routing():
    """Tokens keep their experts in any precision: three signs of their embedding decide those."""
    fill, forward = initialize.fill_normal, moe.fp32_linear

    def with_large_features(out, shape, region, *, name, **options):
        fill(out, shape, region, name=name, **options)
        if name == "tok_embeddings.weight":
            out[:, :3] = out[:, :3].sign() * 2

    def logits(x, weight):
        experts = torch.arange(len(weight), device=x.device)
        own = sum((x[:, bit, None] > 0) * 2**bit for bit in range(3))
        return forward(x, weight) * 0.1 + 2.0 * ((experts - own) % len(weight) < 2)

    with (
        patch.object(initialize, "fill_normal", with_large_features),
        patch.object(moe, "fp32_linear", logits),
    ):
        yield
