"""Keeps a job inside the folders that its team may read."""

import os
from pathlib import Path

from prepare.errors import JobError


class Access:
    def __init__(self, roots: list[str]) -> None:
        self._roots = [Path(os.path.realpath(root)) for root in roots]

    def check(self, path: Path, field: str) -> None:
        """Call this before looking at `path`, so that no message tells what exists outside."""
        real = Path(os.path.realpath(path))
        if self._roots and not any(real.is_relative_to(root) for root in self._roots):
            allowed = ", ".join(map(str, self._roots))
            raise JobError(
                f"{path} is outside the folders that this job may read: {allowed}", field
            )

    def check_tree(self, folder: Path, field: str) -> None:
        """Checks a folder and every link in it."""
        self.check(folder, field)
        if self._roots:
            for path in folder.rglob("*"):
                self.check(path, field)
