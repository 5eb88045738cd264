"""The figures of each analysis, drawn from its JSON result alone."""

import math
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from everlearn.lm.analysis import plotting
from everlearn.lm.analysis.plotting import heat_map, label_width, max_value, panel_grid, short_name
from everlearn.palette import BLUE, COLOURS, GRID, MUTED, ORANGE, figure_style, save_figure
from everlearn.store.files import replacing

AnalysisData = dict[str, Any]
_BRANCHES = {"low": "Low-rank branch", "high": "High-rank branch"}


def write_figures(result: AnalysisData, out: Path, format: str) -> list[Path]:
    paths = []
    with figure_style(plotting.STYLE, text_alternative="analysis.json"):
        for name, (key, draw) in FIGURES.items():
            if key in result:
                figure = draw(result[key])
                paths.append(out / f"{name}.{format}")
                with replacing(paths[-1]) as temporary:
                    save_figure(figure, temporary, min(150, 6000 / max(figure.get_size_inches())))
    return paths


def _integer_ticks() -> MaxNLocator:
    return MaxNLocator(5, integer=True, steps=[1, 2, 5, 10])


def _layer_heat_maps(analysis: AnalysisData, key: str, title: str, note: str, unit: str) -> Figure:
    """Draw a heat map for each module, with a row for each task and a column for each block."""
    tasks, layers, values = analysis["tasks"], analysis["layers"], np.array(analysis[key], dtype=float)
    modules = list(dict.fromkeys(layer["module"] for layer in layers))
    blocks = 1 + max(layer["block"] for layer in layers)
    size = (max(2.4, min(4.2, 0.3 * blocks)), 0.75 + 0.19 * len(tasks))
    tick_step = math.ceil(blocks / 12)
    max_columns = 3 if len(modules) <= 9 else 4
    figure, panels = panel_grid(
        title, note, len(modules), size, max_columns=max_columns, margin=(1 + label_width(tasks), 0.1)
    )
    for axes, module in zip(panels, modules, strict=True):
        cells = np.full((len(tasks), blocks), math.nan)
        for index, layer in enumerate(layers):
            if layer["module"] == module:
                cells[:, layer["block"]] = values[:, index]
        image = heat_map(
            axes,
            cells,
            tasks if axes.get_subplotspec().is_first_col() else [],
            [str(block) if block % tick_step == 0 else "" for block in range(blocks)],
            vmax=max_value(values),
            format_cell="{:.0f}".format if blocks <= 14 else None,
            horizontal_labels=True,
        )
        axes.set(title=module, xlabel="block")
    figure.colorbar(image, ax=panels, label=unit, fraction=0.02, aspect=30, ticks=_integer_ticks())
    return figure


def _effective_rank(analysis: AnalysisData) -> Figure:
    note = f"How many singular values hold 90% of the energy of {analysis['measured']}."
    return _layer_heat_maps(analysis, "r90", "Effective rank by layer and task", note, "r90")


def _ranks(analysis: AnalysisData) -> Figure:
    note = "The rank that each task ended with. The first task's is fixed, and each later one starts at 1."
    if len(later := analysis["ranks"][1:]) > 1:  # the paper's figures show this sum
        totals = np.sum(later, axis=0)
        analysis = analysis | {
            "tasks": [*analysis["tasks"], "sum of later tasks"],
            "ranks": [*analysis["ranks"], totals],
        }
    return _layer_heat_maps(analysis, "ranks", "CP-Rank's rank by layer and module", note, "rank")


def _spectra(analysis: AnalysisData) -> Figure:
    note = (
        f"The singular values of {analysis['measured']}, divided by the largest. "
        "A thin line is one layer, the thick line is their mean, and the dashed line is the mean r90."
    )
    figure, panels = panel_grid("Singular values", note, len(analysis["tasks"]), (2.5, 1.9))
    longest = max(2, *(len(values) for task in analysis["spectra"] for values in task))
    positions = np.arange(1, longest + 1)
    for axes, task, spectra, r90 in zip(panels, analysis["tasks"], analysis["spectra"], analysis["mean"], strict=True):
        if lines := [np.pad(values, (0, longest - len(values))) / values[0] for values in spectra if values]:
            axes.plot(positions, np.transpose(lines), color=MUTED, linewidth=0.4, alpha=0.3)
            axes.plot(positions, np.mean(lines, axis=0), color=BLUE, linewidth=2)
            axes.axvline(r90, color=ORANGE, linestyle="--", linewidth=1.2)
        axes.text(0.98, 0.97, f"r90 {r90:.1f}", transform=axes.transAxes, ha="right", va="top")
        axes.set(title=short_name(task), xlim=(0.8, longest), ylim=(0, 1.02))
        axes.xaxis.set_major_locator(_integer_ticks())
    figure.supxlabel("index of the singular value", size=9)
    figure.supylabel("σ / σ₁", size=9)
    return figure


def _matrix_grid(title: str, note: str, rows: list[str], columns: list[str], n_panels: int = 1) -> tuple[Figure, list]:
    """Create a figure whose panels fit a heat map with these row and column names."""
    size = (max(2.6, 0.37 * len(columns)) + label_width(rows) + 1, max(2.2, 0.32 * len(rows)))
    return panel_grid(title, note, n_panels, size, margin=(0.2, 0.6 + 0.7 * label_width(columns)))


def _similarity(analysis: AnalysisData) -> Figure:
    tasks, phi = analysis["tasks"], np.array(analysis["phi"], dtype=float)
    np.fill_diagonal(phi, math.nan)
    note = (
        "φ = ‖UaᵀUb‖² / rank for the leading output directions of two updates, as a mean over the layers. "
        "It is 1 for the same subspace and 0 for orthogonal ones. Chance is φ of random subspaces."
    )
    figure, panels = _matrix_grid("Similarity of the tasks' subspaces", note, tasks, tasks, 2)
    views = (
        ("φ", phi, lambda value: f"{value:.{3 if value < 0.9995 else 1}f}".removeprefix("0")),
        ("φ over chance", phi / np.array(analysis["chance"], dtype=float), "{:.1f}".format),
    )
    for axes, (title, values, format_cell) in zip(panels, views, strict=True):
        figure.colorbar(
            heat_map(axes, values, tasks, tasks, vmax=max_value(values), format_cell=format_cell), aspect=30
        )
        axes.set_title(title)
    return figure


def _cosines(analysis: AnalysisData) -> Figure:
    tasks, cosines = analysis["tasks"], np.array(analysis["cosines"], dtype=float)  # (a, b, i, j)
    cosines[range(len(tasks)), range(len(tasks))] = math.nan
    note = (
        f"|UaᵀUb| as a mean over the layers. A square has two tasks' top {cosines.shape[-1]} directions, "
        f"the strongest at its top left. Random directions give {analysis['cosine_chance']:.3f}. "
        "Grey is a task against itself, or a direction beyond an update's rank."
    )
    side = max(4.2, 0.5 * len(tasks))
    margin = (1.2 + label_width(tasks), 0.3 + 0.7 * label_width(tasks))
    figure, (axes,) = panel_grid("Cosines between singular vectors", note, 1, (side, side), margin=margin)
    joined = cosines.transpose(0, 2, 1, 3).reshape(len(tasks) * cosines.shape[-1], -1)
    figure.colorbar(heat_map(axes, joined, tasks, tasks, vmax=max_value(joined)), aspect=30, label="|cosine|")
    return figure


def _growth(analysis: AnalysisData) -> Figure:
    note = "The line is the mean over the layers, and the band runs from the lowest rank to the highest."
    figure, panels = panel_grid("CP-Rank's growth", note, len(analysis["tasks"]), (2.5, 1.9))
    for axes, task, steps, ranks in zip(panels, analysis["tasks"], analysis["steps"], analysis["history"], strict=True):
        axes.fill_between(steps, np.min(ranks, axis=1), np.max(ranks, axis=1), step="post", color=GRID)
        axes.step(steps, np.mean(ranks, axis=1), where="post", color=BLUE, linewidth=2)
        axes.set(title=short_name(task), ylim=(0, np.max(analysis["ranks"]) + 0.5))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(_integer_ticks())
    figure.supxlabel("step of the task", size=9)
    figure.supylabel("rank", size=9)
    return figure


def _router_weights(analysis: AnalysisData) -> Figure:
    inputs, tasks = analysis["inputs"], analysis["tasks"]
    note = (
        "Percent of the routers' weight on the components that each task added, as a mean over prompt tokens "
        f"and layers. An even spread gives each task {100 / len(tasks):.0f}."
    )
    figure, panels = _matrix_grid("SPARTA's router weights", note, inputs, tasks, 2)
    views = (("By task", "shares", "{:.0f}".format), ("By component", "weights", None))
    for axes, (title, key, format_cell) in zip(panels, views, strict=True):
        values = 100 * np.reshape(analysis[key], (len(inputs), -1))
        figure.colorbar(
            heat_map(axes, values, inputs, tasks, vmax=max_value(values), format_cell=format_cell), aspect=30
        )
        axes.set(title=title, xlabel="components added by", ylabel="inputs of")
    return figure


def _tsne(analysis: AnalysisData) -> Figure:
    inputs, branches = analysis["inputs"], [branch for branch in _BRANCHES if branch in analysis]
    note = (
        "t-SNE of each branch's gated output in the last adapted layer that reads the prompt. "
        "A point is one input, and a number stands on the most central point of its set."
    )
    margin = (1.1 + label_width(inputs), 0.3)
    figure, panels = panel_grid("Outputs of SPARTA's branches", note, len(branches), (4.4, 4.4), margin=margin)
    area = min(24, max(5, 8000 / sum(analysis["rows"])))
    for axes, branch in zip(panels, branches, strict=True):
        handles = [
            axes.scatter(
                *np.transpose(points),
                s=area,
                color=COLOURS[index % len(COLOURS)],
                marker=plotting.MARKERS[index % len(plotting.MARKERS)],
                alpha=0.75,
                linewidths=0,
            )
            for index, points in enumerate(analysis[branch]["tsne"])
        ]
        badge = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": MUTED, "linewidth": 0.5}
        for set_number, points in enumerate(map(np.array, analysis[branch]["tsne"]), 1):
            central = np.linalg.norm(points[:, None] - points, axis=2).sum(axis=1).argmin()
            axes.text(*points[central], str(set_number), ha="center", va="center", size=8, bbox=badge)
        axes.set(title=_BRANCHES[branch], xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color=GRID)
    names = [f"{set_number}  {short_name(name)}" for set_number, name in enumerate(inputs, 1)]
    scale = math.sqrt(40 / area)
    axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), markerscale=scale, handletextpad=0)
    return figure


def _divergence(analysis: AnalysisData) -> Figure:
    pairs = [f"{short_name(first)} → {short_name(second)}" for first, second in pairwise(analysis["inputs"])]
    branches = [branch for branch in _BRANCHES if branch in analysis]
    note = "Between consecutive sets of inputs, on each branch's output. Lower means more alike."
    margin = (0.3 + 0.075 * max(map(len, pairs)), 1.1)
    figure, panels = panel_grid("Divergence between tasks", note, 2, (3.0, 0.3 + 0.3 * len(pairs)), margin=margin)
    views = (("h_divergence", "H-divergence", 2), ("jensen_shannon", "Jensen-Shannon, nats", math.log(2)))
    for axes, (key, title, maximum) in zip(panels, views, strict=True):
        for index, branch in enumerate(branches):
            positions = np.arange(len(pairs)) + 0.38 * (index - (len(branches) - 1) / 2)
            colour, hatch = (BLUE, None) if branch == "low" else (ORANGE, "///")
            axes.barh(positions, analysis[branch][key], 0.36, color=colour, hatch=hatch, edgecolor="white")
        axes.set(title=title, xlim=(0, maximum), ylim=(len(pairs) - 0.5, -0.5))
        axes.set_yticks(range(len(pairs)), pairs if axes is panels[0] else [])
    figure.legend(axes.containers, [_BRANCHES[branch] for branch in branches], loc="outside lower center", ncols=2)
    return figure


def _routes(analysis: AnalysisData) -> Figure:
    counts = np.column_stack([analysis["counts"], analysis["base"]])
    inputs, targets = analysis["inputs"], [*analysis["tasks"], "(base model)"]
    note = "Percent of each task's test rows, after the newest stage. An empty cell has none."
    figure, (axes,) = _matrix_grid("Where the router sends inputs", note, inputs, targets)
    shares = 100 * counts / counts.sum(axis=1, keepdims=True)

    def format_cell(share: float) -> str:
        if share == 0:
            return ""
        if share < 1:
            return "<1"
        return ">99" if 99 < share < 100 else f"{share:.0f}"

    figure.colorbar(heat_map(axes, shares, inputs, targets, vmax=100, format_cell=format_cell), aspect=30)
    axes.axvline(len(targets) - 1.5, color=MUTED, linewidth=0.8)
    axes.set(xlabel="sent to", ylabel="test rows of")
    return figure


FIGURES: dict[str, tuple[str, Callable[[AnalysisData], Figure]]] = {
    "effective-rank": ("effective_rank", _effective_rank),
    "spectra": ("effective_rank", _spectra),
    "similarity": ("similarity", _similarity),
    "cosines": ("similarity", _cosines),
    "ranks": ("rank_growth", _ranks),
    "rank-growth": ("rank_growth", _growth),
    "router-weights": ("router_weights", _router_weights),
    "tsne": ("branches", _tsne),
    "divergence": ("branches", _divergence),
    "routes": ("routes", _routes),
}
"""For each figure's file name: the key of its analysis, and the function that draws it."""
