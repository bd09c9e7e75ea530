"""Measures Temper and the peer on every workload, and prints docs/performance.md's table.

./dev peer python -m bench.table
"""

import argparse
import importlib.util
import json
import subprocess
import sys

from bench.throughput import measure
from bench.workload import Workload

# Each with the peer's fastest settings.
ROWS = {
    "27B, one rank of 32": (Workload("qwen3.5-27b", 32), "compiled --ranks 32 --recompute 38"),
    "27B, one rank of 16": (Workload("qwen3.5-27b", 16), None),
    "27B, one rank of 8": (Workload("qwen3.5-27b", 8), None),
    "Qwen3.5-2B": (Workload("qwen3.5-2b"), "compiled"),
    "Qwen3-1.7B": (Workload("qwen3-1.7b"), "compiled"),
    "27B, LoRA": (
        Workload("qwen3.5-27b", lora_rank=16, micro_batches=1),
        "compiled --lora-rank 16 --micro-batches 1 --recompute 50",
    ),
    "27B, one rank of 32, FP8": (
        Workload("qwen3.5-27b", 32, "fp8"),
        "fp8 --ranks 32 --recompute 26",
    ),
    "Qwen3.5-2B, FP8": (Workload("qwen3.5-2b", precision="fp8"), None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="measure Temper alone")
    args = parser.parse_args()
    if not args.no_peer and not all(map(importlib.util.find_spec, ("fla", "torchao"))):
        parser.error("the peer needs fla-core and torchao: use `./dev peer`, or pass --no-peer")
    print("| Workload | Tokens/s | MFU | Peer | Ratio |\n|---|---:|---:|---:|---:|")
    for name, (workload, peer_arguments) in ROWS.items():
        result = measure(workload)
        print(json.dumps(result), file=sys.stderr)
        speed, comparison = result["tokens_per_second"], "|"
        if peer_arguments and not args.no_peer:
            command = [sys.executable, "-m", "bench.peer", workload.model, *peer_arguments.split()]
            line = subprocess.check_output(command, text=True).splitlines()[-1]
            print(line, file=sys.stderr)
            peer = json.loads(line)["tokens_per_second"]
            comparison = f"{peer:,} | {speed / peer:.2f}"
        print(f"| {name} | {speed:,} | {result['mfu']:.0%} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()
