"""Traces one step of a workload, and prints the GPU's time by kernel.

./dev run python -m bench.kernel_times qwen3.5-27b --ranks 32 --link-rate 320
"""

import json
import tempfile
from pathlib import Path
from typing import Any

from bench.rehearsal import rehearse
from bench.workload import parse_workload


def print_profile(profile: dict[str, Any]) -> None:
    print(f"step {1e3 * profile['seconds']:.1f} ms, idle {1e3 * profile['idle_seconds']:.1f} ms")
    for entry in profile["parts"] + profile["gpu_kernels"]:
        print(f"{1e3 * entry['seconds']:9.2f} ms {entry['calls']:>6} {entry['name'][:80]}")


def main() -> None:
    workload = parse_workload(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        report = rehearse(workload, Path(folder), steps=1, trace_path=f"{folder}/trace.json")
    print(f"{workload} on {report['device_name']}")
    print(f"{report['tokens_per_second']:.0f} tokens/s untraced; {json.dumps(report['memory'])}")
    print_profile(report["profile"])


if __name__ == "__main__":
    main()
