"""Measures tokens a second on one GPU, and prints a JSON line for each run.

    ./dev run python -m bench.throughput qwen3.5-2b
    ./dev run python -m bench.throughput qwen3.5-27b --ranks 32 16 8

With one rank the job goes over gRPC to a controller and a worker, and the worker is scraped while
it trains. With more, `temper plan --rehearse` runs one of them and leaves the network out.
"""

import argparse
import contextlib
import json
import re
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench.workload import FIRST_LOSSES, WARM_UP_STEPS, summarise, write_job

TIMED_STEPS = 10
DEADLINE_SECONDS = 300


def temper(*arguments: str | Path) -> Any:
    return json.loads(subprocess.check_output(["temper", *arguments, "--json"], text=True))


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def daemon(*command: str | Path) -> Iterator[None]:
    with subprocess.Popen(command) as process:
        try:
            yield
        finally:
            process.terminate()


def scrape(address: str) -> dict[str, float]:
    """The worker's job and GPU series, by name, and its memory by pool."""
    with urllib.request.urlopen(f"http://{address}/metrics", timeout=10) as response:
        text = response.read().decode()
    series = re.findall(r"^(temper_(?:job|gpu)_\w+)\{.*\} (\S+)", text, re.MULTILINE)
    series += re.findall(r'^temper_rank_memory_bytes\{.*pool="(\w+)".*\} (\S+)', text, re.MULTILINE)
    return {name: float(value) for name, value in series}


def submit(model: str, job_file: Path) -> dict[str, Any]:
    folder, api, metrics = job_file.parent, free_address(), free_address()
    cluster = f"--controller={api}"
    with (
        daemon(
            "temper-controller",
            f"--listen={api}",
            f"--metrics-listen={free_address()}",
            f"--state-dir={folder}/controller",
        ),
        daemon(
            "temper-worker",
            cluster,
            f"--metrics-listen={metrics}",
            f"--state-dir={folder}/worker",
            f"--cache-dir={folder}/cache",
        ),
    ):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while subprocess.run(["temper", "list", cluster], capture_output=True).returncode:
            if time.monotonic() > deadline:
                raise SystemExit("the controller did not start")
        job = temper("submit", job_file, cluster)
        while job.get("progress", {}).get("step", 0) < WARM_UP_STEPS + TIMED_STEPS:
            if "end_time" in job or time.monotonic() > deadline:
                raise SystemExit(f"the job did not train: {job['status']}")
            time.sleep(0.5)
            job = temper("get", job["id"], cluster)
        scraped = scrape(metrics)
        # Saving and exporting random weights would measure nothing.
        temper("cancel", job["id"], cluster)

    lines = (folder / "out/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines[: WARM_UP_STEPS + TIMED_STEPS]]
    return {"gpu": job["attempts"][-1]["device_name"], **summarise(model, steps), "scrape": scraped}


def rehearse(model: str, job_file: Path) -> dict[str, Any]:
    cache = f"--cache-dir={job_file.parent}/cache"
    rehearsal = temper("plan", job_file, "--rehearse", cache)["rehearsal"]
    return {
        "gpu": rehearsal["device_name"],
        **summarise(model, rehearsal["steps"]),
        "peak_gib": round(int(rehearsal["peak_memory_bytes"]) / 2**30, 2),
        "planned_gib": round(int(rehearsal["memory"]["total_bytes"]) / 2**30, 2),
        "recomputed_layers": rehearsal["memory"]["recomputed_layers"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=FIRST_LOSSES)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1])
    args = parser.parse_args()
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            job_file = write_job(args.model, ranks, Path(folder))
            result = (submit if ranks == 1 else rehearse)(args.model, job_file)
        print(json.dumps({"model": args.model, "ranks": ranks, **result}), flush=True)


if __name__ == "__main__":
    main()
