"""Draws docs/speed.png from the table in docs/speed.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    table = (DOCS / "speed.md").read_text(encoding="utf-8").replace("`", "")
    rows = re.findall(r"^\| ([A-Z][^|]+) \| ([A-Za-z][^|]+) \| ([\d.]*)(?: \(|–)[^|]+\| ([\d.]*)[^|]+\|$", table, re.M)
    figure = Figure(figsize=(7, 1.1 + 0.55 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for column, offset, name, colour in ((2, -0.19, "With AVX2", "#0072b2"), (3, 0.19, "With bf16", "#e69f00")):
        ratios = {index + offset: float(row[column]) for index, row in enumerate(rows) if row[column]}
        bars = axes.barh(list(ratios), list(ratios.values()), 0.36, color=colour, label=name)
        axes.bar_label(bars, fmt="%.1f×", padding=3, fontsize=9, bbox={"color": "white", "pad": 0})
    axes.set_yticks(range(len(rows)), [f"{work}\nagainst {peer}" for work, peer, *_ in rows])
    axes.margins(x=0.1)
    axes.legend(frameon=False, loc="lower right")
    axes.axvline(1, color="0.3", linewidth=1, linestyle="--", zorder=0)
    axes.set_xlabel("Times as fast as the peer, on two CPU cores")
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=130)
