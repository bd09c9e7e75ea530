"""Prints the losses and a hash of the state of small jobs, which a refactoring must not change.

    ./dev run python -m tests.fingerprint [--gpu]

Run it before and after, on one machine, and compare.
"""

import hashlib
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.support.models import REAL_HEADS, make_examples, make_model
from tests.support.ranks import Job, own_host

EXAMPLES = make_examples([150, 140, 130, 120, 110, 100, 90, 9, 18, 27, 36])
BIASED = {"attention_bias": True, "mlp_bias": True}


def cpu_cases(folder):
    for family in ("qwen3_5", "qwen3", "qwen2", "llama"):
        model = make_model(folder / family, family, **(BIASED if family == "llama" else {}))
        for hosts in ("a", "aaa"):
            yield f"{family} {hosts}", model, hosts, {}
            if family == "qwen3_5":
                yield f"{family} lora {hosts}", model, hosts, {"lora": {"rank": 4}}


def gpu_cases(folder):
    model = make_model(folder / "model", dtype=torch.bfloat16, **REAL_HEADS)
    for precision, hosts in ("BF16", "a"), ("FP8", "a"), ("BF16", "aa"), ("FP8", "aa"):
        training = {
            "tokens_per_micro_batch": 256,
            "deterministic": True,
            "precision": f"PRECISION_{precision}",
        }
        sections = {"training": training, "resources": {"device": "DEVICE_CUDA"}}
        yield f"{precision} {hosts}", model, hosts, sections


def fingerprint(folder, name, model, hosts, sections):
    job = Job(folder / name, model, EXAMPLES, EXAMPLES[:3], **sections)
    job.change(training={"epochs": 2, "micro_batches_per_step": 4}, optimizer={"weight_decay": 0.1})
    job.train(hosts, env=own_host)
    state = hashlib.sha256()
    for field in ("weights", "first_moments", "second_moments"):
        for _, tensor in sorted(job.state(field).items()):
            state.update(tensor.numpy().tobytes())
    figures = [job.metrics(field, 0) for field in ("loss", "grad_norm", "eval_loss")]
    return f"{name}: {state.hexdigest()[:16]} {figures}"


if __name__ == "__main__":
    gpu = "--gpu" in sys.argv
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4 if gpu else 1) as pool:
        cases = list((gpu_cases if gpu else cpu_cases)(Path(scratch)))
        for line in pool.map(lambda case: fingerprint(Path(scratch, "jobs"), *case), cases):
            print(line, flush=True)
