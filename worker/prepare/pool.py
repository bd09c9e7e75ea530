"""Maps a function over a stream, in order, on forked processes.

Unlike the standard pools, it forks a worker only when the others are busy, reads the stream only
as far as the workers need, kills them at once when it is closed, and says how one died.
"""

import ctypes
import os
import signal
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn

from prepare.errors import JobError, ProcessError

# Ends a worker whose template cannot be interrupted.
OVERTIME_SIGNAL = signal.SIGPROF
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_PR_SET_PDEATHSIG = 1
# How many results a worker may leave waiting behind a slow one.
_BACKLOG = 4


class Overtime(Exception):
    """A worker was ended by OVERTIME_SIGNAL while it had `task`."""

    def __init__(self, task: Any) -> None:
        self.task = task


def parallel_map[T, R](
    function: Callable[[T], R], tasks: Iterable[T]
) -> Generator[tuple[T, R], None, None]:
    """Yields each task with its result. Errors, also the stream's own, rise in the same order."""
    cores = len(os.sched_getaffinity(0))
    workers: dict[Connection, int] = {}
    busy: dict[Connection, tuple[int, T]] = {}
    done: dict[int, tuple[T, R] | Exception] = {}
    stream, sent, yielded, more = iter(tasks), 0, 0, True
    try:
        while more or yielded < sent:
            while more and len(busy) < cores and sent - yielded < _BACKLOG * cores:
                try:
                    task = next(stream)
                except StopIteration:
                    more = False
                    break
                except JobError as error:
                    done[sent], more = error, False
                else:
                    idle = next((pipe for pipe in workers if pipe not in busy), None)
                    pipe = idle or _fork(function, workers)
                    # If the worker has died, `_receive` says how.
                    with suppress(ConnectionError):
                        pipe.send(task)
                    busy[pipe] = sent, task
                sent += 1
            if yielded in done:
                if isinstance(result := done.pop(yielded), Exception):
                    raise result
                yielded += 1
                yield result
            elif busy:
                # The timeout lets a handler run whose signal went to another thread.
                ready = wait(list(busy), timeout=0.2)
                for pipe in [pipe for pipe in busy if pipe in ready]:
                    number, task = busy.pop(pipe)
                    done[number] = _receive(pipe, task, workers)
    finally:
        for pid in workers.values():
            os.kill(pid, signal.SIGKILL)
        for pipe, pid in workers.items():
            os.waitpid(pid, 0)
            pipe.close()


def _receive(pipe: Connection, task: Any, workers: dict[Connection, int]) -> Any:
    try:
        result = pipe.recv()
    except (EOFError, ConnectionError):
        status = os.waitstatus_to_exitcode(os.waitpid(workers.pop(pipe), 0)[1])
        if status == -OVERTIME_SIGNAL:
            return Overtime(task)
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        return ProcessError(f"a tokenising process ended with {how}")
    return result if isinstance(result, Exception) else (task, result)


def _fork(function: Callable[[Any], Any], workers: dict[Connection, int]) -> Connection:
    ours, theirs = Pipe()
    parent = os.getpid()
    # A child must never run the parent's handlers, whose clean-up removes the parent's files.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        if (pid := os.fork()) == 0:
            _work(function, theirs, parent)
        workers[ours] = pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    theirs.close()
    return ours


def _work(function: Callable[[Any], Any], pipe: Connection, parent: int) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        while os.getppid() == parent:
            task = pipe.recv()
            try:
                pipe.send(function(task))
            except (JobError, OSError) as error:
                pipe.send(error)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
