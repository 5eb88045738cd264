"""The forgetting gate: a stage that costs an old task too much is never written."""

import math
from collections.abc import Sequence

from everlearn import world
from everlearn.errors import ForgettingError, InputError
from everlearn.evaluation.predictor import Predictor
from everlearn.learner import kept
from everlearn.learner.lesson import Lesson
from everlearn.learner.scores import measure, write_score
from everlearn.learner.workbench import Workbench
from everlearn.store import files
from everlearn.store.records import Score, Stage, newest_records


class Gate:
    def __init__(self, bench: Workbench, stages: Sequence[Stage], lesson: Lesson) -> None:
        """Find each old task's score before the lesson. Where that cannot be had afterwards, refuse now."""
        self.bench, self.limit, self.lesson = bench, lesson.max_forget, lesson
        self.learning = [task.name for task in lesson.tasks]
        self.old = newest_records(stages) if self.limit is not None else {}
        self.before: dict[str, Score] = {}
        self.after: list[Score] = []
        if self.limit is not None and not (math.isfinite(self.limit) and self.limit >= 0):
            raise InputError(f"--max-forget takes points from 0 to 100, not {self.limit}.")
        recorded = bench.folder.scores(stages[-1].number) if self.old else {}
        for name, (stage, record) in self.old.items():
            gone = kept.find_test(bench, stage, record) is None
            if gone and (name in self.learning or kept.PROBES not in stage.files):
                put_back = record.test_source and f"Put back {record.test_source.path} (from the learner's folder). "
                raise ForgettingError(
                    f"The gate cannot tell what {name} would lose: its test rows are gone, and its weights would "
                    f"change. Nothing was learned. {put_back or ''}To learn unchecked, leave out --max-forget. "
                    "For later tasks, --keep-test stores their test rows."
                )
            # Like is compared with like: an estimate with an estimate, a measurement with a measurement.
            score = recorded.get(name)
            if score is None or score.estimated != gone:
                score = measure(bench, bench.predictor(stages), stage, record)
            assert score is not None
            self.before[name] = score

    def check(self, predictor: Predictor) -> None:
        """Score the old tasks on the newly trained model, and refuse it if any lost too much."""
        losses = []
        for name, before in self.before.items():
            after = measure(
                self.bench,
                predictor,
                *self.old[name],
                before=before,
                changed=self.learning,
                keep_predictions=self.lesson.save_predictions,
            )
            assert after is not None and self.limit is not None
            if before.score - after.score > self.limit + 1e-9:
                kind = ", estimated" if after.estimated else ""
                losses.append(
                    f"{name} {before.score - after.score:.1f} points ({before.score:.1f} to {after.score:.1f}{kind})"
                )
            self.after.append(after)
        if losses:
            world.once(lambda: files.remove(self.bench.folder.resume))
            raise ForgettingError(
                f"Learning {', '.join(self.learning)} would cost {' and '.join(losses)}, and --max-forget is "
                f"{self.limit:g}. The learner is as it was. Allow more, or try fewer --epochs or a lower --lr."
            )

    def record(self, number: int) -> None:
        """Keep the scores of a stage that passed, so that they are not measured twice."""
        for score in self.after:
            if score.task not in self.learning:
                write_score(self.bench, number, score)
