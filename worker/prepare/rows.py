"""Normalises a row of any form into a chat, a text or tokens."""

import re
from array import array
from dataclasses import dataclass, replace
from typing import Any

from prepare.errors import BadRow, quote
from prepare.messages import Message, read_content, read_messages
from prepare.tools import read_tools
from prepare.values import as_flag, as_text, fields_of, first_of, structured

IGNORED = -100
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,99}(\.0*)?")


@dataclass
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]]
    template_args: dict[str, Any]
    # A prompt and its completion, which a model with no chat template learns as plain text.
    is_pair: bool = False


@dataclass
class Tokens:
    ids: "array[int]"
    labels: "array[int]"


def read_tokens(fields: dict[str, Any], notes: dict[str, str]) -> Tokens:
    ids = _integers(fields["input_ids"], "input_ids")
    labels = _parallel_list(fields, "labels", len(ids)) or array("i", ids)
    mask = _parallel_list(fields, "attention_mask", len(ids))
    if mask and 0 in mask:
        notes["padding_removed"] = f"attention_mask marks {mask.count(0)} tokens as padding"
        ids, labels = (
            array("i", (value for value, real in zip(values, mask, strict=True) if real))
            for values in (ids, labels)
        )
    return Tokens(ids, labels)


def _parallel_list(fields: dict[str, Any], name: str, length: int) -> "array[int] | None":
    if fields.get(name) is None:
        return None
    values = _integers(fields[name], name)
    if len(values) != length:
        raise BadRow(f"{name} has {len(values)} values and input_ids has {length}")
    return values


def _integers(value: Any, what: str) -> "array[int]":
    values = structured(value, what)
    if not isinstance(values, list):
        raise BadRow(f"{what} must be a list of whole numbers, not {quote(values)}")
    if set(map(type, values)) != {int}:
        for item in values:
            if not _WHOLE_NUMBER.fullmatch(str(item)):
                raise BadRow(f"{what} holds {quote(item)}, which is not a whole number")
        values = [int(str(item).partition(".")[0]) for item in values]
    try:
        return array("i", values)
    except OverflowError:
        worst = quote(max(values, key=abs))
        raise BadRow(f"{what} holds {worst}, which is outside any vocabulary") from None


def read_chat(form: str, fields: dict[str, Any]) -> Chat:
    is_pair = False
    if form == "instruction":
        messages = _alpaca_messages(fields)
    elif form == "prompt":
        prompt = _side(fields, "prompt", "user")
        messages = [replace(message, in_prompt=True) for message in prompt]
        messages += _side(fields, "completion", "assistant")
        is_pair = not any(isinstance(fields[name], list) for name in ("prompt", "completion"))
    else:
        messages = read_messages(fields[form], form)
    if fields.get("system") not in (None, "") and messages[0].role != "system":
        messages.insert(0, Message("system", read_content(fields["system"], "system")))
    tools = read_tools(first_of(fields, "tools", "functions"))
    return Chat(messages, tools, _template_args(fields), is_pair and len(messages) == 2)


def _side(fields: dict[str, Any], name: str, role: str) -> list[Message]:
    value = fields[name]
    if isinstance(value, list) and value and "role" in _keys(value[0]):
        return read_messages(value, name)
    return [Message(role, read_content(value, name))]


def _keys(value: Any) -> dict[str, Any]:
    return fields_of(value, "a message") if isinstance(value, dict) else {}


def _alpaca_messages(fields: dict[str, Any]) -> list[Message]:
    history = structured(fields.get("history"), "history") or []
    if not isinstance(history, list) or any(type(x) is not list or len(x) != 2 for x in history):
        raise BadRow("history must be a list of [instruction, output] pairs")
    messages = [
        Message(role, as_text(text, "a turn of history"))
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    parts = [as_text(fields[n], n) for n in ("instruction", "input") if fields.get(n) is not None]
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise BadRow("instruction is missing")
    answer = read_content(fields["output"], "output")
    return [*messages, Message("user", question), Message("assistant", answer)]


def _template_args(fields: dict[str, Any]) -> dict[str, Any]:
    what = "the row's template arguments"
    given = structured(first_of(fields, "template_args", "chat_template_kwargs"), what) or {}
    if not isinstance(given, dict):
        raise BadRow(f"{what} must be an object, not {quote(given)}")
    args = {name: value for name, value in given.items() if value is not None}
    thinking = args.get("enable_thinking", fields.get("enable_thinking"))
    if thinking not in (None, ""):
        args["enable_thinking"] = as_flag(thinking, "enable_thinking")
    return args
