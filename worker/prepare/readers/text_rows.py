"""Reads a text file as one document."""

from collections.abc import Iterator
from typing import TextIO

from prepare.readers.record import Record

_PART_CHARACTERS = 2**20


def read_document(text: TextIO) -> Iterator[Record]:
    """A long file comes in parts that end with a paragraph, each numbered by its first line."""
    line, part = 1, ""
    while part := part + text.read(_PART_CHARACTERS - len(part)):
        end = len(part)
        if end == _PART_CHARACTERS:
            cuts = (part.rfind(gap, end // 2) + len(gap) for gap in ("\n\n", "\n", " "))
            end = next((cut for cut in cuts if cut > end // 2), end)
        if content := part[:end].strip("\n\ufeff\x1a").rstrip():
            yield Record(line, {"text": content}, end, is_document=True)
        line, part = line + part.count("\n", 0, end), part[end:]
