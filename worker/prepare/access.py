"""The checks on every path, and on every user's text that becomes part of one."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from prepare.errors import JobError, quote

_MAX_NAME_BYTES = 255


def check_relative(name: str, what: str, field: str) -> str:
    """Refuses a name, such as a revision, that could lead out of the folder that it is put in."""
    steps = name.split("/")
    if not name.isprintable() or "\\" in name or not {"", ".", ".."}.isdisjoint(steps):
        raise JobError(f"{what} is {quote(name)}, which could lead outside the folder", field)
    if any(len(step.encode()) > _MAX_NAME_BYTES for step in steps):
        raise JobError(f"{what} is {quote(name)}, which is too long for a file's name", field)
    return name


class Access:
    """Keeps a job inside the folders that its team may read."""

    def __init__(self, roots: list[str]) -> None:
        self._roots = [Path(os.path.realpath(root)) for root in roots]

    def check(self, path: Path, field: str) -> None:
        """Call this before looking at `path`, so that no message tells what exists outside."""
        if not self._roots:
            return
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(root) for root in self._roots):
            allowed = ", ".join(map(str, self._roots))
            raise JobError(
                f"{path} is outside the folders that this job may read: {allowed}", field
            )

    def check_glob(self, base: Path, steps: tuple[str, ...], field: str) -> None:
        """Checks each folder before the pattern's next step would list it."""
        if not self._roots:
            return
        self.check(base, field)
        if not steps or not base.is_dir():
            return
        if steps[0] == "**":
            matches = [folder for folder, _ in self.walk(base, field)]
        else:
            matches = [base / name for name in glob.glob(steps[0], root_dir=base)]  # noqa: PTH207
        for match in sorted(matches):
            self.check_glob(match, steps[1:], field)

    def check_tree(self, folder: Path, field: str) -> None:
        """Checks a folder and every link in it."""
        self.check(folder, field)
        if self._roots and folder.is_dir():
            for parent, files in self.walk(folder, field):
                for name in files:
                    self.check(parent / name, field)

    def walk(self, top: Path, field: str) -> Iterator[tuple[Path, list[str]]]:
        """Each folder once, with the names of its files. Follows links, and skips hidden names."""
        pending, visited = [top], set()
        while pending:
            folder = pending.pop()
            self.check(folder, field)
            if (real := os.path.realpath(folder)) in visited:
                continue
            visited.add(real)
            try:
                with os.scandir(folder) as entries:
                    listed = [(e.name, _is_folder(e)) for e in entries if not is_hidden(e.name)]
            except PermissionError as error:
                raise JobError(f"{folder} cannot be read: {error.strerror}", field) from None
            pending += sorted((folder / name for name, nested in listed if nested), reverse=True)
            yield folder, [name for name, nested in listed if not nested]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _is_folder(entry: os.DirEntry[str]) -> bool:
    # Unlike the entry's own test, Path's takes a loop of links for no folder.
    return Path(entry).is_dir() if entry.is_symlink() else entry.is_dir()
