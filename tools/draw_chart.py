"""Draw the main ratios in docs/explanation/benchmarks.md, and print the chart's labels.

Usage: python tools/draw_chart.py [OUTPUT.svg]
"""

import re
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
# A bar's label, the first cell of its row, and the columns with our time and the peer's. If the
# peer has a row of its own, that row's first cell comes last.
BARS: list[tuple[Any, ...]] = [
    (
        "ckptio: save and sync GPT-2, against torch.save",
        "`ckptio.save`, which syncs",
        1,
        1,
        "`torch.save`, not synced",
    ),
    ("ckptio: restore GPT-2 from a cold cache, against torch", "GPT-2 restore, cold", 1, 2),
    ("ckptio: pause for a background save, against Lightning", "GPT-2", 1, 3),
    ("ckptio: save to S3 on a slow link, against Lightning", "slow link, save", 1, 2),
    ("statecache: store GPT-2 in memory, against MONAI", "GPT-2, memory: store", 1, 2),
    ("statecache: restore GPT-2 from memory, against MONAI", "GPT-2, memory: restore", 1, 2),
    ("statecache: store GPT-2 on disk, against MONAI", "GPT-2, disk: store", 1, 2),
    ("schedcb: an idle step, against bare torch", "a step", 2, 1),
    ("tunecb: report 100 MB, against Ray", "in a Tune trial", 2, 1),
    ("depcheck: a first check of a version, against Lightning", "a check with a version", 1, 2),
]


def seconds(first_cell: str, column: int) -> float:
    lines = (DOCS / "explanation/benchmarks.md").read_text("utf-8").splitlines()
    (cells,) = (line.split("|")[1:] for line in lines if line.startswith(f"| {first_cell} |"))
    return float(re.findall(r"\d+\.\d+", cells[column])[0])


def ratio(row: str, ours: int, theirs: int, their_row: str | None = None) -> float:
    return seconds(their_row or row, theirs) / seconds(row, ours)


def main(output: str | Path = DOCS / "images/benchmarks.svg") -> None:
    labels, ratios = [bar[0] for bar in BARS], [ratio(*bar[1:]) for bar in BARS]
    texts = [f"{each:.1f}x" for each in ratios]
    figure = Figure(figsize=(9, 0.8 + 0.33 * len(labels)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, ratios, color="#3f6fb5")
    axes.bar_label(bars, texts, padding=3)
    axes.axvline(1, color="lightgray", linewidth=0.8, zorder=0)
    axes.set_xlabel("times as fast as the peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "holdfast"}):
        figure.savefig(output, metadata={"Date": None, "Creator": None})
    print(*labels, *texts, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
