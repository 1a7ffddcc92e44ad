"""Draws the README's chart from the first table of docs/performance.md. It needs matplotlib.

python bench/chart.py
"""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
LABELS = {
    "step-resnet50": "ResNet-50",
    "step-gpt2": "GPT-2",
    "step-mobilebert": "MobileBERT",
    "step-onehot": "Click model, single ids",
    "step-multihot": "Click model, bags of ids",
    "step-slow": "ResNet-50, 400 Mb/s links",
}
# The columns of the table that are drawn, with their legends and colours.
SERIES = {3: ("One host, shared memory", "#1f6feb"), 4: ("Over gRPC", "#f0a030")}
BAR_HEIGHT = 0.38


def read_rows() -> list[list[str]]:
    """Returns the cells of each row that has a label."""
    lines = (DOCS / "performance.md").read_text().splitlines()
    rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    by_name = {row[0]: row for row in rows if row}
    return [by_name[name] for name in LABELS]


def main() -> None:
    rows = read_rows()
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "gradmill"})
    figure, axes = pyplot.subplots(figsize=(8, 3.3), layout="constrained")
    for offset, (column, (legend, colour)) in zip([-0.5, 0.5], SERIES.items(), strict=True):
        # A cell has a time, and then the speed-up in brackets.
        cells = [re.search(r"\((.*)\)", row[column]) for row in rows]
        speedups = {place: float(cell[1]) for place, cell in enumerate(cells) if cell}
        places = [place + offset * BAR_HEIGHT for place in speedups]
        bars = axes.barh(places, list(speedups.values()), BAR_HEIGHT, color=colour, label=legend)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
    names = [f"{LABELS[row[0]]} (vs {row[2].split()[0]})" for row in rows]
    axes.set_yticks(range(len(rows)), names)
    axes.invert_yaxis()
    axes.axvline(1, color="grey", linestyle="--", zorder=0)
    axes.set_xlabel("A whole training step: times as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(DOCS / "steps.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
