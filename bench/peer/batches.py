"""The peer's micro-batches, padded or packed."""

import itertools

import torch
from torch import Tensor

from bench.workload import TOKENS_PER_MICRO_BATCH

IGNORED = -100
Rows = list[list[int]]


def group(examples: Rows, batching: str) -> list[Rows]:
    """Splits the examples into micro-batches of at most TOKENS_PER_MICRO_BATCH slots."""

    def slots(rows: Rows) -> int:
        sizes = [len(row) for row in rows]
        return len(sizes) * max(sizes) if batching == "padded" else sum(sizes)

    batches: list[Rows] = []
    if batching == "best_fit":
        # Each batch starts with the next example in order, so the mix of lengths stays natural.
        waiting = list(examples)
        while waiting:
            batch = [waiting.pop(0)]
            while waiting and slots([*batch, waiting[0]]) <= TOKENS_PER_MICRO_BATCH - 512:
                batch.append(waiting.pop(0))
            while fits := [e for e in waiting if slots([*batch, e]) <= TOKENS_PER_MICRO_BATCH]:
                batch.append(max(fits, key=len))
                waiting.remove(batch[-1])
            batches.append(batch)
        return batches
    for example in examples:
        if batches and slots([*batches[-1], example]) <= TOKENS_PER_MICRO_BATCH:
            batches[-1].append(example)
        else:
            batches.append([example])
    return batches


class Batch:
    """One micro-batch on the device. Kernels read the example boundaries from `Batch.current`."""

    current: "Batch"

    def __init__(self, rows: Rows, padded: bool) -> None:
        self.lengths = [len(row) for row in rows]
        targets = [[*row[1:], IGNORED] for row in rows]
        self.bounds: Tensor | None = None
        self.bounds_cpu: Tensor | None = None
        self.bounds32: Tensor | None = None
        self.example_index: Tensor | None = None
        if padded:
            width = max(self.lengths)
            ids = [row + [0] * (width - len(row)) for row in rows]
            targets = [row + [IGNORED] * (width - len(row)) for row in targets]
            positions = [list(range(width))] * len(rows)
        else:
            spare = TOKENS_PER_MICRO_BATCH - sum(self.lengths)
            sizes = self.lengths + [spare] * (spare > 0)
            ids = [[*itertools.chain(*rows), *[0] * spare]]
            targets = [[*itertools.chain(*targets), *[IGNORED] * spare]]
            positions = [[p for n in sizes for p in range(n)]]
            self.longest = max(sizes)
            self.bounds_cpu = torch.tensor([0, *itertools.accumulate(sizes)], device="cpu")
            self.bounds = torch.tensor(self.bounds_cpu.tolist())
            self.bounds32 = self.bounds.int()
            self.example_index = torch.tensor(
                [[i for i, n in enumerate(sizes) for _ in range(n)]]
            ).int()
        self.ids, self.targets, self.positions = map(torch.tensor, (ids, targets, positions))
