"""Runs what some items still need, and writes them."""

import logging
from collections.abc import Iterator, Sequence

from everlearn.config import Hardware
from everlearn.errors import EverlearnError
from everlearn.papers.charts import CHARTS
from everlearn.papers.estimate import estimate_seconds
from everlearn.papers.items import Item
from everlearn.papers.jobs import Job, Plan
from everlearn.papers.measures import Results, save_result
from everlearn.papers.output import can_write, write_item
from everlearn.papers.suites import load_suites, score_suites
from everlearn.report.formatting import format_count, format_duration
from everlearn.report.runs import CELL
from everlearn.runner.compare import check_grid, compare
from everlearn.store import files

log = logging.getLogger(__name__)


def describe_work(items: Sequence[Item], plan: Plan, hardware: Hardware) -> str:
    """Check everything that the items need, and say how many runs are left and how long they may take."""
    files.check_can_be_folder(plan.out)
    jobs = plan.jobs(items)
    for _, grid in plan.grids(jobs):
        check_grid(grid)
    for item in items:
        load_suites(item, plan)
    suites = ""
    if any(item.suites for item in items):
        suites = " Any missing score on the general-ability suites is measured afterwards, which takes extra time."
    if not (left := list(dict.fromkeys(job for item in items for job in _unfinished(item, plan)))):
        return f"Every run is finished.{suites}"
    models = ", ".join(dict.fromkeys(job.model for job in left))
    duration = format_duration(estimate_seconds(plan, left, hardware))
    runs = format_count(len(jobs), "run")
    return f"To do: {len(left)} of {runs}, on {models}. That may take about {duration} here.{suites}"


def reads_weights(item: Item) -> bool:
    return item.chart not in CHARTS or any(cell.measure in ("analysis", "suite") for cell in item.cells)


def _jobs_to_compare(item: Item, plan: Plan) -> list[Job]:
    """A run's results file is enough for an item, unless the item reads the run's weights."""
    return [job for job in plan.jobs([item]) if reads_weights(item) or not plan.result_path(job).is_file()]


def _unfinished(item: Item, plan: Plan) -> list[Job]:
    return [job for job in _jobs_to_compare(item, plan) if not (plan.run_path(job) / CELL).is_file()]


def reproduce(items: Sequence[Item], plan: Plan, hardware: Hardware) -> Iterator[str]:
    """Run and write each item in turn, and yield its Markdown. Failures are raised after the last item."""
    failures: list[str] = []
    for item in items:
        jobs = _jobs_to_compare(item, plan)
        failed = [failure for path, grid in plan.grids(jobs) for failure in compare(grid, path, hardware).failures]
        failures += failed
        # Counted only now, since other processes may have finished the earlier grids' runs meanwhile.
        unfinished = _unfinished(item, plan)
        for job in jobs:
            save_result(job, plan)
        if len(unfinished) > len(failed):
            log.info("Another process is finishing the runs of %s, and will write it if it was asked to.", item.name)
            continue
        try:
            if markdown := _measure_and_write(item, plan, hardware):
                yield markdown
        except EverlearnError as error:  # such as too little memory for a suite's long prompts
            failures.append(f"{item.name} was not written: {error}")
    if failures:
        lines = "\n  ".join(["These steps failed:", *dict.fromkeys(failures)])
        raise EverlearnError(
            f"{lines}\nThe traceback of a failed run is in a folder `failures` under {plan.out}. "
            "The same command tries again."
        )


def _measure_and_write(item: Item, plan: Plan, hardware: Hardware) -> str | None:
    """Return the item's Markdown, or None if the runs that it needs have failed."""
    results = Results(plan, hardware, score_suites(item, plan, hardware))
    if not can_write(item, results):
        return None
    markdown, paths = write_item(item, results)
    log.info("Wrote %s.", ", ".join(map(str, paths)))
    return markdown
