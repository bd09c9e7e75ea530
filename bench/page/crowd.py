"""Fills a controller that has a worker of long_run's with one long run and many other jobs."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import temper

JOBS, STEPS = 10_000, 100_000
CONFIG = {"limits": {"requests_per_second": 100_000}}
_MODEL = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}


def fill(client: temper.Client, folder: Path) -> str:
    """Returns the long run's id. Half of the others wait, and half are cancelled."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(_MODEL))
    (folder / "rows.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')

    def spec(name: str) -> dict[str, Any]:
        return {
            "name": name,
            "model": {"source": str(folder / "model"), "random_init": True},
            "data": {"train": [str(folder / "rows.jsonl")]},
            "training": {"epochs": STEPS, "max_steps": STEPS, "tokens_per_micro_batch": 4},
            "resources": {"device": "cpu"},
            "output": {"dir": str(folder / name)},
        }

    def add(number: int) -> None:
        job = client.create(spec(f"sweep-{number}"))
        if number % 2:
            client.cancel(job)

    long_run = client.wait(client.create(spec("long")), timeout=600)
    for worker in client.workers():
        client.drain(worker.name)
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(add, range(1, JOBS)))
    return long_run.id
