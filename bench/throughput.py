"""Measures tokens a second on one GPU, and prints a JSON line.

    ./dev run python -m bench.throughput qwen3.5-2b
    ./dev run python -m bench.throughput qwen3.5-27b --ranks 32

With one rank the job goes over gRPC to a controller and a worker, and the worker is scraped while
it trains. With more, `temper plan --rehearse` runs one of them and leaves the network out.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from bench.daemons import running, temper
from bench.workload import WARM_UP_STEPS, Workload, parse_workload, summarise

STEPS = WARM_UP_STEPS + 10


def submit(model: str, job_file: Path) -> dict[str, Any]:
    with running(job_file.parent) as daemons:
        job = daemons.train_until(job_file, STEPS)
        scraped = daemons.scrape()
        # Saving and exporting random weights would measure nothing.
        daemons.ask("cancel", job["id"])
    lines = (job_file.parent / "out/metrics.jsonl").read_text().splitlines()
    steps = [json.loads(line) for line in lines[:STEPS]]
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


def measure(workload: Workload) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        run = submit if workload.ranks == 1 else rehearse
        return vars(workload) | run(workload.model, workload.write_job(Path(folder)))


if __name__ == "__main__":
    print(json.dumps(measure(parse_workload(__doc__))))
