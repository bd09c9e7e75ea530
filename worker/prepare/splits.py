"""Finds a dataset's splits from its files' names, by the conventions of the datasets library."""

import re
from pathlib import PurePosixPath

from prepare.errors import JobError, listed, quote, suggest
from prepare.request import Selection

_USUAL_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_SHARD = re.compile(r"(?P<split>[\w.]+)-\d{5}-of-\d{5}\b.*")
_WORD = re.compile(r"[^\W\d_]+")


def split_of(name: str, base: str, saved: set[str]) -> str:
    """The split that a file under `base` is in, or "". `saved` has the DatasetDicts' folders."""
    folder, _, file = name.rpartition("/")
    above, _, parent = folder.rpartition("/")
    if parent and above in saved:
        return parent
    shard = _SHARD.fullmatch(file)
    split = shard["split"] if shard else ""
    # An Arrow folder names all its files "data".
    if split not in ("", "data") and (parent == "data" or _usual_name(split)):
        return split
    steps = name.removeprefix(base).split("/")
    return next(filter(None, map(_usual_name, steps)), "")


def choose_split(
    splits: dict[str, str], selection: Selection, entry: str, is_optional: bool
) -> list[str]:
    """The files of the selection's split. `splits` gives each file's."""
    present = sorted(set(splits.values()) - {""})
    field = "data.eval_split" if selection.is_eval else "data.split"
    if selection.split:
        wanted = {selection.split}
        if selection.split not in present:
            if named := [name for name in splits if _is_named(name, selection.split, entry)]:
                return named
            wanted = {_USUAL_NAMES.get(selection.split.lower(), selection.split)}
        if wanted.isdisjoint(present) and present and not is_optional:
            advice = suggest(selection.split, present, f"it has {listed(present)}")
            raise JobError(f"{entry} has no split {quote(selection.split)}; {advice}", field)
        if not present and not is_optional:
            # A lone file, or a folder of parts, is its own training split.
            wanted = {""}
    elif len(set(splits.values())) == 1:
        return list(splits)
    else:
        wanted = _default(present, selection.is_eval, "" in splits.values())
        if not wanted:
            raise JobError(f"{entry} has the splits {listed(present)}; name one in {field}", field)
    return [name for name, split in splits.items() if split in wanted]


def is_all_for_evaluation(splits: dict[str, str]) -> bool:
    """Whether these are evaluation sets, some of which happen to have a split's word in a name."""
    return "" in splits.values() and "train" not in map(_usual_name, set(splits.values()))


def is_held_out(split: str) -> bool:
    return _usual_name(split) in ("validation", "test")


def _is_named(name: str, split: str, entry: str) -> bool:
    """Whether the file, or a folder of it that the entry does not spell out, has the name."""
    steps = set(PurePosixPath(name).parts) - set(PurePosixPath(entry).parts)
    return any(step.partition(".")[0] == split for step in steps)


def _default(present: list[str], is_eval: bool, has_unnamed: bool) -> set[str]:
    for usual in ("validation", "test") if is_eval else ("train",):
        alike = [usual] if usual in present else [s for s in present if _usual_name(s) == usual]
        if len(alike) > 1:
            return set()
        if alike:
            return {alike[0]} if is_eval else {alike[0], ""}
    return {""} if has_unnamed else set()


def _usual_name(text: str) -> str:
    words = _WORD.findall(text.lower())
    return next((_USUAL_NAMES[word] for word in words if word in _USUAL_NAMES), "")
