"""Chats that a template has already formatted, which the model's would format a second time."""

import re
from typing import Any, NamedTuple

from prepare.errors import BadRow


class _Format(NamedTuple):
    # Captures the role.
    header: re.Pattern[str]
    end: re.Pattern[str]


_FORMATS = tuple(
    _Format(re.compile(header), re.compile(rf"(?:{end})\s*(?:</s>|<\|endoftext\|>|<eos>)?\s*\Z"))
    for header, end in (
        (r"<\|im_start\|>(\w+)\n?", r"<\|im_end\|>"),
        (r"<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}", r"<\|eot_id\|>"),
        (r"<start_of_turn>(\w+)\n?", "<end_of_turn>"),
        (r"<\|(system|user|assistant)\|>\n?", r"<\|end\|>|</s>"),
        ("<\uff5c(User|Assistant)\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    )
)
_BOS = r"(?:<s>|<bos>|<\|begin_of_text\|>|<\uff5cbegin\u2581of\u2581sentence\uff5c>)"
_OPENING = re.compile(rf"\s*(?:{_BOS}\s*)?")
_MARKER = re.compile("|".join([*(each.header.pattern for each in _FORMATS), r"\[INST\]"]))
_THINK_BLOCK = re.compile(r"\s*(?:<think>\s*(?P<closed></think>\s*)?)?")


def is_formatted(prompt: str) -> bool:
    return bool(_MARKER.match(prompt, _past_bos(prompt)))


def read_formatted(prompt: str, answer: str) -> list[dict[str, Any]]:
    """The messages of a formatted prompt, and then its answer."""
    for header, end in _FORMATS:
        before, *turns = header.split(prompt[_past_bos(prompt) :])
        if before or not turns:
            continue
        if _takes_answer(turns[-2]) and (opened := _THINK_BLOCK.fullmatch(turns[-1])):
            turns[-1] = ("" if opened["closed"] else turns[-1].lstrip()) + answer
        elif not _takes_answer(turns[-2]) and (found := header.match(answer.lstrip())):
            turns += [found[1], answer.lstrip()[found.end() :]]
        elif not _takes_answer(turns[-2]):
            turns += ["assistant", answer]
        else:
            break
        if not header.search(turns[-1]):
            pairs = zip(turns[::2], turns[1::2], strict=True)
            return [{"role": role, "content": end.sub("", text)} for role, text in pairs]
    raise BadRow(
        "its prompt is already formatted by a chat template, and would be formatted twice; "
        "give its messages, or the whole as text"
    )


def _past_bos(prompt: str) -> int:
    opening = _OPENING.match(prompt)
    return opening.end() if opening else 0


def _takes_answer(role: str) -> bool:
    return role.lower() in ("assistant", "model")
