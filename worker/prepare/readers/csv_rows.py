"""Reads CSV and TSV. The header, and so the delimiter, is found by the column names in it."""

import csv
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from prepare.columns import Columns
from prepare.errors import BadFile, BadRow, quote
from prepare.readers.record import Record
from prepare.unread import NOT_LOADED
from prepare.values import MAX_ROW_CHARACTERS, TOO_LARGE, fold

_DELIMITERS = ",;\t|"
_LINES_SEARCHED_FOR_HEADER = 50
_MAX_HEADER_CHARACTERS = 2**16


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    # Whether a space follows each delimiter, as in a file that was typed.
    spaced: bool


def read_csv(
    text: TextIO, usual_delimiter: str, columns: Columns, warn: Callable[[str], None]
) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _bounded_lines(text)
    top = list(islice(lines, _LINES_SEARCHED_FOR_HEADER))
    if not any(line.strip() for line in top):
        return
    header = _find_header(top, usual_delimiter, columns)
    if titles := sum(bool(line.strip(_DELIMITERS + ' "\n')) for line in top[: header.line - 1]):
        warn(f"skipped the text above the header, which is row {header.line} (lines: {titles})")
    wanted = {at: name for at, name in enumerate(header.names) if columns.is_read(name)}
    for name in filter(columns.is_known, header.names):
        if header.names.count(name) > 1:
            raise BadFile(f"two columns are named {quote(name)}; rename one", header.line)
    known = {at for at, name in wanted.items() if columns.is_known(name)}
    repeats = padded = 0
    for row, cells in _read_cells(chain(top[header.line :], lines), header):
        if isinstance(cells, BadRow):
            yield Record(row, cells, 0)
        elif [fold(cell) for cell in cells] == header.names:
            repeats += 1
        elif any(cell.strip() for cell in cells):
            padded += any(cell != cell.strip(" ") for at, cell in enumerate(cells) if at in known)
            yield Record(row, _by_column(cells, header, wanted), sum(map(len, cells)))
    if repeats:
        warn(f"skipped the rows that repeat the header (rows: {repeats})")
    if padded:
        warn(f"kept the spaces with which some cells begin or end (rows: {padded})")


def has_header(head: str, columns: Columns) -> bool:
    """Whether a text begins as a table does, and not as prose that has a column's name in it."""
    top = head.splitlines()[:_LINES_SEARCHED_FOR_HEADER] or [""]
    try:
        header = _find_header(top, ",", columns)
    except (BadFile, csv.Error):
        return False
    return header.line == 1 or sum(map(columns.is_known, header.names)) > 1


def _bounded_lines(text: TextIO) -> Iterator[str]:
    for row, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 2), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS + 1:
            raise BadFile(TOO_LARGE, row)
        yield line.strip("\ufeff\x1a")


def _find_header(top: list[str], usual_delimiter: str, columns: Columns) -> _Header:
    candidates = [
        # The first of the widest, so a single column has the usual delimiter.
        max(
            (
                _split_header(number, line[:_MAX_HEADER_CHARACTERS], d)
                for d in usual_delimiter + _DELIMITERS
            ),
            key=lambda header: (columns.recognises(header.names), len(header.names)),
        )
        for number, line in enumerate(top, 1)
    ]
    widest_above = 1
    for header in candidates:
        width, known = sum(map(bool, header.names)), sum(map(columns.is_known, header.names))
        # One known name under a line as wide is more likely a cell that happens to say "text".
        is_cell = known == 1 and widest_above >= max(width, 2)
        if columns.recognises(header.names) and not is_cell:
            return header
        widest_above = max(widest_above, width)
    likeliest = next(
        (
            h
            for h in candidates
            if sum(map(bool, h.names)) > 1 or any(map(columns.is_known, h.names))
        ),
        candidates[0],
    )
    raise BadFile(columns.explain_unknown(likeliest.names), likeliest.line)


def _split_header(number: int, line: str, delimiter: str) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    spaced = line.count(delimiter + " ") == len(cells) - 1 > 0
    return _Header(number, [fold(cell) for cell in cells], delimiter, spaced)


def _read_cells(lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yields each row's cells with the line on which it starts."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(
        remembered(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
    )
    while True:
        row = header.line + reader.line_num + 1
        taken.clear()
        try:
            yield row, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                raise BadFile(TOO_LARGE, row) from None
            if len(taken) > 1 or "end of data" in str(error):
                # There is no telling where the next row starts.
                raise BadFile("a quote opens a cell and none closes it", row) from None
            if header.delimiter == "\t":
                # Many writers of TSV quote nothing, so a quote is only text.
                yield row, taken[0].rstrip("\n").split("\t")
            else:
                yield row, BadRow('text follows a closing quote; write a quote in a cell as ""')


def _by_column(
    cells: list[str], header: _Header, wanted: dict[int, str]
) -> dict[str, Any] | BadRow:
    width = max(at for at, name in enumerate(header.names, 1) if name)
    if any(cell.strip() for cell in cells[width:]):
        return BadRow(
            f"the row has {len(cells)} cells and the header names {width}; "
            f"put quotes around a cell that holds {quote(header.delimiter)}"
        )
    others = {name: NOT_LOADED for name, cell in zip(header.names, cells, strict=False) if cell}
    others.pop("", None)
    return others | {n: cells[at] or None if at < len(cells) else None for at, n in wanted.items()}
