"""What the rows needed, which decides the export's overlay and what `plan` shows."""

from dataclasses import dataclass, field, fields

# Rows can have any number of different keys.
_MAX_NAMES = 200


@dataclass
class Usage:
    templated: bool = False
    # The values of enable_thinking that chats had, where the job sets none.
    thinking: set[bool] = field(default_factory=set)
    # The template's switches that Temper moved from their defaults.
    switches: dict[str, bool] = field(default_factory=dict)
    # The template's variables to which some row gives a value of its own.
    row_arguments: set[str] = field(default_factory=set)
    # The tokenizer's EOS, and the ids that end a trained turn.
    stop_ids: set[int] = field(default_factory=set)
    # The template's tokens that the source was never trained on.
    untrained_ids: set[int] = field(default_factory=set)
    # Those of model.new_tokens that some example holds.
    new_ids_used: set[int] = field(default_factory=set)
    # Whether the tokenizer's config names a class that would split text by another rule.
    misnamed_tokenizer: bool = False
    # Whether some row's "split" column names a split that is meant to be held out.
    has_test_rows: bool = False
    mapped_columns: set[str] = field(default_factory=set)
    unread_columns: set[str] = field(default_factory=set)
    unread_keys: set[str] = field(default_factory=set)
    warnings: set[str] = field(default_factory=set)

    def add(self, other: "Usage") -> None:
        """`other` may hold lists for sets, as JSON gives them back."""
        for name in (each.name for each in fields(self)):
            ours, theirs = getattr(self, name), getattr(other, name)
            if isinstance(ours, bool):
                setattr(self, name, ours or theirs)
            else:
                ours.update(theirs)
        self.unread_columns = set(sorted(self.unread_columns)[:_MAX_NAMES])
        self.unread_keys = set(sorted(self.unread_keys)[:_MAX_NAMES])

    def template_defaults(self) -> dict[str, bool]:
        """The switches that the exported template must keep to prompt as it was trained."""
        is_mixed = len(self.thinking) > 1
        kept = sorted(self.switches.items())
        return {name: on for name, on in kept if not (is_mixed and name == "enable_thinking")}
