"""Reads one DeliveryTask from stdin, and writes a Delivery a line to stdout when one changes."""

import json
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prepare.errors import JobError, PassingError
from prepare.output_folder import OutputFolder

_SECONDS_BETWEEN_SENDS = 2.0
_LONGEST_PAUSE_SECONDS = 30.0
_PRINTING = threading.Lock()


class Delivery:
    """One target's state, which goes to the worker whenever it changes."""

    def __init__(self, message: dict[str, str]) -> None:
        self._message = message

    def update(self, **changes: str) -> None:
        changed = self._message | changes
        if changed != self._message:
            self._message = changed
            with _PRINTING:
                print(json.dumps(changed), flush=True)

    def attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
            return True
        except JobError as error:
            self.update(state="DELIVERY_STATE_FAILED", problem=str(error))
        except (PassingError, OSError) as error:
            self.update(problem=str(error))
        except Exception as error:
            traceback.print_exc()
            self.update(problem=repr(error))
        return False


def _output_of(job: dict[str, Any]) -> OutputFolder:
    folder = OutputFolder(Path(job["spec"]["output"]["dir"]))
    if not folder.path.is_dir():
        raise PassingError(f"{folder.path} is not on this worker")
    if folder.job_id() != job["id"]:
        raise JobError(f"{folder.path} no longer holds this job's results")
    return folder


def _track(task: dict[str, Any], delivery: Delivery) -> None:
    from deliver.tracker import Tracker

    def send() -> None:
        with Tracker(task["mlflow"], task["job"], _output_of(task["job"])) as tracker:
            delivery.update(location=tracker.page)
            tracker.send_steps(lambda: delivery.update(problem=""))
            while task["follow"]:
                time.sleep(_SECONDS_BETWEEN_SENDS)
                tracker.send_steps(lambda: delivery.update(problem=""))
            delivery.update(state="DELIVERY_STATE_DONE", problem=tracker.finish())

    pause = 0.5
    while not delivery.attempt(send) and task["follow"]:
        time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))


def _mirror(task: dict[str, Any], delivery: Delivery) -> None:
    from deliver.mirror import mirror

    def send() -> None:
        mirror(task["job"], _output_of(task["job"]), lambda why: delivery.update(problem=why))
        delivery.update(state="DELIVERY_STATE_DONE", problem="")

    delivery.attempt(send)


def main() -> None:
    task = json.loads(sys.stdin.buffer.read())
    targets = {"DELIVERY_TARGET_MLFLOW": _track, "DELIVERY_TARGET_MIRROR": _mirror}
    # Each has a thread, so that one that is down holds up no other.
    threads = [
        threading.Thread(target=targets[message["target"]], args=(task, Delivery(message)))
        for message in task["job"]["deliveries"]
        if message["state"] == "DELIVERY_STATE_PENDING"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


if __name__ == "__main__":
    main()
