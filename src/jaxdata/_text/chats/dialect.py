"""Finds a template's *dialect*, the form in which it wants a chat, by trying small samples."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from jaxdata._text.chats.messages import REASONING, Message
from jaxdata._text.chats.tools import function_of, with_function, with_integers
from jaxdata._text.chats.values import as_json
from jaxdata.errors import DataError

# The samples' contents are digits, since a template may change the case of letters.
QUESTION, ANSWER, THOUGHT, RULES, RESULT = "808001", "808002", "808003", "808004", "808005"
NAME, VALUE, TOOL_NAME = "name0", "Value0", "tool0"

USER = {"role": "user", "content": QUESTION}
SYSTEM = {"role": "system", "content": RULES}
ANSWERING = {"role": "assistant", "content": ANSWER}
THINKING = {**ANSWERING, REASONING: THOUGHT}
TOOL_RESULT = {"role": "tool", "content": RESULT}
# Signs of a wrong form: the template printed a list of parts whole, or arguments as a Python dict.
_DUMPED = re.compile(r"""["']type["']: ?["'](text|thinking)["']|\{'key0': """)
_ARGUMENTS = {"key0": VALUE}
_BARE_CALL = {"name": NAME, "arguments": _ARGUMENTS}
_BARE_TOOL = {
    "name": TOOL_NAME,
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}},
}
CALLING: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": _BARE_CALL}],
}
TOOLS = [{"type": "function", "function": _BARE_TOOL}]


class Dialect(NamedTuple):
    """How a chat must be changed for one template. With the defaults, nothing is changed."""

    parts: frozenset[str] = frozenset()
    """The roles whose content must be a list of parts."""
    roles: tuple[tuple[str, str], ...] = ()
    """Roles that the template knows by another name."""
    reasoning: str = REASONING
    """The key for reasoning, or `part` for a part of the content."""
    nested_tools: bool | None = None
    nested_calls: bool | None = None
    """Whether tools or calls must be wrapped in `function`, or must not. None if either will do."""
    text_arguments: bool = False
    reads_text_arguments: bool = True
    linked: bool = False
    """Whether calls need ids, and each result needs the id and name of its call."""

    def of(self, messages: list[Message], tools: Any) -> tuple[list[Message], Any]:
        """The messages and tools to hand to the template."""
        if self.linked:
            messages = _linked(messages)
        messages = [self._message(message, tools) for message in messages]
        return messages, tools and [_nested(tool, self.nested_tools) for tool in tools]

    def _message(self, message: Message, tools: Any) -> Message:
        if len(message) == 2 and not self.parts and not self.roles:
            return message
        role, text = message["role"], message["content"]
        message = message | {"role": dict(self.roles).get(role, role)}
        if role in self.parts:
            message["content"] = [{"type": "text", "text": text}]
        if REASONING in message and self.reasoning == "part":
            thought = {"type": "thinking", "thinking": message.pop(REASONING)}
            message["content"] = [thought, {"type": "text", "text": text}]
        elif REASONING in message:
            message[self.reasoning] = message[REASONING]
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call, tools) for call in message["tool_calls"]]
        return message

    def _call(self, call: dict[str, Any], tools: Any) -> dict[str, Any]:
        call = with_integers(call, tools or [])
        arguments = function_of(call)["arguments"]
        if not isinstance(arguments, str):
            call = (
                with_function(call, arguments=as_json(arguments)) if self.text_arguments else call
            )
        elif not self.reads_text_arguments:
            raise DataError(
                f"the arguments of the call to {function_of(call)['name']!r} are no JSON object, "
                f"and the chat template needs one: {arguments[:60]!r}. Fix or remove the record."
            )
        return _nested(call, self.nested_calls)


Trial: TypeAlias = Callable[[Dialect, list[Message], Any], str]
"""Renders a sample chat with the given tools. Gives "" if the template fails."""


def find_dialect(trial: Trial, source: str) -> Dialect:
    """Changes one thing at a time, and only where a sample's text is otherwise lost or garbled."""
    dialect = Dialect()

    def shows(option: Dialect, chat: list[Message], *texts: str, tools: Any = None) -> bool:
        text = trial(option, chat, tools)
        return all(each in text for each in texts) and not _DUMPED.search(text)

    def first(changes: list[dict[str, Any]], *sample: Any, tools: Any = None) -> Dialect:
        options = (dialect._replace(**change) for change in ({}, *changes))
        return next((each for each in options if shows(each, *sample, tools=tools)), dialect)

    def for_role(role: str, *others: str) -> list[dict[str, Any]]:
        known = (other for other in others if re.search(f"[\"']{other}[\"']", source))
        renamed = [{"roles": (*dialect.roles, (role, other))} for other in known]
        return [{"parts": dialect.parts | {role}}, *renamed]

    chat = [USER, ANSWERING]
    both = [{"parts": frozenset(roles)} for roles in (["user", "assistant"], ["user"])]
    dialect = first(both, chat, QUESTION, ANSWER)
    dialect = first(for_role("system"), [SYSTEM, USER], RULES)
    dialect = first(for_role("developer", "system"), [SYSTEM | {"role": "developer"}, USER], RULES)
    keys = [{"reasoning": key} for key in ("reasoning", "thought", "part")]
    dialect = first(keys, [USER, THINKING], THOUGHT, ANSWER)
    dialect = first([{"nested_tools": False}], chat, TOOL_NAME, tools=TOOLS)
    dialect = first([{"nested_tools": True}], chat, TOOL_NAME, tools=[_BARE_TOOL])

    forms = [
        {"linked": linked, "nested_calls": nested, "text_arguments": text}
        for linked in (False, True)
        for nested in (None, False)
        for text in (False, True)
    ]
    dialect = first(forms, [USER, CALLING], NAME)
    dialect = first(forms, [USER, CALLING], NAME, VALUE)
    bare = [USER, CALLING | {"tool_calls": [_BARE_CALL]}]
    dialect = first([{"nested_calls": True}], bare, NAME)
    results = [{"linked": True}, *for_role("tool", "ipython", "observation", "function")]
    dialect = first(results, [USER, CALLING, TOOL_RESULT, ANSWERING], RESULT)
    # Without ids, Gemma 4 heads each result with the last call's name.
    other = with_function(CALLING["tool_calls"][0], name="name1")
    two_calls = CALLING | {"tool_calls": [*CALLING["tool_calls"], other]}
    text = trial(dialect, [USER, two_calls, TOOL_RESULT, TOOL_RESULT], None)
    if text.count(NAME) < text.count("name1"):
        dialect = dialect._replace(linked=True)
    as_text = dialect._replace(text_arguments=True)
    reads_text = shows(as_text, [USER, CALLING], as_json(_ARGUMENTS))
    return dialect._replace(reads_text_arguments=reads_text)


def _nested(item: Any, wanted: bool | None) -> Any:
    if wanted is None or not isinstance(item, dict):
        return item
    outer = {key: item[key] for key in ("id",) if key in item}
    if not wanted:
        return function_of(item) | outer
    if "function" in item:
        return item if "type" in item else {"type": "function", **item}
    function = {key: each for key, each in item.items() if key not in ("id", "type")}
    return {"type": "function", "function": function, **outer}


def _linked(messages: list[Message]) -> list[Message]:
    """Gives calls ids, and gives each result its call's id and name, by order where it has no id.

    The ids have nine characters, as Mistral's templates demand.
    """
    linked: list[Message] = []
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [{"id": f"call{count + i:05}", **call} for i, call in enumerate(calls)]
            count += len(calls)
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            own = (call for call in waiting if call["id"] == message.get("tool_call_id"))
            waiting.remove(call := next(own, waiting[0]))
            message = {"tool_call_id": call["id"], "name": function_of(call)["name"], **message}
        linked.append(message)
    return linked
