"""Learns how a template opens and ends an assistant's turn, by rendering small samples.

The methods see only a *gap*: the text that the template wrote between two parts of messages. So no
message can imitate a header or a stop token.
"""

import itertools
import re
from typing import NamedTuple

from jaxdata._text.chat import ChatTemplate
from jaxdata._text.chats import dialect as samples
from jaxdata._text.chats.dialect import ANSWERING, CALLING, THINKING, TOOL_RESULT, USER
from jaxdata._text.chats.messages import Message

_LIKE_A_TOKEN = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_THINK, _END_THINK = "<think>", "</think>"
_SAID = re.compile(
    "|".join((samples.QUESTION, samples.ANSWER, samples.THOUGHT, samples.NAME, samples.RESULT))
)
_LATER_ROUND = [USER, ANSWERING | {"content": "Again"}]


class _Opening(NamedTuple):
    header: str
    """The text that opens every kind of assistant's turn."""
    prefills: tuple[str, ...]
    """What a generation prompt may add after the header, such as `<think>`; the full one first."""


class _Stops(NamedTuple):
    tokens: tuple[str, ...]
    lacking: str = ""
    """What to add to a chat that ends with this turn, if only the next turn's marker stops it."""


class TurnEdges:
    def __init__(self, template: ChatTemplate, added: re.Pattern[str]) -> None:
        self._template = template
        self._added = added
        self._token = re.compile(f"{added.pattern}|{_LIKE_A_TOKEN}")
        self._atom = re.compile(rf"{self._token.pattern}|[^\W_]+|.", re.DOTALL)
        whole = self._opening([USER], samples.QUESTION)
        # The first token closes the user's turn, and a tool's may be closed by another.
        closed = self._token.search(whole.header)
        own = whole.header[closed.end() :] if closed else ""
        self._after_user = whole._replace(
            header=own.lstrip() or whole.header.lstrip() or whole.header
        )
        self._after_tool = self._opening([USER, CALLING, TOOL_RESULT], samples.RESULT)
        self._plain_ending = self._call_ending = ""
        self._answer = self._answer_stops()
        self._call = self._call_stops()
        header, prefills = self._after_user
        # A lone `</think>` is how DeepSeek is prompted not to think, so it gets no loss. GLM, which
        # is told apart by having no stop token of its own, is trained by TRL to write it.
        if prefills[0] == _THINK and not self._answer.lacking:
            self._after_user = _Opening(header, (_THINK, _END_THINK))

    def start(self, gap: str, after_tool: bool, last: bool) -> tuple[int, int] | None:
        """Where the header and the generation prompt end, in the gap before a turn's first part.

        With `last`, the gap also has the headers of earlier, empty turns, so the last header is
        used.
        """
        header, prefills = self._after_tool
        at = 0
        if last or not (after_tool and header and gap.startswith(header)):
            header, prefills = self._after_user
            at = gap.rfind(header) if last else gap.find(header)
        if at < 0 or not header:
            return None
        at += len(header)
        prefill = next((each for each in prefills if gap.startswith(each, at)), "")
        rest = gap[at + len(prefill) :]
        # Line breaks on both sides of the prompt's end make one token, which was not generated.
        return at, len(gap) - len(rest.lstrip("\n") if prefill.endswith("\n") else rest)

    def stop(self, gap: str, calls: bool) -> int | None:
        """Where the stop token ends, in the gap after a turn's last part. None if there is none."""
        tokens = (self._call if calls else self._answer).tokens
        ends = [at + len(token) for token in tokens if (at := gap.find(token)) >= 0]
        return min(ends, default=None)

    def lacking(self, calls: bool) -> str:
        return (self._call if calls else self._answer).lacking

    def plain_stop(self, gap: str, calls: bool) -> int:
        """Where a turn ends if the template has no stop token, often after a line break."""
        ending = self._call_ending if calls else self._plain_ending
        at = gap.find(ending) if ending else -1
        return at + len(ending) if at == 0 or (calls and at > 0) else 0

    def _opening(self, prompt: list[Message], said: str) -> _Opening:
        turns = [[ANSWERING], [ANSWERING, *_LATER_ROUND], [THINKING], [CALLING]]
        texts = (self._template.sample([*prompt, *each]).partition(said)[2] for each in turns)
        gaps = [text[: found.start()] for text in texts if (found := _SAID.search(text))]
        if not gaps:
            return _Opening("", ("",))
        bare, prompted = (
            self._template.sample(prompt, each).partition(said)[2] for each in (False, True)
        )
        before_answer = self._shared(prompted, gaps[0])
        unprompted = gaps[0][len(before_answer) :]
        if prompted == bare:  # It cannot prompt, or each turn ends with the next one's header.
            has_more = bool(unprompted.strip())
        else:
            has_more = not gaps[0].startswith(prompted) and bool(
                self._token.sub("", unprompted).strip()
            )
        if has_more:
            return _Opening(self._shared(*gaps), ("",))
        header = self._shared(prompted, *gaps).partition(_THINK)[0]
        prompts = prompted, before_answer.partition(_THINK)[0]
        return _Opening(header, tuple(each[len(header) :] for each in prompts))

    def _endings(self, turn: Message, said: str, following: list[Message]) -> tuple[str, str]:
        """The text after a turn that ends the chat, and after one that does not."""
        last, earlier = (
            _SAID.split(self._template.sample([USER, turn, *more]).partition(said)[2])[0]
            for more in ([], following)
        )
        header, prefills = self._after_user
        if header.strip():  # Some templates always end with a prompt.
            last = last.removesuffix(header + prefills[0])
        return last, earlier

    def _answer_stops(self) -> _Stops:
        last, earlier = self._endings(ANSWERING, samples.ANSWER, _LATER_ROUND)
        shared = self._shared(last, earlier or last)
        self._plain_ending = last
        for pattern in (self._added, self._token):
            if found := list(pattern.finditer(shared)):
                return _Stops((self._closing(found),))
        return self._differing(last, earlier, len(shared))

    def _closing(self, found: list[re.Match[str]]) -> str:
        """Chooses the stop token: the end-of-text token, or the last of the first adjacent ones."""
        eos = self._template.variables.get("eos_token")
        if any(each[0] == eos for each in found):
            return str(eos)
        apart = (one for one, other in itertools.pairwise(found) if one.end() < other.start())
        return next(apart, found[-1])[0]

    def _call_stops(self) -> _Stops:
        if samples.VALUE in (text := self._template.sample([USER, CALLING])):
            last, earlier = self._endings(CALLING, samples.VALUE, [TOOL_RESULT, ANSWERING])
        elif samples.NAME in text:
            last, earlier = self._endings(CALLING, samples.NAME, [TOOL_RESULT, ANSWERING])
        else:
            return self._answer
        self._call_ending = last
        usual, lacking = self._answer
        shared = self._shared(last, earlier or last)
        if not usual or any(token in shared for token in usual):
            return self._answer
        if lacking or self._token.search(last, len(shared)):
            own = self._differing(last, earlier, len(shared))
            return own._replace(tokens=own.tokens + usual)
        return _Stops((*self._token.findall(shared)[-1:], *usual))

    def _differing(self, last: str, earlier: str, start: int) -> _Stops:
        """The stop tokens of a turn that ends differently at the end of a chat and within it."""
        final, inner = (self._token.search(each, start) for each in (last, earlier))
        lacking = earlier[start : inner.end()] if inner and not final else ""
        return _Stops(tuple(each[0] for each in (final, inner) if each), lacking)

    def _shared(self, *texts: str) -> str:
        """The longest common prefix of the texts that does not end inside a token or a word."""
        columns = zip(*map(self._atom.findall, texts), strict=False)
        return "".join(each[0] for each in itertools.takewhile(lambda c: len(set(c)) == 1, columns))
