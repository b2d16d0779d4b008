"""Turns a conversation into tokens and their roles, by the tokenizer's chat template."""

import functools
import json
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import numpy as np

from torchtitan_like.config.schema import Data
from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.chat.conversations import Conversation
from torchtitan_like.formats.chat.messages import Message, is_empty
from torchtitan_like.formats.chat.parts import Part
from torchtitan_like.formats.chat.samples import Entry, Losses, samples_of
from torchtitan_like.formats.chat.sandbox import Program
from torchtitan_like.formats.chat.style import Style
from torchtitan_like.formats.chat.tokens import SampleEncoder
from torchtitan_like.formats.chat.turns import Renderer

MAX_MESSAGES, MAX_CHARS = 20_000, 2**24  # of one conversation, as JSON
# Inside the name of a special token, this keeps it from being read as that token. Digits pass
# unchanged through any quoting that a template applies, so they can be removed afterwards.
_ESCAPE = "3816490572"
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt")


class Rendered(NamedTuple):
    samples: list[tuple[np.ndarray, np.ndarray]]  # the ids of each, and a role for each id
    counts: Counter[str]  # what the store's notes report


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, data: Data | None = None) -> None:
        self.tokenizer, self.data = tokenizer, data or Data()
        if not tokenizer.chat_templates:
            raise UserError(
                f"Chat needs a template, and the tokenizer ({tokenizer.kind}) has none. Set "
                "data.chat_template (for a command, --chat-template) to a Jinja file, such as "
                "chatml.jinja, which is shipped."
            )
        today, sources = self.data.template_date(), tokenizer.chat_templates
        self._programs = {name: Program(source, today) for name, source in sources.items()}
        self._kwargs = self.data.template_kwargs()
        for name in self._kwargs:
            if name in _OWN_VARIABLES or not any(p.reads(name) for p in self._programs.values()):
                raise UserError(
                    f"data.chat_template_kwargs sets {name!r}, which is no argument of the chat "
                    "template. Correct the name, or remove it."
                )
        self._style = functools.lru_cache(256)(self._new_style)

    def encode(self, conversation: Conversation) -> Rendered:
        try:
            return self._encode(conversation)
        except (UserError, ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{conversation.where}: {error}") from None

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> list[int]:
        """Return the ids after which the assistant's next turn starts.

        The special tokens in the assistant's earlier turns stay tokens, since the model wrote them.
        """
        text, escape = self._escaped_prompt(messages, tools)
        return SampleEncoder(self.tokenizer, escape).encode(text)[0].tolist()

    def prompt_text(self, messages: list[Message]) -> str:
        """Return the same prompt as text, in which a message's special tokens are not escaped."""
        text, escape = self._escaped_prompt(messages, None)
        return text.replace(escape, "")

    def _escaped_prompt(self, messages: list[Message], tools: list[Any] | None) -> tuple[str, str]:
        conversation = Conversation(messages, tools)
        renderer, escaped, escaper = self._prepare(conversation)
        pairs = zip(messages, escaped, strict=True)
        messages = [own if own["role"] == "assistant" else other for own, other in pairs]
        text = renderer.prompt(renderer.style.adapt(messages))
        return text + renderer.style.opening.missing_header, escaper.escape

    def check_is_shown(self, first_messages: list[Message], tools: list[Any] | None) -> None:
        """Refuse a system prompt or tools that the template would leave out of a prompt."""
        turn = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}]
        renderer, messages, _ = self._prepare(Conversation([*first_messages, *turn], tools))
        entries = [
            Entry(m, at, m["role"] == "assistant", False) for at, m in enumerate(messages, 1)
        ]
        list(
            samples_of(
                renderer,
                entries,
                Losses((), advice="Leave it out, or give another --chat-template."),
            )
        )

    def stop_ids(self) -> set[int]:
        """Return the ids with which the model ends a turn."""
        ending = self._plain_style().ending
        names = (self.end_of_turn(), ending.before_result.strip())
        return {id for name, id in self.tokenizer.whole_tokens.items() if name in names}

    def end_of_turn(self) -> str:
        """Return what closes an assistant's turn: a token's name, in a model made for chat."""
        ending = self._plain_style().ending
        text = (ending.text + ending.before_user).strip()
        names = [name for name in self.tokenizer.whole_tokens if text.endswith(name)]
        return max(names, key=len, default=text)

    def own_tokens(self) -> dict[str, int]:
        """Return the special and added tokens that the template writes, by name."""
        texts = [program.source for program in self._programs.values()]
        with suppress(UserError):  # a template may need arguments that only the records have
            texts.append(self._plain_style().sample_text())
        text = "\n".join(texts)
        return {name: id for name, id in self.tokenizer.whole_tokens.items() if name in text}

    def _encode(self, conversation: Conversation) -> Rendered:
        renderer, messages, escaper = self._prepare(conversation)
        losses = Losses(self.data.chat_accept_loss)
        for name, value in conversation.template_kwargs.items():
            has_text = value and isinstance(value, str | list | dict)
            if name in _OWN_VARIABLES or (has_text and not renderer.style.program.reads(name)):
                losses.report(Part("template_kwargs", None, {name: value}))
        entries, counts = [], Counter[str](specials=escaper.count)
        for at, message in enumerate(renderer.style.adapt(messages)):
            is_answer = message["role"] == "assistant" and at >= conversation.prompt_length
            is_excluded = at in conversation.excluded
            is_blank = is_answer and is_empty(conversation.messages[at])
            is_trained = is_answer and not is_excluded and not is_blank
            entries.append(Entry(message, at + 1, is_trained, is_excluded))
        encoder = SampleEncoder(self.tokenizer, escaper.escape)
        samples = [encoder.encode(s.text, s.spans) for s in samples_of(renderer, entries, losses)]
        counts.update(f"lost_{kind}" for kind in losses.kinds)
        counts.update(split=len(samples) > 1, unanswered=not any(e.is_trained for e in entries))
        return Rendered([sample for sample in samples if len(sample[0])], counts)

    def _prepare(self, conversation: Conversation) -> tuple[Renderer, list[Message], "_Escaper"]:
        """Check the limits, escape the special tokens, and choose the template."""
        kwargs = conversation.template_kwargs
        given: list[Any] = [
            conversation.messages,
            conversation.tools,
            conversation.documents,
            kwargs,
        ]
        text = json.dumps(given, ensure_ascii=False, default=_refuse_value)
        if len(conversation.messages) > MAX_MESSAGES or len(text) > MAX_CHARS:
            raise UserError(
                f"the conversation has {len(conversation.messages):,} messages and {len(text):,} "
                f"characters, but the limits are {MAX_MESSAGES:,} and {MAX_CHARS:,}. Split it, or "
                "remove it."
            )
        text.encode()  # which refuses half of a surrogate pair
        escaper = _Escaper(self.tokenizer, text)
        messages, tools, documents, kwargs = given if self.data.special_tokens else escaper(given)
        style = self._style(bool(tools), json.dumps(kwargs))
        extras = {"tools": style.adapt_tools(tools), "documents": documents}
        return Renderer(style, extras, len(text)), messages, escaper

    def _plain_style(self) -> Style:
        return self._style("default" not in self._programs, "{}")

    def _new_style(self, has_tools: bool, kwargs: str) -> Style:
        """Choose among a tokenizer's named templates as `transformers` does."""
        name = "tool_use" if has_tools and "tool_use" in self._programs else "default"
        if name not in self._programs:
            raise UserError(
                f"the tokenizer has the chat templates {', '.join(self._programs)}, but no "
                "default. Set data.chat_template to one of those names."
            )
        variables = self.tokenizer.named_specials | self._kwargs | json.loads(kwargs)
        return Style(
            self._programs[name], self.tokenizer, variables | {"documents": None}, has_tools
        )


def _refuse_value(value: Any) -> NoReturn:
    raise UserError(
        f"the conversation has {value!r:.60}, which is no JSON value, so its text is unknown. "
        "Arrow turns a string such as a date into one. Save that field as text; a call's "
        "arguments and the tools may be JSON text."
    )


class _Escaper:
    """Breaks up each special token that the strings within a value spell, and counts them."""

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        self.pattern, self.escape, self.count = tokenizer.special_pattern, _ESCAPE, 0
        while self.escape in text:
            self.escape += "1"

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str):
            value, count = self.pattern.subn(lambda n: n[0][0] + self.escape + n[0][1:], value)
            self.count += count
        elif isinstance(value, dict):
            return {self(name): self(item) for name, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list) else value
