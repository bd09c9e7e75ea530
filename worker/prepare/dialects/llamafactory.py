"""LlamaFactory's newer form, in which every part is a `type` and a `value`."""

from typing import Any

from prepare.dialects.parts import Call, Part, Reasoning, Text


def read_part(part: dict[str, Any]) -> Part | None:
    if part.get("value") is None:
        return None
    if part.get("type") == "text":
        return Text(part["value"])
    if part.get("type") == "reasoning":
        return Reasoning(part["value"])
    return Call(part["value"]) if part.get("type") in ("tool_call", "tool_calls") else None
