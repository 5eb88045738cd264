"""What a comparison is made of: variants of methods, each run on the same streams and seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

from everlearn import methods
from everlearn.config import Settings, build, option
from everlearn.errors import InputError, UnknownNameError
from everlearn.methods.base import Method
from everlearn.report.formatting import format_setting
from everlearn.report.runs import benchmark_of
from everlearn.runner.tuning import candidates, search_space
from everlearn.streams import load_stream

_SETTINGS = [field.name for field in fields(Settings)]


@dataclass(frozen=True, kw_only=True)
class _Switches:
    four_bit: bool = False
    task_names: bool = True
    dev: bool = False
    forward_transfer: bool = False
    score_when: Literal["stage", "end"] | None = None
    suite_size: int | None = option(None, "rows of each suite", low=1)
    suite_when: Literal["stage", "end"] | None = None
    trials: int = option(0, "tuning trials for each method", low=0)


@dataclass(frozen=True)
class Variant:
    label: str
    method: str
    options: dict[str, Any]
    settings: dict[str, Any]
    anchor: Path | None
    trials: list[dict[str, Any]]
    """The settings and options that each tuning trial changes."""

    def changed(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its options and settings with a trial's values."""
        settings = {key: value for key, value in values.items() if key in _SETTINGS}
        options = {key: value for key, value in values.items() if key not in settings}
        return self.options | options, self.settings | settings


@dataclass(frozen=True)
class Order:
    """A stream under one seed."""

    stream: str
    """A built-in name, or a file."""
    name: str
    tasks: tuple[str, ...]
    seed: int

    @property
    def benchmark(self) -> str:
        return benchmark_of(self.name)


@dataclass(frozen=True)
class Grid:
    shared: dict[str, Any]
    """The fields of `Plan` that all cells have in common."""
    variants: list[Variant]
    orders: list[Order]
    trials: int
    tune_on: Order | None
    """None tunes each benchmark on the first of its orders."""

    def only(self, labels: Sequence[str]) -> "Grid":
        """The grid with just these variants. A name that is no whole label picks those that open with it."""
        by_label = {variant.label: variant for variant in self.variants}
        picked = []
        for name in labels:
            found = [name] if name in by_label else [label for label in by_label if label.startswith(f"{name} ")]
            if not found:
                raise UnknownNameError("label of this grid:", name, by_label)
            picked += found
        return replace(self, variants=[by_label[label] for label in dict.fromkeys(picked)])


def make_grid(given: Mapping[str, Any]) -> Grid:
    """From the keys of a grid's file, as `read_grid` gives them. Values may be text, and each is checked."""
    for key, flag in (("model", "--model"), ("methods", "--methods, such as --methods seq-lora,sparta")):
        if not given.get(key):
            raise InputError(f"The comparison names no {key}. Add {flag}.")
    switches = vars(build(_Switches, {f.name: given[f.name] for f in fields(_Switches) if f.name in given}, "key"))
    trials = switches.pop("trials")
    shared = switches | {key: given.get(key) for key in ("model", "recipe", "data", "suite_data")}
    shared["suite"] = tuple(given.get("suite", ()))
    if not trials and ("tune_on" in given or any(item.get("search") for item in given["methods"])):
        raise InputError("`search` and `tune_on` are for tuning. Add --trials N, or `trials: N` in the grid.")
    orders = _orders(given)
    tune_on = _order(given["tune_on"], orders[0].seed) if "tune_on" in given else None
    return Grid(shared, _variants(given, trials), orders, trials, tune_on)


def _orders(given: Mapping[str, Any]) -> list[Order]:
    pairs = given.get("runs") or [
        (stream, seed) for seed in given.get("seeds", [0]) for stream in given.get("streams", ())
    ]
    if not pairs:
        raise InputError("The comparison names no stream. Add one, such as standard-1.")
    orders = [_order(*pair) for pair in pairs]
    seen: dict[str, Order] = {}
    for index, order in enumerate(orders):
        if seen.setdefault(order.name, order).stream != order.stream:
            raise InputError(f"Two streams are called {order.name!r}. Give one another `name` in its file.")
        if order in orders[:index]:
            raise InputError(f"{order.name} with seed {order.seed} is given twice. Remove one.")
    return orders


def _order(stream: str, seed: Any) -> Order:
    loaded = load_stream(stream)
    tasks = tuple(entry.name for entry in loaded.entries)
    return Order(stream, loaded.name, tasks, build(Settings, {"seed": seed}, "setting").seed)


def _variants(given: Mapping[str, Any], trials: int) -> list[Variant]:
    known = {item["method"]: _option_names(item["method"]) for item in given["methods"]}
    any_has = sorted({name for names in known.values() for name in names})
    for key in given.get("options", {}):
        if key not in any_has:
            raise UnknownNameError("option of these methods:", key, any_has)
    anchoring = [method for method in known if methods.resolve(method)[0].protect is not Method.protect]
    misplaced = any("anchor" in item and item["method"] not in anchoring for item in given["methods"])
    if misplaced or ("anchor" in given and not anchoring):
        raise InputError("Only the method anchored takes an anchor. Leave it out, or add that method.")
    variants: list[Variant] = []
    for item in given["methods"]:
        method = item["method"]
        options = {key: values for key, values in given.get("options", {}).items() if key in known[method]}
        inherited = {
            "options": options | item.get("options", {}),
            "settings": given.get("settings", {}) | item.get("settings", {}),
            "anchor": item.get("anchor", given.get("anchor") if method in anchoring else None),
        }
        variants += _expanded(item | inherited, trials)
    labels = [variant.label for variant in variants]
    if len(set(labels)) < len(labels):
        raise InputError(f"Two methods are called {max(labels, key=labels.count)!r}. Remove one, or give it a `label`.")
    return variants


def _option_names(method: str) -> list[str]:
    return [field.name for field in fields(methods.resolve(method)[1])]


def _expanded(item: Mapping[str, Any], trials: int) -> Iterator[Variant]:
    """A variant for each combination of the values, labelled with those that vary."""
    method = item["method"]
    varying = [key for key, values in (item["options"] | item["settings"]).items() if len(values) > 1]
    if "seed" in item["settings"] or "seed" in item.get("search", {}):
        raise InputError("Seeds are the same for every method. Give them under `seeds` or `runs`.")
    for chosen in product(_combinations(item["options"]), _combinations(item["settings"])):
        values = _typed(method, *chosen)
        options, settings = ({key: values[key] for key in part} for part in chosen)
        label = " ".join([item.get("label", method), *(f"{key}={format_setting(values[key])}" for key in varying)])
        variant = Variant(label, method, options, settings, item["anchor"], [])
        for trial in candidates(search_space(method, values, item.get("search"), trials), trials, label):
            checked = _typed(method, *variant.changed(trial))
            variant.trials.append({key: checked[key] for key in trial})
        yield variant


def _combinations(values: Mapping[str, Sequence]) -> list[dict[str, Any]]:
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def _typed(method: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The given values after checking, so that 1e-3 and 0.001 make the same grid."""
    checked = methods.resolve(method, options)[1], build(Settings, settings, "setting")
    return {key: getattr(whole, key) for whole, part in zip(checked, (options, settings), strict=True) for key in part}
