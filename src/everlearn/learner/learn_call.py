"""One call of `Learner.learn`: reading its rows, recognising a repeat of an earlier call, and holding rows out."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from everlearn.backend.history import known_rows, related_tasks
from everlearn.backend.values import StageOptions
from everlearn.caller import argument
from everlearn.config import Settings, build, split_keywords
from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples
from everlearn.data.splits import split_task
from everlearn.data.task import Example, Task, digest, sample
from everlearn.errors import InputError
from everlearn.learner import tombstones
from everlearn.learner.backends import AnyBackend
from everlearn.learner.gating import check_max_forget
from everlearn.store.files import sha256_of_json
from everlearn.store.migrate.rows import is_repeat_of_format_1, translate_keys
from everlearn.store.records import Stage, TestSource, task_specs

log = logging.getLogger(__name__)

_MAX_ANCHOR_ROWS = 512


def read_anchor(source: Any) -> list[Example]:
    """Read the general text on which the model's behaviour is to be preserved."""
    examples = [] if source is None else read_examples(source, need_answers=False).examples
    return sample([example for example in examples if example.prompt], _MAX_ANCHOR_ROWS)


class LearnCall:
    """The validated options and the rows of a call, with the learner's history just before it."""

    def __init__(self, backend: AnyBackend, name: str, data: Any, keywords: Mapping[str, Any]) -> None:
        """`keywords` are those of `Learner.learn`, and any other field of `StageOptions`."""
        keywords = dict(keywords)
        test, instruction, metric, anchor, self._relearn = (
            keywords.pop(key, None) for key in ("test", "instruction", "metric", "anchor", "relearn")
        )
        stage_fields = {
            field.name: keywords.pop(field.name) for field in fields(StageOptions) if field.name in keywords
        }
        settings, reading_values = split_keywords(keywords, Settings, ReadOptions)
        options = StageOptions(settings=settings, anchor=read_anchor(anchor), **stage_fields)
        reading = build(ReadOptions, reading_values)
        self._backend, self._folder, self._stages = backend, backend.folder, backend.stages()
        self._name, self._data, self._test, self._reading = name, data, test, reading
        self._settings = build(Settings, backend.config.settings | dict(options.settings))
        check_max_forget(options.max_forget)
        options = backend.validate_options(replace(options, learns_every_row=self._settings.train_size is None), name)
        self._rows = backend.read_task(name, data, test, reading, instruction=instruction, metric=metric)
        self.history = backend.history(self._stages, [*self._rows.examples, *self._rows.test])
        self.options = replace(options, identity=self._identity(options, instruction, metric))

    def _identity(self, options: StageOptions, instruction: str | None, metric: str | None) -> str:
        """Hash the task's name, its rows in any order, and the options. What the learner holds plays no part."""
        rows = [sorted(digest([row]) for row in part) for part in (self._rows.examples, self._rows.test)]
        wording, settings = {"instruction": instruction, "metric": metric}, asdict(build(Settings, options.settings))
        has_labels = bool(self._rows.spec.labels)
        return sha256_of_json([self._name, has_labels, rows, wording, settings, options.hashed_fields()])

    def is_already_learned(self) -> bool:
        """Return whether this very call made a stage. With `relearn`, only the task's newest stage counts."""
        task_stages = [stage for stage in self._stages if self._name in stage.names]
        stage = next(filter(self._made, task_stages[-1:] if self._relearn else task_stages), None)
        if stage is None:
            return False
        log.info("Nothing to do: stage %d has already learned %s from these rows.", stage.number, self._name)
        if stage is not task_stages[-1]:
            log.warning(
                "Later stages have changed %s. To learn these rows again, over those changes, give %s.",
                self._name,
                argument("relearn", True),
            )
        return True

    def _made(self, stage: Stage) -> bool:
        if stage.identity == self.options.identity:
            return True
        return is_repeat_of_format_1(stage, self.history, self._rows, self.options.settings)

    def matching_undone_stage(self) -> int | None:
        """Return the number of the next undone stage if this very call made it, so that it can be brought back."""
        for stage in self._folder.readable(self._backend.config.undone[:1]):
            if stage.identity == self.options.identity:
                log.info("The undone stage %d had learned these rows, so it is restored.", stage.number)
                return stage.number
        return None

    def was_erased(self) -> bool:
        """Return whether rows that this very call taught have been erased since. It raises if the whole task was."""
        if self._relearn or not tombstones.is_erased_call(self._folder, self.options.identity):
            return False
        message = (
            f"{self._name} was learned from exactly these rows before, and some or all of them were erased since. "
            f"They stay erased. To learn them again, give {argument('relearn', True)}."
        )
        if self._name not in task_specs(self._stages):
            raise InputError(message, argument="relearn")
        log.warning("Nothing to do: %s", message)
        return True

    def check_is_new(self) -> None:
        """Raise where `learn` would do nothing, since the block of `Learner.training` cannot be skipped."""
        is_repeat = any(map(self._made, self._stages)) or tombstones.is_erased_call(self._folder, self.options.identity)
        if is_repeat and not self._relearn:
            raise InputError(
                f"Your own trainer has already taught {self._name} from exactly these rows. To train on them again, "
                f"give {argument('relearn', True)}.",
                argument="relearn",
            )

    def split(self) -> tuple[list[Task], StageOptions]:
        """Hold out the test rows. Returns the stage's one task, and options that say where those rows came from."""
        backend, rows = self._backend, self._rows
        tombstones.warn_of_forgotten_labels(self._folder, self._stages, rows.spec)
        known = known_rows(self.history, rows.spec)
        known, former_keys = translate_keys(known, rows, related_tasks(self.history, rows.spec))
        task = split_task(
            rows,
            known,
            self._settings.train_size,
            self._settings.test_size,
            former_keys=former_keys,
            trains_on_held_out=backend.trains_on_held_out(self.options),
            can_unlearn=backend.can_unlearn_rows,
        )
        return [task], replace(self.options, test_source=self._test_source(task.held_out))

    def _test_source(self, held_out: bool) -> TestSource | None:
        """If the test rows come from a file, return how to read it again, since it may still be there next time."""
        source = self._data if held_out else self._test
        if not isinstance(source, str | os.PathLike) or not Path(source).exists():
            return None
        try:
            path = Path(os.path.relpath(Path(source).resolve(), self._folder.path.resolve())).as_posix()
        except ValueError:  # it is on another drive, and a learner holds no absolute path
            return None
        return TestSource(path=path, reading=asdict(self._reading), held_out=held_out)
