"""Draws docs/speed.png from the table in docs/speed.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"

if __name__ == "__main__":
    table = (DOCS / "speed.md").read_text(encoding="utf-8").replace("`", "")
    rows = re.findall(r"^\| ([A-Z][^|]+) \| ([A-Za-z][^|]+) \| [\d.]+ \| [\d.]+ \| ([\d.]+) \|$", table, re.M)
    ratios = [float(ratio) for *_, ratio in rows]
    figure = Figure(figsize=(7, 0.8 + 0.46 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#0072b2" if ratio > 1 else "#d55e00" for ratio in ratios]
    bars = axes.barh([f"{work}\nagainst {peer}" for work, peer, _ in rows], ratios, 0.6, color=colours)
    axes.bar_label(bars, fmt="%.1f×", padding=-28, color="white", fontweight="bold")
    axes.axvline(1, color="0.3", linewidth=1, linestyle="--", zorder=0)
    axes.set_xlabel("Times as fast as the peer, on two CPU cores")
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=130)
