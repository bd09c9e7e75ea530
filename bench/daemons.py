"""A controller and a worker on this host, driven through the `temper` command."""

import contextlib
import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DEADLINE_SECONDS = 300


def temper(*arguments: str | Path) -> Any:
    return json.loads(subprocess.check_output(["temper", *arguments, "--json"], text=True))


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Daemons:
    def __init__(self) -> None:
        self.api, self.metrics = free_address(), free_address()
        self.deadline = time.monotonic() + DEADLINE_SECONDS

    def ask(self, *arguments: str | Path) -> Any:
        return temper(*arguments, f"--controller={self.api}")

    def train_until(self, job_file: Path, step: int) -> Any:
        job = self.ask("submit", job_file)
        while job.get("progress", {}).get("step", 0) < step:
            if "end_time" in job or time.monotonic() > self.deadline:
                raise SystemExit(f"the job did not train: {job['status']}")
            time.sleep(0.25)
            job = self.ask("get", job["id"])
        return job

    def scrape(self) -> dict[str, float]:
        """The worker's job and GPU series by name, its memory by pool and its waits by cause."""
        with urllib.request.urlopen(f"http://{self.metrics}/metrics", timeout=10) as response:
            text = response.read().decode()
        series = re.findall(r"^(temper_(?:job|gpu)_\w+)\{.*\} (\S+)", text, re.MULTILINE)
        series += re.findall(r'^temper_rank_.*\b(?:pool|on)="(\w+)".*\} (\S+)', text, re.MULTILINE)
        return {name: float(value) for name, value in series}


@contextlib.contextmanager
def running(folder: Path, worker_env: dict[str, str] | None = None) -> Iterator[Daemons]:
    daemons = Daemons()
    controller = [
        "temper-controller",
        f"--listen={daemons.api}",
        f"--metrics-listen={free_address()}",
        f"--state-dir={folder}/controller",
    ]
    worker = [
        "temper-worker",
        f"--controller={daemons.api}",
        f"--metrics-listen={daemons.metrics}",
        f"--state-dir={folder}/worker",
        f"--cache-dir={folder}/cache",
    ]
    with contextlib.ExitStack() as stack:
        for command, env in (controller, None), (worker, worker_env):
            process = stack.enter_context(subprocess.Popen(command, env=os.environ | (env or {})))
            stack.callback(process.terminate)
        listing = ["temper", "list", f"--controller={daemons.api}"]
        while subprocess.run(listing, capture_output=True, check=False).returncode:
            if time.monotonic() > daemons.deadline:
                raise SystemExit("the controller did not start")
        yield daemons
