"""Turns the cells of items into runs at one scale. Equal runs get the same folder, so items share them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from everlearn.learner.backends import method_info
from everlearn.papers.items import DATA, Cell, Item, all_items
from everlearn.report.formatting import format_setting
from everlearn.report.published import expand_streams
from everlearn.report.runs import benchmark_of
from everlearn.runner.comparison_folder import ComparisonFolder
from everlearn.runner.grid import Grid, Order, make_grid
from everlearn.store.files import sha256_of_json, slug
from everlearn.streams import BUILT_IN_STREAMS

_SMALL_SUITE_ROWS = 40


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run. Jobs are equal if they would be in the same folder."""

    model: str
    model_folder: str
    stream: str
    seed: int
    label: str
    method: str = field(compare=False)
    recipe: str | None = field(compare=False)
    options: dict[str, Any] = field(compare=False)
    settings: dict[str, Any] = field(compare=False)

    @property
    def stream_source(self) -> str:
        return self.stream if self.stream in BUILT_IN_STREAMS else str(DATA / f"{self.stream}.yaml")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The user's choices. `model` and `sizes` replace those of the scale."""

    out: Path
    scale: str = "small"
    model: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    seeds: Sequence[int] = (0,)
    data: Path | None = None
    suite_data: Path | None = None

    @property
    def suite_size(self) -> int | None:
        return self.sizes.get("test_size", _SMALL_SUITE_ROWS if self.scale == "small" else None)

    def model_of(self, cell: Cell) -> str:
        return self.model or _scales()[self.scale][cell.model]["model"]

    def jobs_of(self, cell: Cell) -> list[Job]:
        streams = expand_streams(cell.streams)
        streams = streams[:1] if self.scale == "small" else streams
        return [self._job(cell, stream, seed) for stream in streams for seed in self.seeds]

    def jobs(self, items: Iterable[Item]) -> list[Job]:
        cells = [cell for item in items for cell in item.cells if self._is_run(item, cell)]
        return list(dict.fromkeys(job for cell in cells for job in self.jobs_of(cell)))

    def _is_run(self, item: Item, cell: Cell) -> bool:
        """Return whether the item needs this cell's runs at this scale."""
        if item.only_published and cell.published is None:
            return False
        values = cell.options | {"streams": cell.streams}
        skipped = item.paper_scale_only if self.scale == "small" else {}
        return not any(values.get(key) in skipped[key] for key in skipped)

    def _job(self, cell: Cell, stream: str, seed: int) -> Job:
        of_model = _scales()[self.scale][cell.model]
        scaled = of_model.get(benchmark_of(stream), {})
        defaults = asdict(method_info(cell.method, {}, cell.recipe).options)
        wanted = {key: value for key, value in scaled.get("options", {}).items() if key in defaults} | cell.options
        typed = asdict(method_info(cell.method, wanted, cell.recipe).options)
        # Leave out what is the default anyway, so that a sweep shares that run with the main table.
        options = {key: typed[key] for key in sorted(wanted) if typed[key] != defaults[key]}
        recipes = of_model.get("recipes", {}) if self.model_of(cell) == of_model["model"] else {}
        sizes = scaled.get("settings", {}) | recipes.get(cell.recipe, {}) | self.sizes
        named = options | {key: value for key, value in cell.settings.items() if key not in sizes}
        words = [cell.method, *(f"{key}={format_setting(value)}" for key, value in named.items())]
        return Job(
            model=self.model_of(cell),
            model_folder=self._model_folder(cell),
            stream=stream,
            seed=seed,
            label=" ".join([*words, f"recipe={cell.recipe}"] if cell.recipe else words),
            method=cell.method,
            recipe=cell.recipe,
            options=options,
            settings=cell.settings | sizes,
        )

    def _model_folder(self, cell: Cell) -> str:
        """At small scale, the user's model takes the sizes of the model that it replaces, so each needs a folder."""
        models = [self.model_of(cell), *([_scales()["small"][cell.model]["model"]] if self.scale == "small" else [])]
        return slug("-for-".join(dict.fromkeys(Path(model).name.lower() for model in models)))

    def comparison_path(self, job: Job) -> Path:
        return self.out / self.scale / job.model_folder / benchmark_of(job.stream)

    def run_path(self, job: Job) -> Path:
        order = Order(job.stream_source, job.stream, (), job.seed)
        return ComparisonFolder(self.comparison_path(job)).cell_path(job.label, order)

    def result_path(self, job: Job) -> Path:
        """Return the run's own results file. The hash in its name keeps a run with other settings from using it."""
        key = sha256_of_json([job.model, job.seed, job.label, sorted(job.settings.items())])[:8]
        return self.out / "results" / job.model_folder / f"{job.stream}-{job.method}-{key}.json"

    def grids(self, jobs: Sequence[Job]) -> Iterator[tuple[Path, Grid]]:
        """Yield grids that together make the jobs, each with its comparison's folder."""
        # A finished run is never scored again, so it gets every score that any item needs of it.
        staged = {
            job for item in all_items().values() for cell in item.cells if cell.stage for job in self.jobs_of(cell)
        }
        groups = defaultdict(list)
        for job in jobs:
            groups[self.comparison_path(job), job.stream, job.seed, job in staged].append(job)
        for (path, _, seed, is_staged), members in groups.items():
            first = members[0]
            definition: dict[str, Any] = {
                "model": first.model,
                "runs": [(first.stream_source, seed)],
                "methods": [_grid_entry(job) for job in members],
                "data": self.data,
                "score_when": "stage" if is_staged else "end",
            }
            yield path, make_grid(definition)


def _grid_entry(job: Job) -> dict[str, Any]:
    return {
        "label": job.label,
        "method": job.method,
        "recipe": job.recipe,
        "options": {key: [value] for key, value in job.options.items()},
        "settings": {key: [value] for key, value in job.settings.items()},
    }


@cache
def _scales() -> dict[str, Any]:
    return yaml.safe_load((DATA / "scales.yaml").read_text(encoding="utf-8"))
