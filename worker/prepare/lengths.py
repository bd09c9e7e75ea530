"""Applies data.max_length and data.too_long to a row's examples."""

from itertools import pairwise

from prepare.request import RowOptions
from prepare.token_rows import IGNORED, Tokens


def fit(
    examples: list[Tokens], options: RowOptions, is_split: bool, notes: dict[str, str]
) -> tuple[list[Tokens], int]:
    """Returns the examples that have something to learn, and their count of targets."""
    length, limit = max(len(tokens.ids) for tokens in examples), options.max_length
    cause = "it has nothing to learn: no token after the first is a target"
    if length > limit:
        cause = f"it has {length} tokens and max_length is {limit}"
        if options.too_long in ("drop", "fail"):
            return _dropped(notes, "too_long", cause)
        if is_split:
            examples = [piece for tokens in examples for piece in _pieces(tokens, limit)]
        else:
            examples = [tokens[:limit] for tokens in examples]
        notes["split" if is_split else "truncated"] = cause
        cause += ", which leaves no target"
    kept, total = [], 0
    for tokens in examples:
        if tokens.ids:
            tokens.labels[0] = IGNORED
        if targets := len(tokens.labels) - tokens.labels.count(IGNORED):
            kept.append(tokens)
            total += targets
    return (kept, total) if kept else _dropped(notes, "no_targets", cause)


def _pieces(tokens: Tokens, limit: int) -> list[Tokens]:
    length = len(tokens.ids)
    starts = list(range(0, length, limit))
    if length > limit and starts[-1] == length - 1:
        # A lone EOS would have no token to be learnt from.
        starts[-1] -= 1
    return [tokens[start:end] for start, end in pairwise([*starts, length])]


def _dropped(notes: dict[str, str], reason: str, cause: str) -> tuple[list[Tokens], int]:
    notes.clear()
    notes[reason] = cause
    return [], 0
