"""What a part of a message can be, in any dialect."""

from typing import Any, NamedTuple


class Text(NamedTuple):
    text: Any


class Reasoning(NamedTuple):
    text: Any


class Call(NamedTuple):
    # With `name` and `arguments`, or as JSON text.
    call: Any


class Result(NamedTuple):
    content: Any
    call_id: Any = None
    name: Any = None


Part = Text | Reasoning | Call | Result
