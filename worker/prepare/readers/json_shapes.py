"""Tells, from its beginning, whether a JSON value is a row or holds the rows."""

import json
import re
from contextlib import suppress
from typing import Any

from prepare.columns import Columns
from prepare.values import fold
from prepare.version import Version

_WRAPPERS = (
    *("data", "rows", "records", "examples", "instances", "items", "samples", "entries"),
    *("dataset", "train", "training", "training_data", "train_data", "chats", "conversations"),
)
_GAP = re.compile(r"[\s\ufeff,:]*")
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


class Shapes:
    """Each method looks at the value that starts at `at`, of which `text` may hold only a part."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._is_v1 = columns.version is Version.V1

    def is_chat(self, text: str, at: int = 0) -> bool:
        """Whether it is a list of messages, with no object around it."""
        return self._is_message(_first_item(text, at)) and not self._is_v1

    def is_chat_a_line(self, line: str) -> bool:
        return line.rstrip(", \t\n").endswith("]") and self.is_chat(line)

    def rows_start(self, text: str, at: int = 0) -> int:
        """Where the list of rows starts in an object such as {"data": [...]}, or 0."""
        at = _past_gap(text, at)
        if self._is_v1 or not text.startswith("{", at):
            return 0
        at, found = at + 1, 0
        # The members are read until the object or the text ends, since a later one may make a row.
        with suppress(ValueError, RecursionError):
            while True:
                key, at = _DECODER.raw_decode(text, _past_gap(text, at))
                name, at = fold(str(key)), _past_gap(text, at)
                if not found and name in _WRAPPERS and self._is_row(_first_item(text, at), name):
                    found = at
                elif self._columns.is_known(name):
                    return 0
                _, at = _DECODER.raw_decode(text, at)
        return found

    def _is_message(self, value: Any) -> bool:
        names = _names(value)
        return not self._columns.recognises(names) and not {"role", "from"}.isdisjoint(names)

    def _is_row(self, value: Any, wrapper: str) -> bool:
        if isinstance(value, list):
            return bool(value) and self._is_message(value[0])
        names = _names(value)
        if self._columns.is_known(wrapper):
            # Its items may be the turns of one row.
            return not {"messages", "conversations"}.isdisjoint(names)
        return self._columns.recognises(names) and {"role", "from"}.isdisjoint(names)


def _first_item(text: str, at: int) -> Any:
    at = _past_gap(text, at)
    with suppress(ValueError, RecursionError):
        if text.startswith("[", at):
            return _DECODER.raw_decode(text, _past_gap(text, at + 1))[0]
    return None


def _names(value: Any) -> list[str]:
    return [fold(key) for key in value] if isinstance(value, dict) else []


def _past_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at
