"""Counts rows, and reports them as a DataSummary."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from prepare.encoder import Outcome

_EXAMPLES_PER_NOTE = 5
_SMALLEST_BUCKET = 16


@dataclass
class Tally:
    """Holds only what JSON can, and files by index, so that the cache can keep it."""

    rows_read: int = 0
    rows_kept: int = 0
    rows_held_out: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    # By reason: "rows", "dropped", and "examples" as [file, row, cause].
    notes: dict[str, dict[str, Any]] = field(default_factory=dict)
    # Bucket i counts the examples of up to 16 * 2**i tokens.
    buckets: list[int] = field(default_factory=list)

    def count_held_out(self) -> None:
        self.rows_read += 1
        self.rows_held_out += 1

    def count(self, file: int, outcome: Outcome) -> None:
        self.rows_read += 1
        for reason, cause in outcome.notes.items():
            empty = {"rows": 0, "dropped": outcome.tokens is None, "examples": []}
            note = self.notes.setdefault(reason, empty)
            note["rows"] += 1
            if len(note["examples"]) < _EXAMPLES_PER_NOTE:
                note["examples"].append([file, outcome.row, cause])
        if outcome.tokens is not None:
            length = len(outcome.tokens.ids)
            self.rows_kept += 1
            self.tokens += length
            self.supervised_tokens += outcome.targets
            bucket = ((length - 1) // _SMALLEST_BUCKET).bit_length()
            self.buckets += [0] * (bucket + 1 - len(self.buckets))
            self.buckets[bucket] += 1

    def explain_drops(self, names: list[str]) -> str:
        commonest, _ = Counter({r: n["rows"] for r, n in self.notes.items()}).most_common(1)[0]
        example = _examples(self.notes[commonest], names)[0]
        return f"every row of {self.rows_read} was dropped, such as {example}"

    def summary(self, names: list[str], max_length: int) -> dict[str, Any]:
        counts = {
            "rows_read": self.rows_read,
            "rows_kept": self.rows_kept,
            "rows_dropped": self.rows_read - self.rows_kept - self.rows_held_out,
            "rows_held_out": self.rows_held_out,
            "tokens": self.tokens,
            "supervised_tokens": self.supervised_tokens,
        }
        notes = [
            {
                "reason": reason,
                "rows": str(note["rows"]),
                "dropped": note["dropped"],
                "examples": _examples(note, names),
            }
            for reason, note in sorted(self.notes.items())
        ]
        lengths = [
            {"max_tokens": str(min(_SMALLEST_BUCKET << at, max_length)), "examples": str(count)}
            for at, count in enumerate(self.buckets)
            if any(self.buckets[: at + 1])
        ]
        return {name: str(n) for name, n in counts.items()} | {"notes": notes, "lengths": lengths}


def _examples(note: dict[str, Any], names: list[str]) -> list[str]:
    return [f"{names[file]} row {row}: {cause}" for file, row, cause in note["examples"]]
