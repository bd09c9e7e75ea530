"""Traces one step of a workload, and prints the GPU's time by kernel.

./dev run python -m bench.kernel_times qwen3.5-27b --ranks 32
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from bench.workload import WARM_UP_STEPS, Workload, parse_workload

# The rank takes a spec whose defaults have been filled in.
OPTIMIZER = {
    "learning_rate": 1e-5,
    "beta1": 0.9,
    "beta2": 0.95,
    "epsilon": 1e-8,
    "max_grad_norm": 1,
}


def converse(command: list[str], request: dict[str, Any]) -> list[dict[str, Any]]:
    done = subprocess.run(command, input=json.dumps(request), stdout=subprocess.PIPE, text=True)
    events = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode:
        raise SystemExit(f"{command[-1]} failed: {events[-1:]}")
    return events


def trace_step(workload: Workload, folder: Path) -> list[dict[str, Any]]:
    spec = json.loads(workload.write_job(folder).read_text()) | {"optimizer": OPTIMIZER}
    request = {"spec": spec, "cache_dir": str(folder / "cache")}
    step, trace = WARM_UP_STEPS + 2, folder / "trace.json"
    task = {
        "spec": spec,
        "inputs": converse([sys.executable, "-m", "prepare"], request)[-1]["inputs"],
        "rehearse": {"steps": 2},
        "diagnostics": {
            "first_traced_step": step,
            "last_traced_step": step,
            "trace_path": str(trace),
        },
    }
    rehearsal = converse(["temper-rank", "--json"], {"start": task})
    report = next(event["rehearsal"] for event in rehearsal if "rehearsal" in event)
    untraced = report["steps"][-2]
    print(f"{workload} on {report['device_name']}")
    print(f"first loss {report['steps'][0]['loss']:.3f}; memory {json.dumps(report['memory'])}")
    print(
        f"peak {report['peak_memory_bytes']}; {untraced['tokens_per_second']:.0f} tokens/s untraced"
    )
    events = json.loads(trace.read_text())["traceEvents"]
    return [e for e in events if e.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")]


def short_name(kernel: str) -> str:
    bare = re.sub(r"^void |\(anonymous namespace\)::|temper::kernels::", "", kernel)
    return bare.split("(")[0][:80]


def main() -> None:
    workload = parse_workload(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        kernels = trace_step(workload, Path(folder))

    kernels.sort(key=lambda kernel: kernel["ts"])
    idle, end = 0.0, kernels[0]["ts"]
    stream_ends: dict[int, float] = {}
    microseconds: Counter[str] = Counter()
    for kernel in kernels:
        idle += max(0, kernel["ts"] - end)
        end = max(end, kernel["ts"] + kernel["dur"])
        # A kernel can start early and wait for the one before it.
        stream = kernel["args"]["stream"]
        start = max(kernel["ts"], stream_ends.get(stream, 0))
        stream_ends[stream] = max(start, kernel["ts"] + kernel["dur"])
        microseconds[short_name(kernel["name"])] += round(stream_ends[stream] - start)
    calls = Counter(short_name(kernel["name"]) for kernel in kernels)
    print(f"step {(end - kernels[0]['ts']) / 1e3:.1f} ms, idle {idle / 1e3:.1f} ms")
    for name, time in microseconds.most_common():
        print(f"{time / 1e3:9.2f} ms {calls[name]:6} {name}")


if __name__ == "__main__":
    main()
