"""Translates other vendors' rows into OpenAI's form, from which a Message is read.

A dialect is known by the keys of each part or tool, so a row may mix them.
"""

from typing import Any

from prepare.dialects import anthropic, bedrock, gemini, llamafactory
from prepare.dialects.parts import Call, Part, Reasoning, Result, Text
from prepare.errors import BadRow, quote
from prepare.flags import is_trained
from prepare.values import as_text, fields_of, first_of, structured

COLUMNS = frozenset((*bedrock.COLUMNS, *gemini.COLUMNS))
_PART_READERS = (anthropic.read_part, bedrock.read_part, gemini.read_part, llamafactory.read_part)


def translate_columns(fields: dict[str, Any]) -> dict[str, Any]:
    """Adds `system` and `tools` from the columns that stand for them."""
    if COLUMNS.isdisjoint(fields):
        return fields
    given = bedrock.read_columns(fields) | gemini.read_columns(fields)
    return fields | {name: value for name, value in given.items() if not fields.get(name)}


def translate_tool(tool: Any) -> list[Any]:
    if not isinstance(tool, dict) or "function" in tool:
        return [tool]
    readings = (dialect.read_tool(tool) for dialect in (anthropic, bedrock, gemini))
    return next((tools for tools in readings if tools is not None), [tool])


def translate_message(fields: dict[str, Any], what: str) -> list[dict[str, Any]]:
    """One message may become several, since each tool result is a message of its own."""
    if fields.get("parts") is not None and fields.get("content") is None:
        fields = gemini.read_message(fields)
    if not isinstance(content := first_of(fields, "content", "value"), list):
        return [fields]
    parts = [_read_part(part, what) for part in content]
    if not any(parts):
        return [fields]
    messages, kept, calls = [], list[Any](), []
    for part, written in zip(parts, content, strict=True):
        match part:
            case Result(result, call_id, name):
                ids = {"tool_call_id": call_id, "name": name}
                messages.append({"role": "tool", "content": result, **ids})
            case Call(given):
                call = structured(given, f"a tool call of {what}")
                calls += call if isinstance(call, list) else [call]
            case Text(text) | Reasoning(text):
                kind = "text" if isinstance(part, Text) else "reasoning"
                kept.append({"type": kind, "text": as_text(text, f"a part of {what}")})
            case None:
                kept.append(written)
    if calls and fields.get("tool_calls"):
        raise BadRow(f"{what} has tool calls both in its content and in tool_calls")
    if kept or calls:
        messages.append(fields | {"content": kept} | ({"tool_calls": calls} if calls else {}))
    return messages


def _read_part(written: Any, what: str) -> Part | None:
    if not isinstance(written, dict):
        return None
    part = fields_of(written, f"a part of {what}")
    if "type" in part and not is_trained(part, f"a part of {what}"):
        raise BadRow(
            f"{what} marks only its part {quote(first_of(part, 'text', 'value'))} as not to be "
            "trained; mark the whole message"
        )
    for read in _PART_READERS:
        if (found := read(part)) is not None:
            return found
    return None
