"""The Learner class: the whole Python interface. Its methods return what the commands print with --json."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from everlearn.analysis import analyze
from everlearn.config import Hardware, Settings, build
from everlearn.data.own import check_name, default_metric, own_task
from everlearn.data.reading import Reading, example_from_messages, read_examples
from everlearn.data.table import as_text
from everlearn.data.task import Example
from everlearn.errors import InputError, unknown
from everlearn.evaluation.live import batch_tokenizer, live_model
from everlearn.evaluation.predictor import warn_of_shortened
from everlearn.evaluation.suite import Suite, check_suites, suite_names
from everlearn.evaluation.suite_scores import measure
from everlearn.export.write import check_request, export
from everlearn.learner import kept, undo
from everlearn.learner.adopt import read_peft
from everlearn.learner.lesson import Lesson, read_anchor
from everlearn.learner.teach import teach
from everlearn.learner.workbench import Workbench
from everlearn.metrics.answers import check_metric, score_answer
from everlearn.store.records import newest_records
from everlearn.store.status import status

DEFAULT_METHOD = "routed"


class Learner:
    """A language model that is taught one task after another, and lives in a folder. Use `create` or `open`."""

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench

    @classmethod
    def create(
        cls,
        path: str | Path,
        model: str | Path,
        method: str = DEFAULT_METHOD,
        *,
        options: Mapping[str, Any] | None = None,
        recipe: str | None = None,
        four_bit: bool = False,
        **keywords: Any,
    ) -> "Learner":
        """A new learner in an empty folder.

        `options` are the method's own. Other keywords are hardware choices (`device`, ...), and training
        settings (`seed`, `lr`, ...) that become the defaults of every task.
        """
        settings, hardware = _split(keywords, Settings, Hardware)
        bench = Workbench.new(
            path,
            build(Hardware, hardware, "setting"),
            model=model,
            method=method,
            options=options or {},
            settings=settings,
            recipe=recipe,
            four_bit=four_bit,
        )
        with bench.writing():
            bench.establish()
        return cls(bench)

    @classmethod
    def open(cls, path: str | Path, **hardware: Any) -> "Learner":
        """An existing learner. Its model loads on first use, and follows the folder's newest stage."""
        return cls(Workbench.open(path, build(Hardware, hardware, "setting")))

    def learn(
        self,
        data: Any,
        name: str,
        *,
        test: Any = None,
        instruction: str | None = None,
        metric: str | None = None,
        max_forget: float | None = None,
        keep_test: bool = False,
        save_predictions: bool = False,
        adopt: str | Path | None = None,
        anchor: Any = None,
        track: str | None = None,
        **keywords: Any,
    ) -> dict[str, Any]:
        """Add a task, or learn one again from new rows, and give the new `status()`.

        `data` and `test` are a path, a list of dicts, a DataFrame or a `datasets.Dataset`. Other keywords are
        training settings (`epochs`, ...) and ways to read the rows (`text_column`, ...). It raises
        `ForgettingError`, and changes nothing, if an old task would lose more than `max_forget` points.
        """
        settings, how = _split(keywords, Settings, Reading)
        sizes = build(Settings, self._bench.header.settings | settings, "setting")
        reading = build(Reading, how, "setting")
        check_name(name)
        if before := newest_records(self._bench.stages()).get(name):
            stage, record = before
            metric = metric or record.spec.metric
            settings = {"max_length": stage.settings["max_length"]} | settings  # it also limits what `predict` reads
        limits: dict[str, Any] = {"train_size": sizes.train_size, "test_size": sizes.test_size}
        lesson = Lesson(
            tasks=[own_task(name, data, test, reading=reading, instruction=instruction, metric=metric, **limits)],
            settings=settings,
            test_source=kept.test_source(self._bench.folder, data, test, reading, sizes.test_size),
            max_forget=max_forget,
            keep_test=keep_test,
            save_predictions=save_predictions,
            adopt=None if adopt is None else read_peft(adopt),
            anchor=read_anchor(anchor),
            track=track,
        )
        teach(self._bench, lesson)
        return self.status()

    def predict(
        self, inputs: str | Iterable[Any], *, task: str | None = None, max_new_tokens: int | None = None
    ) -> list[dict[str, Any]]:
        """For each text, or list of chat messages: its `prediction`, the `task` it went to, and a `confidence`."""
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError(f"The setting max_new_tokens must be at least 1, not {max_new_tokens}.")
        if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating it would give its keys
            raise InputError(
                f'Give a list of inputs, not a {type(inputs).__name__}: of a table, its column, as table["text"].'
            )
        examples = [_as_example(one) for one in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
        predictor = self._bench.trained()
        requests = predictor.requests(examples, task, max_new_tokens=max_new_tokens)
        warn_of_shortened([request.row for request in requests], "inputs")
        return [
            {"prediction": answer.text, "task": answer.task, "confidence": answer.confidence}
            for answer in predictor.answer(requests)
        ]

    def evaluate(
        self, data: Any, *, task: str | None = None, metric: str | None = None, **reading: Any
    ) -> dict[str, Any]:
        """Score labelled rows as `predict` answers them: `score` from 0 to 100, `metric` and `rows`."""
        dataset = read_examples(data, build(Reading, reading, "setting"))
        dataset.warn()
        predictor = self._bench.trained()
        predictor.check_task(task)
        used = {spec.metric for name, spec in predictor.specs.items() if task in (None, name)}
        metric = metric or (used.pop() if len(used) == 1 else default_metric(dataset.labels))
        check_metric(metric)
        answers = self.predict(dataset.examples, task=task)
        scores = [
            score_answer(metric, one["prediction"], row) for one, row in zip(answers, dataset.examples, strict=True)
        ]
        return {"score": fmean(scores), "metric": metric, "rows": len(scores)}

    def evaluate_suite(
        self, suites: str | Sequence[str], *, data: str | Path | None = None, size: int | None = None
    ) -> dict[str, dict[str, Any]]:
        """General ability on `size` rows of each suite: `score`, the `base` model's, `metric` and `rows`.

        `data` is a folder of the suites' files. Results are kept in the learner, and not measured twice.
        """
        bench, names, place = self._bench, suite_names(suites), None if data is None else Path(data)
        check_suites(names, place, size)
        with bench.writing():
            if not (stages := bench.stages()):
                bench.trained()  # which refuses
            loaded = [Suite(name, place, size) for name in names]
            base = measure(loaded, bench.folder, 0, bench.base)
            own = measure(loaded, bench.folder, stages[-1].number, bench.trained)
        return {name: result | {"base": base[name]["score"]} for name, result in own.items()}

    def model(self, task: str | None = None) -> Any:
        """The learner as a Transformers model, on the same weights. Without `task`, it routes each prompt."""
        return live_model(self._bench.trained(), task)

    @property
    def tokenizer(self) -> Any:
        """The tokenizer that goes with `model()`. Each use makes a copy, so keep it in a variable."""
        return batch_tokenizer(self._bench.predictor().backbone)

    def analyze(
        self,
        out: str | Path | None = None,
        *,
        data: str | Path | None = None,
        inputs: Sequence[str | Path] | None = None,
        format: str = "png",
    ) -> dict[str, Any]:
        """Ranks, subspaces and routers as numbers. The folder `out` also gets them, with their figures.

        SPARTA's analyses need inputs. If the test rows are gone, give a run's `data`, or files as `inputs`.
        """
        bench, tests = self._bench, partial(kept.find_test, self._bench)
        return analyze(bench.folder, bench.predictor, tests, out=out, data=data, inputs=inputs, format=format)

    def export(
        self, out: str | Path, *, format: str = "peft", task: str | None = None, rank: int | None = None
    ) -> dict[str, Any]:
        """Write adapters (`peft`) or a whole model (`merged`) to a new folder, and give its `check`.

        `task` takes one task's weights where each has its own. `rank` compresses an adapter.
        """
        bench, tests = self._bench, partial(kept.find_test, self._bench)
        check_request(bench.folder, Path(out), format, rank)
        asked: dict[str, Any] = {"format": format, "task": task, "rank": rank}
        return export(bench.folder, bench.trained(), bench.hardware, tests, Path(out), **asked)

    def status(self) -> dict[str, Any]:
        """The stages, the score matrix and its summary, and what is kept of the data. It loads no model."""
        return status(self._bench.folder)

    def rollback(self, to: str) -> dict[str, Any]:
        """Delete the stages after the last one that learned the task `to`."""
        undo.rollback(self._bench, to)
        return self.status()

    def forget(self, task: str) -> dict[str, Any]:
        """Leave a routed learner as if it had never learned `task`."""
        undo.forget(self._bench, task)
        return self.status()


def _as_example(given: Any) -> Example:
    if isinstance(given, Example):
        return given
    if isinstance(given, list):
        return example_from_messages(given, need_answer=False)
    if not isinstance(given, str):
        raise InputError(f"An input must be a text or a list of chat messages, not a {type(given).__name__}.")
    return Example(as_text(given))


def _split(keywords: Mapping[str, Any], *classes: type) -> list[dict[str, Any]]:
    """The keywords that belong to each dataclass. None stands for one that was not given."""
    names = [[field.name for field in fields(cls)] for cls in classes]
    for key in keywords:
        if not any(key in own for own in names):
            raise unknown("keyword", key, sum(names, []))
    return [{key: value for key, value in keywords.items() if key in own and value is not None} for own in names]
