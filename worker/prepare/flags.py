"""The marks with which other trainers' files say that a message or a row is not to be trained."""

from typing import Any

from prepare.errors import BadRow, quote
from prepare.values import as_flag

_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_SWITCHES = ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
# These say the opposite.
_MASKS = ("mask", "masked")
# TRL's and LlamaFactory's marks of a bad answer.
_VERDICTS = ("label", "kto_tag")
MESSAGE_FLAGS = frozenset((*_WEIGHTS, *_SWITCHES, *_MASKS, *_VERDICTS))
ROW_FLAGS = frozenset((*_WEIGHTS, *_VERDICTS, "train", "trainable", "loss"))


def is_trained(fields: dict[str, Any], what: str) -> bool:
    """Whether a message's marks all leave it to be trained."""
    trained = True
    for name in sorted(fields.keys() & MESSAGE_FLAGS):
        value = fields[name]
        if value is not None and (name not in _VERDICTS or _is_boolean(value)):
            trained &= as_flag(value, f"the {name} of {what}") != (name in _MASKS)
    return trained


def read_row_flags(fields: dict[str, Any], is_chat: bool) -> dict[str, bool]:
    """The row's marks by column. A column of such a name that holds no mark is left out."""
    flags = {}
    for name in sorted(fields.keys() & ROW_FLAGS):
        value = fields[name]
        if value is None:
            continue
        advice = f"or add {name} to data.ignore_columns"
        try:
            flag = as_flag(value, name)
        except BadRow:
            if name in _WEIGHTS or str(value).strip().lower() in ("no", "n", "off"):
                problem = f"{name} is {quote(value)}, but a row is trained fully or not at all"
                raise BadRow(f"{problem}; write 0 or 1, {advice}") from None
            continue
        if name not in (*_VERDICTS, "loss") or _is_boolean(value):
            flags[name] = flag
        elif is_chat and not flag:
            problem = f"{name} is {quote(value)}, which may be a number or may mark a bad answer"
            raise BadRow(f"{problem}; write false, {advice}")
    return flags


def _is_boolean(value: Any) -> bool:
    return isinstance(value, bool) or str(value).strip().lower() in ("true", "false")
