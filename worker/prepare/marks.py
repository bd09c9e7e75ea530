"""Finds where a template puts each piece of a chat.

The chat is rendered a second time with numbered marks around its pieces. If removing the marks
gives the first text back, they did not sway the template, and their places are exact.

Most chats are laid out like an earlier one with the same roles. If putting this chat's pieces into
that layout gives the text, the second rendering is saved.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from itertools import accumulate, pairwise
from typing import NamedTuple

_MAX_OUTLINES = 256
_MAX_OUTLINE_CHARACTERS = 2**14


class Kind(Enum):
    CONTENT = "content"
    REASONING = "reasoning"
    CALL = "tool call"


class Place(NamedTuple):
    """A piece's characters, and the ends of the text around it that holds no other mark."""

    before: int
    start: int
    end: int
    after: int


@dataclass
class Piece:
    # The index of its message.
    message: int
    kind: Kind
    text: str
    # Empty if the template leaves it out or cuts an end off.
    places: list[Place] = field(default_factory=list)


class Outline(NamedTuple):
    """A text cut at its marks. Piece i opens with mark 2i and closes with mark 2i + 1."""

    marks: list[int]
    # One more than the marks. None stands for the whole of the piece that it lies in.
    stretches: list[str | None]


class Marks:
    def __init__(self, text: str) -> None:
        self._text = text
        # Changes of case and JSON's escapes leave these characters alone.
        self._sign = "~@#"
        while self._sign in text:
            self._sign += "#" * len(self._sign)
        self.pieces: list[Piece] = []

    def wrap(self, text: str, message: int, kind: Kind) -> str:
        """Marks `text` inside its outer white space, which templates often trim."""
        number, sign = 2 * len(self.pieces), self._sign
        start, core = len(text) - len(text.lstrip()), text.strip()
        self.pieces.append(Piece(message, kind, core))
        return f"{text[:start]}{sign}{number};{core}{sign}{number + 1};{text[start + len(core) :]}"

    def locate(
        self, render: Callable[[], str], roles: Hashable, known: dict[Hashable, Outline]
    ) -> bool:
        """Fills in the pieces' places. False if the marks change what the template writes.

        `render` renders the marked chat. `known` keeps this template's outlines between chats.
        """
        shape = roles, tuple((piece.message, piece.kind) for piece in self.pieces)
        if shape in known and self._place(known[shape]):
            return True
        outline = self._cut(render())
        if not outline or not self._place(outline):
            return False
        if len(known) == _MAX_OUTLINES:
            known.clear()
        if sum(map(len, filter(None, outline.stretches))) <= _MAX_OUTLINE_CHARACTERS:
            known[shape] = outline
        return True

    def _cut(self, marked: str) -> Outline | None:
        first, *rest = marked.split(self._sign)
        outline = Outline([], [first])
        for part in rest:
            number, _, stretch = part.partition(";")
            if not number.isdecimal() or int(number) >= 2 * len(self.pieces):
                return None
            piece, closes = divmod(int(number), 2)
            is_whole = not closes and stretch == self.pieces[piece].text
            outline.marks.append(int(number))
            outline.stretches.append(None if is_whole else stretch)
        return outline

    def _place(self, outline: Outline) -> bool:
        stretches = [
            self.pieces[outline.marks[at - 1] // 2].text if stretch is None else stretch
            for at, stretch in enumerate(outline.stretches)
        ]
        if "".join(stretches) != self._text:
            return False
        positions = list(accumulate(map(len, stretches), initial=0))
        for at, (opening, closing) in enumerate(pairwise(outline.marks)):
            if opening % 2 == 0 and closing == opening + 1:
                self.pieces[opening // 2].places.append(Place(*positions[at : at + 4]))
        return True
