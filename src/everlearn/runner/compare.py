"""Run a grid: first the tuning trials on development rows, then each variant's final runs with its best values."""

import gc
import logging
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from everlearn import distributed
from everlearn.config import Hardware
from everlearn.errors import DivergedError, EverlearnError, InputError
from everlearn.learner.backends import method_info
from everlearn.report.formatting import format_setting
from everlearn.runner.comparison_folder import ComparisonFolder
from everlearn.runner.grid import Grid, Order, Variant
from everlearn.runner.run import RunPlan, check_plan, run_stream
from everlearn.training.tracking import check_tracker

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Cell:
    """One run of one variant on one order: either a tuning trial or a final run."""

    path: Path
    variant: Variant
    order: Order
    values: dict[str, Any] | None = None
    """The settings and options that a trial tries. None for a final run."""
    trials: tuple["Cell", ...] = ()
    """The trials that a final run waits for."""

    @property
    def is_trial(self) -> bool:
        return self.values is not None

    @property
    def label(self) -> str:
        values = self.values or {}
        return " ".join([self.variant.label, *(f"{key}={format_setting(value)}" for key, value in values.items())])

    def __str__(self) -> str:
        prefix = "the trial of " if self.is_trial else ""
        return f"{prefix}{self.label} on {self.order.name}, seed {self.order.seed}"


@dataclass(frozen=True)
class GridStatus:
    """The state of the whole grid when this process stopped."""

    finished: int
    """The number of finished final runs, whichever process ran them."""
    pending: int
    """The number of cells that are left to other processes or parts."""
    failures: list[str]
    """A message for each failed cell of this part."""


def compare(
    grid: Grid, out: Path, hardware: Hardware | None = None, *, part: tuple[int, int] = (1, 1), track: str | None = None
) -> GridStatus:
    """Run every cell that is neither finished nor claimed by another process.

    With `part=(i, n)`, the cells are divided into n parts and only the i-th is run, counting from 1.
    """
    if distributed.size() > 1:
        raise InputError("compare does not run under torchrun. Start it once for each device, with one --out.")
    check_tracker(track)
    check_grid(grid)
    folder = ComparisonFolder(out)
    cells = _make_cells(grid, folder, folder.register(grid))
    runner = _CellRunner(grid, folder, hardware or Hardware(), track)
    part_cells = _select_part(cells, *part)
    runner.run(part_cells)
    unfinished = [cell for cell in cells if folder.result(cell.path) is None]
    return GridStatus(
        finished=sum(not cell.is_trial and cell not in unfinished for cell in cells),
        pending=sum(not runner.has_failed(cell) for cell in unfinished),
        failures=[
            runner.failure_message(cell) for cell in part_cells if cell in unfinished and runner.has_failed(cell)
        ],
    )


def _make_plan(grid: Grid, variant: Variant, order: Order, values: dict[str, Any], *, trial: bool) -> RunPlan:
    options, settings = variant.with_values(values)
    plan = RunPlan(
        stream=order.stream,
        method=variant.method,
        options=options,
        settings=settings | {"seed": order.seed},
        anchor=variant.anchor,
        **grid.shared,
    )
    plan = replace(plan, recipe=variant.recipe or plan.recipe)
    if method_info(variant.method).joint:  # all tasks are learned at once, so none transfers
        plan = replace(plan, forward_transfer=False)
    if trial:
        return replace(
            plan, dev=True, forward_transfer=False, suite=(), suite_data=None, suite_size=None, suite_when=None
        )
    return plan


def check_grid(grid: Grid) -> None:
    """Check every cell's paths, names and options before anything is written."""
    for path in (grid.shared["data"], grid.shared["suite_data"], *(variant.anchor for variant in grid.variants)):
        if path is not None and not Path(path).exists():
            raise InputError(f"{path} does not exist. Check the path.", path=str(path))
    one_order_per_stream = {order.name: order for order in grid.orders}.values()
    for variant in grid.variants:
        try:
            for order in one_order_per_stream:
                check_plan(_make_plan(grid, variant, order, {}, trial=False))
            for values in variant.trials:
                check_plan(_make_plan(grid, variant, grid.tune_on or grid.orders[0], values, trial=True))
        except InputError as error:
            raise InputError(f"{variant.label}: {error}", argument=error.argument, path=error.path) from None


def _make_cells(grid: Grid, folder: ComparisonFolder, tuned_on: dict[str, tuple[str, int]]) -> list[Cell]:
    """List the trials, and then the final runs order by order.

    In this sequence, an interrupted comparison has run all variants on the same orders, so they can be compared.
    """
    trials_by_path: dict[Path, Cell] = {}  # the orders of one benchmark share their trials
    final_runs = []
    for order in grid.orders:
        for variant in grid.variants:
            trials = []
            for number, values in enumerate(variant.trials, 1):
                tuning_order = _tuning_order(grid, order, *tuned_on[order.benchmark])
                path = folder.cell_path(variant.label, tuning_order, number)
                trials.append(trials_by_path.setdefault(path, Cell(path, variant, tuning_order, values)))
            final_runs.append(Cell(folder.cell_path(variant.label, order), variant, order, trials=tuple(trials)))
    return [*trials_by_path.values(), *final_runs]


def _tuning_order(grid: Grid, order: Order, recorded_name: str, recorded_seed: int) -> Order:
    """Return the order that the folder's first command tuned this benchmark on, even if this grid lacks it."""
    candidate = grid.tune_on or order
    if candidate.name == recorded_name:
        return replace(candidate, seed=recorded_seed)
    return Order(stream=recorded_name, name=recorded_name, tasks=(), seed=recorded_seed)


def _select_part(cells: Sequence[Cell], part: int, part_count: int) -> list[Cell]:
    """Deal the cells out in turn. A tuned variant's cells stay together, so that no part waits for another."""

    def group_of(cell: Cell) -> object:
        return cell.variant.label if cell.variant.trials else cell.path

    groups = list(dict.fromkeys(map(group_of, cells)))
    selected = groups[part - 1 :: part_count]
    return [cell for cell in cells if group_of(cell) in selected]


@dataclass(frozen=True)
class _CellRunner:
    """Claims and runs cells in this process."""

    grid: Grid
    folder: ComparisonFolder
    hardware: Hardware
    track: str | None

    def run(self, cells: Sequence[Cell]) -> None:
        """Run cells until all that remain are claimed by other processes, waiting for their trials if need be."""
        announced = False
        while True:
            remaining = list(filter(self._needs_running, cells))
            ready = [cell for cell in remaining if all(self.folder.result(trial.path) for trial in cell.trials)]
            if any(self._try_run(cell, len(cells) - len(remaining), len(cells)) for cell in ready):
                continue  # a cell ran, and other processes may have finished more meanwhile
            if len(ready) == len(remaining):  # none waits for a trial, and other processes hold any that are left
                return
            if not announced:
                log.info("Waiting for tuning trials that other processes are running.")
            announced = True
            time.sleep(_POLL_SECONDS)

    def _needs_running(self, cell: Cell) -> bool:
        return self.folder.result(cell.path) is None and not self.has_failed(cell)

    def has_failed(self, cell: Cell) -> bool:
        """Return whether the cell failed, or cannot start because one of its trials did."""
        return any(self.folder.failure(needed.path) for needed in (cell, *cell.trials))

    def failure_message(self, cell: Cell) -> str:
        return f"{cell}: {self.folder.failure(cell.path) or 'not started, because one of its trials failed.'}"

    def _try_run(self, cell: Cell, done: int, total: int) -> bool:
        """Claim and run the cell, and record its result or failure. Return False if another process got to it."""
        with self.folder.claim(cell.path) as claimed:
            if not claimed or not self._needs_running(cell):
                return False
            log.info("%d of %d cells are done. Running %s.", done, total, cell)
            try:
                self.folder.finish(cell.path, self._run_cell(cell))
            except Exception as error:
                message = str(error) if isinstance(error, EverlearnError) else f"{type(error).__name__}: {error}"
                self.folder.fail(cell.path, message, traceback.format_exc())
                log.warning("Failed: %s. %s", cell, message)
        _free_memory(cell)
        return True

    def _run_cell(self, cell: Cell) -> dict[str, Any]:
        values = cell.values or self._best_values(cell.trials)
        plan = _make_plan(self.grid, cell.variant, cell.order, values, trial=cell.is_trial)
        try:
            status = run_stream(plan, cell.path, self.hardware, track=self.track, base_scores=self.folder.base_scores)
            final_score = status["fp"]  # final performance: the mean score after the last stage
        except DivergedError as error:
            if not cell.is_trial:
                raise
            # A diverged trial has not failed: it has ruled out its values. The error is logged as text, because a
            # log record would keep the exception alive, and the model through its traceback.
            log.warning("Diverged: %s. %s", cell, str(error))
            final_score = None
        tuned = {} if cell.is_trial else values
        return {"label": cell.label, "trials": len(cell.trials), "tuned": tuned, "fp": final_score}

    def _best_values(self, trials: Sequence[Cell]) -> dict[str, Any]:
        """Return the values of the trial with the highest final score (FP). The first of equal trials wins."""
        if not trials:
            return {}
        scored = []
        for trial in trials:
            result = self.folder.result(trial.path) or {}
            if result.get("fp") is not None:
                scored.append((result["fp"], trial.values or {}))
        if not scored:
            raise EverlearnError("Every one of its trials diverged. Give it lower rates under `search`.")
        _, values = max(scored, key=lambda pair: pair[0])
        return values


def _free_memory(cell: Cell) -> None:
    gc.collect()  # a model and its hooks form reference cycles
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:  # stop, or this process would claim and fail every remaining cell
            raise EverlearnError(
                f"After {cell}, this process can no longer use its GPU ({error}). Run the same command again."
            ) from None
