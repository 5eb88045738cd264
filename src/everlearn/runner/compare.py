"""Running a grid: tuning trials on development rows first, then each method's runs with its best values."""

import gc
import logging
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from everlearn import distributed, methods
from everlearn.config import Hardware
from everlearn.errors import DivergedError, EverlearnError, InputError
from everlearn.report.formatting import format_setting
from everlearn.report.sources import FINAL_RUNS
from everlearn.runner.comparison import TRIALS, Comparison
from everlearn.runner.grid import Grid, Order, Variant
from everlearn.runner.run import Plan, check_plan, run_stream
from everlearn.training.tracking import check_tracker

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Cell:
    """One run: a tuning trial if it has `values`, and otherwise a final run that waits for its `trials`."""

    path: Path
    variant: Variant
    order: Order
    values: dict[str, Any] | None = None
    trials: tuple["Cell", ...] = ()

    @property
    def label(self) -> str:
        return " ".join([self.variant.label, *(f"{k}={format_setting(v)}" for k, v in (self.values or {}).items())])

    def __str__(self) -> str:
        kind = "" if self.values is None else "the trial of "
        return f"{kind}{self.label} on {self.order.name}, seed {self.order.seed}"


@dataclass(frozen=True)
class Outcome:
    """The state of the whole grid when this process stopped."""

    finished: int
    """Final runs, whichever process made them."""
    pending: int
    """Cells left to other processes or parts."""
    failures: list[str]


def compare(
    grid: Grid, out: Path, hardware: Hardware | None = None, *, part: tuple[int, int] = (1, 1), track: str | None = None
) -> Outcome:
    """Run every cell of `part` that is neither finished nor claimed by another process."""
    if distributed.size() > 1:
        raise InputError("compare does not run under torchrun. Start it once for each device, with one --out.")
    check_tracker(track)
    _check(grid)
    folder = Comparison(out)
    cells = _cells(grid, folder, folder.register(grid))
    worker = _Worker(grid, folder, hardware or Hardware(), track)
    own = _share(cells, *part)
    worker.run(own)
    unfinished = [cell for cell in cells if folder.result(cell.path) is None]
    return Outcome(
        finished=sum(cell.values is None and cell not in unfinished for cell in cells),
        pending=sum(not worker.hopeless(cell) for cell in unfinished),
        failures=[worker.complaint(cell) for cell in own if cell in unfinished and worker.hopeless(cell)],
    )


def _plan(grid: Grid, variant: Variant, order: Order, values: dict[str, Any], *, trial: bool) -> Plan:
    options, settings = variant.changed(values)
    plan = Plan(
        stream=order.stream,
        method=variant.method,
        options=options,
        settings=settings | {"seed": order.seed},
        anchor=variant.anchor,
        **grid.shared,
    )
    if methods.resolve(variant.method)[0].traits.tasks == "joint":  # no stage comes before any of its tasks
        plan = replace(plan, forward_transfer=False)
    if trial:
        return replace(
            plan, dev=True, forward_transfer=False, suite=(), suite_data=None, suite_size=None, suite_when=None
        )
    return plan


def _check(grid: Grid) -> None:
    for path in (grid.shared["data"], grid.shared["suite_data"], *(v.anchor for v in grid.variants)):
        if path is not None and not Path(path).exists():
            raise InputError(f"{path} does not exist. Check the path.")
    streams = {order.name: order for order in grid.orders}.values()
    for variant in grid.variants:
        try:
            for order in streams:
                check_plan(_plan(grid, variant, order, {}, trial=False))
            for values in variant.trials:
                check_plan(_plan(grid, variant, grid.tune_on or grid.orders[0], values, trial=True))
        except InputError as error:
            raise InputError(f"{variant.label}: {error}") from None


def _cells(grid: Grid, folder: Comparison, tuned_on: dict[str, tuple[str, int]]) -> list[Cell]:
    """Trials first, then order by order, so that a comparison cut short still has like beside like."""
    trials: dict[Path, Cell] = {}
    finals = []
    for order in grid.orders:
        for variant in grid.variants:
            own = []
            for number, values in enumerate(variant.trials, 1):
                where = _tuning_order(grid, order, *tuned_on[order.benchmark])
                path = folder.cell(TRIALS, variant.label, where, number)
                own.append(trials.setdefault(path, Cell(path, variant, where, values)))
            finals.append(Cell(folder.cell(FINAL_RUNS, variant.label, order), variant, order, trials=tuple(own)))
    return [*trials.values(), *finals]


def _tuning_order(grid: Grid, order: Order, name: str, seed: int) -> Order:
    """Where the folder's first command tuned this benchmark, even if the present one names other orders."""
    like = grid.tune_on or order
    return replace(like, seed=seed) if like.name == name else Order(name, name, (), seed)


def _share(cells: Sequence[Cell], index: int, parts: int) -> list[Cell]:
    """Part `index` of `parts`. A method's runs stay with its trials, so that no part waits for another."""

    def unit(cell: Cell) -> object:
        return cell.variant.label if cell.variant.trials else cell.path

    own = list(dict.fromkeys(map(unit, cells)))[index - 1 :: parts]
    return [cell for cell in cells if unit(cell) in own]


@dataclass(frozen=True)
class _Worker:
    grid: Grid
    folder: Comparison
    hardware: Hardware
    track: str | None

    def run(self, cells: Sequence[Cell]) -> None:
        announced = False
        while True:
            remaining = list(filter(self._is_open, cells))
            ready = [cell for cell in remaining if all(self.folder.result(trial.path) for trial in cell.trials)]
            if any(self._attempt(cell, len(cells) - len(remaining), len(cells)) for cell in ready):
                continue
            if len(ready) == len(remaining):
                return
            if not announced:
                log.info("Waiting for tuning trials that other processes are running.")
            announced = True
            time.sleep(_POLL_SECONDS)

    def _is_open(self, cell: Cell) -> bool:
        return self.folder.result(cell.path) is None and not self.hopeless(cell)

    def hopeless(self, cell: Cell) -> bool:
        return any(self.folder.failure(needed.path) for needed in (cell, *cell.trials))

    def complaint(self, cell: Cell) -> str:
        return f"{cell}: {self.folder.failure(cell.path) or 'not started, because one of its trials failed.'}"

    def _attempt(self, cell: Cell, done: int, total: int) -> bool:
        with self.folder.claim(cell.path) as claimed:
            if not claimed or not self._is_open(cell):
                return False
            log.info("%d of %d cells are done. Running %s.", done, total, cell)
            try:
                self.folder.finish(cell.path, self._result(cell))
            except Exception as error:
                message = str(error) if isinstance(error, EverlearnError) else f"{type(error).__name__}: {error}"
                self.folder.fail(cell.path, message, traceback.format_exc())
                log.warning("Failed: %s. %s", cell, message)
        _free_memory(cell)
        return True

    def _result(self, cell: Cell) -> dict[str, Any]:
        trial = cell.values is not None
        values = cell.values or self._best(cell.trials)
        plan = _plan(self.grid, cell.variant, cell.order, values, trial=trial)
        try:
            fp = run_stream(plan, cell.path, self.hardware, track=self.track, base_scores=self.folder.base_scores)["fp"]
        except DivergedError as error:
            if not trial:  # a trial that ends so is spent, not failed: it has ruled its values out
                raise
            # As text, because a log record that held the error would hold the model with it.
            log.warning("Spent: %s. %s", cell, str(error))
            fp = None
        return {"label": cell.label, "trials": len(cell.trials), "tuned": {} if trial else values, "fp": fp}

    def _best(self, trials: Sequence[Cell]) -> dict[str, Any]:
        """The values of the trial with the highest FP; of equals, the first."""
        scores = [(self.folder.result(trial.path) or {}).get("fp") for trial in trials]
        scored = [(fp, trial.values or {}) for fp, trial in zip(scores, trials, strict=True) if fp is not None]
        if trials and not scored:
            raise EverlearnError("Every one of its trials diverged. Give it lower rates under `search`.")
        return max(scored, key=lambda pair: pair[0])[1] if scored else {}


def _free_memory(cell: Cell) -> None:
    gc.collect()  # a model and its hooks refer to one another
    if torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError as error:  # every later cell would fail here, and be lost to the other processes
            raise EverlearnError(
                f"After {cell}, this process can no longer use its GPU ({error}). Run the same command again."
            ) from None
