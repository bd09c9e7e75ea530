"""Streams JSON lines, a JSON array, or objects that each span several lines."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, count, islice
from typing import TextIO

from prepare.columns import Columns
from prepare.errors import BadFile, BadRow
from prepare.readers.json_shapes import Shapes
from prepare.readers.record import Record
from prepare.values import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE

_CHUNK = 2**20
# Joining files leaves byte-order marks inside, and DOS tools end a file with Ctrl-Z.
_BLANK = " \t\n\ufeff\x1a"
_SKIP_BLANK = re.compile(f"[{_BLANK}]*")
# Only finds where a value ends, so numbers are left as text.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


def read_json(
    text: TextIO, is_array: bool, columns: Columns, warn: Callable[[str], None]
) -> Iterator[Record]:
    shapes, row, top = Shapes(columns), 1, list[str]()
    lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    # A whole file may be one line, of which the first chunk tells enough.
    while (first := text.readline(_CHUNK)) and not first.strip(_BLANK):
        row += first.endswith("\n")
    is_streamed = shapes.rows_start(first) or (is_array and not shapes.is_chat_a_line(first))
    if first and not is_streamed:
        rest = "" if first.endswith("\n") else text.readline(MAX_ROW_CHARACTERS + 1 - len(first))
        top = [first + rest, *islice(lines, 1)]
    if is_streamed or (len(top) == 2 and _spans_lines(*top)):
        yield from _read_values(_Scanner(text, "".join(top) or first, row), shapes, warn)
    else:
        yield from _read_lines(chain(top, lines), row)


def _spans_lines(first: str, second: str) -> bool:
    """Whether the first value goes on in the second line, rather than being cut short."""
    first = first.strip(_BLANK)
    if first.endswith(("}", "},")) and second.lstrip(_BLANK)[:1] in ("{", ""):
        return False
    return first == "{" or (first.endswith(("{", "[", ",")) and not second.startswith("{"))


def _read_lines(lines: Iterator[str], first_row: int) -> Iterator[Record]:
    for row, line in enumerate(lines, first_row):
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield Record(row, BadRow(TOO_LARGE), len(line))
            while line and not line.endswith("\n"):
                line = next(lines, "")
        elif content := line.strip(_BLANK):
            yield Record(row, content.removesuffix(","), len(line))


class _Scanner:
    """Takes JSON values from a stream, holding little more than one in memory."""

    def __init__(self, text: TextIO, start: str, line: int) -> None:
        self._text, self._buffer, self._at = text, start, 0
        self._first_line = line

    def peek(self) -> str:
        """The next character that is not blank, or "" at the end."""
        while True:
            blank = _SKIP_BLANK.match(self._buffer, self._at)
            self._at = blank.end() if blank else self._at
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def ahead(self) -> tuple[str, int]:
        """A text that holds the beginning of the next value, and where that starts."""
        self.peek()
        if len(self._buffer) - self._at < _CHUNK // 2:
            self._read_more()
        return self._buffer, self._at

    def go_to(self, at: int) -> None:
        self._at = at

    def take(self, row: int) -> Record:
        self.peek()
        while True:
            try:
                _, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise BadFile(TOO_DEEP, row) from None
            except json.JSONDecodeError as error:
                # Any other error lies well inside the buffer, and more text would not mend it.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise BadFile(TOO_LARGE, row) from None
                if not cut or not self._read_more():
                    raise self.invalid(error.msg.removesuffix(" at"), row, error.pos) from None
        content, self._at = self._buffer[self._at : end], end
        too_large = len(content) > MAX_ROW_CHARACTERS
        return Record(row, BadRow(TOO_LARGE) if too_large else content, len(content))

    def invalid(self, problem: str, row: int, at: int | None = None) -> BadFile:
        line = self._first_line + self._buffer.count("\n", 0, self._at if at is None else at)
        return BadFile(f"the file is not valid JSON: {problem} at line {line}", row)

    def _read_more(self) -> bool:
        more = self._text.read(_CHUNK)
        if more:
            self._first_line += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _read_values(
    scanner: _Scanner, shapes: Shapes, warn: Callable[[str], None]
) -> Iterator[Record]:
    rows = count(1)
    while start := scanner.peek():
        if start == "[" and not shapes.is_chat(*scanner.ahead()):
            yield from _read_array(scanner, rows)
        elif rows_start := shapes.rows_start(*scanner.ahead()):
            scanner.go_to(rows_start)
            yield from _read_array(scanner, rows)
            _skip_members(scanner, warn)
        else:
            yield scanner.take(next(rows))
            scanner.skip(",")


def _read_array(scanner: _Scanner, rows: Iterator[int]) -> Iterator[Record]:
    scanner.skip("[")
    while not scanner.skip("]"):
        if not scanner.peek():
            raise scanner.invalid("it ends before the array's closing bracket", next(rows))
        yield scanner.take(next(rows))
        if not scanner.skip(",") and scanner.peek() not in ("]", ""):
            raise scanner.invalid("a comma is missing", next(rows))


def _skip_members(scanner: _Scanner, warn: Callable[[str], None]) -> None:
    """Passes what follows the rows in the object that wraps them."""
    while scanner.skip(",") and scanner.peek() != "}":
        name = scanner.take(0).content
        scanner.skip(":")
        if scanner.peek() == "[":
            items = sum(1 for _ in _read_array(scanner, count(1)))
            warn(f"skipped the list {name} that follows the rows (items: {items})")
        else:
            scanner.take(0)
    if not scanner.skip("}"):
        raise scanner.invalid("the object around the rows does not close", 0)
