"""A chat template, and what rendering two small chats shows about its layout."""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prepare.errors import BadRow
from prepare.marks import Outline
from prepare.messages import REASONING_KEYS
from prepare.sandbox import SandboxedTemplate, TemplateFault
from prepare.tokenizer import TextTokenizer

THINK = "<think>"
_QUESTION, _ANSWER, _REASONING = "70131", "70232", "70333"
_MAX_LAYOUTS = 256


def shared_length(a: str, b: str) -> int:
    """The length of the longest text with which both begin."""
    differences = (at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


@dataclass(frozen=True)
class Layout:
    # The text that opens the assistant's turn, such as "<|im_start|>assistant\n".
    header: str
    # What the generation prompt adds after the header, such as "<think>\n".
    supplied: str
    # Such as "<|im_end|>". Empty if nothing closes the turn.
    end_of_turn: str
    # The message key from which the template takes reasoning, if it has one.
    reasoning_key: str


class ChatTemplate:
    def __init__(self, source: str, tokenizer: TextTokenizer, now: datetime) -> None:
        self._sandboxed = SandboxedTemplate(source, now)
        self._tokenizer = tokenizer
        self._layouts: dict[str, Layout] = {}
        self.outlines: dict[Hashable, Outline] = {}
        # The variables that a job or a row may set.
        self.arguments = self._sandboxed.variables - {"messages", "add_generation_prompt"}

    def render(
        self, messages: list[dict[str, Any]], args: dict[str, Any], prompt: bool = False
    ) -> str:
        defaults = {"tools": None, "documents": None, **self._tokenizer.named}
        fixed = {"messages": messages, "add_generation_prompt": prompt}
        return self._sandboxed.render(defaults | args | fixed)

    def layout(self, args: dict[str, Any]) -> Layout:
        args = {name: value for name, value in args.items() if name != "tools"}
        key = json.dumps(args, default=str)
        if key not in self._layouts:
            if len(self._layouts) == _MAX_LAYOUTS:
                self._layouts.clear()
            try:
                self._layouts[key] = self._probe([], args)
            except BadRow:
                self._layouts[key] = self._probe([{"role": "system", "content": "Help."}], args)
        return self._layouts[key]

    def _probe(self, opening: list[dict[str, Any]], args: dict[str, Any]) -> Layout:
        def after_question(answer: list[dict[str, Any]], prompt: bool = False) -> str:
            messages = [*opening, {"role": "user", "content": _QUESTION}, *answer]
            return self.render(messages, args, prompt).rpartition(_QUESTION)[2]

        answer = {"role": "assistant", "content": _ANSWER}
        lead, found, tail = after_question([answer]).partition(_ANSWER)
        if not found:
            raise TemplateFault("does not print the assistant's answers")
        prompted = after_question([], prompt=True)
        prompt = prompted[shared_length(prompted, after_question([])) :]
        header = prompt.partition(THINK)[0]
        supplied = prompt.removeprefix(header)
        if not header.strip() or header not in lead:
            # The template has no generation prompt, so take the lead past the user's end of turn.
            header = lead.partition(THINK)[0]
            header = header.partition(tail.strip())[2] or header if tail.strip() else header
        token = self._tokenizer.added_pattern.search(tail)
        keys = (
            k for k in REASONING_KEYS if _REASONING in after_question([answer | {k: _REASONING}])
        )
        return Layout(header, supplied, token[0] if token else tail.strip(), next(keys, ""))
