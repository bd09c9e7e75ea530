"""Accounts for the columns and message keys that training leaves out."""

import re
from collections.abc import Collection
from typing import Any

from prepare.errors import BadRow, quote

# Stands for a cell that a table's reader did not load.
NOT_LOADED = "not loaded"

_MEDIA = frozenset(
    name + ending
    for name in ("image", "img", "picture", "video", "audio", "attachment")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
) | {"pixel_values", "input_features", "image_grid_thw"}
_PLACEHOLDER = re.compile(r"<\|?(image|img|video|audio)", re.IGNORECASE)
_QUESTIONS = ("input", "instruction", "choices", "options")
# What an answer was written from.
_GROUNDS = frozenset(
    {
        *("context", "contexts", "passage", "passages", "document", "documents", "evidence"),
        *("history", "chat_history", "conversation_history", "tools", "functions"),
        *("system_message", *_QUESTIONS),
    }
)
# Marks on parts of a text, which only pre-tokenised rows can have.
_SPANS = frozenset(
    {"train_detail", "training_detail", "completion_mask", "assistant_masks", "loss_mask"}
    | {"label_ids", "target_ids"}
)
MEANINGFUL = _MEDIA | _GROUNDS | _SPANS


def unread_names(fields: dict[str, Any], read: Collection[str]) -> list[str]:
    return [name for name in fields if name not in read and not _is_empty(fields[name])]


def check_unread(unread: dict[str, Any], form: str, texts: list[str], what: str) -> None:
    """Refuses a row that means something else without these. `texts` are what it trains on."""
    for name in sorted(unread.keys() & MEANINGFUL):
        if name in _MEDIA and form == "text" and not _PLACEHOLDER.search(texts[0]):
            continue
        # A whole chat has its question, and a text needs none.
        is_asked = name in _QUESTIONS and form not in ("prompt", "instruction")
        is_plain = form in ("text", "input_ids")
        if name in _GROUNDS and (is_plain or is_asked or _is_within(unread[name], texts)):
            continue
        advice = "Temper trains on text alone"
        if name in _GROUNDS:
            advice = "move it into the prompt (data.columns can name Alpaca's input)"
        elif name in _SPANS:
            advice = "give labels beside input_ids, or mark whole messages with weight: 0"
        raise BadRow(
            f"the {what} {quote(name)} would be left out, which changes the row's meaning; "
            f"{advice}, or add it to data.ignore_columns"
        )


def _is_within(value: Any, texts: list[str]) -> bool:
    """Whether the messages already hold it, as when they were made from it."""
    if isinstance(value, dict):
        return _is_within(value.get("content", list(value.values())), texts)
    if isinstance(value, list):
        return all(_is_within(item, texts) for item in value)
    return value is None or any(str(value).strip() in text for text in texts)


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}")
    return value is None or (isinstance(value, list | dict) and not value)
