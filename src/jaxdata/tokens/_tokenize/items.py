"""What a record's fields mean: which of their text is trained on."""

import os
import re
from typing import Any, NamedTuple, TypeAlias

from jaxdata._text.chats.messages import Message, as_messages, spells_messages
from jaxdata._text.chats.tools import tools_of
from jaxdata._text.chats.values import listed, parsed, plain
from jaxdata._text.records.record import Record
from jaxdata.errors import DataError, warn
from jaxdata.tokens._tokenize.fields import KINDS, TemplateFields, has_content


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
_PAIR_PROMPTS = (
    *("conversations", "conversation", "messages"),
    *("instruction", "question", "query", "problem", "input", "context"),
)
_LOSS_FLAGS = ("weight", "loss_mask", "loss", "train", "training")
_PROMPT_NAME = re.compile(
    r"(user_?)?(prompt|question|instruction|input|query|context|problem|history)s?(_text)?"
    r"|system(_?(prompt|message))?",
    re.IGNORECASE,
)
# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese have no spaces to end a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
_FUSED = re.compile(rf"[^\W{_UNSPACED}]{{2}}")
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
        values = {role: _value(record, name, role) for role, name in self._fields.items()}
        prompt = values.pop("prompt", None)
        if "instruction" in values:
            prompt = _alpaca_prompt(record, values.pop("instruction"), as_chat=True)
        answers = list(values.values())
        if not all(answer.strip() if isinstance(answer, str) else answer for answer in answers):
            raise Skipped(BLANK)
        if prompt is None and values.keys() & {"completion", "output"}:
            raise Skipped(BLANK)
        if not prompt and self.kind == "pairs":
            prompt = self._pair_prompt(record, answers)
        if prompt == "[]" and isinstance(answers[0], list):  # An empty list, in a table's cell.
            prompt = None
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
        """Warns, once, of each unused field that is named like a prompt and is not in `texts`."""
        for key, value in (record.fields or {}).items():
            name = str(key).lower()
            is_prompt = _PROMPT_NAME.fullmatch(name) or (
                self.kind == "pairs" and name in _PAIR_PROMPTS
            )
            if name in self._used or name in self._warned or not is_prompt:
                continue
            if name == "prompt" and not isinstance(value, str):
                continue
            if all(any(own.strip() in text for text in texts) for own in _texts_in(value)):
                continue
            self._warned.add(name)
            if name.startswith("system"):
                fix = "name it 'system', and give --chat with a prompt and an answer"
            elif "prompt" in self._fields:
                fix = f"join it to {self._fields['prompt']!r}, or give --field prompt={key}"
            elif "instruction" in self._fields:
                fix = f"join it to {self._fields['instruction']!r}, or name it 'input'"
            else:
                answer = "" if self.kind == "pairs" else " --field completion=NAME"
                fix = f"give --field prompt={key}{answer}"
            problem = f"the field {key!r} is ignored, though its name suggests a prompt"
            warn(f"{record.origin} {record.number}: {problem}. To use it, {fix}.")

    def _pair_prompt(self, record: Record, answers: list[Any]) -> Any:
        """Finds a pair's prompt in the usual fields. None if the answers contain it themselves."""
        if "prompt" not in self._fields and record.key("prompt") and has_content(record, "prompt"):
            return _value(record, "prompt", "prompt")  # The first record had none.
        if all(isinstance(each, list) and _has_question(each) for each in answers):
            return None
        for name in _PAIR_PROMPTS:
            if name in self._used or not has_content(record, name):
                continue
            is_chat = name in _PAIR_PROMPTS[:3]
            prompt = _value(record, name, "messages" if is_chat else "prompt")
            if isinstance(prompt, str):
                if not self._chat and all(_repeats(each, prompt) for each in answers):
                    return None
                prompt = _alpaca_prompt(record, prompt) if name == "instruction" else prompt
                self._warn_of_fused_words(record, name, prompt, answers[0])
                return prompt
            if prompt:  # Some sets keep the whole chosen chat there.
                return prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt
        return None

    def _warn_of_fused_words(self, record: Record, name: str, prompt: Any, answer: Any) -> None:
        is_text = isinstance(prompt, str) and isinstance(answer, str) and not self._chat
        if is_text and name not in self._warned and _FUSED.fullmatch(prompt[-1:] + answer[:1]):
            self._warned.add(name)
            warn(
                f"{record.origin} {record.number}: the field {name!r} is taken as the prompt, and "
                "its last word runs into the answer's first. Give --chat to make them turns, or "
                f"--field prompt={name} if that is meant."
            )

    def _system(self, record: Record) -> list[Message]:
        for name in _SYSTEM_NAMES:
            if name not in self._used and has_content(record, name):
                text = record.text(name) or ""
                if text.strip():
                    return [{"role": "system", "content": text}]
        return []


def _value(record: Record, name: str, role: str) -> str | list[Message] | None:
    value = record.get(name)
    if isinstance(value, str):
        if role != "messages" and not spells_messages(value):
            return str(value)
        value = parsed(value) if value.strip() else None
    return None if value is None else as_messages(value, name, record)


def _repeats(answer: Any, prompt: str) -> bool:
    """Whether an answer begins with the prompt, perhaps after a label such as "Human:"."""
    return isinstance(answer, str) and bool(
        re.match(rf"\s*(\S+:\s*)?{re.escape(prompt.strip())}", answer)
    )


def _texts_in(value: Any) -> list[str]:
    """The texts in a field that may hold a prompt: text, messages, or Alpaca's history."""
    value = plain(listed(value) if str(value).startswith("[") else value)
    if isinstance(value, dict):
        value = [value.get("content", value.get("value"))]
    if isinstance(value, list):
        return [text for each in value for text in _texts_in(each)]
    return [value] if isinstance(value, str) else []


def _alpaca_prompt(record: Record, instruction: Any, as_chat: bool = False) -> Any:
    """The instruction and any `input` on a line each, after the rounds of any `history`."""
    if isinstance(instruction, list):
        return instruction
    lines = instruction, record.text("input") if has_content(record, "input") else None
    if not (text := "\n".join(line for line in lines if line and line.strip())):
        return None
    history = plain(listed(record.get("history"))) if has_content(record, "history") else []
    if not history and not as_chat:
        return text
    if isinstance(history, list) and all(isinstance(e, list) and len(e) == 2 for e in history):
        history = [
            {"role": role, "content": content}
            for each in history
            for role, content in zip(("user", "assistant"), each, strict=True)
        ]
    if (earlier := as_messages(history, "history", record)) is None:
        raise Skipped(BLANK)
    return [*earlier, {"role": "user", "content": text}]


def _completions(prompt: Any, answers: list[Any]) -> tuple[Item, ...]:
    if prompt:
        return tuple(Completion(prompt + answer, len(prompt)) for answer in answers)
    shared = os.path.commonprefix(answers) if len(answers) > 1 else ""  # noqa: RUF071
    # The prompt ends before the first word that differs, and before the space in front of it.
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
        if prompt and all(_repeats_question(answer, prompt[0]) for answer in answers):
            prompt = []
    joined = [_joined(system, prompt or [], answer, record) for answer in answers]
    if len(joined) > 1 and not _split_system(prompt or [])[1]:
        (one, _), (other, _) = joined
        shortest = min(len(one), len(other)) - 1
        first = next((i for i in range(shortest) if one[i] != other[i]), shortest)
        joined = [(one, first), (other, first)]
    return tuple(Conversation(whole, _turns(whole, first), tools) for whole, first in joined)


def _roles_and_texts(messages: list[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]


def _has_question(answer: list[Message]) -> bool:
    return any(each["role"] != "assistant" for each in _split_system(answer)[1][:1])


def _repeats_question(answer: list[Message], question: Message) -> bool:
    return _has_question(answer) and _roles_and_texts([question])[0] in _roles_and_texts(answer)


def _split_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    count = next((i for i, each in enumerate(messages) if each["role"] != "system"), len(messages))
    return messages[:count], messages[count:]


def _joined(
    system: list[Message], prompt: list[Message], answer: list[Message], record: Record
) -> tuple[list[Message], int]:
    """Joins the system prompt, the prompt and the answer, with repeated turns written once.

    Returns the messages, and how many of them belong to the prompt.
    """
    (of_prompt, prompt), (of_answer, answer) = _split_system(prompt), _split_system(answer)
    systems = [each for each in (of_answer, of_prompt, system) if each] or [[]]
    if any(_roles_and_texts(each) != _roles_and_texts(systems[0]) for each in systems[1:]):
        raise record.error("the record has two system prompts that differ. Remove one of them.")
    asked, said = _roles_and_texts(prompt), _roles_and_texts(answer) if prompt else []
    repeated = 0
    if asked and said and (said[0][0] != "assistant" or said[: len(asked)] == asked):
        repeated = next((n for n in range(len(asked), 0, -1) if asked[-n:] == said[:n]), 0)
        if not repeated and asked[-1][0] == said[0][0] == "user":
            raise record.error(
                f"the prompt ends with {asked[-1][1][:60]!r}, and the answer begins with another "
                f"user's turn, {said[0][1][:60]!r}. Make them the same, or remove one of them."
            )
    return systems[0] + prompt + answer[repeated:], len(systems[0]) + len(prompt)


def _has_loss(message: Message) -> bool:
    return len(message) == 2 or all(message.get(flag) not in (0, "0") for flag in _LOSS_FLAGS)


def _turns(messages: list[Message], first: int) -> list[int]:
    """The numbers of the assistant's messages that get loss, from message `first` on."""
    turns = [
        number
        for number, message in enumerate(messages)
        if number >= first and message["role"] == "assistant" and _has_loss(message)
    ]
    if not turns:
        raise Skipped(UNANSWERED)
    if not all(messages[i]["content"].strip() or messages[i].get("tool_calls") for i in turns):
        raise Skipped(EMPTY)
    return turns
