"""Read a grid's YAML file and check its structure. `grid.make_grid` validates the values."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from everlearn.errors import InputError, UnknownNameError
from everlearn.streams import BUILT_IN_STREAMS
from everlearn.streams.yaml_file import errors_in_file, read_yaml

_BUILT_IN_FOLDER = Path(__file__).with_name("grids")
BUILT_IN_GRIDS = tuple(sorted(path.stem for path in _BUILT_IN_FOLDER.glob("*.yaml")))

_SCALAR_KEYS = (
    *("description", "model", "recipe", "four_bit", "data", "task_names", "dev", "forward_transfer"),
    *("anchor", "score_when", "suite_data", "suite_size", "suite_when", "trials", "tune_on"),
)
_LIST_KEYS = ("streams", "seeds", "suite")
_PATH_KEYS = ("data", "suite_data", "anchor")
_MAPPING_KEYS = ("options", "settings")


def is_grid(name_or_path: str) -> bool:
    """Return whether an argument of `compare` is a grid. A file that has the key `tasks` is a stream."""
    path = Path(name_or_path).expanduser()
    if name_or_path in BUILT_IN_STREAMS or not path.is_file():
        return name_or_path in BUILT_IN_GRIDS
    document = read_yaml(path, "grid")
    return isinstance(document, dict) and "tasks" not in document


def read_grid(name_or_path: str) -> dict[str, Any]:
    """Return the keys of a built-in grid or a grid file. Relative paths are resolved against the file's folder."""
    path = (
        _BUILT_IN_FOLDER / f"{name_or_path}.yaml" if name_or_path in BUILT_IN_GRIDS else Path(name_or_path).expanduser()
    )
    document = read_yaml(path, "grid")
    with errors_in_file(path):
        return _parse_grid(document, path.parent)


def _parse_grid(document: Any, folder: Path) -> dict[str, Any]:
    grid = _check_keys(document, "A grid", ["methods", "runs", *_LIST_KEYS, *_MAPPING_KEYS, *_SCALAR_KEYS])
    for key, value in grid.items():
        if key in _SCALAR_KEYS:
            _as_scalar(value, key)
        elif key in _LIST_KEYS:
            grid[key] = _as_list(value, key)
        elif key in _MAPPING_KEYS:
            grid[key] = _as_lists_by_name(value, key)
        else:
            parse = _parse_method if key == "methods" else _parse_run
            items = value if isinstance(value, list) else [value]
            grid[key] = [parse(item, folder) for item in items]
    if "runs" in grid and grid.keys() & {"streams", "seeds"}:
        raise InputError("Give either `runs`, or `streams` and `seeds`.")
    if "streams" in grid:
        grid["streams"] = [_resolve_stream(stream, folder) for stream in grid["streams"]]
    if "tune_on" in grid:
        grid["tune_on"] = _resolve_stream(grid["tune_on"], folder)
    if "model" in grid and (folder / grid["model"]).is_dir():
        grid["model"] = str((folder / grid["model"]).resolve())
    return _resolve_paths(grid, folder)


def _resolve_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    return values | {key: folder / Path(values[key]).expanduser() for key in _PATH_KEYS if key in values}


def _parse_method(item: Any, folder: Path) -> dict[str, Any]:
    """Parse an item of `methods`, which is a method's name or a mapping."""
    if isinstance(item, str):
        item = {"method": item}
    scalar_keys = ("method", "label", "recipe", "anchor")
    entry = _check_keys(item, "A method", [*scalar_keys, *_MAPPING_KEYS, "search"])
    if "method" not in entry:
        raise InputError("Each item of `methods` is a name, or has the key `method`.")
    for key, value in entry.items():
        entry[key] = _as_scalar(value, key) if key in scalar_keys else _as_lists_by_name(value, key)
    return _resolve_paths(entry, folder)


def _parse_run(item: Any, folder: Path) -> tuple[str, str]:
    run = _check_keys(item, "A run", ["stream", "seed"])
    if "stream" not in run or "seed" not in run:
        raise InputError("Each item of `runs` has both keys: `- {stream: standard-1, seed: 0}`.")
    return _resolve_stream(_as_scalar(run["stream"], "stream"), folder), _as_scalar(run["seed"], "seed")


def _resolve_stream(name: str, folder: Path) -> str:
    """Return the path of a stream's file, or `name` unchanged if it does not refer to a file."""
    if name not in BUILT_IN_STREAMS and (Path(name).suffix or (folder / name).is_file()):
        return str(folder / Path(name).expanduser())
    return name


def _check_keys(value: Any, subject: str, allowed: Iterable[str]) -> dict[str, Any]:
    """Check that `value` is a mapping with only `allowed` keys, and return it with dashes in keys as underscores."""
    if not isinstance(value, dict):
        raise InputError(f"{subject} is written as keys and values, from: {', '.join(allowed)}.")
    for key in value:
        if key.replace("-", "_") not in allowed:
            raise UnknownNameError("key", key, allowed)
    return {key.replace("-", "_"): item for key, item in value.items()}


def _as_lists_by_name(value: Any, key: str) -> dict[str, list[str]]:
    """Parse a mapping such as `options`, in which each name has one value or a list of them."""
    if not isinstance(value, dict):
        raise InputError(f"The key {key} takes names and values, such as `{key}: {{NAME: VALUE}}`.")
    return {name.replace("-", "_"): _as_list(item, name) for name, item in value.items()}


def _as_list(value: Any, key: str) -> list[str]:
    if isinstance(value, list) and value:
        return [_as_scalar(item, key) for item in value]
    return [_as_scalar(value, key)]


def _as_scalar(value: Any, key: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"The key {key} needs a value, not {value!r}.")
    return value
