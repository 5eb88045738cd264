"""The first step of a stage: settings, checks and routes. It changes no weight and writes nothing."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from everlearn import methods
from everlearn.classifier.predictor import Classifier
from everlearn.components.routing import Router
from everlearn.config import RECIPES, Settings, build
from everlearn.data.keys import key_of
from everlearn.data.message import model_input
from everlearn.data.phrases import quoted
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, Task, TaskSpec, digest, sample
from everlearn.data.user_task import TaskRows
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner.adopt import PeftAdapter
from everlearn.learner.gate import Limit
from everlearn.learner.heads.checks import check_labelled, labelled
from everlearn.learner.history import LearnedTask, replaced_labels, taught_now
from everlearn.learner.routes import with_router
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Traits
from everlearn.models.decoding import LabelTree
from everlearn.models.tokens import ExampleTokenizer, Ids
from everlearn.store.files import sha256_of_json
from everlearn.store.migrate.text import text_rules
from everlearn.store.records import LearnerConfig, Stage, TaskRecord, TestSource

log = logging.getLogger(__name__)

MOST_ANSWER_TOKENS = 1024  # under a published recipe; a user's own rows have `Predictor.default_length`
_ANCHOR_ROWS = 512
_UNREADABLE = 0.1  # share of a task's rows past which it is refused


@dataclass(frozen=True, kw_only=True)
class StageOptions:
    """How the caller wants one stage learned."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    identity: str = ""
    test_source: TestSource | None = None
    max_forget: Limit | None = None
    max_drift: float | None = None
    learns_every_row: bool = False
    """Whether `routed` learns held-out rows after scoring them, and remembers which stage each row of free text is in.

    A benchmark run does neither, so that every method trains on the same rows."""
    keep_test: bool = False
    save_predictions: bool = False
    score_old: bool = True
    """Whether the earlier tasks are scored again after it."""
    adopt: PeftAdapter | None = None
    anchor: Sequence[Example] = ()
    track: str | None = None
    head: str | None = None
    """Under analytic, the task whose head is to learn it."""


@dataclass(frozen=True, kw_only=True)
class TaskPlan:
    """One task of a stage. Only joint training has several."""

    task: Task
    settings: Settings
    taught: LearnedTask
    answers: Mapping[tuple[str, str], Ids]
    """By a reply's text and its reasoning."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    number: int
    parts: Sequence[TaskPlan]
    settings: Settings
    choices: StageOptions
    test_rows_known: bool
    """Whether an earlier stage of the task has learned some of this stage's test rows."""
    router: Router | None
    """As it will be with this stage."""
    routing_ms: float
    """What reading a row took the router."""
    fingerprint: str
    """A hash of all that decides its training."""

    @property
    def names(self) -> list[str]:
        return [part.task.name for part in self.parts]


def plan_stage(
    tasks: Sequence[Task],
    choices: StageOptions,
    config: LearnerConfig,
    number: int,
    history: Sequence[LearnedTask],
    predictor: Predictor,
) -> Plan:
    if choices.adopt and history:
        raise InputError("An adapter can be adopted only as a learner's first task. Use a new folder.")
    if choices.adopt:
        choices.adopt.check_base(config, predictor.backbone)
    if predictor.method.traits.solves:
        tasks = [*map(labelled, tasks)]
    parts = [_part(task, choices, config, number, history, predictor) for task in tasks]
    first = parts[0].settings
    lr = (first.lr or predictor.method.learning_rate()) * first.lr_scale
    settings = replace(first, lr=lr, lr_scale=1.0, max_length=max(part.settings.max_length for part in parts))
    router, started = None, time.perf_counter()
    if predictor.method.traits.routes:
        recall = choices.learns_every_row
        taught, router = with_router(parts[0].task, parts[0].taught, first.max_length, history, predictor, recall)
        parts[0] = replace(parts[0], taught=taught)
    routing_ms = 1000 * (time.perf_counter() - started) / (len(tasks[0].train) + len(tasks[0].test))
    decisive = [[asdict(part.taught.record.spec), digest(part.task.train), asdict(part.settings)] for part in parts]
    decisive += [[part.taught.record.test_sha256] for part in parts if part.taught.record.test_learned]
    fingerprint = sha256_of_json([decisive, _extras(choices)])
    return Plan(
        number=number,
        parts=parts,
        settings=settings,
        choices=choices,
        test_rows_known=_test_rows_were_learned(parts[0].taught, history),
        router=router,
        routing_ms=routing_ms,
        fingerprint=fingerprint,
    )


def _test_rows_were_learned(new: LearnedTask, history: Sequence[LearnedTask]) -> bool:
    keys = {row.key for row in new.tested}
    return any(not keys.isdisjoint(old.all_learned) for old in history if old.spec.name == new.spec.name)


def settings_of(task: Task, config: LearnerConfig, given: Mapping[str, Any]) -> Settings:
    recipe = RECIPES[config.recipe].settings if config.recipe else {}
    kind = methods.resolve(config.method, config.options)[0]
    if kind.traits.trains != "adapters" or not kind.takes_recipe_rate:
        recipe = recipe | {"lr": None}
    settings = build(Settings, {**recipe, **task.settings, **config.settings, **given}, "setting")
    return replace(settings, epochs=settings.epochs or default_epochs(len(task.train)))


def default_epochs(rows: int) -> int:
    """10 up to 175 rows, 4 at 1,000, and 1 from about 7,000: steps grow with the square root of the rows."""
    return max(1, min(10, round(math.sqrt(16_000 / rows))))


def suited(choices: StageOptions, name: str, traits: Traits, history: Sequence[LearnedTask]) -> StageOptions:
    """The choices, less those that mean nothing to the method. One that it cannot honour is refused."""
    if not traits.solves:
        if choices.head:
            raise InputError("Only the method analytic has heads. Leave out --head.")
        return choices
    if choices.adopt or choices.anchor:
        raise InputError("analytic trains no adapter. Leave out --adopt and --anchor, or give --model and --method.")
    heads = {one.spec.name: one.rows.head for one in history}
    if choices.head not in (None, name, *heads):
        raise UnknownNameError("task for --head:", choices.head or "", [*heads, name])
    if name in heads and heads[name] != heads[choices.head or name]:
        raise InputError(f"{name} has its head already. To move it, forget it and learn its rows again.")
    settings = {key: value for key, value in choices.settings.items() if key in ("train_size", "test_size")}
    idle = [
        *(key for key in choices.settings if key not in settings),
        *(key for key in ("keep_test", "track") if getattr(choices, key)),
    ]
    if idle:
        log.warning("analytic has no use for %s.", ", ".join(f"--{key.replace('_', '-')}" for key in idle))
    return replace(choices, settings=settings, keep_test=False, track=None, test_source=None)


def read_anchor(source: Any) -> list[Example]:
    general = [] if source is None else read_examples(source, need_answers=False).examples
    return sample([example for example in general if example.prompt], _ANCHOR_ROWS)


def identity_of(rows: TaskRows, choices: StageOptions, asked: Any) -> str:
    """A hash of a `learn` call: its rows in any order, and what it `asked`, whatever the learner holds by then."""
    content = [sorted(digest([row]) for row in some) for some in (rows.examples, rows.test)]
    settings = asdict(build(Settings, choices.settings, "setting"))
    return sha256_of_json([rows.spec.name, bool(rows.spec.labels), content, asked, settings, _extras(choices)])


def _extras(choices: StageOptions) -> list[Any]:
    layers = sorted(choices.adopt.items()) if choices.adopt else []
    adopted = [[name, float(A.sum()), float(B.sum())] for name, (A, B) in layers]
    return [digest(choices.anchor), choices.keep_test, adopted, *filter(None, [choices.head])]


def already_learned(
    rows: TaskRows, choices: StageOptions, stages: Sequence[Stage], history: Sequence[LearnedTask]
) -> Stage | None:
    """The stage that this very call made. Format 1 hashed calls otherwise, so its stages are known by their rows."""
    given = build(Settings, choices.settings, "setting")
    for stage in stages:
        if stage.identity == choices.identity:
            return stage
        [taught, *_] = (one for one in history if one.stage == stage.number)
        asked = {name: getattr(given, name) for name in choices.settings}
        alike = all(getattr(rows.spec, key) == getattr(taught.spec, key) for key in ("name", "instruction", "metric"))
        if stage.format == 1 and alike and stage.settings | asked == stage.settings:
            examples, spec = (*rows.test, *rows.examples), taught.spec
            if taught.labels == {key_of(row, spec.numbers): spec.label_of(row) for row in examples}:
                return stage
    return None


def _part(
    task: Task,
    choices: StageOptions,
    config: LearnerConfig,
    number: int,
    history: Sequence[LearnedTask],
    predictor: Predictor,
) -> TaskPlan:
    """It refuses, or warns of, all that the model cannot read or write."""
    spec, before = task.spec, predictor.specs.get(task.name)
    inherited = {"max_length": predictor.max_lengths[task.name]} if before else {}  # it also limits `predict`
    standard_limits = task.published or config.recipe or predictor.method.traits.solves
    # Formats 1 and 2 recorded their default as if it had been chosen.
    chosen = before and not (text_rules(before).is_old and inherited["max_length"] == Settings.max_length)
    if not (chosen or standard_limits or "max_length" in task.settings | config.settings):
        inherited = {"max_length": predictor.default_length}
    settings = settings_of(task, config, inherited | dict(choices.settings))
    answers: dict[tuple[str, str], Ids] = {}
    routes = predictor.method.traits.routes
    test_learned = bool(choices.learns_every_row and routes and task.held_out and task.test and not choices.adopt)
    learned = [*task.train, *(task.test if test_learned else ())]
    if not predictor.method.traits.solves:
        spec = reasoning_if_able(task, predictor.tokens)
        replies = {(one.answer, one.thought): one for row in learned for one in spec.replies(row)}
        answers = {key: predictor.tokens.encode_reply(model_input(reply, spec)) for key, reply in replies.items()}
    if answers and spec.max_new_tokens is None:
        longest = max(max(map(len, answers.values())) * 5 // 4 + 8, before and before.max_new_tokens or 0)
        most = MOST_ANSWER_TOKENS if standard_limits else max(predictor.default_length, settings.max_length)
        spec = replace(spec, max_new_tokens=min(longest, most, predictor.answer_limit(0)))
    check_task(replace(task, spec=spec), settings, predictor)
    _check_answers(task, predictor)
    record = TaskRecord(
        spec=spec,
        train_rows=len(task.train),
        train_sha256=digest(task.train),
        test_rows=len(task.test),
        test_sha256=digest(task.test),
        test_source=choices.test_source,
        test_learned=test_learned,
    )
    taught = taught_now(number, record, task)
    taught = replace(taught, replaces=replaced_labels(history, taught))
    if before:
        _tell_of_relearning(taught, before, history, predictor.method.traits.gated)
    return TaskPlan(task=task, settings=settings, taught=taught, answers=answers)


def reasoning_if_able(task: Task, tokens: ExampleTokenizer) -> TaskSpec:
    if not task.spec.thinks or tokens.can_reason and not task.spec.labels:
        return task.spec
    count = sum(len(row.chat.reasoning) for row in task.train)
    log.warning(
        "%d replies of %s have reasoning that is not trained: this model's chat template has no place for it.",
        count,
        task.name,
    )
    return replace(task.spec, thinks=False)


def check_task(task: Task, settings: Settings, predictor: Predictor) -> None:
    """An input, instruction or label that the model cannot take should cost no training."""
    if isinstance(predictor, Classifier):
        check_labelled(labelled(task), predictor)
        return
    tokens, spec = predictor.tokens, task.spec
    if unreadable := sum(tokens.cannot_read(row.text) for row in task.train):
        problem = f"This model's tokenizer cannot read {unreadable} of the {len(task.train)} inputs of {spec.name}."
        if unreadable > _UNREADABLE * len(task.train) and not task.published:
            raise InputError(f"{problem} Use a model that has their characters, such as Qwen/Qwen2.5-0.5B-Instruct.")
        log.warning("%s", problem)
    limit = predictor.prompt_limit(settings.max_length, spec.max_new_tokens or MOST_ANSWER_TOKENS)
    for frame in {replace(row, text="?", answer="") for row in (*task.train[:1], *task.test)}:
        tokens.encode(frame, limit, spec.instruction)
    if spec.labels:
        others = [] if predictor.method.traits.isolated else [other.labels or () for other in predictor.specs.values()]
        LabelTree.build(sorted({*spec.labels}.union(*others)), tokens)


def _check_answers(task: Task, predictor: Predictor) -> None:
    if task.spec.labels is not None:  # a label is given as it was written, whatever its tokens
        return
    tokens = predictor.tokens
    pairs = [(row.answer.strip(), tokens.decode(tokens.encode_text(row.answer)).strip()) for row in task.train]
    if changed := [(answer, written) for answer, written in pairs if answer != written]:
        problem = (
            f"This model cannot write {len(changed)} of the {len(pairs)} answers of {task.name} exactly. T5 has no "
            "newline, brace, backslash, '<' or Chinese; a decoder such as HuggingFaceTB/SmolLM2-135M-Instruct has."
        )
        lost = sum(len("".join(written.split())) < len("".join(answer.split())) - 1 for answer, written in changed)
        if lost > len(pairs) / 2 and not task.published:
            raise InputError(problem)
        log.warning("%s", problem)


def _tell_of_relearning(new: LearnedTask, before: TaskSpec, history: Sequence[LearnedTask], keeps_labels: bool) -> None:
    earlier = [one for one in history if one.spec.name == before.name]
    if not all(one.all_learned for one in earlier):
        log.warning("%s has a stage that did not record its rows, so any that come again may be held out.", before.name)
    if not keeps_labels and (absent := sorted(set(before.labels or ()) - set(new.spec.labels or ()))):
        log.warning(
            "This method trains the same weights again, and no row has these labels of %s, so they may be lost: %s. "
            "Add rows of them, or use the method routed.",
            *(before.name, quoted(absent, 5)),
        )
