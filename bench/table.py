"""Measures Temper and the peer on every workload, and prints docs/performance.md's table.

./dev peer python -m bench.table
"""

import argparse
import importlib.util
import json
import re
import subprocess
import sys
from dataclasses import replace

from bench.throughput import measure
from bench.workload import Workload

LARGE = Workload("qwen3.5-27b")
ONE_OF_32 = replace(LARGE, ranks=32, link_rate=320)
LORA = replace(LARGE, lora_rank=16, micro_batches=1)
EXPERTS = Workload("qwen3.5-35b-a3b", ranks=16, link_rate=320, micro_batches=4)
# Each with the peer's fastest settings.
ROWS = {
    "27B, one of 32, paced at 320": (ONE_OF_32, "compiled --ranks 32 --recompute 38"),
    "27B, one of 32, paced at 320, FP8": (
        replace(ONE_OF_32, precision="fp8"),
        "fp8 --ranks 32 --recompute 26",
    ),
    "27B, one of 32, paced at 40": (replace(ONE_OF_32, link_rate=40, micro_batches=4), None),
    "27B, one of 16, paced at 320": (replace(ONE_OF_32, ranks=16), None),
    "27B, one of 8, paced at 360": (replace(LARGE, ranks=8, link_rate=360), None),
    "27B, one of 4, paced at 360": (replace(LARGE, ranks=4, link_rate=360, micro_batches=4), None),
    "27B, LoRA": (LORA, "compiled --lora-rank 16 --micro-batches 1 --recompute 50"),
    "27B, LoRA, FP8": (replace(LORA, precision="fp8", rehearsed=1), None),
    "27B, LoRA, within 23.5 GiB": (
        replace(LORA, micro_batches=4, memory_gib=23.5, rehearsed=1),
        None,
    ),
    "27B, LoRA, one example of 32,768": (
        replace(LORA, tokens=32768, length=32768, rehearsed=1),
        None,
    ),
    "27B, LoRA, one example of 131,072": (
        replace(LORA, tokens=131072, length=131072, rehearsed=1),
        None,
    ),
    "35B-A3B, one of 16, paced at 320": (EXPERTS, "compiled --ranks 32 --recompute 16"),
    "35B-A3B, one of 16, paced at 320, skewed": (replace(EXPERTS, skew=0.5), None),
    "35B-A3B, one of 8, paced at 360, bf16 moments": (
        replace(EXPERTS, ranks=8, link_rate=360, moments="bf16"),
        "compiled --ranks 8 --local-experts --recompute 20",
    ),
    "35B-A3B, LoRA": (
        Workload(EXPERTS.model, lora_rank=16, micro_batches=1, rehearsed=1),
        "compiled --lora-rank 16 --micro-batches 1 --recompute 28",
    ),
    "Qwen2.5-7B": (Workload("qwen2.5-7b", micro_batches=64, length=1024, rehearsed=1), None),
    "Qwen3.5-2B": (Workload("qwen3.5-2b"), "compiled"),
    "Qwen3.5-2B, FP8": (Workload("qwen3.5-2b", precision="fp8"), None),
    "Qwen3-1.7B": (Workload("qwen3-1.7b"), "compiled"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", action="store_true", help="measure Temper alone")
    parser.add_argument("rows", nargs="*", help="regular expressions that pick rows by name")
    args = parser.parse_args()
    if not args.no_peer and not all(map(importlib.util.find_spec, ("fla", "torchao"))):
        parser.error("the peer needs fla-core and torchao: use `./dev peer`, or pass --no-peer")
    print("| Workload | Tokens/s | MFU | Peer | Ratio |\n|---|---:|---:|---:|---:|")
    for name, (workload, peer_arguments) in ROWS.items():
        if args.rows and not any(re.search(pattern, name) for pattern in args.rows):
            continue
        result = measure(workload)
        print(json.dumps(result), file=sys.stderr)
        speed, comparison = result["tokens_per_second"], "|"
        if peer_arguments and not args.no_peer:
            command = [sys.executable, "-m", "bench.peer", workload.model, *peer_arguments.split()]
            line = subprocess.check_output(command, text=True).splitlines()[-1]
            print(line, file=sys.stderr)
            peer = json.loads(line)["tokens_per_second"]
            comparison = f"{peer:,} | {speed / peer:.2f}"
        if "expert_load_max" in result:
            name += f" (expert load {result['expert_load_max']:.1f})"
        print(f"| {name} | {speed:,} | {result['mfu']:.0%} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()
