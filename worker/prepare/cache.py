"""A folder of entries that are named by their inputs, and appear whole or not at all."""

import errno
import fcntl
import os
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from prepare.events import Events

_PARTIAL = ".partial."
# What flock gives on the cluster file systems that are mounted without it.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
# A builder that has written nothing for so long is not waited for, and is then taken for dead.
_PATIENCE_SECONDS = 300
_ABANDONED_SECONDS = 24 * 3600


def ensure_entry(
    entry: Path, is_intact: Callable[[Path], bool], build: Callable[[Path], None], events: Events
) -> None:
    """Makes sure that `entry` is intact, calling `build` on an empty folder if it is not.

    The lock only saves work. Where a file system has no locks, or does not share them between
    hosts, each builder still has a folder of its own, and the first rename wins.
    """
    if is_intact(entry):
        return
    entry.parent.mkdir(parents=True, exist_ok=True)
    with entry.with_suffix(".lock").open("a") as lock:
        is_locked = _wait_for(lock, entry, events)
        if is_intact(entry):
            return
        _sweep(entry, is_locked)
        # Only a partial folder whose builder holds the lock is named for its host.
        owner = os.uname().nodename if is_locked else ""
        partial = entry.with_name(f"{entry.name}{_PARTIAL}{owner}.{secrets.token_hex(8)}")
        try:
            partial.mkdir()
            build(partial)
            _sync(partial)
            if not is_intact(entry):
                _remove(entry)
                _publish(partial, entry, is_intact)
        finally:
            _remove(partial)


def _try_lock(lock: IO[str]) -> bool | None:
    """None if the file system has no locks."""
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        return None
    return True


def _wait_for(lock: IO[str], entry: Path, events: Events) -> bool:
    """Waits for as long as the lock's holder makes progress. Returns whether the lock is ours."""
    since = time.time()
    while (is_locked := _try_lock(lock)) is False:
        now = time.time()
        written = map(_last_written, entry.parent.glob(f"{entry.name}{_PARTIAL}*"))
        if now - max([since, *written]) > _PATIENCE_SECONDS:
            return False
        minutes = int(now - since) // 60
        events.progress(f"waiting for another job that prepares the same data ({minutes} min)")
        time.sleep(0.2)
    return bool(is_locked)


def _sweep(entry: Path, is_locked: bool) -> None:
    """Removes what killed builders have left, of this entry and of any other."""
    for partial in entry.parent.glob(f"*{_PARTIAL}*"):
        name, _, suffix = partial.name.partition(_PARTIAL)
        if time.time() - _last_written(partial) > _ABANDONED_SECONDS:
            _remove(partial)
        # Only a builder on this host is sure to have held the lock, and so to be dead.
        elif suffix.rpartition(".")[0] == os.uname().nodename:
            with suppress(OSError), partial.with_name(f"{name}.lock").open("a") as lock:
                if is_locked if name == entry.name else _try_lock(lock):
                    _remove(partial)


def _last_written(folder: Path) -> float:
    try:
        return max(path.stat().st_mtime for path in [folder, *folder.rglob("*")])
    except FileNotFoundError:
        return time.time()


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _publish(partial: Path, entry: Path, is_intact: Callable[[Path], bool]) -> None:
    try:
        partial.rename(entry)
    except OSError:
        if not is_intact(entry):
            raise


def _sync(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
