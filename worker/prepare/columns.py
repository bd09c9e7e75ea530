"""The column names that Temper knows, and which form of row they make."""

from collections.abc import Collection
from typing import Any

from prepare import dialects
from prepare.errors import BadRow, JobError, quote, suggest
from prepare.flags import ROW_FLAGS
from prepare.token_rows import BOUNDS, MASKS
from prepare.unread import MEANINGFUL
from prepare.values import fold
from prepare.version import Version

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
_GEMINI = ("contents",)
_OF_CHATS = (
    *("system", "tools", "functions"),
    *("template_args", "chat_template_kwargs", "enable_thinking"),
)
_KNOWN_TO_V1 = frozenset(("labels", "attention_mask", "input", "history", *_OF_CHATS)).union(
    *_FORMS
)
_CHAT = frozenset((*_OF_CHATS, "system_prompt", *dialects.COLUMNS)) - {"contents"}
# By the first column of each form, all that the form reads.
READ_BY = {
    **{name: _CHAT | {name} for name in ("messages", "conversations", "conversation", "contents")},
    "input_ids": frozenset(("input_ids", "labels", "attention_mask", *MASKS, *BOUNDS)),
    "instruction": _CHAT | {"instruction", "output", "input", "history"},
    "prompt": _CHAT | {"prompt", "completion", "history"},
    "text": frozenset(("text",)),
}
_KNOWN = ROW_FLAGS.union(*READ_BY.values())


class Columns:
    """Applies data.columns and data.ignore_columns. Every name that goes in or out is folded."""

    def __init__(self, mapping: dict[str, str], ignored: list[str], version: Version) -> None:
        self.version, self.ignored = version, frozenset(map(fold, ignored))
        self.mapping = {fold(known): fold(theirs) for known, theirs in sorted(mapping.items())}
        for known, theirs in self.mapping.items():
            if known not in _KNOWN:
                advice = suggest(known, _KNOWN, f"use one of {', '.join(sorted(_KNOWN_TO_V1))}")
                if theirs in _KNOWN:
                    advice = f"Temper's name comes first, as in {theirs}: {known}"
                raise JobError(f"data.columns: {quote(known)} is unknown; {advice}", "data.columns")
            if theirs in self.ignored:
                problem = f"data.ignore_columns has {quote(theirs)}, which data.columns reads"
                raise JobError(problem, "data.ignore_columns")
        forms = _FORMS if version is Version.V1 else (*_FORMS, _GEMINI)
        # A form that the job maps is the one that its author means.
        self._forms = sorted(forms, key=self.mapping.keys().isdisjoint)
        self._known = _KNOWN_TO_V1.union(self.mapping.values()) - self.ignored
        added = _KNOWN | MEANINGFUL | {"split"} if version > Version.V1 else frozenset()
        self._read = self._known | (added - self.ignored)

    def is_known(self, name: str) -> bool:
        """Whether the name is a sign of a table's header."""
        return name in self._known

    def is_read(self, name: str) -> bool:
        """Whether the column's cells can matter."""
        return name in self._read

    def recognises(self, names: Collection[str]) -> bool:
        renamed = self.rename(dict.fromkeys(names))
        return any(all(name in renamed for name in form) for form in self._forms)

    def rename(self, fields: dict[str, Any]) -> dict[str, Any]:
        if self.ignored:
            fields = {name: value for name, value in fields.items() if name not in self.ignored}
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
        if "chosen" in names and "rejected" in names:
            return (
                f"the columns ({listed}) hold preferences; to learn the better answers alone, "
                "map chosen with data.columns, as completion or as messages"
            )
        return (
            f"the columns ({listed}) make no known form of row; use messages, conversations, "
            "instruction and output, prompt and completion, text or input_ids, "
            "or map your own names with data.columns"
        )
