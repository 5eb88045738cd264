"""`Learner.predict` and `Learner.discover`: reading their inputs, choosing the model, and writing their files."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everlearn import distributed
from everlearn.caller import argument
from everlearn.data.inputs import Inputs, read_inputs
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import counted
from everlearn.data.task import Example, joined_columns
from everlearn.errors import InputError
from everlearn.learner.answers_file import AnswersFile, Columns
from everlearn.learner.backends import AnyBackend
from everlearn.results import Discovery, Prediction
from everlearn.store.records import task_specs
from everlearn.store.status import status

log = logging.getLogger(__name__)

_CHUNK_ROWS = 20_000  # inputs that are answered, and then written or printed, at a time
_ANSWER_COLUMNS: Columns = {"prediction": str, "confidence": float, "abstained": bool, "task": str}


@dataclass(frozen=True)
class PredictOptions:
    """The keywords of `Learner.predict`."""

    task: str | None = None
    max_new_tokens: int | None = None
    abstain: float | None = None
    base: bool = False
    top: int | None = None
    schema: Any = None
    threshold: Mapping[str, float] | None = None
    output: str | Path | None = None

    def __post_init__(self) -> None:
        for name, count in (("max_new_tokens", self.max_new_tokens), ("top", self.top)):
            if count is not None and count < 1:
                raise InputError(f"{argument(name)} must be at least 1, not {count}.", argument=name)
        if self.base and (self.task is not None or self.abstain):
            raise InputError(
                f"{argument('base', True)} asks the untouched model, which has no task and never abstains. "
                "Give it alone.",
                argument="base",
            )


def predict(
    backend: AnyBackend,
    source: Any,
    reading: ReadOptions,
    options: PredictOptions,
    receive: Callable[[Prediction], object],
) -> None:
    """Answer the inputs a chunk at a time, and pass each answer to `receive`, so that none need be kept."""
    inputs = _read(backend, source, reading)
    file = _answers_file(backend, options.output, inputs, source)

    def answers() -> Iterator[Prediction]:
        for answer in _answers(backend, inputs, options):
            receive(answer)
            yield answer

    if file is None:
        for _ in answers():
            pass
        return
    learner, keys = status(backend.folder), [*_ANSWER_COLUMNS, *["labels"] * bool(options.top)]
    heads = [tasks[0] for tasks in learner["heads"]] if len(learner["heads"]) > 1 else []
    others = (
        [] if options.task else list(dict.fromkeys([*heads, *(n for pair in learner["shared_inputs"] for n in pair)]))
    )
    columns = {key: _ANSWER_COLUMNS.get(key, str) for key in keys} | {f"prediction_{name}": str for name in others}
    rows = ([*map(answer.get, keys), *map(answer.get("answers", {}).get, others)] for answer in answers())
    file.write(columns, rows)
    log.info("Wrote %s to %s.", counted(len(inputs.examples), "row"), file.path)


def _answers(backend: AnyBackend, inputs: Inputs, options: PredictOptions) -> Iterator[Prediction]:
    predictor = backend.base_predictor() if options.base else backend.trained_predictor()
    predictor = predictor.with_thresholds(options.threshold)
    keywords = {name: getattr(options, name) for name in ("max_new_tokens", "abstain", "base", "top", "schema")}
    for start in range(0, len(inputs.examples) or 1, _CHUNK_ROWS):  # the options are checked even without an input
        examples: Sequence[Example] = inputs.examples[start : start + _CHUNK_ROWS]
        for index, answer in enumerate(predictor.predict(examples, options.task, **keywords), start):
            yield _abstention(answer) if index in inputs.missing else answer


def _abstention(answer: Prediction) -> Prediction:
    """Return the answer to a missing value. It has the usual keys, but no label or text."""
    empty: str | list[str] = [] if isinstance(answer["prediction"], list) else ""
    abstention: Prediction = {**answer, "prediction": empty, "task": None, "confidence": None, "abstained": True}
    if "heads" in answer:
        abstention["heads"] = {name: _abstention(head) for name, head in answer["heads"].items()}
    if "answers" in answer:
        abstention["answers"] = dict.fromkeys(answer["answers"], "")
    if "labels" in answer:
        abstention["labels"] = []
    return abstention


def discover(
    backend: AnyBackend,
    source: Any,
    reading: ReadOptions,
    task: str | None,
    output: str | Path | None,
    report: str | Path | None,
) -> Discovery:
    if report is not None and (Path(report).suffix.lower() != ".html" or Path(report).is_dir()):
        raise InputError(f"{argument('report')} takes a file that ends in .html, not {report}.", argument="report")
    inputs = _read(backend, source, reading)
    file = _answers_file(backend, output, inputs, source)
    groups = backend.trained_predictor().discover(inputs.examples, task)
    if file:
        number_of = {row: number for number, group in enumerate(groups, 1) for row in group["rows"]}
        file.write({"group": int}, ([number_of.get(row)] for row in range(len(inputs.examples))))
    if report is not None:
        from everlearn.report.page import write_classifier_page

        write_classifier_page(backend.folder, Path(report), groups)
    return {"groups": groups}


def _read(backend: AnyBackend, source: Any, reading: ReadOptions) -> Inputs:
    return read_inputs(source, reading, lambda: joined_columns(task_specs(backend.stages()).values()))


def _answers_file(backend: AnyBackend, path: str | Path | None, inputs: Inputs, source: Any) -> AnswersFile | None:
    if path is None:
        return None
    file = AnswersFile(path, inputs.table, getattr(source, "path", source), backend.folder.path)
    return file if distributed.rank() == 0 else None
