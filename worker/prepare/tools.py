"""Normalises tool definitions and tool calls into OpenAI's form."""

from dataclasses import dataclass
from typing import Any

from prepare.dialects import translate_tool
from prepare.errors import BadRow, quote
from prepare.values import fields_of, first_of, structured, without_nulls
from prepare.version import Version

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_CALL_KEYS = {"name", "id", "call_id", "tool_call_id", "type", "index", "cache_control"}


@dataclass
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: Any = None


def read_tools(value: Any, version: Version) -> list[dict[str, Any]]:
    # In a JSON schema, only these two can mean null.
    given = [
        without_nulls(structured(item, "a tool"), but=("default", "const"))
        for item in _listed(value, "tools")
    ]
    if version > Version.V1:
        given = [tool for item in given for tool in translate_tool(item)]
    tools = []
    for item in given:
        tool = item
        if not isinstance(tool, dict):
            raise BadRow(f"a tool must be an object, not {quote(tool)}")
        if "function" not in tool:
            tool = {"function": {key: field for key, field in tool.items() if key != "type"}}
        function = tool["function"] = structured(tool["function"], "a tool's function")
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"the tool {quote(item)} has no name")
        if isinstance(function.get("parameters"), str):
            function["parameters"] = structured(function["parameters"], "a tool's parameters") or {}
        tools.append(tool if "type" in tool else {"type": "function", **tool})
    return tools


def read_tool_calls(value: Any, message: str, version: Version) -> list[ToolCall]:
    what = f"a tool call of {message}"
    calls = []
    for item in _listed(value, what):
        call = fields_of(structured(item, what), what)
        function = call
        if call.get("function") is not None:
            function = fields_of(structured(call["function"], what), what)
        name = function.get("name")
        if not isinstance(name, str) or not name.strip():
            raise BadRow(f"{what} has no name")
        given = first_of(function, *_ARGUMENT_KEYS)
        if given is None and version > Version.V1:
            given = _other_arguments(call | function, what)
        arguments = structured(given, f"the arguments of {quote(name)} in {message}")
        if arguments is not None and not isinstance(arguments, dict):
            raise BadRow(f"the arguments of {quote(name)} must be an object, not {quote(given)}")
        calls.append(ToolCall(name, arguments or {}, call.get("id")))
    return calls


def _other_arguments(call: dict[str, Any], what: str) -> Any:
    given = first_of(call, *_ARGUMENT_KEYS, "input", "tool_input", "params", "kwargs")
    if given is None:
        for key in sorted(call.keys() - _CALL_KEYS - {"function"}):
            if call[key] is not None:
                raise BadRow(f'{what} has {quote(key)} and no "arguments"')
    return given


def drop_undeclared_nulls(call: ToolCall, tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The call's arguments without the nulls that a trip through Parquet adds.

    Those are the other tools' arguments, so a null that this tool declares is kept.
    """
    for tool in tools:
        schema = tool["function"].get("parameters")
        if tool["function"]["name"] == call.name and isinstance(schema, dict):
            declared = schema.get("properties", schema)
            if isinstance(declared, dict):
                return {k: v for k, v in call.arguments.items() if v is not None or k in declared}
    return call.arguments


def _listed(value: Any, what: str) -> list[Any]:
    value = structured(value, what)
    if value is None or value == {}:
        return []
    return value if isinstance(value, list) else [value]
