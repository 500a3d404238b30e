"""Renders a conversation, and finds the characters that the assistant wrote."""

import functools
import re

from jaxdata._text.chat import ChatTemplate, Span
from jaxdata.errors import DataError
from jaxdata.tokens._tokenize.items import Conversation

_STAND_IN = "JAXDATA0STAND0IN"
_MARKERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "", "parameters": {"properties": {}}},
}


class Template:
    """Raises `DataError`s that lack only the record's place."""

    def __init__(self, template: ChatTemplate, added: re.Pattern[str]) -> None:
        self._text, self._render = template.text, template.render
        self._added = added
        self._marked = bool(_MARKERS.search(template.source))

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        messages, turns, tools = conversation
        text, spans = self._render(messages, tools, marks=self._marked)
        self._check_calls(conversation, text)
        assistants = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        if len(spans) == len(assistants):
            spans = [spans[assistants.index(turn)] for turn in turns]
        elif not spans or turns != assistants:
            return text, [self._find_turn(conversation, turn, text) for turn in turns]
        return text, [(start, self._closed(text, stop) or stop) for start, stop in spans]

    def _check_calls(self, conversation: Conversation, text: str) -> None:
        messages, turns, tools = conversation
        for turn in turns:
            if not messages[turn].get("tool_calls"):
                continue
            bare = {key: each for key, each in messages[turn].items() if key != "tool_calls"}
            try:
                without = self._text([*messages[:turn], bare, *messages[turn + 1 :]], tools)
            except DataError:  # The template needs the calls, so it reads them.
                continue
            if without == text:
                raise DataError(
                    f"the chat template leaves out the tool_calls of message {turn + 1}. Give a "
                    "chat_template that prints them, or write them into the message's content."
                )

    def _find_turn(self, conversation: Conversation, turn: int, text: str) -> Span:
        """A turn is what it adds to the prompt before it, unless later turns rewrite it."""
        messages, _, tools = conversation
        start = stop = None
        if turn and self._prompts_fully:
            prompt = self._text(messages[:turn], tools, prompt=True)
            start = len(prompt) if text.startswith(prompt) else None
        upto = text if turn == len(messages) - 1 else self._text(messages[: turn + 1], tools)
        if text.startswith(upto):
            stop = len(upto.removesuffix(self._ending[1]))
        if (start is None or stop is None) and (span := self._content(conversation, turn, text)):
            start = span[0] if start is None else start
            stop = self._closed(text, span[1]) if stop is None else stop
        if start is None or stop is None or start > stop:
            raise DataError(
                f"the chat template does not show which text belongs to message {turn + 1}, so "
                "the loss mask cannot be decided. Give a chat_template that has "
                "{% generation %} and {% endgeneration %} around the assistant's text."
            )
        return start, stop

    def _content(self, conversation: Conversation, turn: int, text: str) -> Span | None:
        """Where the text changes if the message's content does."""
        messages, _, tools = conversation
        if messages[turn].get("tool_calls"):  # They lie outside the content.
            return None
        changed = [
            *messages[:turn],
            {**messages[turn], "content": _STAND_IN},
            *messages[turn + 1 :],
        ]
        before, *rest = self._text(changed, tools).split(_STAND_IN)
        if len(rest) == 1 and text.startswith(before) and text[len(before) :].endswith(rest[0]):
            return len(before), len(text) - len(rest[0])
        return None

    def _closed(self, text: str, stop: int) -> int | None:
        """Past the end of the turn, if that is what follows."""
        closing = self._ending[0]
        return stop + len(closing) if text.startswith(closing, stop) else None

    @functools.cached_property
    def _sample(self) -> tuple[str, str, str]:
        """A one-turn chat: the question alone, with the prompt to answer, and with its answer."""
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _STAND_IN}]
        tools = None
        try:
            self._text(chat)
        except DataError:  # Some templates insist on a system message, or on tools.
            chat, tools = [{"role": "system", "content": "Hi"}, *chat], [_SAMPLE_TOOL]
        question, prompt = (self._text(chat[:-1], tools, prompt=each) for each in (False, True))
        return question, prompt, self._text(chat, tools)

    @functools.cached_property
    def _ending(self) -> tuple[str, str]:
        """What follows an answer: up to its end-of-turn token, and the rest, which is not said."""
        _, found, after = self._sample[2].rpartition(_STAND_IN)
        if not found:
            raise DataError(
                "the chat template does not print the assistant's content as it is, so the loss "
                "mask cannot be decided. Give another chat_template."
            )
        token = self._added.search(after)
        return (after[: token.end()], after[token.end() :]) if token else (after, "")

    @functools.cached_property
    def _prompts_fully(self) -> bool:
        """False if the template has a header for the assistant, and cannot end a prompt with it."""
        question, prompt, whole = self._sample
        return prompt != question or not whole.partition(_STAND_IN)[0].removeprefix(prompt).strip()
