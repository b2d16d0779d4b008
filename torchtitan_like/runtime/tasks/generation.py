"""Generates the tasks' texts in batches, on one rank that has the whole model.

Nothing is padded, so any mixer that can sample can do it here. A batch has prompts of similar
length. The first forward reads as many tokens of each as the shortest has, and each later one reads
one more: the prompt's next token while there is one, and after that the token that was chosen.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.log import SlowWork, heartbeat
from torchtitan_like.model import Llama
from torchtitan_like.model.context import Cache


@dataclass(frozen=True)
class Decoding:
    until: tuple[str, ...]  # the text ends before any of these
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is all
    top_p: float = 1.0


class Prompt(NamedTuple):
    ids: list[int]
    decoding: Decoding
    stop_ids: frozenset[int]


class _Text:
    """A prompt with what has been generated for it."""

    def __init__(self, prompt: Prompt, tokenizer: Tokenizer, seed: int) -> None:
        self.prompt, self.tokenizer = prompt, tokenizer
        self.ids, self.is_done = list(prompt.ids), prompt.decoding.max_tokens < 1
        self.generator = torch.Generator().manual_seed(seed)

    def add(self, id: int) -> None:
        decoding = self.prompt.decoding
        if id in self.prompt.stop_ids:
            self.is_done = True
            return
        self.ids.append(id)
        new = self.ids[len(self.prompt.ids) :]
        # A token has at least one byte, so a stop text that has just ended lies in the tail.
        tail = 1 + max((len(text.encode()) for text in decoding.until), default=0)
        ending = self.tokenizer.decode(new[-tail:])
        self.is_done = len(new) == decoding.max_tokens or any(x in ending for x in decoding.until)

    def answer(self) -> str:
        text = self.tokenizer.decode(self.ids[len(self.prompt.ids) :])
        for stop in self.prompt.decoding.until:
            text = text.partition(stop)[0]
        return text


@torch.no_grad()
def generate(
    model: Llama,
    device: torch.device,
    tokenizer: Tokenizer,
    prompts: list[Prompt],
    batch_tokens: int,
) -> list[str]:
    """Continue each prompt. Each has its own seed, so a text does not depend on its batch."""
    texts = [_Text(prompt, tokenizer, seed) for seed, prompt in enumerate(prompts)]
    progress, done = SlowWork("Generating", len(texts)), 0
    # Only the last token needs logits. The whole prompts' would be the largest tensor by far.
    hook = model.loss.register_forward_pre_hook(lambda _, args: (args[0][:, -1:], *args[1:]))
    with hook, torch.compiler.set_stance("force_eager"):  # each forward has another shape
        for batch in _batches(texts, batch_tokens):
            _finish(model, device, batch, tokenizer.vocab_size)
            progress.show(done := done + len(batch))
    return [text.answer() for text in texts]


def _batches(texts: list[_Text], batch_tokens: int) -> Iterator[list[_Text]]:
    """Group the texts by length, so that the cache of a batch holds at most `batch_tokens`."""
    batch: list[_Text] = []
    longest = 0
    for text in sorted(texts, key=lambda text: len(text.ids)):
        length = len(text.ids) + text.prompt.decoding.max_tokens
        if batch and (len(batch) + 1) * max(longest, length) > batch_tokens:
            yield batch
            batch, longest = [], 0
        batch.append(text)
        longest = max(longest, length)
    if batch:
        yield batch


def _finish(model: Llama, device: torch.device, texts: list[_Text], vocab_size: int) -> None:
    """Add to the texts until all are done. `vocab_size` leaves out the ids that have no text."""
    cache: Cache = {}
    texts = [text for text in texts if not text.is_done]
    start, stop = 0, min((len(text.ids) for text in texts), default=0)
    while texts:
        tokens = torch.tensor([text.ids[start:stop] for text in texts], device=device)
        positions = torch.arange(start, stop, device=device).expand_as(tokens)
        logits = model(tokens, positions, cache=cache)[:, -1, :vocab_size]
        if logits.isnan().any():
            raise UserError("The model's logits are not finite. Use an earlier checkpoint.")
        for text, own, likeliest in zip(texts, logits, logits.argmax(dim=1).tolist(), strict=True):
            if len(text.ids) == stop:  # all of its prompt has been read
                decoding = text.prompt.decoding
                text.add(draw(own, decoding, text.generator) if decoding.temperature else likeliest)
        if any(text.is_done for text in texts):
            kept = [row for row, text in enumerate(texts) if not text.is_done]
            rows = torch.tensor(kept, dtype=torch.int64, device=device)
            texts = [texts[row] for row in kept]
            for key, tensors in cache.items():
                cache[key] = tuple(tensor[rows] for tensor in tensors)
        start, stop = stop, stop + 1
        heartbeat.tick()


def draw(logits: Tensor, decoding: Decoding, generator: torch.Generator) -> int:
    """Draw among the `top_k` likeliest ids, and of those the fewest that reach `top_p`."""
    logits, ids = logits.float().topk(min(max(decoding.top_k, 0) or len(logits), len(logits)))
    chances = (logits / decoding.temperature).softmax(dim=0)
    is_kept = chances.cumsum(dim=0) - chances < decoding.top_p
    return int(ids[int(torch.multinomial((chances * is_kept).cpu(), 1, generator=generator))])
