from typing import Any, NamedTuple

from prepare.errors import BadRow
from prepare.values import check_limits, parse_json, without_nulls


class Record(NamedTuple):
    """A row as its file holds it. Parsing is left to `value`, which runs on any core."""

    # Counted from 1.
    row: int
    # JSON text, a table's cells by column, or why the row cannot be read.
    content: str | dict[str, Any] | BadRow
    # Roughly, in bytes.
    size: int
    # Whether it comes from a text file, whose length says nothing of an example's.
    is_document: bool = False

    def value(self) -> Any:
        if isinstance(self.content, BadRow):
            raise self.content
        if isinstance(self.content, str):
            return parse_json(self.content, "the row")
        check_limits(self.content)
        # Arrow gives every struct the fields of all the others in its column, as nulls.
        return {name: without_nulls(cell) for name, cell in self.content.items()}
