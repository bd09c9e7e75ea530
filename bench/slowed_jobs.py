"""Slows the 2B down in three ways, and checks that `temper profile` names each cause.

./dev run python -m bench.slowed_jobs
"""

import json
import tempfile
from pathlib import Path

from bench.daemons import running
from bench.workload import WARM_UP_STEPS, Workload

STALL = {"TEMPER_DIAGNOSTICS": json.dumps({"data_delay_microseconds": 300_000})}
# Each with the worker's environment, and words that the advice must have.
CASES = {
    "tiny micro-batches": (Workload("qwen3.5-2b", length=128, tokens=128), {}, "too small"),
    "stalled input": (Workload("qwen3.5-2b", micro_batches=2), STALL, "Reading the examples"),
    "full recomputation": (
        Workload("qwen3.5-2b", micro_batches=2, recompute="all"),
        {},
        "recompute: auto",
    ),
}


def main() -> None:
    wrong = []
    for name, (workload, env, words) in CASES.items():
        with tempfile.TemporaryDirectory() as folder, running(Path(folder), env) as daemons:
            job = daemons.train_until(workload.write_job(Path(folder)), WARM_UP_STEPS)
            profile = daemons.ask("profile", job["id"])
            daemons.ask("cancel", job["id"])
        parts = [f"{p['name']} {p['seconds'] / profile['seconds']:.0%}" for p in profile["parts"]]
        print(f"{name}: {', '.join(parts)}\n  {profile['advice']}", flush=True)
        if words not in profile["advice"]:
            wrong.append(name)
    if wrong:
        raise SystemExit(f"the cause was missed for: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
