"""A learner with the extra steps that a benchmark run needs."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from everlearn.backend.values import NO_LIMIT, StageOptions
from everlearn.data.task import Task
from everlearn.learner import Learner
from everlearn.learner.backends import require_language_model
from everlearn.store import files
from everlearn.store.records import Score, Stage

if TYPE_CHECKING:
    from everlearn.lm.suites.suite import Suite


class StreamLearner(Learner):
    """Learns tasks that are already split, with no gate, and fills in whatever scores a run asks for."""

    @contextmanager
    def running(self, tasks: Sequence[Task]) -> Iterator[list[Stage]]:
        """Hold the lock for a whole run of these tasks, and provide the stages that are already learned."""
        with self._writing():
            self._backend.remember_tests(tasks)
            yield self._backend.stages()

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Raise now for a task that the model cannot take, and not after hours of training on the ones before it."""
        for task in tasks:
            self._backend.check_task(task)

    def learn_tasks(self, tasks: Sequence[Task], options: StageOptions) -> None:
        """Add one stage, which has several tasks only under joint training."""
        with self._writing():
            options = replace(options, max_forget=NO_LIMIT, learns_every_row=tasks[0].teaches_facts)
            options = self._backend.validate_options(options, tasks[0].name)
            self._add_stage(tasks, options, self._backend.history(self._backend.stages()))

    def finish_scores(self, n_stages: int, options: StageOptions) -> None:
        """Write any task's score that is missing after the first `n_stages` stages."""
        with self._writing():
            self._record_scores(self._backend.stages()[:n_stages], options)

    def score_suites(self, suites: Sequence["Suite"], n_stages: int, cache: Path | None) -> dict[str, Any]:
        """Measure general ability after the first `n_stages` stages. Runs share the base model's results in `cache`."""
        return self._score_suites(suites, self._backend.stages()[:n_stages], cache)

    def score_before_learning(self, tasks: Sequence[Task], cache: Path | None) -> None:
        """For forward transfer, score each task on the base model and on the stage just before its own."""
        from everlearn.lm.unseen import score_unseen

        backend, folder = require_language_model(self._backend), self._folder
        load_base = functools.cache(backend.load_base_model)
        with self._writing():
            stages = backend.stages()
            for stage, task in zip(stages, tasks, strict=True):
                if task.name in folder.scores(0):
                    continue
                record = stage.tasks[0]
                key = [
                    backend.config.fingerprint,
                    asdict(record.spec),
                    record.test_sha256,
                    stage.settings["max_length"],
                ]
                cached = cache / f"{files.sha256_of_json(key)}.json" if cache else None
                if cached and cached.exists():
                    score = Score(**files.read_json(cached))
                else:
                    score = score_unseen(load_base(), stage, task)
                    if cached:
                        files.write_json(cached, asdict(score))
                self._write(folder.write_score, 0, score)
            load_base.cache_clear()  # two models may not fit in memory
            for index, task in enumerate(tasks[1:], 1):
                if task.name not in folder.scores(number := stages[index - 1].number):
                    score = score_unseen(backend.predictor(stages[:index]), stages[index], task)
                    self._write(folder.write_score, number, score)
