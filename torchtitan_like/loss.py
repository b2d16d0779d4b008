"""The output layer and the loss together, a chunk of tokens at a time.

Whole logits are the largest tensor of a step. Here each chunk's logits are made, turned into
gradients for the hidden states and the weight, and dropped. Nothing is computed twice.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.collectives import GatherForAll, Group, SumToAll
from torchtitan_like.config import Config
from torchtitan_like.data import IGNORE
from torchtitan_like.shards import local
from torchtitan_like.world import World


def token_losses(log_z: Tensor, label_logit: Tensor) -> Tensor:
    """The objective for each token, from its logits' log-sum-exp and its label's logit."""
    return log_z - label_logit


def chunk_loss(
    logits: Tensor, labels: Tensor, *, tp: Group, vocab_size: int, loss_parallel: bool
) -> Tensor:
    """Summed loss of logits [tokens, this rank's part of the vocabulary]."""
    width = math.ceil(vocab_size / tp.size)
    split = tp.size > 1 and loss_parallel
    if tp.size > 1 and not loss_parallel:
        logits = F.pad(logits, (0, width - logits.shape[1]))  # the last rank's part may be short
        logits = GatherForAll.apply(logits, 1, tp)[:, :vocab_size]
    logits = logits.float()
    ids = torch.arange(logits.shape[1], device=logits.device) + (tp.rank * width if split else 0)
    log_z = logits.logsumexp(dim=1)
    # A mask, not a gather: its gradient fuses with the softmax's instead of being scattered.
    label_logit = torch.where(ids == labels[:, None], logits, 0).sum(dim=1)
    if split:
        log_z = GatherForAll.apply(log_z[None], 0, tp).logsumexp(dim=0)
        label_logit = SumToAll.apply(label_logit, tp)
    return torch.where(labels != IGNORE, token_losses(log_z, label_logit), 0).sum()


def make_loss(config: Config, world: World) -> Callable[..., Tensor]:
    """(hidden [*tokens, dim], output weight, labels [*tokens]) -> the loss summed over tokens."""
    score: Callable[[Tensor, Tensor], Tensor] = partial(
        chunk_loss,
        tp=Group.of(world.tp),
        vocab_size=config.model.vocab_size,
        loss_parallel=not config.parallelism.disable_loss_parallel,
    )
    if config.compile.covers("loss"):
        score = torch.compile(score, backend=config.compile.backend, fullgraph=True, dynamic=False)
    size = config.training.loss_chunk_tokens

    def loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        hidden, weight, labels = hidden.flatten(0, -2), local(weight), labels.flatten()
        if torch.is_grad_enabled():
            return _ChunkedLoss.apply(hidden, weight, labels, score, size)
        chunks = zip(hidden.split(size), labels.split(size), strict=True)
        return torch.stack([score(x @ weight.T, y) for x, y in chunks]).sum()

    return loss


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, score: Callable, size: int
    ) -> Tensor:
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32)
        losses = []
        chunks = zip(hidden.split(size), labels.split(size), hidden_grad.split(size), strict=True)
        for x, y, x_grad in chunks:
            logits = (x @ weight.T).requires_grad_()
            with torch.enable_grad():
                loss = score(logits, y)
                (logits_grad,) = torch.autograd.grad(loss, logits)
            torch.mm(logits_grad, weight, out=x_grad)
            _add_product(weight_grad, logits_grad.T, x)
            losses.append(loss.detach())
            del logits, logits_grad, loss  # before the next chunk's are made
        ctx.save_for_backward(hidden_grad, weight_grad)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # Not in place: a zero-bubble schedule comes here twice, once for each gradient.
        hidden_grad, weight_grad = ctx.saved_tensors
        scaled = torch.empty_like(weight_grad, dtype=hidden_grad.dtype)
        torch.mul(weight_grad, scale, out=scaled)
        return (hidden_grad.float() * scale).type_as(hidden_grad), scaled, None, None, None


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """total += a @ b, with no rounding to the inputs' precision on the way."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.type_as(total), b.type_as(total))
