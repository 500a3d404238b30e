"""The normal form of tools and of calls to them.

Each is an object with a `name`, either bare or wrapped in OpenAI's `function`. Some templates print
the whole object, so the stored form is kept unless a `Dialect` needs the other.
"""

from typing import Any

from jaxdata._text.chats.values import listed, parsed, plain
from jaxdata._text.records.record import Record

_OTHER_ARGUMENT_KEYS = ("parameters", "args", "input")


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    return call.get("function", call)


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return call | ({"function": call["function"] | changes} if "function" in call else changes)


def as_calls(value: Any, place: str, record: Record) -> list[dict[str, Any]]:
    """Converts calls to the normal form. Arguments are parsed if they are a JSON object."""
    stored = listed(value)
    calls = [_unpacked(each) for each in stored] if isinstance(stored, list) else [stored]
    if not all(_is_named(call) for call in calls):
        raise record.error(
            f"{place} leaves out the tool_calls' names, or they are not valid JSON: "
            f'{str(value)[:80]!r}. Write each call as {{"name": ..., "arguments": {{...}}}}.'
        )
    return [_with_arguments(call, place, record) for call in calls]


def _with_arguments(call: dict[str, Any], place: str, record: Record) -> dict[str, Any]:
    function = function_of(call)  # `plain` has copied it.
    stored = [function.pop(key) for key in _OTHER_ARGUMENT_KEYS if key in function]
    unread = [key for key, value in function.items() if value and isinstance(value, dict)]
    if unread and not stored and "arguments" not in function:
        raise record.error(
            f"{place} has a call with no arguments, and an object under {unread[0]!r}. Name that "
            "'arguments', or add \"arguments\": {}."
        )
    return with_function(call, arguments=_arguments(function.get("arguments", *stored[:1])))


def tools_of(record: Record) -> list[Any] | None:
    fields = record.fields or {}
    if fields.get("tools") is None and isinstance(fields.get("input"), dict):
        fields = {**fields, **fields["input"]}  # As in OpenAI's preference pairs.
    name = "functions" if fields.get("tools") is None else "tools"  # OpenAI's older name.
    stored = fields.get(name)
    if isinstance(stored, str) and not stored.strip():
        return None
    # Arrow adds no nulls to JSON text, so those in it are meant, and are kept.
    tools = listed(stored if isinstance(stored, str) else plain(stored))
    if not tools:
        return None
    if isinstance(tools, list):
        tools = [_with_parsed_schema(tool) if isinstance(tool, dict) else tool for tool in tools]
    if not isinstance(tools, list) or not all(map(_is_tool, tools)):
        raise record.error(
            f"the field {name!r} holds {str(stored)[:80]!r}, not a list of tools. Write each as a "
            "JSON schema, or rename the field."
        )
    return tools


def _is_tool(tool: Any) -> bool:
    return callable(tool) or (isinstance(tool, dict) and isinstance(function_of(tool), dict))


def with_integers(call: dict[str, Any], tools: list[Any]) -> dict[str, Any]:
    """Arrow turns 3 into 3.0 in a column that has 2.5. The tool's schema says which was meant."""
    function = function_of(call)
    for tool in tools:
        if _is_named(tool) and function_of(tool)["name"] == function["name"]:
            schema = function_of(tool).get("parameters")
            return with_function(call, arguments=_integers(function["arguments"], schema))
    return call


def _integers(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, dict) and isinstance(known := schema.get("properties"), dict):
        return {key: _integers(each, known.get(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_integers(each, schema.get("items")) for each in value]
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and schema.get("type") == "integer" else value


def _is_named(call: Any) -> bool:
    function = function_of(call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _unpacked(call: Any) -> Any:
    """Drops a call's nulls, also where its `function` is stored as JSON text."""
    call = plain(call)
    if isinstance(call, dict) and isinstance(call.get("function"), str):
        call["function"] = plain(parsed(call["function"]))
    return call


def _arguments(stored: Any) -> Any:
    if isinstance(stored, str):
        value = parsed(parsed(stored)) if stored.strip() else None  # Text in a JSON column.
        return {} if value is None else value if isinstance(value, dict) else stored
    return stored or {}


def _with_parsed_schema(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" in tool:
        tool = tool | {"function": parsed(tool["function"])}
    if _is_named(tool) and "parameters" in function_of(tool):
        return with_function(tool, parameters=parsed(function_of(tool)["parameters"]))
    return tool
