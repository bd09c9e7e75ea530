"""Turns records into examples. This is the work that is spread over the cores."""

import struct
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from prepare.columns import Columns
from prepare.errors import BadRow, JobError, quote, suggest
from prepare.model import FIELD, Model
from prepare.readers.record import Record
from prepare.request import RowOptions
from prepare.rows import IGNORED, Chat, Tokens, read_chat, read_tokens
from prepare.sources import DataFile
from prepare.template_source import TemplateSource
from prepare.tools import read_tools
from prepare.values import as_text, fields_of

if TYPE_CHECKING:
    from prepare.template import ChatTemplate
    from prepare.tokenizer import Span, TextTokenizer


@dataclass
class Outcome:
    """What became of one row."""

    row: int
    # None if the row is dropped. It then has exactly one note.
    tokens: Tokens | None = None
    targets: int = 0
    # Causes by reason.
    notes: dict[str, str] = field(default_factory=dict)


@dataclass
class Usage:
    """What the rows needed, which decides the export's overlay and what `plan` shows."""

    templated: bool = False
    thinking_off: bool = False
    # The tokenizer's EOS, and the ids that end a trained turn.
    stop_ids: set[int] = field(default_factory=set)
    mapped_columns: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)

    def add(self, other: "Usage") -> None:
        self.templated |= other.templated
        self.thinking_off |= other.thinking_off
        self.stop_ids.update(other.stop_ids)
        self.mapped_columns.update(other.mapped_columns)
        self.warnings.update(other.warnings)


class _Draft(NamedTuple):
    """A text that is ready for the tokenizer."""

    text: str
    targets: list["Span"]
    excluded: list["Span"]
    # Where special tokens stay text.
    literal: list["Span"]
    # True if no template has given it its BOS and EOS.
    is_plain: bool = False


@contextmanager
def _blamed_on(file: DataFile, outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        outcome.notes = {"bad_row": str(error)}
    except JobError as error:
        if error.field == "data.template_args":
            raise
        raise JobError(f"{file.name} row {outcome.row}: {error}", error.field) from None


class Encoder:
    """Loads the tokenizer and the template only when a row needs them."""

    def __init__(self, model: Model, template: TemplateSource | None, options: RowOptions) -> None:
        self.model, self.template, self.options = model, template, options
        self.columns = Columns(options.columns)
        self._vocab_size: int = model.setting("vocab_size")
        # One date for every row, and for both renderings of each.
        self._now = datetime.now()
        self._compiled: dict[str, ChatTemplate] = {}
        self._usage = Usage()

    @cached_property
    def tokenizer(self) -> "TextTokenizer":
        from prepare.tokenizer import TextTokenizer

        return TextTokenizer(self.model)

    def preload(self, record: Record) -> None:
        """Loads the tokenizer if this record needs it, so that forked workers share one copy."""
        try:
            fields = self.columns.rename(fields_of(record.value(), "the row"))
            if self.columns.form_of(fields) != "input_ids":
                _ = self.tokenizer
        except BadRow:
            pass

    def encode(self, file: DataFile, records: list[Record]) -> tuple[list[Outcome], Usage]:
        self._usage = Usage()
        outcomes = [Outcome(record.row) for record in records]
        # Two passes, since Jinja and the tokenizer evict each other from the processor's caches.
        drafts: list[tuple[Outcome, Tokens | _Draft]] = []
        for record, outcome in zip(records, outcomes, strict=True):
            with _blamed_on(file, outcome):
                drafts.append((outcome, self._draft(record, outcome.notes)))
        for outcome, draft in drafts:
            with _blamed_on(file, outcome):
                self._fit(draft if isinstance(draft, Tokens) else self._tokenise(draft), outcome)
        return outcomes, self._usage

    def _draft(self, record: Record, notes: dict[str, str]) -> Tokens | _Draft:
        written = fields_of(record.value(), "the row")
        self._usage.mapped_columns.update(written.keys() & self.columns.mapping.values())
        fields = self.columns.rename(written)
        form = self.columns.form_of(fields)
        if form == "text":
            return self._draft_text("", as_text(fields["text"], "text"))
        if form != "input_ids":
            return self._draft_chat(read_chat(form, fields), notes)
        tokens = read_tokens(fields, notes)
        self._check_range("input_ids", tokens.ids)
        self._check_range("labels", tokens.labels)
        return tokens

    def _check_range(self, what: str, ids: "array[int]") -> None:
        values = set(ids) - {IGNORED} if what == "labels" else ids
        for id_ in (max(values, default=0), min(values, default=0)):
            if not 0 <= id_ < self._vocab_size:
                raise BadRow(
                    f"{what} holds the token id {id_}, "
                    f"outside the model's vocabulary of {self._vocab_size}"
                )

    def _draft_text(self, prompt: str, text: str) -> _Draft:
        if not text.strip():
            raise BadRow("the text to learn is empty")
        literal = [(0, len(prompt))] if self.tokenizer.special_pattern.search(prompt) else []
        target = (0 if self.options.loss_on_all else len(prompt), len(prompt + text))
        return _Draft(prompt + text, [target], [], literal, is_plain=True)

    def _tokenise(self, draft: _Draft) -> Tokens:
        ids, parts = self.tokenizer.encode(
            draft.text, draft.targets + draft.excluded, draft.literal
        )
        ignored = array("i", [IGNORED]) * len(ids)
        # Packing is several times faster than array's own conversion of a list.
        tokens = Tokens(array("i", struct.pack(f"{len(ids)}i", *ids)), ignored[:])
        for at, part in enumerate(parts):
            tokens.labels[part] = (tokens.ids if at < len(draft.targets) else ignored)[part]
        if draft.is_plain:
            self._add_missing_ends(draft.text, tokens)
        if self.tokenizer.size > self._vocab_size:
            self._check_range("the tokenised text", tokens.ids)
        return tokens

    def _add_missing_ends(self, text: str, tokens: Tokens) -> None:
        prefix = array("i", self.tokenizer.text_prefix)
        if tokens.ids[: len(prefix)] != prefix:
            tokens.ids[:0], tokens.labels[:0] = prefix, array("i", [IGNORED] * len(prefix))
        self._usage.stop_ids.add(self._eos_id)
        if not text.rstrip().endswith(self.tokenizer.decode([self._eos_id])):
            tokens.ids.append(self._eos_id)
            tokens.labels.append(self._eos_id)

    @cached_property
    def _eos_id(self) -> int:
        named = self.tokenizer.named.get("eos_token")
        eos = self.tokenizer.id_of(named) if named else self.model.setting("eos_token_id")
        eos = eos[0] if isinstance(eos, list) and eos else eos
        if not isinstance(eos, int):
            raise JobError(f"{self.model.source} names no eos_token to end a text with", FIELD)
        return eos

    def _draft_chat(self, chat: Chat, notes: dict[str, str]) -> _Draft:
        if not self.template:
            if chat.is_pair:
                return self._draft_text(*(message.content for message in chat.messages))
            raise JobError(
                f"{self.model.source} has no chat template; name a Jinja file in data.template",
                "data.template",
            )
        from prepare.chat import ChatRenderer
        from prepare.sandbox import TemplateFault

        try:
            chat.tools = chat.tools or read_tools(self.options.template_args.get("tools"))
            template = self._compile(self.template, bool(chat.tools))
            args = self._arguments(chat, template, notes)
            rendered = ChatRenderer(chat, args, template, self.tokenizer).render()
        except TemplateFault as fault:
            raise JobError(
                f"the chat template of {self.template.name} {fault}", self.template.field
            ) from None
        notes.update(rendered.notes)
        self._note_stops(rendered.ends_of_turn if rendered.targets else None)
        targets = [(0, len(rendered.text))] if self.options.loss_on_all else rendered.targets
        return _Draft(rendered.text, targets, rendered.unweighted, rendered.literal)

    def _compile(self, source: TemplateSource, has_tools: bool) -> "ChatTemplate":
        from prepare.template import ChatTemplate

        if not self._compiled:
            for text in filter(None, (source.text, source.text_for_tools)):
                self._compiled[text] = ChatTemplate(text, self.tokenizer, self._now)
            read = set().union(*(template.arguments for template in self._compiled.values()))
            for name in sorted(self.options.template_args.keys() - read):
                raise JobError(
                    f"data.template_args: the chat template never reads {quote(name)}; "
                    + suggest(name, read, "remove it"),
                    "data.template_args",
                )
        return self._compiled[(has_tools and source.text_for_tools) or source.text]

    def _arguments(
        self, chat: Chat, template: "ChatTemplate", notes: dict[str, str]
    ) -> dict[str, Any]:
        from prepare.chat import has_reasoning

        for name in sorted(chat.template_args.keys() - template.arguments):
            notes["template_arg_unused"] = f"the chat template never reads {quote(name)}"
        args = self.options.template_args | chat.template_args
        if "enable_thinking" in template.arguments - args.keys() and not has_reasoning(chat):
            args["enable_thinking"] = False
            self._usage.thinking_off = True
        if chat.tools:
            args["tools"] = chat.tools
            if "tools" not in template.arguments:
                notes["tools_omitted"] = "the chat template leaves out the row's tools"
        return args

    def _note_stops(self, ends_of_turn: set[str] | None) -> None:
        self._usage.templated = True
        if ends_of_turn is None:
            return
        ids = {self.tokenizer.id_of(token) for token in ends_of_turn}
        eos = self.tokenizer.id_of(self.tokenizer.named.get("eos_token", ""))
        self._usage.stop_ids.update(id_ for id_ in (*ids, eos) if id_ is not None)
        if None in ids or not ids:
            self._usage.warnings.add(
                "the chat template does not end an answer with a single token, "
                "so the trained model will have no token to stop on"
            )

    def _fit(self, tokens: Tokens, outcome: Outcome) -> None:
        """Applies max_length, and keeps the example if it has something to learn."""
        length, limit = len(tokens.ids), self.options.max_length
        cause = "it has nothing to learn: no token after the first is a target"
        if length > limit:
            cause = f"it has {length} tokens and max_length is {limit}"
            if self.options.too_long != "truncate":
                outcome.notes = {"too_long": cause}
                return
            del tokens.ids[limit:], tokens.labels[limit:]
            outcome.notes["truncated"] = cause
            cause += ", which leaves no target"
        if length:
            tokens.labels[0] = IGNORED
        outcome.targets = len(tokens.labels) - tokens.labels.count(IGNORED)
        if outcome.targets:
            outcome.tokens = tokens
        else:
            outcome.notes = {"no_targets": cause}
