"""Measures a controller that has a long history: its memory, and calls made during a deletion.

    ./dev run python -m bench.cluster.history [--jobs 100000] [--events 1000000]

The database is written in schema version 1, so the first start also migrates it.
"""

import argparse
import contextlib
import json
import sqlite3
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

import temper
from bench.daemons import free_address
from temper import Job, JobEvent

SCHEMA = """
    CREATE TABLE jobs (key TEXT PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE workers (key TEXT PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE tokens (key TEXT PRIMARY KEY, data BLOB NOT NULL);
    CREATE TABLE journals (job TEXT, journal INTEGER, sequence INTEGER, data BLOB NOT NULL,
                           PRIMARY KEY (job, journal, sequence)) WITHOUT ROWID;
    PRAGMA user_version = 1;
"""
POOLS = ("weights", "gradients", "optimizer", "weight_buffers", "activations", "workspace")


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def job_id(ticket: int) -> str:
    return f"job-{ticket * 0x9E3779B97F4B % 2**48:012x}"


def record(ticket: int, events: int) -> bytes:
    """A JobRecord, which the SDK does not have: the job, its ticket and its count of events."""
    job = Job(id=job_id(ticket), state="JOB_STATE_SUCCEEDED", team="default", creator="local")
    job.spec.model.source = "Qwen/Qwen3.8-27B"
    job.spec.data.train.append(f"/shared/data/chats-{ticket}.jsonl")
    job.spec.output.dir = f"/shared/outputs/{job.id}"
    job.model_dir = f"{job.spec.output.dir}/model"
    job.end_time.seconds = 1_700_000_000 + 300 * ticket
    job.plan.memory.pools.update(dict.fromkeys(POOLS, 2**33))
    for bucket in range(12):
        job.plan.lengths.add(max_tokens=16 << bucket, examples=1000)
    for number in (1, 2, 3):
        attempt = job.attempts.add(number=number, memory=job.plan.memory, end_time=job.end_time)
        attempt.start_time.seconds = job.end_time.seconds - 600
        attempt.hosts.add(worker="host-17", devices=[f"gpu{i}" for i in range(8)])
        job.checkpoints.add(step=number, dir=f"{job.spec.output.dir}/checkpoints/step-{number:06}")
    data = job.SerializeToString()
    return b"\x0a" + varint(len(data)) + data + b"\x10" + varint(ticket) + b"\x20" + varint(events)


def write_database(path: Path, jobs: int, events: int) -> None:
    """The first job has all the events."""

    def event(number: int) -> bytes:
        made = JobEvent(sequence=number, state="JOB_STATE_RUNNING", status="training")
        made.step.step, made.step.loss, made.step.seconds, made.step.tokens = number, 1.5, 2, 8192
        made.progress.last_step.CopyFrom(made.step)
        return made.SerializeToString()

    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(SCHEMA)
        records = ((job_id(n), record(n, events * (n == 1))) for n in range(1, jobs + 1))
        database.executemany("INSERT INTO jobs VALUES (?, ?)", records)
        entries = ((job_id(1), n, event(n)) for n in range(1, events + 1))
        database.executemany("INSERT INTO journals VALUES (?, 0, ?, ?)", entries)


@contextlib.contextmanager
def controller(folder: Path, figures: dict[str, float], name: str) -> Iterator[temper.Client]:
    address, config = free_address(), folder / "config.yaml"
    config.write_text("limits: {requests_per_second: 1000000, max_active_jobs: 1000000}\n")
    flags = [f"--listen={address}", f"--state-dir={folder}", f"--config={config}"]
    start = time.monotonic()
    with subprocess.Popen(
        ["temper-controller", *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise SystemExit("the controller did not start")
            figures[f"{name}_seconds"] = time.monotonic() - start
            with temper.Client(address, token="") as client:
                yield client
            status = Path(f"/proc/{process.pid}/status").read_text()
            figures[f"{name}_peak_mib"] = int(status.split("VmHWM:")[1].split()[0]) / 1024
        finally:
            process.terminate()


def events_left(folder: Path) -> bool:
    with contextlib.closing(sqlite3.connect(folder / "temper.db")) as database:
        return bool(database.execute("SELECT 1 FROM trashed_journals").fetchall())


def timed(call: Callable[[], object]) -> float:
    """In milliseconds."""
    start = time.monotonic()
    call()
    return 1000 * (time.monotonic() - start)


def round_of_calls(client: temper.Client) -> list[float]:
    spec = {
        "model": {"source": "org/model"},
        "data": {"train": ["/shared/chats.jsonl"]},
        "output": {"dir": "/shared/new"},
    }
    made: list[Job] = []
    time.sleep(0.01)
    return [
        timed(lambda: made.append(client.create(spec))),
        timed(lambda: client.cancel(made[0])),
        timed(lambda: client.get(job_id(2))),
        timed(lambda: next(client.list())),
    ]


def delete_beside_calls(client: temper.Client, folder: Path, figures: dict[str, float]) -> None:
    """Makes calls until the last event has gone, and then as many again for comparison."""
    start = time.monotonic()
    during = [timed(lambda: client.delete(job_id(1)))]
    while events_left(folder):
        during += round_of_calls(client)
    figures["erasing_seconds"], figures["calls"] = time.monotonic() - start, len(during)
    after: list[float] = []
    while len(after) < len(during):
        after += round_of_calls(client)
    for name, times in (("during", during), ("after", after)):
        figures[f"median_call_ms_{name}"] = statistics.median(times)
        figures[f"slowest_call_ms_{name}"] = max(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=1_000_000)
    arguments = parser.parse_args()
    figures: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_database(folder / "temper.db", arguments.jobs, arguments.events)
        with controller(folder, figures, "first_start"):
            pass
        with controller(folder, figures, "later_start") as client:
            start = time.monotonic()
            figures["listed"] = sum(1 for _ in client.list(page_size=500))
            figures["listing_seconds"] = time.monotonic() - start
            figures["watch_tail_ms"] = timed(lambda: list(client.events(job_id(1), tail=100)))
            delete_beside_calls(client, folder, figures)
    figures["load_average"] = psutil.getloadavg()[0]
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
