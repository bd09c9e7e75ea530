"""The steps from stock transformers up to the fastest peer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rung:
    batching: str  # padded, in_order or best_fit
    kernels: bool = True  # flash-linear-attention and causal-conv1d
    fusion: str = "none"  # none, liger or compile
    fp8: bool = False


RUNGS = {
    "stock": Rung("padded", kernels=False),
    "kernels": Rung("padded"),
    "packed": Rung("in_order"),
    "liger": Rung("best_fit", fusion="liger"),
    "compiled": Rung("best_fit", fusion="compile"),
    "fp8": Rung("best_fit", fusion="compile", fp8=True),
}
