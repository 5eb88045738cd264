"""Expand a comparison's description into a grid: method variants, each run on the same streams and seeds."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

from everlearn.config import Settings, build, option
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner.backends import method_info
from everlearn.report.formatting import format_setting
from everlearn.report.runs import benchmark_of
from everlearn.runner.tuning import choose_trials, search_space
from everlearn.streams import load_stream

_SETTING_NAMES = [field.name for field in fields(Settings)]
_SETTING_KIND = "comparison setting"  # for errors, which cannot name a flag since the value may come from a file


@dataclass(frozen=True, kw_only=True)
class _GridOptions:
    """The grid's top-level keys that need converting from text."""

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
    """A method with one choice of options and settings. These fields are stored in compare.json."""

    label: str
    method: str
    options: dict[str, Any]
    settings: dict[str, Any]
    anchor: Path | None
    trials: list[dict[str, Any]]
    """The settings and options that each tuning trial changes."""
    recipe: str | None = None
    """Its own recipe, which takes the place of the grid's."""

    def with_values(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the variant's (options, settings), overridden by a trial's values."""
        settings = {key: value for key, value in values.items() if key in _SETTING_NAMES}
        options = {key: value for key, value in values.items() if key not in settings}
        return self.options | options, self.settings | settings


@dataclass(frozen=True)
class Order:
    """A task order to run: one stream, with one seed."""

    stream: str
    """The name of a built-in stream, or the path of a stream's file."""
    name: str
    tasks: tuple[str, ...]
    seed: int

    @property
    def benchmark(self) -> str:
        return benchmark_of(self.name)


@dataclass(frozen=True)
class Grid:
    """A validated comparison. Every variant is run on every order, after `trials` tuning trials."""

    shared: dict[str, Any]
    """The fields of `RunPlan` that all cells have in common."""
    variants: list[Variant]
    orders: list[Order]
    trials: int
    tune_on: Order | None
    """The order to tune on. If None, each benchmark is tuned on the first of its orders."""

    def only(self, labels: Sequence[str]) -> "Grid":
        """Return the grid with only these variants. "o-lora" selects every "o-lora ..." unless it is itself a label."""
        by_label = {variant.label: variant for variant in self.variants}
        selected = []
        for name in labels:
            matches = [name] if name in by_label else [label for label in by_label if label.startswith(f"{name} ")]
            if not matches:
                raise UnknownNameError("label of this grid:", name, by_label)
            selected += matches
        return replace(self, variants=[by_label[label] for label in dict.fromkeys(selected)])


def make_grid(config: Mapping[str, Any]) -> Grid:
    """Validate and expand a grid's keys, in the form that `read_grid` returns. Values may be text."""
    for key, flag in (("model", "--model"), ("methods", "--methods, such as --methods seq-lora,sparta")):
        if not config.get(key):
            raise InputError(f"The comparison names no {key}. Add {flag}.")
    raw_options = {field.name: config[field.name] for field in fields(_GridOptions) if field.name in config}
    shared = asdict(build(_GridOptions, raw_options, "key"))
    trials = shared.pop("trials")
    shared |= {key: config.get(key) for key in ("model", "recipe", "data", "suite_data")}
    shared["suite"] = tuple(config.get("suite", ()))
    if not trials and ("tune_on" in config or any(entry.get("search") for entry in config["methods"])):
        raise InputError("`search` and `tune_on` are for tuning. Add --trials N, or `trials: N` in the grid.")
    orders = _make_orders(config)
    tune_on = _make_order(config["tune_on"], orders[0].seed) if "tune_on" in config else None
    return Grid(shared, _make_variants(config, trials), orders, trials, tune_on)


def _make_orders(config: Mapping[str, Any]) -> list[Order]:
    pairs = config.get("runs")
    if not pairs:
        pairs = [(stream, seed) for seed in config.get("seeds", [0]) for stream in config.get("streams", ())]
    if not pairs:
        raise InputError("The comparison names no stream. Add one, such as standard-1.")
    orders = [_make_order(stream, seed) for stream, seed in pairs]
    stream_by_name: dict[str, str] = {}
    for index, order in enumerate(orders):
        if stream_by_name.setdefault(order.name, order.stream) != order.stream:
            raise InputError(f"Two streams are called {order.name!r}. Give one another `name` in its file.")
        if order in orders[:index]:
            raise InputError(f"{order.name} with seed {order.seed} is given twice. Remove one.")
    return orders


def _make_order(name_or_path: str, seed: Any) -> Order:
    stream = load_stream(name_or_path)
    tasks = tuple(entry.name for entry in stream.entries)
    return Order(name_or_path, stream.name, tasks, build(Settings, {"seed": seed}, _SETTING_KIND).seed)


def _make_variants(config: Mapping[str, Any], trials: int) -> list[Variant]:
    """Expand each item of `methods`, which inherits the grid's settings and the options that its method has."""
    entries, shared_options = config["methods"], config.get("options", {})
    option_names = {entry["method"]: _option_names(entry["method"]) for entry in entries}
    all_option_names = sorted({name for names in option_names.values() for name in names})
    for key in shared_options:
        if key not in all_option_names:
            raise UnknownNameError("option of these methods:", key, all_option_names)
    takes_anchor = [method for method in option_names if method_info(method).takes_anchor]
    misplaced_anchor = any("anchor" in entry and entry["method"] not in takes_anchor for entry in entries)
    if misplaced_anchor or ("anchor" in config and not takes_anchor):
        raise InputError("Only the method anchored takes an anchor. Leave it out, or add that method.")
    variants: list[Variant] = []
    for entry in entries:
        method = entry["method"]
        options = {key: values for key, values in shared_options.items() if key in option_names[method]}
        inherited = {
            "options": options | entry.get("options", {}),
            "settings": config.get("settings", {}) | entry.get("settings", {}),
            "anchor": entry.get("anchor", config.get("anchor") if method in takes_anchor else None),
        }
        variants += _expand(entry | inherited, trials)
    labels = [variant.label for variant in variants]
    if len(set(labels)) < len(labels):
        raise InputError(f"Two methods are called {max(labels, key=labels.count)!r}. Remove one, or give it a `label`.")
    return variants


def _option_names(method: str) -> list[str]:
    return [field.name for field in fields(method_info(method).options)]


def _expand(entry: Mapping[str, Any], trials: int) -> Iterator[Variant]:
    """Yield a variant for each combination of the entry's values. Its label shows the values that vary."""
    method = entry["method"]
    varying = [key for key, values in (entry["options"] | entry["settings"]).items() if len(values) > 1]
    if "seed" in entry["settings"] or "seed" in entry.get("search", {}):
        raise InputError("Seeds are the same for every method. Give them under `seeds` or `runs`.")
    for raw_options, raw_settings in product(_combinations(entry["options"]), _combinations(entry["settings"])):
        values = _validate(method, raw_options, raw_settings)
        options = {key: values[key] for key in raw_options}
        settings = {key: values[key] for key in raw_settings}
        label = " ".join([entry.get("label", method), *(f"{key}={format_setting(values[key])}" for key in varying)])
        variant = Variant(label, method, options, settings, entry["anchor"], trials=[], recipe=entry.get("recipe"))
        for trial in choose_trials(search_space(method, values, entry.get("search"), trials), trials, label):
            trial_values = _validate(method, *variant.with_values(trial))
            variant.trials.append({key: trial_values[key] for key in trial})
        yield variant


def _combinations(values: Mapping[str, Sequence]) -> list[dict[str, Any]]:
    return [dict(zip(values, combination, strict=True)) for combination in product(*values.values())]


def _validate(method: str, options: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options and settings converted to their types, so that "1e-3" and "0.001" make the same grid."""
    typed_options = method_info(method, options).options
    typed_settings = build(Settings, settings, _SETTING_KIND)
    values = {key: getattr(typed_options, key) for key in options}
    return values | {key: getattr(typed_settings, key) for key in settings}
