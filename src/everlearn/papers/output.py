"""Writes an item as Markdown, LaTeX, a figure and a results file."""

from collections import Counter
from pathlib import Path

from everlearn.papers.charts import CHARTS, write_chart
from everlearn.papers.items import Cell, Item
from everlearn.papers.jobs import Job
from everlearn.papers.measures import MeasuredPart, Results
from everlearn.report import results as results_file
from everlearn.report.formatting import MISSING, format_count, format_range
from everlearn.report.runs import Run
from everlearn.report.tables import ReportTable
from everlearn.report.text_formats import tables_to_latex, tables_to_markdown
from everlearn.store.files import replacing


def can_write(item: Item, results: Results) -> bool:
    """A table needs some finished run, and a figure of `analyze` needs the run that it shows."""
    jobs = results.plan.jobs([item])
    return any(map(results.run, jobs if item.chart in CHARTS else jobs[:1]))


def write_item(item: Item, results: Results) -> tuple[str, list[Path]]:
    """Write the item's files into the plan's folder. Return its Markdown, and their paths."""
    plan = results.plan
    jobs = plan.jobs([item])
    runs = [run for job in jobs if (run := results.run(job))]
    parts = [results.of_part(part, set(jobs)) for part in item.parts]
    title, tables = (
        f"{item.paper}, {item.name.partition('/')[2].replace('-', ' ')}: {item.title}",
        [*map(_table, parts)],
    )
    train_rows = format_range(task.train_rows for run in runs for task in run.tasks)
    test_rows = format_range(task.test_rows for run in runs for task in run.tasks)
    notes = [f"A task has {train_rows} training and {test_rows} test rows. Seeds: {', '.join(map(str, plan.seeds))}."]
    if any(cell.published is not None for cell in item.cells):
        notes.insert(0, "The paper's figures are in brackets.")
    if item.suites and plan.suite_size:
        notes.append(f"Each suite is a sample of {plan.suite_size} rows.")
    if plan.scale == "small":
        notes += _small_scale_notes(item, jobs)
    notes += [*_device_notes(runs), *item.notes]
    texts = {
        ".md": tables_to_markdown(title, tables, notes),
        ".tex": tables_to_latex(title, tables, notes),
        ".json": results_file.dump(runs),
    }
    stem = plan.out / item.name.replace("/", "-")
    for suffix, text in texts.items():
        with replacing(stem.with_suffix(suffix)) as temporary:
            temporary.write_text(text, encoding="utf-8")
    figures = [stem.with_suffix(suffix) for suffix in (".png", ".pdf")]
    write_chart(item, title, parts, results, figures)
    return texts[".md"], [*(stem.with_suffix(suffix) for suffix in texts), *figures]


def _small_scale_notes(item: Item, jobs: list[Job]) -> list[str]:
    batch_sizes = format_range(job.settings["batch_size"] for job in jobs)
    notes = [f"At small scale a batch has {batch_sizes} rows. Compare the pattern with the paper's, not the values."]
    scaled = {(job.model, job.recipe, job.settings["lr_scale"]) for job in jobs if "lr_scale" in job.settings}
    for model, recipe, factor in sorted(scaled):
        name = Path(model).name
        notes.append(
            f"On {name}, the learning rate starts at {factor} times that of the recipe {recipe}, and falls to 0."
        )
    if any(cell.streams in ("standard", "long") or isinstance(cell.streams, list) for cell in item.cells):
        notes.append("Where the paper averages a benchmark's orders, only the first was run.")
    if item.paper_scale_only:
        notes.append("Some columns are run only at paper scale.")
    return notes


def _device_notes(runs: list[Run]) -> list[str]:
    """Results files can come from several machines, whose times and rounding differ."""
    counts = Counter(run.cost.device for run in runs)
    if len(counts) == 1:
        return []
    listed = "; ".join(f"{format_count(count, 'run')} on {device}" for device, count in sorted(counts.items()))
    return [f"The hardware differs between runs ({listed}). That alone can change a score or a time."]


def _table(measured: MeasuredPart) -> ReportTable:
    part = measured.part
    rows = [
        [title, *map(_format_cell, cells, values)]
        for title, cells, values in zip(part.rows, part.cells, measured.values, strict=True)
    ]
    return ReportTable(measured.title, ["", *part.columns], rows)


def _format_cell(cell: Cell, value: float | None) -> str:
    ours = MISSING if value is None else cell.format.format(value)
    return ours if cell.published is None else f"{ours} ({cell.format.format(cell.published)})"
