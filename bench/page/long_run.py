"""Stands in for temper-rank, and reports all of a job's steps at once without computing them."""

import json
import math
import os
import random
import shlex
import socket
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from temper.v1.plan_pb2 import StepMetrics
from temper.v1.rank_pb2 import RankCommand, RankEvent

SPIKE_STEP, SPIKE_LOSS = 54_321, 9.0


def steps(count: int) -> Iterator[dict[str, Any]]:
    """A falling loss with noise and one spike."""
    draw = random.Random(0)
    for step in range(1, count + 1):
        seconds, tokens = draw.gauss(2, 0.02), draw.randint(8000, 8192)
        loss = 1 + 2 * math.exp(-5 * step / count) + draw.gauss(0, 0.05)
        yield {
            "step": step,
            "epoch": 1,
            "loss": SPIKE_LOSS if step == SPIKE_STEP else loss,
            "grad_norm": draw.lognormvariate(0, 0.2),
            "learning_rate": 1e-5 * (1 - step / count),
            "tokens": tokens,
            "supervised_tokens": tokens // 2,
            "fill": tokens / 8192,
            "seconds": seconds,
            "tokens_per_second": tokens / seconds,
            "mfu": 1.2 / seconds,
        }


def write_metrics(folder: Path, count: int) -> None:
    folder.mkdir(parents=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps(count)))


def write_program(path: Path) -> Path:
    """For a worker's --rank-program."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, __file__])} "$@"\n')
    path.chmod(0o755)
    return path


def main() -> None:
    worker = socket.socket(fileno=int(sys.argv[2]))
    (size,) = struct.unpack("<I", worker.recv(4, socket.MSG_PEEK | socket.MSG_WAITALL))
    task = RankCommand.FromString(worker.recv(4 + size, socket.MSG_PEEK | socket.MSG_WAITALL)[4:])
    if not task.start.HasField("train"):
        os.execvp("temper-rank", ["temper-rank", *sys.argv[1:]])
    worker.recv(4 + size, socket.MSG_WAITALL)
    count = task.start.spec.training.max_steps
    with worker.makefile("wb") as frames:

        def send(event: RankEvent) -> None:
            frames.write(struct.pack("<I", event.ByteSize()) + event.SerializeToString())

        send(RankEvent(started=RankEvent.Started(steps=count)))
        for step in steps(count):
            send(RankEvent(step=StepMetrics(**step)))
        send(RankEvent(finished=RankEvent.Finished(step=count)))


if __name__ == "__main__":
    main()
