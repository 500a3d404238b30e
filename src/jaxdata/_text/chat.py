"""A chat template, which turns messages in their normal form into text."""

import contextlib
import datetime
import functools
import re
from typing import Any, TypeAlias

from jaxdata._text.chats.dialect import (
    ANSWERING,
    CALLING,
    RESULT,
    RULES,
    SYSTEM,
    TOOL_RESULT,
    TOOLS,
    USER,
    Dialect,
    find_dialect,
)
from jaxdata._text.chats.messages import Message
from jaxdata._text.tokenizers import name_of
from jaxdata.errors import DataError, require

Span: TypeAlias = tuple[int, int]

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime.datetime(2025, 1, 1)
_OPTIONAL_ROLES = {
    "tool": ("tool_calls and their results", [USER, CALLING, TOOL_RESULT], RESULT),
    "system": ("a system prompt", [SYSTEM, USER], RULES),
}


class ChatTemplate:
    """Renders chats with one Jinja template. Callers add the record's place to its errors."""

    def __init__(self, source: str, variables: dict[str, Any], with_tools: bool = False) -> None:
        # A template that prints today's date would give other tokens tomorrow.
        self.source = _TODAY.sub(lambda call: repr(_FIXED_DAY.strftime(call[2])), source)
        self.variables = variables
        self._with_tools = with_tools
        require("jinja2", "hf", "A chat template")
        self._utilities = require("transformers.utils.chat_template_utils", "hf", "A chat template")

    @classmethod
    def of(cls, tokenizer: Any, given: str | None, with_tools: bool) -> "ChatTemplate":
        """Uses the `given` template, or the tokenizer's, which may have another for tools."""
        stored = given or getattr(tokenizer, "chat_template", None)
        named = stored if isinstance(stored, dict) else {"default": stored}
        if not (default := named.get("default")):
            raise DataError(
                f"this is a chat, and the tokenizer {name_of(tokenizer) or 'given'} has no default "
                "chat template. Use the model's instruction-tuned tokenizer, or give a "
                "chat_template."
            )
        source = (with_tools and named.get("tool_use")) or default
        return cls(source, dict(getattr(tokenizer, "special_tokens_map", {})), with_tools)

    def text(self, messages: list[Message], tools: Any = None) -> str:
        return self.render(messages, tools)[0]

    def render(
        self, messages: list[Message], tools: Any, *, marks: bool = False
    ) -> tuple[str, list[Span]]:
        """The text, and with `marks` the spans between the template's generation markers."""
        arguments = self._dialect.of(messages, tools)
        try:
            return self._run(*arguments, marks=marks)
        except DataError as error:
            for role, (what, sample, said) in _OPTIONAL_ROLES.items():
                if any(each["role"] == role for each in messages) and self._lacks(sample, said):
                    raise DataError(f"this template cannot express {what}: {error}") from error
            raise

    def sample(self, messages: list[Message], prompt: bool = False) -> str:
        """Renders a made-up chat, to probe the template. Gives "" if the template fails on it."""
        return self._trial(self._dialect, messages, None, prompt)

    def _lacks(self, sample: list[Message], said: str) -> bool:
        """Whether the template works at all, and yet does not print `said` from this sample."""
        return bool(self.sample([USER, ANSWERING])) and said not in self.sample(sample)

    @functools.cached_property
    def _dialect(self) -> Dialect:
        return find_dialect(self._trial, self.source)

    def _trial(
        self, dialect: Dialect, messages: list[Message], tools: Any, prompt: bool = False
    ) -> str:
        # Some templates insist on a system message, or on tools.
        choices = [tools] if tools else [TOOLS, None] if self._with_tools else [None, TOOLS]
        for chat in (messages, [SYSTEM, *messages]):
            for own in choices:
                with contextlib.suppress(DataError):
                    return self._run(*dialect.of(chat, own), prompt=prompt)[0]
        return ""

    def _run(
        self, messages: list[Message], tools: Any, *, prompt: bool = False, marks: bool = False
    ) -> tuple[str, list[Span]]:
        try:
            texts, spans = self._utilities.render_jinja_template(
                [messages],
                tools=tools,
                chat_template=self.source,
                return_assistant_tokens_mask=marks,
                add_generation_prompt=prompt,
                **self.variables,
            )
        except Exception as error:  # A template is a program, sandboxed, that can fail in any way.
            raise DataError(
                f"the chat template fails ({type(error).__name__}: {error}). Fix the messages, "
                "or give another chat_template."
            ) from error
        return texts[0], spans[0] if marks else []
