"""Reads a pre-tokenised row, which may hold several packed examples."""

import re
from array import array
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from typing import Any

from prepare.errors import BadRow, quote
from prepare.values import structured
from prepare.version import Version

IGNORED = -100
# Each has a 0 for a token that is no target.
MASKS = (
    *("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    *("loss_mask", "loss_masks", "response_mask", "label_mask", "labels_mask", "weights"),
)
BOUNDS = ("seq_lengths", "seq_lens", "position_ids")
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,99}(\.0*)?")


@dataclass
class Tokens:
    ids: "array[int]"
    labels: "array[int]"

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.labels[part])


def read_tokens(fields: dict[str, Any], notes: dict[str, str], version: Version) -> list[Tokens]:
    ids = _integers(fields["input_ids"], "input_ids")
    tokens = Tokens(ids, _parallel_list(fields, "labels", len(ids)) or array("i", ids))
    attention = _parallel_list(fields, "attention_mask", len(ids))
    starts = {0}
    if version > Version.V1:
        _apply_masks(fields, tokens)
        starts |= _example_starts(fields, attention, len(ids))
    parts = [slice(*ends) for ends in pairwise([*sorted(starts), len(ids)])]
    if not attention or 0 not in attention:
        return [tokens[part] for part in parts] if len(parts) > 1 else [tokens]
    notes["padding_removed"] = f"attention_mask marks {attention.count(0)} tokens as padding"
    return [
        Tokens(*(array("i", compress(x[part], attention[part])) for x in (ids, tokens.labels)))
        for part in parts
    ]


def _apply_masks(fields: dict[str, Any], tokens: Tokens) -> None:
    for name in MASKS:
        if mask := _parallel_list(fields, name, len(tokens.ids)):
            if others := set(mask) - {0, 1}:
                raise BadRow(f"{name} holds {min(others)}; use 0 or 1")
            pairs = zip(tokens.labels, mask, strict=True)
            tokens.labels = array("i", [label if on else IGNORED for label, on in pairs])


def _example_starts(fields: dict[str, Any], attention: "array[int] | None", size: int) -> set[int]:
    starts: set[int] = set()
    for name in ("seq_lengths", "seq_lens"):
        if fields.get(name) is None:
            continue
        lengths = _integers(fields[name], name)
        real = [at for at, value in enumerate(attention or []) if value] or range(size)
        if min(lengths, default=0) < 1 or sum(lengths) not in (size, len(real)):
            raise BadRow(f"{name} is {quote(lengths.tolist())} and input_ids has {size} values")
        places = range(size) if sum(lengths) == size else real
        starts.update(places[at] for at in accumulate(lengths[:-1]))
    if positions := _parallel_list(fields, "position_ids", size):
        starts.update(at for at, position in enumerate(positions) if position == 0)
    if attention and attention.count(1) < size and max(attention) > 1:
        # A packed row may number its examples from 1.
        starts.update(at for at, (a, b) in enumerate(pairwise(attention), 1) if a != b)
    return starts


def _parallel_list(fields: dict[str, Any], name: str, length: int) -> "array[int] | None":
    if fields.get(name) is None:
        return None
    values = _integers(fields[name], name)
    if len(values) != length:
        raise BadRow(f"{name} has {len(values)} values and input_ids has {length}")
    return values


def _integers(value: Any, what: str) -> "array[int]":
    values = structured(value, what)
    if not isinstance(values, list):
        raise BadRow(f"{what} must be a list of whole numbers, not {quote(values)}")
    kinds = set(map(type, values))
    if kinds != {int} and not (kinds == {bool} and what in MASKS):
        for item in values:
            if not _WHOLE_NUMBER.fullmatch(str(item)):
                raise BadRow(f"{what} holds {quote(item)}, which is not a whole number")
        values = [int(str(item).partition(".")[0]) for item in values]
    try:
        return array("i", values)
    except OverflowError:
        worst = quote(max(values, key=abs))
        raise BadRow(f"{what} holds {worst}, which is outside any vocabulary") from None
