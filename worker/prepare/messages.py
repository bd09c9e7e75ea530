"""Normalises the messages of OpenAI's and ShareGPT's forms."""

import json
from dataclasses import dataclass, field
from typing import Any

from prepare.errors import BadRow, quote
from prepare.tools import ToolCall, read_tool_calls
from prepare.values import as_flag, as_text, fields_of, first_of, fold, structured

# The names under which rows and templates keep the assistant's reasoning.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

# ShareGPT gives a tool call a message of its own.
_CALL = "tool call"
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("tool_response", "function_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), _CALL),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_REASONING_PARTS = ("thinking", "reasoning")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url")


@dataclass
class Message:
    role: str
    content: str
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    # False for a weight of 0.
    trained: bool = True
    # Whether it belongs to the prompt of a prompt and completion.
    in_prompt: bool = False
    # `name` and `tool_call_id`, which some templates print.
    extras: dict[str, str] = field(default_factory=dict)


def read_messages(value: Any, column: str) -> list[Message]:
    items = structured(value, column)
    if not isinstance(items, list) or not items:
        raise BadRow(f"{column} must be a list of messages, not {quote(items)}")
    messages: list[Message] = []
    for number, item in enumerate(items, 1):
        what = f"message {number}"
        fields = fields_of(structured(item, what), what)
        role = _read_role(fields, what)
        message = _read_message(role, fields, what)
        last = messages[-1] if messages else None
        if role == _CALL and last and (last.role, last.trained) == ("assistant", message.trained):
            last.tool_calls += message.tool_calls
        else:
            messages.append(message)
    return messages


def _read_role(fields: dict[str, Any], what: str) -> str:
    written = first_of(fields, "role", "from")
    if written is None:
        raise BadRow(f"{what} has no role")
    if role := _ROLES.get(fold(str(written))):
        return role
    raise BadRow(f"role {quote(written)} is unknown; use system, user, assistant or tool")


def _read_message(role: str, fields: dict[str, Any], what: str) -> Message:
    content = first_of(fields, "content", "value")
    message = Message("assistant" if role == _CALL else role, "")
    if fields.get("weight") is not None:
        message.trained = as_flag(fields["weight"], f"the weight of {what}")
    for key in ("name", "tool_call_id"):
        if fields.get(key) is not None:
            message.extras[key] = as_text(fields[key], f"the {key} of {what}")
    calls = content if role == _CALL else first_of(fields, "tool_calls", "function_call")
    message.tool_calls = read_tool_calls(calls, what)
    if role == _CALL:
        if not message.tool_calls:
            raise BadRow(f"{what} is a tool call that calls nothing")
        return message
    if role == "assistant":
        content, message.reasoning = _split_reasoning(content, fields, what)
    elif message.tool_calls:
        raise BadRow(f"{what} calls a tool, which only the assistant can do")
    if content is not None or not message.tool_calls:
        message.content = read_content(content, f"the content of {what}", is_result=role == "tool")
    return message


def _split_reasoning(content: Any, fields: dict[str, Any], what: str) -> tuple[Any, str]:
    given = [fields.get(key) for key in REASONING_KEYS]
    if isinstance(content, list):
        parts = [part for part in content if _part_type(part) in _REASONING_PARTS]
        content = [part for part in content if _part_type(part) not in _REASONING_PARTS]
        texts = (first_of(part, *_REASONING_PARTS, "text") for part in parts)
        given.append("".join(as_text(text, f"the reasoning of {what}") for text in texts))
    distinct = {as_text(x, f"the reasoning of {what}") for x in given if x is not None}
    distinct = {text for text in distinct if text.strip()}
    if len(distinct) > 1:
        raise BadRow(f"{what} has two different reasonings")
    return content, "".join(distinct)


def read_content(value: Any, what: str, is_result: bool = False) -> str:
    """Joins content parts. Any other list or object is an answer or a result in JSON."""
    if not isinstance(value, list | dict):
        return as_text(value, what)
    parts = value if isinstance(value, list) else [value]
    types = [_part_type(part) for part in parts]
    if is_result:
        # A tool may return records that have a `type` of their own.
        is_parts = bool(parts) and all(
            isinstance(part, dict) and "type" in part and kind in _TEXT_PARTS + _MEDIA
            for part, kind in zip(parts, types, strict=True)
        )
    elif isinstance(value, dict):
        is_parts = "type" in value and types[0] in _TEXT_PARTS + _MEDIA
    else:
        is_parts = not parts or any(types)
    if not is_parts:
        return json.dumps(value, ensure_ascii=False, default=str)
    for part, kind in zip(parts, types, strict=True):
        if kind not in _TEXT_PARTS:
            raise BadRow(f"{what} has a part that is not text: {quote(kind or part)}")
    return "".join(as_text(p.get("text") if isinstance(p, dict) else p, what) for p in parts)


def _part_type(part: Any) -> str:
    if isinstance(part, str):
        return "text"
    if not isinstance(part, dict):
        return ""
    if isinstance(part.get("type"), str):
        return fold(part["type"])
    return next((kind for kind in (*_MEDIA, "text") if part.get(kind) is not None), "")
