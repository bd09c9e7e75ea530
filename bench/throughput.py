"""Measures tokens a second on one GPU, and prints a JSON line.

    ./dev run python -m bench.throughput qwen3.5-2b
    ./dev run python -m bench.throughput qwen3.5-27b --ranks 32 --link-rate 320

With one rank the job goes over gRPC to a controller and a worker, and the worker is scraped while
it trains. With more, or with --rehearsed 1, one rank is rehearsed, with its peak memory.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from bench.daemons import running
from bench.rehearsal import rehearse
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


def summarise_rehearsal(model: str, rehearsal: dict[str, Any]) -> dict[str, Any]:
    def gib(size: str) -> float:
        return round(int(size) / 2**30, 2)

    memory = rehearsal["memory"]
    return {
        "gpu": rehearsal["device_name"],
        **summarise(model, rehearsal["steps"]),
        "predicted": round(memory["predicted_tokens_per_second"]),
        "at_half_host_link": round(rehearsal.get("tokens_per_second_at_half_host_link", 0)),
        "peak_gib": gib(rehearsal["peak_memory_bytes"]),
        "planned_gib": gib(memory["total_bytes"]),
        "peak_host_gib": gib(rehearsal["peak_host_memory_bytes"]),
        "planned_host_gib": gib(memory["host_total_bytes"]),
        "plan": memory,
    }


def measure(workload: Workload) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        if workload.ranks == 1 and not workload.rehearsed:
            return vars(workload) | submit(workload.model, workload.write_job(Path(folder)))
        rehearsal = rehearse(workload, Path(folder))
        return vars(workload) | summarise_rehearsal(workload.model, rehearsal)


if __name__ == "__main__":
    print(json.dumps(measure(parse_workload(__doc__))))
