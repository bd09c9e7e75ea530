"""Writes PrepareEvents as protobuf JSON."""

import json
import re
import signal
import time
from typing import Any, BinaryIO

from prepare.errors import Cancelled

_SECONDS_BETWEEN_PROGRESS = 0.25
_MAX_MESSAGE_CHARACTERS = 2000
_MAX_WARNINGS = 50
# What a terminal would obey, and what reorders the text around it.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(message: str) -> str:
    """A message as one line of bounded length, whatever names and values it quotes."""
    if len(message) > _MAX_MESSAGE_CHARACTERS:
        half = _MAX_MESSAGE_CHARACTERS // 2
        message = f"{message[:half]}...{message[-half:]}"
    return _CONTROL.sub(lambda code: code[0].encode("unicode_escape").decode(), message)


def bounded(warnings: list[str]) -> list[str]:
    distinct = list(dict.fromkeys(warnings))
    rest = len(distinct) - _MAX_WARNINGS
    return [*map(printable, distinct[:_MAX_WARNINGS]), *[f"{rest:,} more warnings"] * (rest > 0)]


class Events:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._activity = ""
        self._progress_due = 0.0

    def send(self, kind: str, body: dict[str, Any]) -> None:
        # Protobuf refuses the lone surrogates that a message about a broken file may quote.
        line = json.dumps({kind: body}, ensure_ascii=False).encode(errors="replace")
        try:
            self._stream.write(line + b"\n")
            self._stream.flush()
        except BrokenPipeError:
            raise Cancelled(signal.SIGPIPE) from None

    def progress(self, activity: str, rows: int = 0, fraction: float | None = None) -> None:
        """Reports each new activity and its end, and a few times a second in between."""
        now = time.monotonic()
        if activity == self._activity and now < self._progress_due and fraction != 1:
            return
        self._activity, self._progress_due = activity, now + _SECONDS_BETWEEN_PROGRESS
        body: dict[str, Any] = {"activity": activity, "rows": str(rows)}
        if fraction is not None:
            body["fraction"] = fraction
        self.send("progress", body)

    def failure(self, kind: str, message: str, field: str = "") -> None:
        self.send("failure", {"message": printable(message), "kind": kind, "field": field})
