"""Reads one PrepareRequest from stdin and writes a PrepareEvent a line to stdout."""

import errno
import os
import signal
import sys
import threading
import time
import traceback
from types import FrameType

from prepare import stage
from prepare.errors import Cancelled, HostError, JobError, PassingError, ProcessError
from prepare.events import Events
from prepare.request import parse_request

# What a shared disk gives to every host alike, or a cache that is cleared while the stage runs.
_PASSING = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOENT)
_HOSTS = (errno.EROFS, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
_KINDS = {
    **dict.fromkeys(_PASSING, "FAILURE_KIND_PASSING"),
    **dict.fromkeys(_HOSTS, "FAILURE_KIND_HOST"),
    **dict.fromkeys((errno.ENAMETOOLONG, errno.ELOOP), "FAILURE_KIND_JOB"),
}


def _cancel(number: int, _frame: FrameType | None) -> None:
    # A second signal must not interrupt the clean-up after the first.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise Cancelled(number)


def _cancel_when_orphaned(parent: int) -> None:
    # PR_SET_PDEATHSIG would fire when the thread that started us ends, not its process.
    while os.getppid() == parent:
        time.sleep(0.2)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _serve(events: Events) -> int:
    try:
        events.send("inputs", stage.run(parse_request(sys.stdin.buffer.read()), events))
        return 0
    except JobError as error:
        events.failure("FAILURE_KIND_JOB", str(error), error.field)
    except PassingError as error:
        events.failure("FAILURE_KIND_PASSING", f"cannot prepare the job: {error}")
    except (HostError, ImportError) as error:
        events.failure("FAILURE_KIND_HOST", f"cannot prepare the job: {error}")
    except (OSError, ProcessError) as error:
        kind = _KINDS.get(getattr(error, "errno", 0), "FAILURE_KIND_SYSTEM")
        events.failure(kind, f"cannot prepare the job: {error}")
    except Exception as error:
        traceback.print_exc()
        events.failure("FAILURE_KIND_SYSTEM", f"the prepare stage failed: {error!r}")
    return 1


def main() -> int:
    # One process a core does the tokenising.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    events = Events(sys.stdout.buffer)
    sys.stdout = sys.stderr
    try:
        signal.signal(signal.SIGTERM, _cancel)
        signal.signal(signal.SIGINT, _cancel)
        threading.Thread(target=_cancel_when_orphaned, args=(os.getppid(),), daemon=True).start()
        return _serve(events)
    except Cancelled as cancelled:
        return 128 + cancelled.signal


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    # A normal exit would wait for the threads of a cancelled download.
    os._exit(status)
