"""Turns a text and its targets into tokens and labels."""

import struct
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from prepare.token_rows import IGNORED, Tokens
from prepare.tokenizer import Span, TextTokenizer


class Draft(NamedTuple):
    """A text that is ready for the tokenizer."""

    text: str
    targets: list[Span]
    excluded: list[Span]
    # Where special tokens stay text.
    literal: list[Span]


def tokenise(draft: Draft, tokenizer: TextTokenizer) -> Tokens:
    ids, parts = tokenizer.encode(draft.text, draft.targets + draft.excluded, draft.literal)
    tokens = _labelled(ids, parts[: len(draft.targets)])
    for part in parts[len(draft.targets) :]:
        tokens.labels[part] = array("i", [IGNORED]) * len(tokens.labels[part])
    return tokens


def tokenise_as_served(draft: Draft, tokenizer: TextTokenizer) -> list[Tokens]:
    """Gives an example of its own to each target whose prompt has other tokens when it is alone.

    That is so where a token joins the prompt's end to the answer's start, as two newlines do.
    """
    text, count = draft.text, len(draft.targets)
    lasts = [(max(start - 1, 0), start) for start, _ in draft.targets]
    ids, parts = tokenizer.encode(text, draft.targets + lasts, draft.literal)
    examples: list[Tokens] = []
    together: list[slice] = []
    place = 0
    for (start, end), part, last in zip(draft.targets, parts[:count], parts[count:], strict=True):
        shared, ending = tokenizer.encode_prompt(text[:start], ids, part.start, draft.literal)
        if ids[shared : part.start] == ending:
            together.append(part)
            place = len(examples)
            continue
        is_joined = last.stop > part.start
        answer = tokenizer.encode_continuation(text[start:end]) if is_joined else ids[part]
        prompt = ids[:shared] + ending
        examples.append(_labelled(prompt + answer, [slice(len(prompt), None)]))
    if together or not count:
        is_cut = place < len(examples)
        examples.insert(place, _labelled(ids[: together[-1].stop] if is_cut else ids, together))
    return examples


def _labelled(ids: list[int], targets: Iterable[slice]) -> Tokens:
    # Packing is several times faster than array's own conversion of a list.
    packed = array("i", struct.pack(f"{len(ids)}i", *ids))
    labels = array("i", [IGNORED]) * len(ids)
    for part in targets:
        labels[part] = packed[part]
    return Tokens(packed, labels)
