"""Scores a model on lm-eval's tasks, in process and under any layout.

lm-eval runs only on rank 0. It makes the tasks' requests once, before any model is built, and turns
the model's answers into metrics each time. The other ranks get the requests as ids, and never
import it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torchtitan_like.cluster.world import World
from torchtitan_like.config import Config
from torchtitan_like.config.schema import Validation
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.log import log
from torchtitan_like.model import Llama
from torchtitan_like.model.probe import check_mixing
from torchtitan_like.runtime.step import Step
from torchtitan_like.runtime.tasks.encoder import Encoder
from torchtitan_like.runtime.tasks.generation import Prompt, generate
from torchtitan_like.runtime.tasks.likelihood import Document, log_likelihoods

if TYPE_CHECKING:
    from torchtitan_like.runtime.tasks.harness import Harness

Scores = dict[str, dict[str, float]]  # by task, and then by metric


@dataclass(frozen=True)
class Tasks:
    documents: list[Document]  # for the requests that ask for a log-likelihood
    generates: bool  # whether some requests ask for text
    batch_tokens: int  # on each data-parallel rank
    encoder: Encoder
    # Only rank 0 has these.
    harness: "Harness | None"
    prompts: list[Prompt]

    def score(self, step: Step, whole_model: Llama | None = None) -> Scores:
        """Return the scores on every rank.

        For generating tasks, rank 0 must give a `whole_model` unless it `can_generate_in_place`.
        """
        world, scores = step.world, {}
        likelihoods = log_likelihoods(step, self.documents, self.batch_tokens)
        with world.sync_errors():
            if self.harness:
                texts = self._generate(step, whole_model) if self.generates else []
                scores = self.harness.score(likelihoods, texts)
        return world.gather(scores)[0]

    def _generate(self, step: Step, whole_model: Llama | None) -> list[str]:
        (model,) = [whole_model] if whole_model else step.parts.values()
        with step.evaluating():
            return generate(
                model, step.world.device, self.encoder.tokenizer, self.prompts, self.batch_tokens
            )


def open_tasks(
    config: Config,
    world: World,
    tokenizer: Tokenizer | None,
    starts_texts: bool | None,
    context: int,
    stop_ids: Collection[int] = (),
) -> Tasks:
    """Load validation.tasks, for a model that reads `context` tokens. All ranks call this."""
    if tokenizer is None:
        raise UserError(
            "Tasks are text, but the model's tokenizer is unknown, as after training on token "
            "files. Set model.tokenizer_path to the one that wrote them."
        )
    encoder = Encoder(tokenizer, config, starts_texts, context, stop_ids)
    harness, documents, prompts = None, [], []
    with world.sync_errors():
        if world.is_first:
            harness = open_harness(
                config.validation, encoder.chat_prompt if encoder.template else None
            )
            documents = encoder.documents(harness.likelihood_requests)
            prompts = encoder.prompts(harness.text_requests)
            _report(harness, encoder)
    shared: list[Any] = [documents, bool(prompts)]
    if world.size > 1:
        dist.broadcast_object_list(shared)
    documents, generates = shared
    with world.sync_errors():
        if documents:
            fold, is_split = config.parallelism.fold_batch_sequence, world.cp.size() > 1
            check_mixing(
                config.model, world.device, fold=fold, documents=True, context_parallel=is_split
            )
        if generates:
            check_mixing(config.model, world.device, sampling=True)
    batch_tokens = config.validation_local_batch_size * config.validation_seq_len
    return Tasks(documents, generates, batch_tokens, encoder, harness, prompts)


def open_for_training(
    config: Config, world: World, tokenizer: Tokenizer | None, starts_texts: bool | None
) -> Tasks:
    """Load the tasks, and refuse now whatever would fail at the run's first validation."""
    tasks = open_tasks(config, world, tokenizer, starts_texts, config.validation_seq_len)
    if tasks.generates and not can_generate_in_place(config, world):
        raise UserError(
            "validation.tasks has a task that generates text, which during training needs one "
            'rank and model.block = "native". Drop it, and give it to evaluate.py afterwards.'
        )
    with world.sync_errors():
        if tasks.harness:
            tasks.harness.check_metrics()
    return tasks


def can_generate_in_place(config: Config, world: World) -> bool:
    """Tell whether the model that `compose` makes is whole, and has a cache for sampling."""
    return world.size == 1 and config.model.block == "native"


def open_harness(settings: Validation, chat_prompt: Callable[..., str] | None = None) -> "Harness":
    try:
        from torchtitan_like.runtime.tasks.harness import Harness
    except ImportError as error:
        raise UserError(
            f"Tasks need lm-eval ({error}). Install it: pip install 'lm-eval>=0.4.13,<0.5'."
        ) from None
    return Harness(settings, chat_prompt)


def _report(harness: "Harness", encoder: Encoder) -> None:
    requests = len(harness.likelihood_requests) + len(harness.text_requests)
    log.info(f"{len(harness.tasks)} task(s) make {requests:,} requests.")
    if encoder.cut_requests:
        log.warning(
            f"{encoder.cut_requests:,} requests exceed the context of {encoder.context:,} tokens, "
            "and lose their first tokens, as in lm-eval. If the model can read more, raise "
            "validation.seq_len."
        )
