"""What a record's fields mean: which of their text is trained on."""

import os
import re
from typing import Any, NamedTuple, TypeAlias

from jaxdata._text.chat import Message, as_messages, parsed, tools_of
from jaxdata._text.records.record import Record
from jaxdata.errors import DataError, warn
from jaxdata.tokens._tokenize.fields import KINDS, TemplateFields, holds


class Completion(NamedTuple):
    text: str
    start: int
    """The first character that is trained on."""


class Conversation(NamedTuple):
    messages: list[Message]
    turns: list[int]
    """The messages that are trained on."""
    tools: Any


Item: TypeAlias = str | Completion | Conversation

BLANK, UNANSWERED = "blank or null", "without an assistant's turn"
EMPTY = "with an empty answer"
_SYSTEM_NAMES = ("system", "system_prompt")
_PROMPT_NAME = re.compile(
    r"(user_?)?(prompt|question|instruction|input|query|context|problem|history)s?(_text)?"
    r"|system(_?(prompt|message))?",
    re.IGNORECASE,
)
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese have no spaces to end a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_WORD_AND_SPACE = re.compile(rf"[^\W{_UNSPACED}]*\s?")


class Skipped(Exception):
    """The record has nothing to train on. The argument says why."""


class ItemMaker:
    """Turns records into the texts, completions or conversations that are tokenized."""

    def __init__(
        self, fields: dict[str, str], chat: bool, has_template: bool, templates: TemplateFields
    ) -> None:
        self._templates = templates
        self.kind = KINDS[tuple(fields)]
        self._fields = fields
        self._chat = chat
        self._has_template = has_template
        names = [name.lower() for name in (*fields.values(), *templates.names)]
        self._used = {*names, *(name.partition(".")[0] for name in names)}
        self._warned: set[str] = set()
        if (chat or has_template) and self.kind == "documents":
            raise DataError(
                f"{'chat' if chat else 'chat_template'} needs prompts and answers, and these "
                f"records are plain text, from {fields['text']!r}. Leave it out, or name the "
                "roles with --field."
            )

    def items(self, record: Record) -> tuple[Item, ...]:
        """The record's one document, or the two of a pair."""
        record = self._templates(record)
        if self.kind == "documents":
            text = record.text(self._fields["text"])
            if not text or text.isspace():
                raise Skipped(BLANK)
            return (text,)
        values = {role: self._value(record, role) for role in self._fields}
        if self.kind == "pairs" and "prompt" not in values and record.key("prompt"):
            values["prompt"] = self._value(record, "prompt")  # The first record had none.
        prompt = values.pop("prompt", None)
        answers = list(values.values())
        if not all(answer.strip() if isinstance(answer, str) else answer for answer in answers):
            raise Skipped(BLANK)
        if prompt is None and "completion" in values:
            raise Skipped(BLANK)
        if not self._chat and not any(isinstance(each, list) for each in (prompt, *answers)):
            if self._has_template:
                raise record.error(
                    "the prompt and answer are plain text, so chat_template is not used. Give "
                    "--chat (chat=True) to render them with it, or leave the template out."
                )
            self.warn_of_ignored(record, [str(each) for each in (prompt or "", *answers)])
            return _completions(prompt, answers)
        if self._chat and not prompt and isinstance(answers[0], str):
            raise record.error("a chat needs a prompt for the user's turn. Name its field.")
        tools = tools_of(record)
        chats = _conversations(prompt, answers, self._system(record), tools, record)
        self.warn_of_ignored(record, [each["content"] for each in chats[0].messages])
        return chats

    def warn_of_ignored(self, record: Record, texts: list[str]) -> None:
        """Once for each field that is named like a prompt, and that `texts` do not repeat."""
        for key, value in (record.fields or {}).items():
            name = str(key).lower()
            if name in self._used or name in self._warned or not _PROMPT_NAME.fullmatch(name):
                continue
            if isinstance(value, str):
                if any(value.strip() in text for text in texts):
                    continue
            elif not (isinstance(value, list) and value) or name == "prompt":
                continue
            self._warned.add(name)
            if name.startswith("system"):
                fix = "name it 'system', and give --chat with a prompt and an answer"
            elif "prompt" in self._fields:
                fix = f"join it to {self._fields['prompt']!r}, or give --field prompt={key}"
            else:
                answer = "" if self.kind == "pairs" else " --field completion=NAME"
                fix = f"give --field prompt={key}{answer}"
            problem = f"the field {key!r} is ignored, though its name suggests a prompt"
            warn(f"{record.origin} {record.number}: {problem}. To use it, {fix}.")

    def _system(self, record: Record) -> list[Message]:
        for name in _SYSTEM_NAMES:
            if name not in self._used and holds(record, name):
                text = record.text(name) or ""
                if text.strip():
                    return [{"role": "system", "content": text}]
        return []

    def _value(self, record: Record, role: str) -> str | list[Message] | None:
        name = self._fields.get(role, role)
        value = parsed(record.get(name)) if role == "messages" else record.get(name)
        if value is None or (isinstance(value, str) and role != "messages"):
            return value
        if isinstance(value, str) and not value.strip():
            return None
        return as_messages(value, name, record)


def _completions(prompt: Any, answers: list[Any]) -> tuple[Item, ...]:
    if prompt:
        return tuple(Completion(prompt + answer, len(prompt)) for answer in answers)
    shared = os.path.commonprefix(answers) if len(answers) > 1 else ""  # noqa: RUF071
    # The prompt ends before the word in which the two part, and before that word's space.
    start = len(shared) - _WORD_AND_SPACE.match(shared[::-1]).end()  # type: ignore[union-attr]
    return tuple(Completion(answer, start) for answer in answers)


def _conversations(
    prompt: Any, answers: list[Any], system: list[Message], tools: Any, record: Record
) -> tuple[Conversation, ...]:
    answers = [
        [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
        for answer in answers
    ]
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
        # Some sets repeat, as text, a prompt that the answers' messages already hold.
        if prompt and all(_asks(answer, prompt[0]) for answer in answers):
            prompt = []
    joined = [_joined(system, prompt or [], answer, record) for answer in answers]
    if len(joined) > 1 and not _split_system(prompt or [])[1]:
        (one, _), (other, _) = joined
        shortest = min(len(one), len(other)) - 1
        first = next((i for i in range(shortest) if one[i] != other[i]), shortest)
        joined = [(one, first), (other, first)]
    return tuple(Conversation(whole, _turns(whole, first), tools) for whole, first in joined)


def _said(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]


def _asks(answer: list[Message], question: Message) -> bool:
    said = _said(_split_system(answer)[1])
    return bool(said) and said[0][0] != "assistant" and _said([question])[0] in said


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return messages[:count], messages[count:]


def _joined(
    system: list[Message], prompt: list[Message], answer: list[Message], record: Record
) -> tuple[list[Message], int]:
    """The whole chat, with what the parts repeat written once, and where its prompt ends."""
    (of_prompt, prompt), (of_answer, answer) = _split_system(prompt), _split_system(answer)
    systems = [each for each in (of_answer, of_prompt, system) if each] or [[]]
    if any(_said(each) != _said(systems[0]) for each in systems[1:]):
        raise record.error("the record has two system prompts that differ. Remove one of them.")
    asked, said = _said(prompt), _said(answer)
    repeated = 0
    if asked and said and (said[0][0] != "assistant" or said[: len(asked)] == asked):
        repeated = next((n for n in range(len(asked), 0, -1) if asked[-n:] == said[:n]), 0)
        if not repeated and asked[-1][0] == said[0][0] == "user":
            raise record.error(
                f"the prompt ends with {asked[-1][1][:60]!r}, and the answer begins with another "
                f"user's turn, {said[0][1][:60]!r}. Make them the same, or remove one of them."
            )
    return systems[0] + prompt + answer[repeated:], len(systems[0]) + len(prompt)


def _turns(messages: list[Message], first: int) -> list[int]:
    turns = [
        number
        for number, message in enumerate(messages)
        if number >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not turns:
        raise Skipped(UNANSWERED)
    if not all(messages[i]["content"].strip() or messages[i].get("tool_calls") for i in turns):
        raise Skipped(EMPTY)
    return turns
