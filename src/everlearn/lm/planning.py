"""Planning a language model's stage: its settings, its checks and its router. No weight changes here."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from everlearn import methods
from everlearn.backend.values import StageOptions, StagePlan
from everlearn.components.routing import Router
from everlearn.config import RECIPES, Settings, build
from everlearn.data.task import Task, digest
from everlearn.errors import InputError
from everlearn.lm import checks
from everlearn.lm.adopt import PeftAdapter, read_peft
from everlearn.lm.encoding import BENCHMARK_ANSWER_TOKENS, EncodedAnswers, encode_answers
from everlearn.lm.history import TAUGHT_SAMPLE, LanguageModelTask
from everlearn.lm.loading import with_template
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.probes import Probes
from everlearn.lm.routing import fit_router
from everlearn.methods.base import Traits
from everlearn.models.tokens import Row
from everlearn.store.files import sha256_of_json
from everlearn.store.migrate.records import keeps_max_length
from everlearn.store.records import STATE_FILE, LearnerConfig, Stage


@dataclass(frozen=True, kw_only=True)
class TaskPlan:
    """One task of a stage. Only joint training has several."""

    data: Task
    """The task with the text of its training and test rows."""
    task: LanguageModelTask
    """What the stage will remember of those rows."""
    settings: Settings
    answers: EncodedAnswers


@dataclass(frozen=True, kw_only=True)
class LanguageModelPlan(StagePlan):
    parts: Sequence[TaskPlan]
    """One for each task of the stage."""
    adapter: PeftAdapter | None
    """The adapter to adopt in place of training."""
    router: Router | None
    """The router as it will be with this stage."""
    routing_ms: float
    """The time that the router took to read a row."""
    test_rows_learned_earlier: bool
    """Whether an earlier stage of the task has trained on some of this stage's test rows."""
    generated_rows: Mapping[int, Sequence[Row]] = field(default_factory=dict)
    """Generated examples of earlier tasks, by the index of the stage whose generator wrote them."""
    probes: Sequence[Probes] = ()
    """For each of the `estimated_tasks`."""


def plan_stage(
    tasks: Sequence[Task],
    options: StageOptions,
    config: LearnerConfig,
    stages: Sequence[Stage],
    history: Sequence[LanguageModelTask],
    predictor: Predictor,
) -> LanguageModelPlan:
    adapter = None
    if options.adopt:
        if history:
            raise InputError(
                "An adapter can be adopted only as a learner's first task. Use a new folder.", argument="adopt"
            )
        adapter = read_peft(options.adopt)
        adapter.check_base(config, predictor.backbone)
    parts = [_plan_task(task, options, config, history, predictor) for task in tasks]
    first, router, started = parts[0], None, time.perf_counter()
    if predictor.method.traits.routes:
        task, router = fit_router(
            first.data, first.task, history, predictor, first.settings.max_length, recall=options.learns_every_row
        )
        parts[0] = replace(first, task=task)
    routing_ms = 1000 * (time.perf_counter() - started) / (len(first.data.train) + len(first.data.test))
    settings = replace(
        first.settings,
        lr=(first.settings.lr or predictor.method.learning_rate()) * first.settings.lr_scale,
        lr_scale=1.0,
        max_length=max(part.settings.max_length for part in parts),
    )
    test_keys = {row.key for row in first.task.tested}
    earlier = [task for task in history if task.spec.name == first.data.name]
    return LanguageModelPlan(
        number=config.last + 1,
        config=with_template(config, predictor.backbone),
        options=options,
        settings=settings,
        tasks=[part.task for part in parts],
        checkpoint_key=None if options.own_trainer else _checkpoint_key(parts, options, stages),
        parts=parts,
        adapter=adapter,
        router=router,
        routing_ms=routing_ms,
        test_rows_learned_earlier=any(not test_keys.isdisjoint(task.all_learned) for task in earlier),
    )


def _checkpoint_key(parts: Sequence[TaskPlan], options: StageOptions, stages: Sequence[Stage]) -> str:
    """The key is the same for the same rows, settings and previous stage, so that a repeated call resumes."""
    inputs: list[Any] = [[asdict(part.task.spec), digest(part.data.train), asdict(part.settings)] for part in parts]
    inputs += [[part.task.record.test_sha256] for part in parts if part.task.record.test_learned]
    return f"{sha256_of_json([inputs, options.hashed_fields()])}/{stages[-1].files[STATE_FILE] if stages else ''}"


def task_settings(task: Task, config: LearnerConfig, overrides: Mapping[str, Any]) -> Settings:
    """Combine the settings of the recipe, the stream, the learner and this call. Later ones take precedence."""
    recipe = RECIPES[config.recipe].settings if config.recipe else {}
    method_class = methods.resolve(config.method, config.options)[0]
    if method_class.traits.trains != "adapters" or not method_class.takes_recipe_rate:
        recipe = recipe | {"lr": None}
    settings = build(Settings, {**recipe, **task.settings, **config.settings, **overrides})
    return replace(settings, epochs=settings.epochs or default_epochs(len(task.train)))


def trains_on_held_out(options: StageOptions, traits: Traits) -> bool:
    """A routed stage learns its held-out rows after it is scored on them, unless the caller does the training."""
    return traits.routes and options.learns_every_row and not options.own_trainer


def default_epochs(rows: int) -> int:
    """Return 10 up to 175 rows, 4 at 1,000, and 1 from about 7,000: steps grow with the square root of the rows."""
    return max(1, min(10, round(math.sqrt(16_000 / rows))))


def _plan_task(
    data: Task, options: StageOptions, config: LearnerConfig, history: Sequence[LanguageModelTask], predictor: Predictor
) -> TaskPlan:
    previous, routes = predictor.specs.get(data.name), predictor.method.traits.routes
    is_benchmark_or_recipe = bool(data.published or config.recipe)
    settings = task_settings(
        data, config, _default_length(data, config, predictor, is_benchmark_or_recipe) | dict(options.settings)
    )
    # Whether this stage also trains on its held-out rows, after it is scored on them.
    test_learned = trains_on_held_out(options, predictor.method.traits) and data.held_out and bool(data.test)
    test_learned = test_learned and not options.adopt
    spec = checks.without_unsupported_reasoning(data, predictor.tokens)
    if predictor.method.options.rehearses_generated:
        # An export reads every prompt as it is written, and so does a learner that also has free-text tasks.
        spec = replace(spec, history=True, capitals=True)
    answers = encode_answers(predictor.tokens, spec, [*data.train, *(data.test if test_learned else ())])
    if answers and spec.max_new_tokens is None:
        # A quarter more than the longest answer, and never less than the task had before.
        needed = max(max(map(len, answers.values())) * 5 // 4 + 8, (previous.max_new_tokens or 0) if previous else 0)
        allowed = (
            BENCHMARK_ANSWER_TOKENS if is_benchmark_or_recipe else max(predictor.default_length, settings.max_length)
        )
        spec = replace(spec, max_new_tokens=min(needed, allowed, predictor.answer_limit(prompt_tokens=0)))
    checked = replace(data, spec=spec)
    checks.check_inputs(checked, settings, predictor)
    checks.check_answers(checked, predictor.tokens)
    task = LanguageModelTask.for_new_stage(
        config.last + 1, checked, history, test_source=options.test_source, test_learned=test_learned
    )
    if previous and not routes:
        checks.warn_of_absent_labels(spec, previous)
    if data.teaches_facts:
        task = replace(task, taught=data.train)
    elif predictor.method.options.rehearses_generated and options.learns_every_row and not spec.labels:
        sample = random.Random(settings.seed).sample(data.train, min(len(data.train), TAUGHT_SAMPLE))
        task = replace(task, taught=sample)
    return TaskPlan(data=data, task=task, settings=settings, answers=answers)


def _default_length(
    data: Task, config: LearnerConfig, predictor: Predictor, is_benchmark_or_recipe: bool
) -> dict[str, Any]:
    """A task keeps the `max_length` that it had, since that also limits `predict`. A new one gets the model's default.

    A benchmark or a recipe has a length of its own, as has a learner that was created with one.
    """
    previous = predictor.specs.get(data.name)
    is_set_elsewhere = is_benchmark_or_recipe or "max_length" in data.settings | config.settings
    if previous and (is_set_elsewhere or keeps_max_length(previous, predictor.max_lengths[data.name])):
        return {"max_length": predictor.max_lengths[data.name]}
    return {} if is_set_elsewhere else {"max_length": predictor.default_length}
