"""Anthropic's Messages API, whose text and thinking blocks need no translation."""

from typing import Any

from prepare.dialects.parts import Call, Part, Result


def read_part(part: dict[str, Any]) -> Part | None:
    if part.get("type") == "tool_use":
        return Call(part)
    if part.get("type") == "tool_result":
        return Result(part.get("content") or "", part.get("tool_use_id"))
    return None


def read_tool(tool: dict[str, Any]) -> list[Any] | None:
    if "input_schema" not in tool:
        return None
    described = {key: tool[key] for key in ("name", "description") if key in tool}
    return [described | {"parameters": tool["input_schema"]}]
