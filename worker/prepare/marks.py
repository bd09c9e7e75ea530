"""Finds where a template puts each piece of a chat.

The chat is rendered a second time with numbered marks around its pieces. If removing the marks
gives the first text back, they did not sway the template, and their places are exact.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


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
    # Empty if the template leaves it out or cuts an end off.
    places: list[Place] = field(default_factory=list)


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
        self.pieces.append(Piece(message, kind))
        start, core = len(text) - len(text.lstrip()), text.strip()
        return f"{text[:start]}{sign}{number};{core}{sign}{number + 1};{text[start + len(core) :]}"

    def locate(self, marked: str) -> bool:
        """Fills in the pieces' places. False if the marks changed what the template wrote."""
        first, *rest = marked.split(self._sign)
        numbers, stretches, positions = [], [first], [0, len(first)]
        for part in rest:
            number, _, stretch = part.partition(";")
            if not number.isdecimal() or int(number) >= 2 * len(self.pieces):
                return False
            numbers.append(int(number))
            stretches.append(stretch)
            positions.append(positions[-1] + len(stretch))
        if "".join(stretches) != self._text:
            return False
        for at, opening in enumerate(numbers[:-1]):
            if opening % 2 == 0 and numbers[at + 1] == opening + 1:
                self.pieces[opening // 2].places.append(Place(*positions[at : at + 4]))
        return True
