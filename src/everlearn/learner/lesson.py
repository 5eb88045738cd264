"""All that one stage is given, and turning it into rows and settings before any training starts."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from everlearn import methods
from everlearn.adapters import Factors
from everlearn.backbone import Row
from everlearn.backbone.generation import LabelTree
from everlearn.config import RECIPES, Settings, build
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, Task, TaskSpec, digest, sample
from everlearn.errors import InputError
from everlearn.evaluation.predictor import Predictor, warn_of_shortened
from everlearn.store.files import sha256_of_json
from everlearn.store.records import Header, TaskRecord, TestSource

log = logging.getLogger(__name__)

MOST_ANSWER_TOKENS = 1024
_ANCHOR_ROWS = 512
_KEPT_ENDING = {"gsm8k": 32, "math": 64}  # tokens of a long solution, by metric: its result comes last


@dataclass(frozen=True, kw_only=True)
class Lesson:
    tasks: Sequence[Task]
    """One, except under joint training."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    test_source: TestSource | None = None
    max_forget: float | None = None
    keep_test: bool = False
    save_predictions: bool = False
    score_old: bool = True
    """Whether the earlier tasks are scored again after it."""
    adopt: Mapping[str, Factors] | None = None
    anchor: Sequence[Example] = ()
    track: str | None = None

    def settings_of(self, task: Task, header: Header) -> Settings:
        recipe = RECIPES[header.recipe].settings if header.recipe else {}
        kind, options = methods.resolve(header.method, header.options)
        if kind.trains_prompts or kind.trains_weights(options):  # the published rates are those of adapters
            recipe = recipe | {"lr": None}
        settings = build(Settings, {**recipe, **task.settings, **header.settings, **self.settings}, "setting")
        return replace(settings, epochs=settings.epochs or default_epochs(len(task.train)))

    def identity(self, header: Header) -> str:
        parts: list[Any] = [digest(self.anchor), self.keep_test]
        for task in self.tasks:
            parts += [asdict(task.spec), digest(task.train), digest(task.test), asdict(self.settings_of(task, header))]
        parts += [[name, float(A.sum()), float(B.sum())] for name, (A, B) in sorted((self.adopt or {}).items())]
        return sha256_of_json(parts)


def read_anchor(source: Any) -> list[Example]:
    general = [] if source is None else read_examples(source, need_answers=False).examples
    return sample([example for example in general if example.prompt], _ANCHOR_ROWS)


def default_epochs(rows: int) -> int:
    """10 up to 175 rows, 4 at 1,000, and 1 from about 7,000: steps grow with the square root of the rows."""
    return max(1, min(10, round(math.sqrt(16_000 / rows))))


def prepare(
    predictor: Predictor, task: Task, settings: Settings, source: TestSource | None
) -> tuple[TaskRecord, list[Row]]:
    """The task's record and training rows. It warns of all that the model will not see or cannot write."""
    tokens, spec = predictor.tokens, task.spec
    answers = {example.answer: tokens.answer(example.answer) for example in task.train}
    before = predictor.specs.get(spec.name)
    if before:
        spec = _again(before, spec, set(answers))
    if spec.max_new_tokens is None:
        longest = max(max(map(len, answers.values())) * 5 // 4 + 8, before and before.max_new_tokens or 0)
        spec = replace(
            spec, max_new_tokens=min(longest, MOST_ANSWER_TOKENS, (predictor.backbone.positions or 10**9) // 2)
        )
    if spec.labels:
        others = [] if predictor.method.isolated else [other.labels or () for other in predictor.specs.values()]
        LabelTree.of(sorted({*spec.labels}.union(*others)), tokens)
    elif lost := sum(tokens.decode(answers[row.answer]).strip() != row.answer.strip() for row in task.train):
        log.warning(
            "This model cannot write %d of the %d answers of %s exactly. T5 has no newline, brace, backslash, "
            "'<' or Chinese; a decoder such as SmolLM2 has.",
            *(lost, len(task.train), spec.name),
        )
    rows = encode(predictor, spec, task.train, settings.max_length)
    warn_of_shortened(rows, f"training rows of {spec.name}")
    if cut := sum(row.answer != answers[example.answer] for row, example in zip(rows, task.train, strict=True)):
        part = "middle" if spec.metric in _KEPT_ENDING else "end"
        log.warning("%d of %d answers of %s were too long, and lost their %s.", cut, len(rows), spec.name, part)
    predictor.know(spec, settings.max_length)
    predictor.requests(task.test, spec.name)  # a test row that cannot be encoded should cost no training
    record = TaskRecord(
        spec=spec,
        train_rows=len(task.train),
        train_sha256=digest(task.train),
        test_rows=len(task.test),
        test_sha256=digest(task.test),
        test_source=source,
    )
    return record, rows


def _again(before: TaskSpec, spec: TaskSpec, answers: set[str]) -> TaskSpec:
    """A task learned again keeps its kind of answer, its earlier labels and its instruction."""
    if before.labels and not spec.labels and not answers <= set(before.labels):
        raise InputError(
            f"{spec.name} is a task of labels, and the new answers were read as free text. "
            "If they are labels, give --answers labels; if not, use another --name."
        )
    return replace(
        spec,
        labels=before.labels and tuple(sorted({*before.labels, *(spec.labels or ())})),
        instruction=spec.instruction or before.instruction,
    )


def encode(predictor: Predictor, spec: TaskSpec, examples: Sequence[Example], max_length: int) -> list[Row]:
    tokens, positions = predictor.tokens, predictor.backbone.positions
    most = min(spec.max_new_tokens or MOST_ANSWER_TOKENS, (positions or 10**9) // 2)
    limit = predictor.prompt_limit(max_length, most)
    ending, rows = min(_KEPT_ENDING.get(spec.metric, 0), most // 2), []
    for example in examples:
        answer = tokens.answer(example.answer)
        if len(answer) > most:
            answer = answer[: most - ending] + answer[len(answer) - ending :]
        rows.append(replace(tokens.encode(example, limit, spec.instruction), answer=answer, task=spec.name))
    return rows
