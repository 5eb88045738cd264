"""A grid's YAML file, read and checked for shape. The built-in grids are files of the same kind."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from everlearn.errors import InputError, UnknownNameError
from everlearn.streams import BUILT_IN_STREAMS
from everlearn.streams.yaml_file import read_yaml

_FOLDER = Path(__file__).with_name("grids")
BUILT_IN_GRIDS = tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))

_SINGLE = (
    *("description", "model", "recipe", "four_bit", "data", "task_names", "dev", "forward_transfer"),
    *("anchor", "score_when", "suite_data", "suite_size", "suite_when", "trials", "tune_on"),
)
_LISTS = ("streams", "seeds", "suite")
_PATHS = ("data", "suite_data", "anchor")
_VALUES = ("options", "settings")


def is_grid(name_or_path: str) -> bool:
    """Whether this is a grid rather than a stream, whose file has `tasks`."""
    path = Path(name_or_path).expanduser()
    if name_or_path in BUILT_IN_STREAMS or not path.is_file():
        return name_or_path in BUILT_IN_GRIDS
    document = read_yaml(path, "grid")
    return isinstance(document, dict) and "tasks" not in document


def read_grid(name_or_path: str) -> dict[str, Any]:
    """The keys that the file gives. Its paths are taken from the file's own folder."""
    path = _FOLDER / f"{name_or_path}.yaml" if name_or_path in BUILT_IN_GRIDS else Path(name_or_path).expanduser()
    document = read_yaml(path, "grid")
    try:
        return _checked(document, path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(document: Any, folder: Path) -> dict[str, Any]:
    grid = _mapping(document, "A grid", ["methods", "runs", *_LISTS, *_VALUES, *_SINGLE])
    for key, value in grid.items():
        if key in _SINGLE:
            _single(value, key)
        elif key in _LISTS:
            grid[key] = _several(value, key)
        elif key in _VALUES:
            grid[key] = _values(value, key)
        else:
            items = value if isinstance(value, list) else [value]
            grid[key] = [(_variant if key == "methods" else _run)(item, folder) for item in items]
    if "runs" in grid and grid.keys() & {"streams", "seeds"}:
        raise InputError("Give either `runs`, or `streams` and `seeds`.")
    if "streams" in grid:
        grid["streams"] = [_stream(stream, folder) for stream in grid["streams"]]
    if "tune_on" in grid:
        grid["tune_on"] = _stream(grid["tune_on"], folder)
    if "model" in grid and (folder / grid["model"]).is_dir():
        grid["model"] = str((folder / grid["model"]).resolve())
    return _with_paths(grid, folder)


def _with_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    return values | {key: folder / Path(values[key]).expanduser() for key in _PATHS if key in values}


def _variant(item: Any, folder: Path) -> dict[str, Any]:
    single = ("method", "label", "anchor")
    keys = [*single, *_VALUES, "search"]
    variant = _mapping({"method": item} if isinstance(item, str) else item, "A method", keys)
    if "method" not in variant:
        raise InputError("Each item of `methods` is a name, or has the key `method`.")
    checked = {key: (_single if key in single else _values)(value, key) for key, value in variant.items()}
    return _with_paths(checked, folder)


def _run(item: Any, folder: Path) -> tuple[str, str]:
    run = _mapping(item, "A run", ["stream", "seed"])
    if len(run) < 2:
        raise InputError("Each item of `runs` has both keys: `- {stream: standard-1, seed: 0}`.")
    return _stream(_single(run["stream"], "stream"), folder), _single(run["seed"], "seed")


def _stream(name: str, folder: Path) -> str:
    is_file = name not in BUILT_IN_STREAMS and (Path(name).suffix or (folder / name).is_file())
    return str(folder / Path(name).expanduser()) if is_file else name


def _mapping(value: Any, what: str, known: Iterable[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{what} is written as keys and values, from: {', '.join(known)}.")
    for key in value:
        if key.replace("-", "_") not in known:
            raise UnknownNameError("key", key, known)
    return {key.replace("-", "_"): item for key, item in value.items()}


def _values(value: Any, key: str) -> dict[str, list[str]]:
    if not isinstance(value, dict):
        raise InputError(f"The key {key} takes names and values, such as `{key}: {{NAME: VALUE}}`.")
    return {name.replace("-", "_"): _several(item, name) for name, item in value.items()}


def _several(value: Any, key: str) -> list[str]:
    return [_single(item, key) for item in (value if isinstance(value, list) and value else [value])]


def _single(value: Any, key: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"The key {key} needs a value, not {value!r}.")
    return value
