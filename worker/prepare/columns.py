"""The column names that Temper knows, and which form of row they make."""

from collections.abc import Collection
from typing import Any

from prepare.errors import BadRow, JobError, quote, suggest
from prepare.values import fold

# The columns that each form needs. A row that has several forms is read as the first.
_FORMS = (
    ("input_ids",),
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text",),
)
_OPTIONAL = (
    *("labels", "attention_mask", "input", "history", "system", "tools", "functions"),
    *("template_args", "chat_template_kwargs", "enable_thinking"),
)
_KNOWN = frozenset(_OPTIONAL).union(*_FORMS)


class Columns:
    """Applies data.columns. Every name that goes in or comes out is folded."""

    def __init__(self, mapping: dict[str, str]) -> None:
        self.mapping = {fold(known): fold(theirs) for known, theirs in mapping.items()}
        for known, theirs in self.mapping.items():
            if known not in _KNOWN:
                advice = suggest(known, _KNOWN, f"use one of {', '.join(sorted(_KNOWN))}")
                if theirs in _KNOWN:
                    advice = f"Temper's name comes first, as in {theirs}: {known}"
                raise JobError(f"data.columns: {quote(known)} is unknown; {advice}", "data.columns")
        # A form that the job maps is the one that its author means.
        self._forms = sorted(_FORMS, key=self.mapping.keys().isdisjoint)
        self._read = _KNOWN.union(self.mapping.values())

    def is_read(self, name: str) -> bool:
        return name in self._read

    def recognises(self, names: Collection[str]) -> bool:
        renamed = self.rename(dict.fromkeys(names))
        return any(all(name in renamed for name in form) for form in self._forms)

    def rename(self, fields: dict[str, Any]) -> dict[str, Any]:
        if not self.mapping:
            return fields
        mapped = {known: fields[name] for known, name in self.mapping.items() if name in fields}
        return {k: v for k, v in fields.items() if k not in self.mapping.values()} | mapped

    def form_of(self, fields: dict[str, Any]) -> str:
        """The first column of the form that a renamed row has."""
        forms = [form for form in self._forms if all(name in fields for name in form)]
        if not forms:
            raise BadRow(self.explain_unknown(fields))
        for form in forms:
            if any(fields[name] is not None for name in form):
                return form[0]
        raise BadRow(f"{quote(forms[0][0])} is empty")

    def explain_unknown(self, names: Collection[str]) -> str:
        listed = ", ".join(quote(name) for name in list(names)[:12])
        absent = [
            theirs for known, theirs in self.mapping.items() if {known, theirs}.isdisjoint(names)
        ]
        if absent:
            return f"data.columns names {quote(absent[0])}, but the columns are {listed}"
        return (
            f"the columns ({listed}) make no known form of row; use messages, conversations, "
            "instruction and output, prompt and completion, text or input_ids, "
            "or map your own names with data.columns"
        )
