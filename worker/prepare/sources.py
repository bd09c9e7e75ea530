"""Expands data.train and data.eval into files."""

import glob
import os
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from prepare.access import Access
from prepare.errors import JobError
from prepare.events import Events

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".csv", ".tsv")
_COMPRESSION = re.compile(r"\.(gz|gzip|zst|zstd)$")
# What the datasets library saves beside the rows.
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_HUB_PATH = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class DataFile:
    # As messages name it.
    name: str
    path: Path

    @property
    def suffix(self) -> str:
        return _suffix(self.name)


@dataclass
class Sources:
    # "data.train" or "data.eval".
    job_field: str
    files: list[DataFile] = field(default_factory=list)
    # The job's entries, with each hub revision replaced by its commit.
    pinned: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def find_sources(entries: list[str], job_field: str, access: Access, events: Events) -> Sources:
    sources = Sources(job_field)
    for entry in entries:
        if re.match(r"\w+://", entry):
            _add_from_hub(sources, entry, events)
        else:
            _add_local(sources, entry, access)
    return sources


def _add_local(sources: Sources, entry: str, access: Access) -> None:
    fixed_part = Path(*takewhile(lambda part: not _WILDCARD.search(part), Path(entry).parts))
    access.check(fixed_part, sources.job_field)
    access.check(Path(entry), sources.job_field)
    # Path.glob would also match hidden files.
    matches = [entry] if os.path.lexists(entry) else glob.glob(entry, recursive=True)  # noqa: PTH207
    if not matches:
        problem = "matches no file" if _WILDCARD.search(entry) else "does not exist"
        raise JobError(f"{entry} {problem}", sources.job_field)
    named, found = [], set()
    for match in map(Path, matches):
        access.check(match, sources.job_field)
        if match.is_dir():
            found.update(_walk(match, access, sources.job_field))
        elif entry.endswith("*"):
            found.add(str(match))
        else:
            named.append(str(match))
    for name in _choose(sources, entry, named, found):
        access.check(Path(name), sources.job_field)
        if not Path(name).is_file():
            raise JobError(f"{name} is not a regular file", sources.job_field)
        if not os.access(name, os.R_OK):
            raise JobError(f"{name} cannot be read: permission denied", sources.job_field)
        sources.files.append(DataFile(name, Path(name)))
    sources.pinned.append(entry)


def _walk(top: Path, access: Access, job_field: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise JobError(f"{error.filename} cannot be read: {error.strerror}", job_field)

    found, visited = [], set()
    for folder, folders, files in os.walk(top, onerror=refuse, followlinks=True):
        access.check(Path(folder), job_field)
        if (real := os.path.realpath(folder)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        found += [str(Path(folder, name)) for name in files if not _is_hidden(name)]
    return found


def _add_from_hub(sources: Sources, entry: str, events: Events) -> None:
    from prepare.hub import HubRepo

    if not (parts := _HUB_PATH.fullmatch(entry)):
        raise JobError(
            f"{entry} is neither a local path nor hf://datasets/OWNER/NAME[@REVISION][/PATH]",
            sources.job_field,
        )
    name, path = parts["name"], (parts["path"] or "").strip("/")
    repo = HubRepo("dataset", name, unquote(parts["revision"] or "main"), sources.job_field)
    pattern = PurePosixPath(path).parts
    named, found = [], set()
    for file in repo.files:
        steps = PurePosixPath(file).parts
        if file == path or (not path.endswith("*") and _matches(steps, pattern)):
            named.append(file)
        elif _matches(steps, (*pattern, "**")) and not any(map(_is_hidden, steps)):
            found.add(file)
    files = _choose(sources, entry, named, found)
    paths = repo.download(files, events, "downloading the data")
    for file, local in zip(files, paths, strict=True):
        sources.files.append(DataFile(f"hf://datasets/{name}/{file}", local))
    sources.pinned.append(f"hf://datasets/{name}@{repo.commit}/{path}".rstrip("/"))
    sources.warnings += repo.warnings


def _matches(steps: tuple[str, ...], pattern: tuple[str, ...]) -> bool:
    if not pattern:
        return not steps
    if pattern[0] == "**":
        return any(_matches(steps[skip:], pattern[1:]) for skip in range(len(steps) + 1))
    return bool(steps) and fnmatchcase(steps[0], pattern[0]) and _matches(steps[1:], pattern[1:])


def _choose(sources: Sources, entry: str, named: list[str], found: set[str]) -> list[str]:
    """Takes every file that the entry names, and the data files among those found under it."""
    found = {name for name in found if Path(name).name not in _METADATA}
    data = {name for name in found if _suffix(name) in _DATA_SUFFIXES}
    if not named and not data:
        raise JobError(
            f"{entry} holds no data file; names must end in {', '.join(_DATA_SUFFIXES)}",
            sources.job_field,
        )
    if others := sorted(name for name in found - data if _suffix(name) != ".md"):
        sources.warnings.append(
            f"{entry}: skipped {len(others)} of its files by their names, such as {others[0]}"
        )
    return sorted(data.union(named))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _suffix(name: str) -> str:
    return Path(_COMPRESSION.sub("", name.lower())).suffix
