"""A folder of entries that are named by their inputs, and appear whole or not at all."""

import fcntl
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from prepare.events import Events


def ensure_entry(
    entry: Path, is_intact: Callable[[Path], bool], build: Callable[[Path], None], events: Events
) -> None:
    """Makes sure that `entry` is intact, calling `build` on an empty folder if it is not.

    The lock only saves work. Where a file system does not share locks between hosts, each builder
    still has a folder of its own, and the first rename wins.
    """
    if is_intact(entry):
        return
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            events.progress("waiting for another job that prepares the same data")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if is_intact(entry):
            return
        # Only a builder on this host is sure to have held the lock, and so to be dead.
        prefix = f"{entry.name}.partial.{os.uname().nodename}."
        for path in entry.parent.glob(f"{prefix}*"):
            shutil.rmtree(path, ignore_errors=True)
        partial = entry.with_name(prefix + secrets.token_hex(8))
        try:
            partial.mkdir()
            build(partial)
            _sync(partial)
            if not is_intact(entry):
                shutil.rmtree(entry, ignore_errors=True)
                _publish(partial, entry)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _publish(partial: Path, entry: Path) -> None:
    try:
        partial.rename(entry)
    except OSError:
        if not entry.exists():
            raise


def _sync(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
