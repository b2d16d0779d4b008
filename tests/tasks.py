"""Small made-up tasks for lm-eval, one of each kind, whose data is local."""

import json
import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch.distributed as dist

from tests.scoring import scoring_at_the_end

WORDS = ["red", "fox", "runs", "past", "a", "cold", "barn", "über", "hill"]


def sentence(rng, words):
    return " ".join(rng.choice(WORDS) for _ in range(words))


def items(count=7):
    rng = random.Random(0)
    return [
        {
            # One context is empty, some end in a space, and the later ones are long.
            "context": sentence(rng, 2 * number) + rng.choice(["", " "] if number else [""]),
            "choices": [sentence(rng, rng.randint(1, 3)) for _ in range(3)],
            "gold": rng.randrange(3),
            "text": sentence(rng, 1 + 6 * number),
        }
        for number in range(count)
    ]


def metrics(*names):
    return {"metric_list": [{"metric": name} for name in names]}


CHOICE = {"output_type": "multiple_choice", "doc_to_text": "context", "doc_to_target": "gold"}
CHOICE |= {"doc_to_choice": "choices"} | metrics("acc", "acc_norm")
WRITE = {"output_type": "generate_until", "doc_to_text": "text", "doc_to_target": "context"}
WRITE |= {"generation_kwargs": {"until": ["red", "barn"], "max_gen_toks": 12}} | metrics(
    "exact_match"
)
TASKS = {
    "choice": CHOICE,
    "letter": CHOICE | {"doc_to_choice": ["r", "f", "c"], "num_fewshot": 1},
    "ending": {"output_type": "loglikelihood", "doc_to_text": "{{text}} ba", "doc_to_target": "rn"}
    | metrics("perplexity", "acc"),
    "whole": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    | metrics("bits_per_byte"),
    "write": WRITE,
}


def write_tasks(folder, tasks=TASKS):
    folder.mkdir(parents=True, exist_ok=True)
    data = folder / "items.jsonl"
    data.write_text("".join(json.dumps(item) + "\n" for item in items()))
    source = {"dataset_path": "json", "test_split": "test", "fewshot_split": "test"}
    source["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": f"{folder}/cache"}
    for name, task in tasks.items():  # JSON is YAML
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))
    return str(folder)


@contextmanager
def scoring_with_tasks():
    """Add to `scoring_at_the_end`'s notes the last answers that rank 0 gave to lm-eval."""
    with scoring_at_the_end() as notes, ExitStack() as stack:
        if dist.get_rank() == 0:
            notes["answers"] = stack.enter_context(_noting_answers())
        yield notes


@contextmanager
def _noting_answers():
    from torchtitan_like.runtime.tasks.harness import Harness

    score, noted = Harness.score, []

    def noting(harness, likelihoods, texts):
        pairs = zip(harness.likelihood_requests, likelihoods, strict=True)
        noted[:] = [(*request, *answer) for request, answer in pairs]
        return score(harness, likelihoods, texts)

    with patch.object(Harness, "score", noting):
        yield noted
