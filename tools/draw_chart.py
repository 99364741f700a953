"""Draw the table under "At a glance" in docs/benchmarks.md, and print the chart's labels.

Usage: python tools/draw_chart.py [OUTPUT.svg]
"""

import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def headline_rows() -> list[tuple[str, str]]:
    """Return each row's label and ratio."""
    section = (DOCS / "benchmarks.md").read_text("utf-8").partition("## At a glance")[2]
    rows = re.findall(r"^\| (.+?) \| (.+?) \| ([\d.]+x) \|$", section.split("\n## ")[0], re.M)
    return [(f"{job}, against {peer}".replace("`", ""), ratio) for job, peer, ratio in rows]


def main(output: str | Path = DOCS / "images/benchmarks.svg") -> None:
    labels, ratios = zip(*headline_rows(), strict=True)
    figure = Figure(figsize=(9, 0.8 + 0.33 * len(labels)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, [float(ratio[:-1]) for ratio in ratios], color="#3f6fb5")
    axes.bar_label(bars, ratios, padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as the peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same table gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "holdfast"}):
        figure.savefig(output, metadata={"Date": None, "Creator": None})
    print(*labels, *ratios, sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
