"""Reads the papers' items from `data/`. docs/reproduce.md describes those files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from everlearn.errors import UnknownNameError
from everlearn.report.published import published_score
from everlearn.runner.grid_file import read_grid

DATA = Path(__file__).with_name("data")
_PAPERS = ("sparta", "cp-rank")


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One number of a table: the mean of `measure` over the runs of one method on `streams`."""

    model: str
    """The paper's name for the model."""
    method: str
    streams: str | list[str]
    """A list of streams, one stream, or a benchmark such as `standard`, which stands for its orders."""
    recipe: str | None
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    measure: str = "fp"
    stage: int | None = None
    """The stage after which it is measured. None is the last, and 0 the untrained model."""
    of: Any = None
    """What is measured: a task, the weights of several tasks, a suite, or the name of a cost."""
    path: list[str | int] = field(default_factory=list)
    """For the measure "analysis", the keys that lead to the number in the result of `analyze`."""
    format: str = "{:.1f}"
    published: float | None = None


@dataclass(frozen=True)
class Part:
    """A block of an item, such as one model's rows."""

    title: str
    rows: list[str]
    columns: list[str]
    cells: list[list[Cell]]


@dataclass(frozen=True, kw_only=True)
class Item:
    """A table or figure of a paper."""

    name: str
    title: str
    paper: str
    parts: list[Part]
    notes: Sequence[str] = ()
    chart: str = "dots"
    plotted: Sequence[str] = ()
    """The columns that the chart "dots" shows. By default it shows all."""
    axes: Sequence[str] = ("", "")
    """The titles of a chart's x and y axes."""
    only_published: bool = False
    """Whether to leave out the runs for which the paper has no figure."""
    paper_scale_only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values of `streams` or of an option whose cells stay empty at small scale, to save time."""

    @property
    def suites(self) -> list[str]:
        """The general-ability suites that its runs are scored on."""
        return list(dict.fromkeys(cell.of for cell in self.cells if cell.measure == "suite"))

    @property
    def cells(self) -> list[Cell]:
        return [cell for part in self.parts for row in part.cells for cell in row]


_CELL_KEYS = {declared.name for declared in fields(Cell)} - {"published"}
_ITEM_KEYS = {declared.name for declared in fields(Item)} - {"parts"}


@cache
def all_items() -> dict[str, Item]:
    items = {}
    for paper in _PAPERS:
        document = yaml.safe_load((DATA / f"{paper}.yaml").read_text(encoding="utf-8"))
        for key, declaration in document["items"].items():
            name = f"{paper}/{key}"
            items[name] = _read_item(document["defaults"] | declaration | {"name": name})
    return items


def find_items(names: Sequence[str]) -> list[Item]:
    """Return the named items. A paper's name stands for all of its items."""
    items: dict[str, Item] = {}
    for name in names:
        prefix = f"{name.lower().rstrip('/')}/"
        matches = {key: item for key, item in all_items().items() if f"{key}/".startswith(prefix)}
        if not matches:
            raise UnknownNameError("item", name, all_items(), "See `everlearn reproduce --list`.")
        items |= matches
    return list(items.values())


def _read_item(declaration: dict[str, Any]) -> Item:
    """An item without `parts` is its own only part. A part inherits the item's keys."""
    inherited = {key: value for key, value in declaration.items() if key not in {*_ITEM_KEYS, "parts"}}
    parts = [_read_part(_merge(inherited, part), declaration["paper"]) for part in declaration.get("parts", [{}])]
    return Item(parts=parts, **{key: value for key, value in declaration.items() if key in _ITEM_KEYS})


def _read_part(part: dict[str, Any], paper: str) -> Part:
    rows, columns, figures = (
        list(_expand(part.pop("rows"))),
        list(_expand(part.pop("columns"))),
        part.pop("published", None),
    )
    title, cells = part.pop("title", ""), {}
    for index, (row_title, row) in enumerate(rows):
        row_cells = [Cell(**_merge(part, row, column)) for _, column in columns]
        if figures == "main":
            values = [published_score(paper, cell.model, cell.method, cell.streams, cell.measure) for cell in row_cells]
            if not any(values):  # the paper has this method only in another table
                continue
        else:
            values = (figures and figures[index]) or [None] * len(columns)
        cells[row_title] = [replace(cell, published=value) for cell, value in zip(row_cells, values, strict=True)]
    return Part(title, list(cells), [name for name, _ in columns], list(cells.values()))


def _expand(entries: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the title and the keys of each row or column. An entry with `grid` or `each` stands for several."""
    for entry in entries:
        keys = {key: value for key, value in entry.items() if key not in ("title", "each")}
        if "grid" in entry:
            for variant in read_grid(entry["grid"])["methods"]:
                options = {name: value for name, (value,) in variant.get("options", {}).items()}
                yield variant["label"], {"method": variant["method"], "options": options}
        elif "each" in entry:
            [(key, values)] = entry["each"].items()
            titles = entry.get("title", "{}")
            for index, value in enumerate(values):
                varied = {key: [value] if key == "path" else value} if key in _CELL_KEYS else {"options": {key: value}}
                yield titles[index] if isinstance(titles, list) else titles.format(value), _merge(keys, varied)
        else:
            yield entry["title"], keys


def _merge(*levels: Mapping[str, Any]) -> dict[str, Any]:
    """Later keys replace earlier ones, except that options and settings are combined, and paths are joined."""
    merged: dict[str, Any] = {}
    for level in levels:
        for key, value in level.items():
            if key in ("options", "settings"):
                value = merged.get(key, {}) | value
            elif key == "path":
                value = merged.get(key, []) + value
            merged[key] = value
    return merged
