"""Draws the charts in docs/figures from the JSON files beside them.

./dev exec python -m bench.charts
"""

import json
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

FIGURES = Path(__file__).resolve().parent.parent / "docs/figures"
OURS, THEIRS = "#c2410c", "#64748b"


def save(figure: Figure, name: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FIGURES / f"{name}.svg", metadata={"Date": None})


def ladder() -> None:
    speeds = json.loads((FIGURES / "ladder.json").read_text())
    figure = Figure((8, 2.8), layout="constrained")
    axes = figure.subplots()
    colours = [OURS if name.startswith("Temper") else THEIRS for name in speeds]
    axes.bar_label(
        axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="{:,.0f}", padding=3
    )
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Tokens/s on one H100: the 27B as one rank of 32")
    save(figure, "ladder")


def fp8_loss() -> None:
    curves = json.loads((FIGURES / "fp8-loss.json").read_text())
    steps = [int(step) for step in curves["bf16"]]
    base, other, fp8 = (list(curve.values()) for curve in curves.values())
    figure = Figure((9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    gaps = [[100 * (a / b - 1) for a, b in zip(c, base, strict=True)] for c in (base, other, fp8)]
    for axes, (first, second, third) in (left, (base, other, fp8)), (right, gaps):
        axes.fill_between(
            steps, first, second, color=THEIRS, alpha=0.25, lw=0, label="Between two bf16 seeds"
        )
        axes.plot(steps, first, color=THEIRS, label="bf16")
        axes.plot(steps, third, color=OURS, linestyle="--", label="FP8")
        axes.set_xlabel("Step")
    left.set_ylabel("Held-out loss")
    right.set_ylabel("Difference from bf16, %")
    left.legend(frameon=False)
    save(figure, "fp8-loss")


if __name__ == "__main__":
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "temper"})
    ladder()
    fp8_loss()
