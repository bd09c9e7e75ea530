"""Trains a small qwen3_5 model in bf16 with two seeds and in FP8, and compares held-out losses.

    ./dev run python -m bench.fp8_quality > curves.json

The text is this Python's standard library. The first run and the last start from the same weights
and see the same batches.
"""

import argparse
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.workload import MODELS

RUNS = {"bf16": ("bf16", 0), "bf16, another seed": ("bf16", 1), "FP8": ("fp8", 0)}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW_CHARACTERS = 4000
HELD_OUT_EVERY = 20


def write_text(folder: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [
        p for p in sorted(library.rglob("*.py")) if not p.is_relative_to(library / "site-packages")
    ]
    with (folder / "train.jsonl").open("w") as train, (folder / "eval.jsonl").open("w") as held_out:
        for number, path in enumerate(paths):
            text = path.read_text(errors="replace")
            for start in range(0, len(text), ROW_CHARACTERS):
                row = json.dumps({"text": text[start : start + ROW_CHARACTERS]})
                print(row, file=train if number % HELD_OUT_EVERY else held_out)


def train(folder: Path, precision: str, seed: int) -> dict[int, float]:
    job = {
        "model": {"source": "model", "random_init": True},
        "data": {"train": ["train.jsonl"], "eval": ["eval.jsonl"], "bad_rows": "drop"},
        "training": {
            "epochs": 3,
            "max_steps": 500,
            "eval_every_steps": 25,
            "precision": precision,
            "seed": seed,
        },
        "optimizer": {"learning_rate": 1e-3, "warmup_steps": 50, "weight_decay": 0.1},
        "output": {"dir": f"{precision}-{seed}"},
    }
    path = folder / f"{precision}-{seed}.json"
    path.write_text(json.dumps(job))
    subprocess.run(["temper", "train", path], check=True, stdout=sys.stderr)
    lines = map(json.loads, (path.with_suffix("") / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", help=f"a folder with the tokenizer of {TOKENIZER}")
    parser.add_argument("--keep", help="a new folder for the first run's model")
    args = parser.parse_args()
    tokenizer = args.tokenizer or snapshot_download(TOKENIZER, allow_patterns="token*")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_text(folder)
        shutil.copytree(MODELS / "qwen3.5-150m", folder / "model")
        for file in Path(tokenizer).glob("token*"):
            shutil.copy(file, folder / "model")
        print(json.dumps({name: train(folder, *run) for name, run in RUNS.items()}))
        if args.keep:
            shutil.copytree(folder / "bf16-0/model", args.keep)


if __name__ == "__main__":
    main()
