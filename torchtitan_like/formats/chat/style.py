"""How a template writes a turn, and in which form it wants reasoning, calls and tools.

Nothing here knows any one template. Each fact is read off the rendering of a small, valid trial
conversation, when it is first needed. A record is then given to the template in a form that it
can show: a call's arguments as an object or as JSON text, and reasoning as a field or a <think>
block, for example.
"""

import json
import re
from functools import cached_property
from typing import Any, Literal, NamedTuple

from torchtitan_like.data.tokenizer import Tokenizer
from torchtitan_like.errors import UserError
from torchtitan_like.formats.chat.messages import (
    END_THINK,
    THINK,
    Message,
    inline_block,
    split_inline,
    with_call_ids,
    with_reasoning,
)
from torchtitan_like.formats.chat.sandbox import Program, Rejected

# Words that no template has, by which the parts of a trial conversation are found again.
_QUESTION, _ANSWER, _FOLLOWING, _THOUGHT, _NAME, _VALUE = (f"trial{n}word" for n in range(6))
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "Where"}},
}
_TOOL = {"name": _NAME, "description": "Looks.", "parameters": _PARAMETERS}
_ID_AS_OPENAI_WRITES_IT = "call_" + "x" * 24


class Opening(NamedTuple):
    """How the prompt for a turn differs from the text before a finished turn's content."""

    text: str  # all that opens an assistant's turn
    prefill: str  # the end of the prompt, such as an open <think>, that a finished turn lacks
    # A template that ignores add_generation_prompt may leave out the role's name, and may end
    # every conversation with some text, which is no part of a prompt.
    missing_header: str
    extra_ending: str


class Ending(NamedTuple):
    """What follows the content of an assistant's turn."""

    text: str  # which the model writes too, up to and including the end-of-turn token
    trailer: str  # the rest, such as a newline
    in_history: str  # the end-of-turn token of a turn that another follows
    # Without an end-of-turn token, the model ends its turn with the token that opens the next.
    before_user: str
    before_result: str


class CallForm(NamedTuple):
    arguments: Literal["object", "text"]
    empty_content: Literal[""] | None
    ids: Literal["as given", "required", "short"]


class Style:
    def __init__(
        self, program: Program, tokenizer: Tokenizer, variables: dict[str, Any], has_tools: bool
    ) -> None:
        self.program, self.tokenizer, self.variables = program, tokenizer, variables
        self.trial_tools = [{"type": "function", "function": _TOOL}] if has_tools else None
        self._chars = len(str(variables))

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Put the messages in the form that the template shows."""
        if (
            any("tool_calls" in message for message in messages)
            and self._call_form.ids != "as given"
        ):
            messages = with_call_ids(messages, renumber=self._needs_new_ids(messages))
        return [self._adapt_message(message) for message in messages]

    def adapt_tools(self, tools: list[Any] | None) -> list[Any] | None:
        if tools is None or not any(map(_is_bare, tools)) or self._shows_bare_tools:
            return tools
        return [{"type": "function", "function": t} if _is_bare(t) else t for t in tools]

    def _adapt_message(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._shows_developer:
            return message | {"role": "system"}
        if message["role"] != "assistant":
            return message
        opening, inline, _, answer = split_inline(message["content"])
        if "reasoning_content" in message:
            if self.reasoning_form == "inline" and not inline.strip():
                content = inline_block(message["reasoning_content"]) + answer
                message = with_reasoning(message, "") | {"content": content}
        elif opening and self.reasoning_form == "field":
            message = with_reasoning(message, inline.strip()) | {"content": answer}
        elif opening and self.reasoning_form == "cut" and not inline.strip():
            message = message | {"content": answer}
        return _with_call_form(message, self._call_form) if "tool_calls" in message else message

    @cached_property
    def opening(self) -> Opening:
        prompt = self._render([_USER], prompt=True)
        bare = self._try([_USER])
        before = self._plain_turn[0]
        # Only the ends are compared, as a template may move a system prompt from turn to turn.
        tail, before = (text.rpartition(_QUESTION)[2] for text in (prompt, before))
        shared = self.shared_words(tail, before)
        start = self.shared_words(tail, bare.rpartition(_QUESTION)[2])
        if prompt != bare:
            return Opening(tail[start:shared], tail[shared:], "", "")
        header = before[shared:].partition(THINK)[0]
        return Opening(header, "", header if header.strip() else "", tail[shared:])

    @cached_property
    def ending(self) -> Ending:
        after = self._plain_turn[1]
        between = self._between("user")
        shared = self.shared_words(after, between) if between else len(after)
        if not (token := self._first_token(after)):
            following = (self._first_token(text) for text in (between, self._between("tool")))
            stops = [found.string[shared : found.end()] if found else "" for found in following]
            if after[:shared].strip():  # the turn ends with ordinary text
                stops = ["", ""]
            return Ending(after[:shared], after[shared:], after[:shared] + stops[0], *stops)
        end, eos = token.end(), self.tokenizer.named_specials.get("eos_token")
        if eos and after[:shared].startswith(eos, end):  # one token closes the answer, one the turn
            end += len(eos)
        in_history = self._first_token(between) if end > shared else None
        last = in_history[0] if in_history else after[token.start() : end]
        return Ending(after[:end], after[end:], last, "", "")

    @cached_property
    def reasoning_form(self) -> Literal["field", "either", "inline", "cut", "none"]:
        """Tell in which form the template shows reasoning.

        "cut" is a template that knows <think> blocks, but removes them even from the last turn.
        """
        field = self._try([_USER, with_reasoning(_ASSISTANT, _THOUGHT)])
        inline = self._try([_USER, _ASSISTANT | {"content": inline_block(_THOUGHT) + _ANSWER}])
        if _THOUGHT in field:
            return "either" if inline == field else "field"
        if END_THINK not in self.program.source and END_THINK not in self.tokenizer.whole_tokens:
            return "none"
        return "inline" if _THOUGHT in inline else "cut"

    def trial_calls(self, count: int, content: str, is_later: bool) -> list[Message]:
        """Make a conversation that ends in `count` calls. If `is_later`, another call precedes."""
        call = {"type": "function", "function": {"name": _NAME, "arguments": {"place": _VALUE}}}
        turn: Message = {"role": "assistant", "content": content}
        result: Message = {"role": "tool", "content": _FOLLOWING, "name": _NAME}
        earlier = [turn | {"tool_calls": [call]}, result] if is_later else []
        return self.adapt(with_call_ids([_USER, *earlier, turn | {"tool_calls": [call] * count}]))

    def sample_text(self) -> str:
        return self._render([_USER, _ASSISTANT]) + self._between("user")

    def shared_words(self, first: str, second: str) -> int:
        """Count the characters that two texts start alike with, cutting no word, tag or token."""
        size = 0
        for one, other in zip(
            self._word.finditer(first), self._word.finditer(second), strict=False
        ):
            if one[0] != other[0]:
                break
            size = one.end()
        return size

    @cached_property
    def _word(self) -> re.Pattern[str]:
        return re.compile(rf"{self.tokenizer.special_pattern.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)

    def _first_token(self, text: str) -> re.Match[str] | None:
        """Find the first special token, or else the first token that was added to the tokenizer."""
        added = (re.escape(name) for name in self.tokenizer.added if name.strip() and name in text)
        return self.tokenizer.special_pattern.search(text) or re.search(
            "|".join(added) or "(?!)", text
        )

    @cached_property
    def _plain_turn(self) -> list[str]:
        """Return the text before the content of an answer, and the text after it."""
        halves = self._render([_USER, _ASSISTANT]).split(_ANSWER)
        if len(halves) != 2:
            raise UserError(
                "the chat template does not show an assistant's turn exactly once. Set "
                "data.chat_template to one that does."
            )
        return halves

    def _between(self, role: str) -> str:
        """Return the text between an answer's content and that of a following message."""
        text = self._try([_USER, _ASSISTANT, {"role": role, "content": _FOLLOWING}], prompt=True)
        between, found, _ = text.partition(_ANSWER)[2].partition(_FOLLOWING)
        return between if found else ""

    @cached_property
    def _shows_developer(self) -> bool:
        return _THOUGHT in self._try([{"role": "developer", "content": _THOUGHT}, _USER], True)

    @cached_property
    def _shows_bare_tools(self) -> bool:
        return _NAME in self._try([_USER], prompt=True, tools=[_TOOL])

    @cached_property
    def _call_form(self) -> CallForm:
        """Find the first form in which a call shows. The check of parts reports if none does."""
        forms = [
            CallForm("object", "", "as given"),
            CallForm("object", None, "as given"),
            CallForm("text", "", "as given"),
            CallForm("text", None, "as given"),
        ]
        shown = {form: self._trial_call(form, "call00001") for form in forms}
        usable = [form for form in forms if _VALUE in shown[form]]
        # A template that prints the arguments as they are expects JSON text, and not a dict.
        as_python = str({"place": _VALUE})
        form = next((f for f in usable if as_python not in shown[f]), (usable or forms)[0])
        if usable and _VALUE not in self._trial_call(form, _ID_AS_OPENAI_WRITES_IT):
            return form._replace(ids="short")
        if usable and _VALUE not in self._trial_call(form, None):
            return form._replace(ids="required")
        return form

    def _trial_call(self, form: CallForm, id: str | None) -> str:
        call = {"type": "function", "function": {"name": _NAME, "arguments": {"place": _VALUE}}}
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [call | {"id": id} if id else call],
        }
        result = {"role": "tool", "content": _FOLLOWING} | ({"tool_call_id": id} if id else {})
        return self._try([_USER, _with_call_form(turn, form), result], prompt=True)

    def _needs_new_ids(self, messages: list[Message]) -> bool:
        """Tell whether the template rejects the ids of these calls, going by one of each length."""
        if self._call_form.ids != "short":
            return False
        ids = (call.get("id") for message in messages for call in message.get("tool_calls", ()))
        by_length = {len(str(id)): id for id in ids if id}
        return any(_VALUE not in self._trial_call(self._call_form, id) for id in by_length.values())

    def _render(self, messages: list[Any], prompt: bool = False, tools: Any = None) -> str:
        given = {
            "messages": messages,
            "tools": tools or self.trial_tools,
            "add_generation_prompt": prompt,
        }
        return self.program.render(self.variables | given, self._chars).text

    def _try(self, messages: list[Any], prompt: bool = False, tools: Any = None) -> str:
        try:
            return self._render(messages, prompt, tools)
        except Rejected:
            return ""


def _is_bare(tool: Any) -> bool:
    """Tell a tool that lacks the wrapping of {"type": "function", "function": ...}."""
    return isinstance(tool, dict) and "name" in tool and "function" not in tool


def _with_call_form(message: Message, form: CallForm) -> Message:
    calls = message["tool_calls"]
    if form.arguments == "text":
        calls = [call | {"function": _with_text_arguments(call["function"])} for call in calls]
    return message | {"content": message["content"] or form.empty_content, "tool_calls": calls}


def _with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
