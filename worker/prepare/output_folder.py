"""Reads a job's output folder. Its team can write there, so no link in it is followed."""

import errno
import hashlib
import json
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

LONGEST_LINE = 1 << 18


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._real = Path(os.path.realpath(path))

    def open(self, name: str) -> BinaryIO:
        """FileNotFoundError unless it is a plain file that no link leads to."""
        descriptor = os.open(self._real / name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        # Asked of the open file, so that a link cannot be slipped in after the check.
        place = Path(f"/proc/self/fd/{descriptor}").readlink()
        if place != self._real / name or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise FileNotFoundError(errno.ENOENT, "Not a plain file", str(self.path / name))
        return os.fdopen(descriptor, "rb")

    def files(self, name: str) -> Iterator[str]:
        """The plain files at that name or under it, without hidden ones."""
        path = self._real / name
        if path.is_symlink():
            return
        if path.is_file():
            yield name
        elif path.is_dir():
            for child in sorted(path.iterdir()):
                if not child.name.startswith("."):
                    yield from self.files(f"{name}/{child.name}")

    def job_id(self) -> str:
        """Of the job that has the folder, or ""."""
        with suppress(FileNotFoundError, ValueError), self.open("temper.json") as record:
            return str(json.loads(record.read(1 << 20)).get("job_id", ""))
        return ""

    def run_mark(self) -> str:
        """The same for every job that continues a run, and "" before its first step.

        It is a hash of that step's line, which holds its duration to the nanosecond.
        """
        with suppress(FileNotFoundError), self.open("metrics.jsonl") as metrics:
            for step in islice(read_steps(metrics), 2):
                if step["step"] > 0:
                    return hashlib.sha256(json.dumps(step).encode()).hexdigest()[:32]
        return ""


def read_steps(metrics: BinaryIO) -> Iterator[dict[str, Any]]:
    """The whole lines of metrics.jsonl from here on. Half a line is left for the next call."""
    while (line := metrics.readline(LONGEST_LINE)).endswith(b"\n"):
        with suppress(ValueError):
            step = json.loads(line)
            if isinstance(step, dict) and type(step.get("step")) is int:
                yield step
    metrics.seek(-len(line), os.SEEK_CUR)
