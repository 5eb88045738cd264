"""Chooses the analyses that apply to a learner's method, runs them, and writes their results."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from everlearn import methods
from everlearn.caller import argument
from everlearn.errors import InputError, UnknownNameError
from everlearn.lm.analysis import branches
from everlearn.lm.analysis.inputs import InputSets, how_to_give_inputs, inputs_from_files, inputs_from_tests
from everlearn.lm.analysis.routes import confusion_matrix
from everlearn.lm.analysis.updates import LoadStages, analyze_updates, stage_names
from everlearn.lm.predictor import Predictor
from everlearn.methods.sparta import Sparta
from everlearn.results import Analysis
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import Stage

log = logging.getLogger(__name__)

_FIGURE_FORMATS = ("png", "pdf")


def analyze(
    folder: Folder,
    load_stages: LoadStages,
    tests: InputSets,
    *,
    out: str | Path | None = None,
    data: str | Path | None = None,
    inputs: str | Path | Sequence[str | Path] | None = None,
    format: str = "png",
) -> Analysis:
    """Run every analysis that applies to the learner's method. `tests` holds each task's remaining test rows."""
    config, stages = folder.config(), folder.stages()
    if data is not None and inputs:
        raise InputError(f"Give {argument('data')} or {argument('inputs')}, not both.", argument="inputs")
    if format not in _FIGURE_FORMATS:
        raise UnknownNameError("format", format, _FIGURE_FORMATS, argument="format")
    if out is not None:
        _check_output_folder(Path(out), folder)
    method_class, _ = methods.resolve(config.method, config.options)
    needs_inputs = issubclass(method_class, Sparta)
    input_sets: InputSets = {}
    if not needs_inputs:
        if data is not None or inputs:
            log.warning("No analysis of %s needs inputs, so they are not read.", config.method)
    elif inputs:
        input_sets = inputs_from_files([inputs] if isinstance(inputs, str | Path) else inputs)
    else:
        input_sets = inputs_from_tests(config, tests, None if data is None else Path(data))

    # Each value is a dict of results, or a string that says why the analysis was skipped.
    analyses = analyze_updates(stages, load_stages)
    if method_class.traits.routes:
        analyses["routes"] = _analyze_routes(folder, stages)
    if input_sets:
        analyses |= _analyze_sparta(load_stages(stages), stages, input_sets)
    elif needs_inputs:
        analyses |= dict.fromkeys(("router_weights", "branches"), f"It needs inputs. {how_to_give_inputs(config)}")
    result: dict[str, Any] = {"model": config.model, "method": config.method, "stage": stages[-1].number}
    result |= {name: _round_for_json(value) for name, value in analyses.items() if not isinstance(value, str)}
    result["skipped"] = {name: reason for name, reason in analyses.items() if isinstance(reason, str)}
    result["files"] = [] if out is None else _write_files(result, Path(out), format)
    return cast(Analysis, result)


def _check_output_folder(out: Path, folder: Folder) -> None:
    if folder.owns(out):
        message = f"{out} is among the learner's own files. Choose another {argument('out')}."
        raise InputError(message, argument="out", path=str(out))
    files.check_can_be_folder(out)


def _analyze_routes(folder: Folder, stages: Sequence[Stage]) -> dict[str, Any] | str:
    tasks = list(dict.fromkeys(name for stage in stages for name in stage.names))
    scores = folder.scores(stages[-1].number)
    routes = {name: targets for name in tasks if name in scores and (targets := scores[name].routes)}
    if not routes:
        return "The newest stage has no scores. Repeat the command that learned it."
    return confusion_matrix(routes, tasks)


def _analyze_sparta(predictor: Predictor, stages: Sequence[Stage], input_sets: InputSets) -> dict[str, Any]:
    assert isinstance(predictor.method, Sparta)
    rows = {}
    for name, examples in input_sets.items():
        task = name if name in predictor.specs else None  # a set that is named after a task gets its instruction
        rows[name] = [request.row for request in predictor.requests(examples, scoring=task)]
    activations = branches.record_all(predictor.method, rows)
    analyses: dict[str, Any] = {"router_weights": branches.router_weights(activations, stage_names(stages))}
    if analyses["router_weights"] is None:
        analyses["router_weights"] = f"With router={predictor.method.options.router}, no weight depends on the input."
    if len(input_sets) < 2:
        analyses["branches"] = f"It compares two or more sets of inputs. Give more files with {argument('inputs')}."
    else:
        analyses["branches"] = branches.compare_branches(activations)
    return analyses


def _write_files(result: dict[str, Any], out: Path, format: str) -> list[str]:
    from everlearn.lm.analysis.figures import write_figures  # imports matplotlib

    files.write_json(out / "analysis.json", result)
    return [str(path) for path in (out / "analysis.json", *write_figures(result, out, format))]


def _round_for_json(value: Any) -> Any:
    """Round every float to five significant digits, and replace NaN and infinity with None."""
    if isinstance(value, dict):
        return {key: _round_for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_round_for_json(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value
