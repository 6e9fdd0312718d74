"""Draws the table of zeroing times in docs/performance.md, which is where the figures are kept."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
_TIMES = r"([\d,.]+) ± [\d.]+"
_ROW = re.compile(rf"^\| (\w+) \| ([\d,]+) \| {_TIMES} \| {_TIMES} \| (\S+)", re.MULTILINE)


def main() -> None:
    rows = _ROW.findall((DOCS / "performance.md").read_text())
    labels = [f"{geometry}, {ids} id{'s' * (ids != '1')}" for geometry, ids, *_ in rows]
    stock, ours = ([float(row[at].replace(",", "")) for row in rows] for at in (2, 3))

    # Text stays text, and the file changes only when the figures do.
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kvscrub"})
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    axes.hlines(labels, ours, stock, color="0.75", zorder=1)
    axes.scatter(stock, labels, color="0.45", marker="s", label="vLLM 0.35")
    axes.scatter(ours, labels, color="tab:blue", label="kvscrub")
    for label, theirs, (*_, ratio) in zip(labels, stock, rows, strict=True):
        axes.text(theirs * 1.15, label, f"{ratio} times", va="center", size="small")
    axes.set(xscale="log", xlabel="Call to completion on an H100, in µs (less is better)")
    axes.set_xlim(right=max(stock) * 3)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "zeroing.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
