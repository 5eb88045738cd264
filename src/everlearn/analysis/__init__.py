"""Looking inside a saved learner. docs/analyze.md says what each analysis measures."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everlearn import methods
from everlearn.analysis import branches
from everlearn.analysis.inputs import Inputs, advice, from_files, of_tasks
from everlearn.analysis.routes import confusion
from everlearn.analysis.updates import Replay, analyze_updates, stage_names
from everlearn.errors import InputError, UnknownNameError, require
from everlearn.lm.predictor import Predictor
from everlearn.methods.sparta import Sparta
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import Stage

log = logging.getLogger(__name__)

FORMATS = ("png", "pdf")


def analyze(
    folder: Folder,
    replay: Replay,
    tests: Inputs,
    *,
    out: str | Path | None = None,
    data: str | Path | None = None,
    inputs: str | Path | Sequence[str | Path] | None = None,
    format: str = "png",
) -> dict[str, Any]:
    """Every analysis that the learner's method has. Those that could not be made are in `skipped`."""
    config, stages = folder.config(), folder.stages()
    if data is not None and inputs:
        raise InputError("Give --data or --inputs, not both.")
    if format not in FORMATS:
        raise UnknownNameError("format", format, FORMATS)
    if out is not None:
        _check_out(Path(out), folder)
    kind, _ = methods.resolve(config.method, config.options)
    sets: Inputs = {}
    if not issubclass(kind, Sparta):
        if data is not None or inputs:
            log.warning("No analysis of %s needs inputs, so they are not read.", config.method)
    elif inputs:
        sets = from_files([inputs] if isinstance(inputs, str | Path) else inputs)
    else:
        sets = of_tasks(config, tests, None if data is None else Path(data))

    # Each is its numbers, or the reason why there are none.
    found = analyze_updates(stages, replay)
    if kind.traits.routes:
        found["routes"] = _routes(folder, stages)
    if sets:
        found |= _sparta(replay(stages), stages, sets)
    elif issubclass(kind, Sparta):
        found |= dict.fromkeys(("router_weights", "branches"), f"It needs inputs. {advice(config)}")
    result = {"model": config.model, "method": config.method, "stage": stages[-1].number}
    result |= {name: _plain(one) for name, one in found.items() if not isinstance(one, str)}
    result["skipped"] = {name: one for name, one in found.items() if isinstance(one, str)}
    return result | {"files": [] if out is None else _write(result, Path(out), format)}


def _check_out(out: Path, folder: Folder) -> None:
    own = [(folder.path / name).resolve() for name in ("stages", "scores", "resume")]
    if any(out.resolve().is_relative_to(place) for place in own):
        raise InputError(f"{out} is among the learner's own files. Choose another --out.")
    files.check_can_be_folder(out)


def _routes(folder: Folder, stages: Sequence[Stage]) -> dict[str, Any] | str:
    tasks = list(dict.fromkeys(name for stage in stages for name in stage.names))
    scores = folder.scores(stages[-1].number)
    routes = {name: sent for name in tasks if name in scores and (sent := scores[name].routes)}
    if not routes:
        return "The newest stage has no scores. Repeat the command that learned it."
    return confusion(routes, tasks)


def _sparta(predictor: Predictor, stages: Sequence[Stage], sets: Inputs) -> dict[str, Any]:
    assert isinstance(predictor.method, Sparta)
    rows = {
        name: [one.row for one in predictor.requests(given, scoring=name if name in predictor.specs else None)]
        for name, given in sets.items()
    }
    observed = branches.observe_all(predictor.method, rows)
    found: dict[str, Any] = {
        "router_weights": branches.router_weights(observed, stage_names(stages))
        or f"With router={predictor.method.options.router}, no weight depends on the input."
    }
    if len(sets) < 2:
        return found | {"branches": "It compares two or more sets of inputs. Give more files with --inputs."}
    try:
        require("sklearn", "figures", "It")
    except InputError as error:
        return found | {"branches": str(error)}
    return found | {"branches": branches.compare_branches(observed)}


def _write(result: dict[str, Any], out: Path, format: str) -> list[str]:
    from everlearn.analysis.figures import write_figures

    files.write_json(out / "analysis.json", result)
    return [str(path) for path in (out / "analysis.json", *write_figures(result, out, format))]


def _plain(value: Any) -> Any:
    """For JSON: five significant digits, and null for what is undefined."""
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_plain(one) for one in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
