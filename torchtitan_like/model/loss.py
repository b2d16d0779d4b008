"""The output layer and the loss together, a chunk of tokens at a time.

Whole logits are the largest tensor of a step. Here each chunk's logits are made, turned into
gradients for the hidden states and the weight, and dropped. Nothing is computed twice.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.cluster.collectives import (
    AllGatherFromRegion,
    Group,
    ReduceFromRegion,
    all_gather,
    all_reduce,
)
from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.schema import Compile, Model
from torchtitan_like.data.batch import IGNORE

_PIECE = 256  # logits that a kernel holds at once, so it finds their maximum and sum in one pass
# The GPU's own exp, good to about 1e-6. With the library's, arithmetic limits the softmax.
_INDUCTOR = {"use_fast_math": True}


def final_logits(shape: Model, logits: Tensor) -> Tensor:
    """Return the logits that training, validation and sampling all use. A soft cap goes here.

    A rank may have only a part of the vocabulary, so treat each logit by itself.
    """
    return logits


def cross_entropy(log_z: Tensor, label_logit: Tensor) -> Tensor:
    """Return each token's loss, from its logits' log-sum-exp and its label's logit."""
    return log_z - label_logit


def objective(config: Config, log_z: Tensor, label_logit: Tensor) -> Tensor:
    """Return what training minimises for each token. Validation reports the cross-entropy."""
    return cross_entropy(log_z, label_logit)


def chunk_loss(
    logits: Tensor,
    labels: Tensor,
    token_loss: Callable,
    *,
    tp: Group,
    shape: Model,
    loss_parallel: bool,
) -> Tensor:
    """Sum the loss of logits [tokens, this rank's part of the vocabulary]."""
    logits = final_logits(shape, logits)
    width = math.ceil(shape.vocab_size / tp.size)
    split = tp.size > 1 and loss_parallel
    if tp.size > 1 and not loss_parallel:
        logits = F.pad(logits, (0, width - logits.shape[1]))  # the last rank's part may be short
        logits = AllGatherFromRegion.apply(logits, 1, tp)[:, : shape.vocab_size]
    log_z, label_logit = _LogZAndLabel.apply(logits, labels - (tp.rank * width if split else 0))
    if split:
        log_z = AllGatherFromRegion.apply(log_z[None], 0, tp).logsumexp(dim=0)
        label_logit = ReduceFromRegion.apply(label_logit, tp)
    return torch.where(labels != IGNORE, token_loss(log_z, label_logit), 0).sum()


def chunk_scores(logits: Tensor, labels: Tensor, *, tp: Group, shape: Model) -> Tensor:
    """Score labels [tokens, choices] by logits [tokens, this rank's part of the vocabulary].

    The result is [tokens, choices, 2]: each label's log-probability, and 1 if it is the likeliest
    token. Both are 0 for a label that is ignored.
    """
    logits, first_id = final_logits(shape, logits), tp.rank * math.ceil(shape.vocab_size / tp.size)
    nearest = (labels - first_id).clamp(0, logits.shape[1] - 1)
    label_logits = torch.where(nearest + first_id == labels, logits.gather(1, nearest).float(), 0)
    log_z = logits.float().logsumexp(dim=1, keepdim=True)
    best_logit, best_id = logits.max(dim=1, keepdim=True)
    if tp.size > 1:
        label_logits = all_reduce(label_logits, tp)
        log_z = all_gather(log_z, 1, tp).logsumexp(dim=1, keepdim=True)
        best_rank = all_gather(best_logit, 1, tp).argmax(dim=1, keepdim=True)
        best_id = all_gather(best_id + first_id, 1, tp).gather(1, best_rank)
    logprobs = torch.where(labels != IGNORE, label_logits - log_z, 0)
    return torch.stack([logprobs, (labels == best_id).float()], dim=2)


def padding_rows(rows: int) -> int:
    """Count the rows of zeros that an output weight gets for its matmuls.

    cuBLAS has its fast kernels only for multiples of 8. With OLMo's 100,278 rows, an H100 ran these
    matmuls at a third of its usual rate. Once the weight has to be copied, a multiple of 64 costs
    no more, and starts each token's logits on a cache line.
    """
    return -rows % 64 if rows % 8 else 0


def _padded(x: Tensor) -> Tensor:
    """Pad the first dim of the output layer's weight or bias."""
    padding = padding_rows(len(x))
    return F.pad(x, (0, 0) * (x.dim() - 1) + (0, padding)) if padding else x


def _padded_chunk_loss(logits: Tensor, labels: Tensor, *, rows: int, **settings: Any) -> Tensor:
    """Leave the padding's logits out. Compiled with the loss, the slice costs no copy."""
    return chunk_loss(logits[:, :rows], labels, **settings)


class _LogZAndLabel(torch.autograd.Function):
    """Finds each row's log-sum-exp and its logit at `labels`, which is 0 for another rank's label.

    Both are fp32. Compiled, the forward and the backward each pass over the logits once, where
    autograd would add a scatter for the label's gradient.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        width = logits.shape[1]
        padded = F.pad(logits, (0, -width % _PIECE), value=-math.inf) if width % _PIECE else logits
        log_z = padded.unflatten(1, (-1, _PIECE)).float().logsumexp(dim=2).logsumexp(dim=1)
        nearest = labels.clamp(0, width - 1)
        label_logit = logits.gather(1, nearest[:, None])[:, 0].float()
        ctx.save_for_backward(logits, labels, log_z)
        return log_z, torch.where(nearest == labels, label_logit, 0)

    @staticmethod
    def backward(ctx: Any, log_z_grad: Tensor, label_grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        logits, labels, log_z = ctx.saved_tensors
        ids = torch.arange(logits.shape[1], device=logits.device, dtype=torch.int32)
        grad = (logits - log_z[:, None]).exp() * log_z_grad[:, None]
        grad = grad + torch.where(ids == labels.int()[:, None], label_grad[:, None], 0)
        return grad.to(logits.dtype), None


def _scaled(dtype: torch.dtype, scale: Tensor, grad: Tensor) -> Tensor:
    # Not in place: a zero-bubble schedule runs the backward twice, once for each gradient.
    return torch.mul(grad, scale.view(1, 1), out=torch.empty_like(grad, dtype=dtype))


class Matmuls:
    """The output layer's three matmuls, for one microbatch. `fp8.output` has another set."""

    def __init__(self, weight: Tensor, compile: Callable[[Callable], Callable]) -> None:
        self.weight, self.compile = weight.detach(), compile
        self.trains = weight.requires_grad  # a frozen weight needs only two of them
        self.weight_grad: Tensor | None = None  # fp32, summed over the chunks

    def start(self, hidden: Tensor) -> None:
        """Take all tokens at once, before the other methods get them chunk by chunk."""

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden @ self.weight.T

    def loss_and_grad(self, score: Callable, logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        loss = score(logits.requires_grad_(), labels)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    def add_weight_grad(self, logits_grad: Tensor, hidden: Tensor) -> None:
        a, b, wide = logits_grad.T, hidden, {"out_dtype": torch.float32}
        if not a.is_cuda or a.dtype == torch.float32:  # only a GPU's matmul widens as it goes
            a, b, wide = a.float(), b.float(), {}
        if self.weight_grad is None:
            self.weight_grad = torch.mm(a, b, **wide)  # type: ignore[call-overload]
        else:
            torch.addmm(self.weight_grad, a, b, out=self.weight_grad, **wide)  # type: ignore[call-overload]

    def hidden_grad(self, logits_grad: Tensor) -> Tensor:
        return logits_grad @ self.weight

    def finish(self) -> tuple[Callable[..., Tensor], list[Any]]:
        """Return `f` and `tensors`, where `f(loss_grad, *tensors)` is the weight's gradient."""
        return partial(self.compile(_scaled), self.weight.dtype), [self.weight_grad]


class Loss(nn.Module):
    """The output layer's matmul and the summed cross-entropy, written plainly.

    Sampling and the checks before training run this. Training and validation run `ChunkedLoss`,
    so a change to the logits belongs in `final_logits`, which both call.
    """

    def __init__(self, shape: Model) -> None:
        super().__init__()
        self.shape = shape

    def forward(
        self, hidden: Tensor, weight: Tensor, labels: Tensor | None, bias: Tensor | None = None
    ) -> Tensor:
        """Score `hidden` [*tokens, dim] against `labels` [*tokens]. With none, return logits."""
        logits = final_logits(self.shape, F.linear(hidden, weight, bias))
        if labels is None:
            return logits
        return F.cross_entropy(
            logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORE, reduction="sum"
        )


class ChunkedLoss(Loss):
    """The trainer's loss, which never holds whole logits, and whose vocabulary may be split.

    Given several labels for each token, as [*tokens, choices], it returns their `chunk_scores`.
    """

    def __init__(self, config: Config, world: World, matmuls: type[Matmuls]) -> None:
        super().__init__(config.model)
        self.matmuls, self.chunk_tokens = matmuls, config.training.loss_chunk_tokens
        self.maybe_compile = cache(partial(_maybe_compile, config.compile))
        self.score = partial(
            self.maybe_compile(_padded_chunk_loss),
            tp=Group.of(world.tp),
            shape=config.model,
            loss_parallel=not config.parallelism.disable_loss_parallel,
        )
        self.objective = partial(objective, config)
        self.score_choices = partial(chunk_scores, tp=Group.of(world.tp), shape=config.model)

    def forward(
        self, hidden: Tensor, weight: Tensor, labels: Tensor | None, bias: Tensor | None = None
    ) -> Tensor:
        if labels is None:
            return super().forward(hidden, weight, labels, bias)
        if labels.dim() == hidden.dim():
            return self._score_each(hidden, weight, labels, bias)
        hidden, labels, size = hidden.flatten(0, -2), labels.flatten(), self.chunk_tokens
        if bias is not None:  # as a column of the weight, padded to the multiple that FP8 needs
            hidden = F.pad(hidden, (0, 16), value=1)
            weight = torch.cat([weight, F.pad(bias[:, None], (0, 15))], dim=1)
        # The padding comes last, so that the weight's gradient has the same strides on ranks that
        # pad and on those that do not. With some strides, torch 2.11's DTensor communicates.
        rows, weight = len(weight), _padded(weight)
        if torch.is_grad_enabled():
            layer = self.matmuls(weight, self.maybe_compile)
            score = partial(self.score, token_loss=self.objective, rows=rows)
            return _LossWithGradients.apply(hidden, weight, labels, layer, score, size)
        score = partial(self.score, token_loss=cross_entropy, rows=rows)
        chunks = zip(hidden.split(size), labels.split(size), strict=True)
        return torch.stack([score(x @ weight.T, y) for x, y in chunks]).sum()

    def _score_each(
        self, hidden: Tensor, weight: Tensor, labels: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Make logits only for the tokens that have a label, which in a benchmark are few."""
        scores = hidden.new_zeros((*labels.shape, 2), dtype=torch.float32)
        places = (labels != IGNORE).any(dim=-1).nonzero()
        rows, weight = len(weight), _padded(weight)
        if bias is not None:
            bias = _padded(bias)
        for start in range(0, len(places), self.chunk_tokens):
            chunk = places[start : start + self.chunk_tokens].unbind(dim=1)
            logits = F.linear(hidden[chunk], weight, bias)[:, :rows]
            scores[chunk] = self.score_choices(logits, labels[chunk])
        return scores


def _maybe_compile(settings: Compile, function: Callable) -> Callable:
    if not settings.covers("loss"):
        return function
    options: Any = _INDUCTOR if settings.backend == "inductor" else None
    return torch.compile(
        function, backend=settings.backend, options=options, fullgraph=True, dynamic=False
    )


class _LossWithGradients(torch.autograd.Function):
    """Makes both gradients in the forward, chunk by chunk. The backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,  # `layer` has it; this tells autograd that it gets a gradient
        labels: Tensor,
        layer: Matmuls,
        score: Callable,
        size: int,
    ) -> Tensor:
        losses, hidden_grads = [], []
        layer.start(hidden.detach())
        for x, y in zip(hidden.detach().split(size), labels.split(size), strict=True):
            with torch.enable_grad():
                loss, logits_grad = layer.loss_and_grad(score, layer.logits(x), y)
            losses.append(loss)
            if layer.trains:
                layer.add_weight_grad(logits_grad, x)
            hidden_grads.append(layer.hidden_grad(logits_grad))
            del logits_grad  # before the next chunk's logits are made
        ctx.hidden_grad = partial(layer.compile(_scaled), hidden.dtype)
        ctx.weight_grad, tensors = layer.finish() if layer.trains else (None, [])
        ctx.save_for_backward(torch.cat(hidden_grads), *tensors)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        hidden_grad, *tensors = ctx.saved_tensors
        hidden_grad = ctx.hidden_grad(scale, hidden_grad)
        weight_grad = ctx.weight_grad(scale, *tensors) if ctx.weight_grad else None
        return hidden_grad, weight_grad, None, None, None, None
