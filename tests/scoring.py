"""What the tests of `token_logprobs` share: packed documents, and their scores one by one."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.support import flags
from torchtitan_like.config import load_config
from torchtitan_like.data.batch import IGNORE, PADDING, Batch
from torchtitan_like.data.tokenizer import Bytes
from torchtitan_like.model import Llama
from torchtitan_like.model.narrow import narrow_shape, random_model
from torchtitan_like.model.sampling import Continuation
from torchtitan_like.runtime.step import Step
from torchtitan_like.runtime.tasks.generation import Decoding, Prompt, generate

# The lengths of each sample's documents. One sample has no label, and most end in padding.
LENGTHS = [(32,), (1, 1, 7, 20), (5,), (16, 16), (9, 14, 3), (31,), (2, 27), (3, 3, 3, 23)]


def packed_documents(vocab_size):
    """Each token has up to three labels, of which the first two are often the likeliest."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(vocab_size, (len(LENGTHS), 32), generator=generator)
    labels = torch.randint(vocab_size, (*tokens.shape, 3), generator=generator)
    labels[..., 0], labels[..., 1] = (tokens + 1) % vocab_size, tokens
    labels[torch.rand(labels.shape, generator=generator) < 0.5] = IGNORE
    labels[0, :2], labels[2] = torch.tensor([0, vocab_size - 1, vocab_size // 2]), IGNORE
    positions = torch.full_like(tokens, PADDING)
    for row, lengths in zip(positions, LENGTHS, strict=True):
        row[: sum(lengths)] = torch.cat([torch.arange(length) for length in lengths])
    labels[positions == PADDING] = IGNORE
    return Batch(tokens, labels, positions)


@contextmanager
def scoring_at_the_end():
    """Once the run has trained, note this rank's slice of the samples and their scores."""
    notes = {}

    def score(step):
        whole, world = packed_documents(step.shape.vocab_size), step.world
        rows = torch.arange(len(LENGTHS)).chunk(world.dp_size)[world.dp_rank]
        batches = [Batch(*(x[two] for x in vars(whole).values())) for two in rows.split(2)]
        notes.update(rows=rows, scores=step.token_logprobs(batches))

    with patch.object(Step, "close", score):
        yield notes


def plain_model(settings, weights):
    own = {name: value for name, value in settings.items() if name.startswith("model.")}
    own.pop("model.block", None)
    model = Llama(load_config(flags(own), world_size=1, resume=False).model).eval()
    model.load_state_dict(weights)
    return model.requires_grad_(False)


def log_table(model, tokens):
    """Return the log-probability of every id after each of one document's tokens."""
    return model(tokens[None], torch.arange(len(tokens))[None])[0].log_softmax(dim=1)


def scores_one_by_one(model, rows):
    """Run the plain model in fp32 on each document alone, and read its whole logits."""
    batch, logprobs, are_likeliest = packed_documents(model.shape.vocab_size), [], []
    for row in rows:
        lengths = LENGTHS[row]
        documents = (x[row, : sum(lengths)].split(lengths) for x in (batch.tokens, batch.labels))
        for tokens, labels in zip(*documents, strict=True):
            table = log_table(model, tokens)
            logprobs.append(table.gather(1, labels.clamp(min=0))[labels != IGNORE])
            are_likeliest.append((table.argmax(dim=1, keepdim=True) == labels)[labels != IGNORE])
    return torch.cat(logprobs), torch.cat(are_likeliest)


def assert_batches_generate_as_each_alone(name, device):
    """Compare with sampling's own path, on prompts of which some stop early."""
    words = [f"--model.name={name}", "--model.flavor=debugmodel"]
    shape = load_config(words, world_size=1, resume=False).model
    model, tokenizer = random_model(narrow_shape(shape), device).eval(), Bytes()
    vocab_size, generator = min(model.shape.vocab_size, 128), torch.Generator().manual_seed(0)
    tokenizer.vocab_size = vocab_size  # ASCII, so that each id is a character
    prompts, expected = [], []
    for length, count in [(9, 2), (3, 7), (5, 1), (3, 4), (20, 5)]:
        ids = torch.randint(vocab_size, (length,), generator=generator).tolist()
        text, new, chosen = Continuation(model), ids, []
        for _ in range(count):
            chosen += (new := [int(text.extend(new)[:vocab_size].argmax())])
        prompts.append(Prompt(ids, Decoding((), count), frozenset()))
        expected.append(tokenizer.decode(chosen))
    assert generate(model, device, tokenizer, prompts, batch_tokens=48) == expected
    assert len(set("".join(expected))) > 3
