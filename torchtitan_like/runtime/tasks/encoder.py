"""Turns the requests' text into ids, by the rules of lm-eval's own backends."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from torchtitan_like.config import Config
from torchtitan_like.data import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.chat.template import ChatTemplate
from torchtitan_like.formats.tokenizers import with_template_file
from torchtitan_like.log import heartbeat
from torchtitan_like.runtime.tasks.generation import Decoding, Prompt
from torchtitan_like.runtime.tasks.likelihood import Document

_TEXTS_AT_ONCE = 4096
# Every token of a batch has room for as many labels as the batch's fullest document has answers.
_ANSWERS_IN_A_DOCUMENT = 16


class LikelihoodRequest(NamedTuple):
    task: str
    context: str | None  # None asks for the likelihood of a whole text, of any length
    continuation: str


class TextRequest(NamedTuple):
    task: str
    context: str
    decoding: Decoding


class Encoder:
    """`starts_texts` says whether training put a start token before a text. None is unknown."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: Config,
        starts_texts: bool | None,
        context: int,
        stop_ids: Collection[int],
    ) -> None:
        self.tokenizer, self.context, self.stop_ids = tokenizer, context, set(stop_ids)
        self.cut_requests = 0
        self.start = tokenizer.start_ids(starts_texts)
        self.reads_specials = bool(config.data.special_tokens)
        # A text with no context follows the first of these that the tokenizer has.
        candidates = [tokenizer.bos_id, tokenizer.eos_id]
        candidates = candidates[::-1] if starts_texts is False else candidates
        self.empty_context = [id for id in candidates if id is not None][:1]
        self.template: ChatTemplate | None = None
        self._checked_systems: set[str] = set()
        if config.validation.task_chat:
            with_template = with_template_file(tokenizer, config.data.chat_template)
            self.template = ChatTemplate(with_template, config.data)
            self.start, self.reads_specials = [], True  # a template writes its own start token
            self.stop_ids |= self.template.stop_ids()

    def chat_prompt(
        self, messages: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Apply the chat template for lm-eval, which may have begun the assistant's answer."""
        assert self.template is not None
        first = messages[0]
        if first["role"] == "system" and first["content"] not in self._checked_systems:
            self.template.check_is_shown([first], None)
            self._checked_systems.add(first["content"])
        if add_generation_prompt:
            return self.template.prompt_text(messages)
        return self.template.prompt_text(messages[:-1]) + messages[-1]["content"]

    def documents(self, requests: list[LikelihoodRequest]) -> list[Document]:
        """Make one document for several requests that give the model the same input.

        Answers of one token, such as a choice's letter, then share a forward pass.
        """
        contexts = [(each.context or "").rstrip() for each in requests]
        wholes = [(each.context or "") + each.continuation for each in requests]
        ids = self._encode([*contexts, *wholes])
        documents: list[Document] = []
        latest: dict[bytes, Document] = {}  # by its inputs
        for number, request in enumerate(requests):
            context, whole = ids[contexts[number]], ids[wholes[number]]
            if request.context is None:
                windows = list(self._windows(self._with_context(whole, [], request.task)))
            else:
                windows = [self._window(request, context, whole[len(context) :])]
            for window, count in windows:
                inputs = np.array(window[:-1], np.int32)
                document = latest.get(inputs.tobytes())
                if document is None or len(document.answers) == _ANSWERS_IN_A_DOCUMENT:
                    document = latest[inputs.tobytes()] = Document(inputs, [])
                    documents.append(document)
                document.answers.append((number, np.array(window[len(window) - count :], np.int32)))
        return documents

    def prompts(self, requests: list[TextRequest]) -> list[Prompt]:
        ids, prompts = self._encode([each.context for each in requests]), []
        for task, context, decoding in requests:
            if (room := self.context - decoding.max_tokens) < 1:
                raise UserError(
                    f"The task {task} generates up to {decoding.max_tokens:,} tokens, which fills "
                    f"the context of {self.context:,}. Raise validation.seq_len, or lower the "
                    "task's max_gen_toks."
                )
            prompt = self._with_context([], ids[context], task)
            self.cut_requests += len(prompt) > room
            specials = self.tokenizer.specials
            stop_ids = {specials[text] for text in decoding.until if text in specials}
            stop_ids |= self.stop_ids | {self.tokenizer.eos_id} - {None}  # type: ignore[arg-type]
            if self.template and (end := self.template.end_of_turn()):
                decoding = replace(decoding, until=(*decoding.until, end))
            prompts.append(Prompt(prompt[-room:], decoding, frozenset(stop_ids)))
        return prompts

    def _encode(self, texts: list[str]) -> dict[str, list[int]]:
        """Encode each different text once."""
        texts = list(dict.fromkeys(texts))
        ids: list[list[int]] = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[start : start + _TEXTS_AT_ONCE]
            some = [text.encode(errors="replace").decode() for text in some]
            if self.reads_specials:
                ids += map(self.tokenizer.encode_with_specials, some)
            else:
                ids += (np.asarray(each).tolist() for each in self.tokenizer.encode_batch(some))
            heartbeat.tick()
        return dict(zip(texts, ids, strict=True))

    def _with_context(self, continuation: list[int], context: list[int], task: str) -> list[int]:
        if before := self.start + context or self.empty_context:
            return before + continuation
        raise UserError(
            f"The task {task} has a text with no context, but the tokenizer has no start or end "
            "token to put before it. Drop the task."
        )

    def _window(
        self, request: LikelihoodRequest, context: list[int], continuation: list[int]
    ) -> tuple[list[int], int]:
        """Return the ids that fit the context, and how many of the last ones are scored."""
        if not 0 < len(continuation) <= self.context:
            fix = "Raise validation.seq_len." if continuation else "Correct the task's file."
            raise UserError(
                f"In the task {request.task}, the answer {request.continuation[:40]!r} has "
                f"{len(continuation):,} tokens, but must have from 1 to {self.context:,}. {fix}"
            )
        ids = self._with_context(continuation, context, request.task)
        self.cut_requests += len(ids) > self.context + 1
        return ids[-self.context - 1 :], len(continuation)

    def _windows(self, ids: list[int]) -> Iterator[tuple[list[int], int]]:
        """Cut a text so that each id after the first is scored once. The last window is full."""
        for start in range(1, max(len(ids), 2), self.context):
            stop = min(start + self.context, len(ids))
            yield ids[max(stop - self.context - 1, 0) : stop], stop - start
