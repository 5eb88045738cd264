"""Training a planned stage: building its batches, running the loop between the method's hooks, and scoring it."""

import functools
import logging
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError

from everlearn import distributed
from everlearn.backend.values import NO_LIMIT, FittedStage
from everlearn.data.copying import copied_words, vocabulary_words, with_random_values
from everlearn.data.phrases import counted
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.lm import drift
from everlearn.lm.encoding import encode, encode_task
from everlearn.lm.history import LanguageModelTask, read_examples_file
from everlearn.lm.loading import add_task
from everlearn.lm.own_scores import score_taught_rows, score_test_rows
from everlearn.lm.planning import LanguageModelPlan, TaskPlan
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.generator import InputGenerator
from everlearn.lm.replay.mixing import mixed_steps, weigh_rows
from everlearn.lm.scoring import LanguageModelScorer
from everlearn.lm.stage_files import stage_files
from everlearn.methods.routed import Routed
from everlearn.models.decoding import Decoding, generate
from everlearn.models.devices import device_name
from everlearn.models.tokens import Row
from everlearn.store.folder import Folder, stage_name
from everlearn.store.records import REPLAY_FILE, Cost, Stage
from everlearn.store.unfinished import Workspace
from everlearn.training.checkpoint import Checkpoint, TrainingProgress
from everlearn.training.loop import downsample_log, plan_steps, train
from everlearn.training.seeds import seed_of, seeded
from everlearn.training.tracking import tracking

log = logging.getLogger(__name__)

_MIN_REHEARSED = 48  # training rows in each epoch of the held-out rows
_UNCHANGED_SHARE = 0.25  # of the rows of a copying task, which keep their original values
_ANCHOR_TOKENS = 16  # of the model's answer to each anchor text

Steps = list[list[Row]]
"""The rows of each optimizer step."""


@dataclass(frozen=True, kw_only=True)
class OpenStage:
    """A stage whose parameters are allocated, and whose method is ready to be trained."""

    predictor: Predictor
    """It already knows the new stage."""
    rows: list[Row]
    """The stage's own rows, as the method's hooks get them."""
    examples: list[Row]
    """What the method trains on in their place."""
    mixed_in: list[Row]
    """Stored rows of earlier tasks and replies of the base model, which every epoch rehearses."""
    generated: list[Row]
    base_replies: Mapping[str, drift.Replies]


def fit_stage(
    predictor: Predictor,
    plan: LanguageModelPlan,
    folder: Folder,
    stages: Sequence[Stage],
    history: Sequence[LanguageModelTask],
    workspace: Workspace,
) -> tuple[Predictor, FittedStage]:
    """Train the predictor's method in place. Returns a predictor that knows the new stage, and the stage."""
    stage = open_stage(predictor, plan, folder, stages)
    predictor, steps, tested = stage.predictor, _plan_steps(stage, plan), None
    trainer = _Trainer(predictor, plan, folder.path)
    log.info(
        "Learning %s: %s, %s.", ", ".join(plan.names), counted(len(stage.rows), "row"), counted(len(steps), "step")
    )
    with seeded(predictor.backbone.device, plan.settings.seed, plan.names[0], "fit"):
        trainer.run(steps, Checkpoint(workspace.checkpoint, workspace.private))
    if plan.tasks[0].record.test_learned:
        tested = score_test_rows(predictor, plan)
        steps = _steps_with_held_out_rows(predictor, plan, stage.rows)
        log.info(
            "Learning %s too: %s.", counted(len(plan.parts[0].data.test), "held-out row"), counted(len(steps), "step")
        )
        trainer.run(steps, Checkpoint(workspace.checkpoint.with_stem("all-rows"), workspace.private))
    return predictor, close_stage(stage, plan, history, trainer.progress, trainer.trained_rows, workspace, tested)


def open_stage(predictor: Predictor, plan: LanguageModelPlan, folder: Folder, stages: Sequence[Stage]) -> OpenStage:
    """Encode the stage's rows, and run the method's hooks that come before training."""
    method = predictor.method
    base_replies = drift.base_replies(predictor, folder, is_first=not stages)
    _add_task(predictor, plan)
    predictor = predictor.with_tasks([(part.task.spec, part.settings.max_length) for part in plan.parts], plan.router)
    rows = _task_rows(predictor, plan)
    mixed_in = [
        *_replay_rows(predictor, folder, stages, plan.names[0]),
        *drift.rehearsal_rows(predictor, base_replies, plan),
    ]
    with _hook(predictor, plan, "examples"):
        if plan.adapter:
            method.adopt(plan.adapter)
        if plan.options.anchor:
            method.protect(_with_model_answers(predictor, plan.options.anchor, plan.settings.max_length))
        method.begin_task(rows)
        examples, generated = method.examples(rows), method.rehearse(plan.generated_rows)
    return OpenStage(
        predictor=predictor,
        rows=rows,
        examples=examples,
        mixed_in=mixed_in,
        generated=generated,
        base_replies=base_replies,
    )


def close_stage(
    opened: OpenStage,
    plan: LanguageModelPlan,
    history: Sequence[LanguageModelTask],
    progress: TrainingProgress,
    trained_rows: Sequence[Row] = (),
    workspace: Workspace | None = None,
    tested: tuple[LanguageModelTask, float | None] | None = None,
) -> FittedStage:
    """Run the hooks that come after training, and describe the stage. `tested` is from `score_test_rows`, if it ran."""
    predictor, method, started = opened.predictor, opened.predictor.method, time.perf_counter()
    tasks, generator, ms_per_row = [part.task for part in plan.parts], None, None
    with _hook(predictor, plan, "end"):
        method.end_task(opened.rows)
    if method.options.rehearses_generated or method.inputs_to_generate():
        generator = _fit_generator(predictor, plan, workspace)
    cost = Cost(
        steps=progress.step,
        tokens=sum(len(row.prompt) + len(row.answer) for row in trained_rows),
        flops=method.flops(trained_rows) if trained_rows else 0.0,
        seconds=round(progress.seconds + time.perf_counter() - started, 3),
        trainable_parameters=method.trainable_count(),
        model_parameters=method.backbone.parameter_count,
        device=device_name(method.backbone.device),
        precision=method.backbone.precision,
    )
    if plan.router:
        task, ms_per_row = tested or score_test_rows(predictor, plan)
        tasks[0] = score_taught_rows(predictor, plan, task)
    stage, contents = stage_files(predictor, plan, tasks, cost, downsample_log(progress.log), generator)
    return FittedStage(
        stage=stage,
        contents=contents,
        scorer=LanguageModelScorer.of(predictor, [*history, *tasks]),
        advice_if_rejected="That needs no more training.",
        estimates={task.name: task.estimates(predictor) for task in plan.probes},
        drift=drift.measure(predictor, opened.base_replies),
        base_replies=opened.base_replies,
        ms_per_row=ms_per_row,
    )


def _fit_generator(predictor: Predictor, plan: LanguageModelPlan, workspace: Workspace | None) -> InputGenerator:
    """Train the task's input generator, unless an earlier attempt at this stage has left it in the workspace."""
    method = predictor.method
    # The rates of prompts and of full weights say nothing about a LoRA's.
    min_rate = (plan.settings.lr or 0.0) if method.traits.trains == "adapters" else 0.0
    arguments = method.backbone, plan.parts[0].data, plan.settings.seed, method.options.sample_tokens, min_rate
    if workspace is None:
        return InputGenerator.fit(*arguments)
    if (path := workspace.checkpoint.with_stem("generator")).exists():
        with suppress(InputError, SafetensorError):  # a damaged one is trained again
            return InputGenerator.from_bytes(workspace.private.read(path))
    generator = InputGenerator.fit(*arguments)
    distributed.on_rank_zero(lambda: workspace.private.write(path, generator.to_bytes()))
    return generator


class _Trainer:
    """Runs the training loop once or twice for a stage, and adds up what that cost."""

    def __init__(self, predictor: Predictor, plan: LanguageModelPlan, learner_path: Path) -> None:
        self.method, self.plan, self.learner_path = predictor.method, plan, learner_path
        self.progress, self.trained_rows = TrainingProgress(), list[Row]()

    def run(self, steps: Steps, checkpoint: Checkpoint) -> None:
        plan, total, options = self.plan, self.progress, self.plan.options
        with tracking(options.track, self.learner_path, stage_name(plan.number, plan.names)) as track:
            continued = (lambda values, step: track(values, total.step + step)) if track else None
            progress = train(self.method, steps, plan.settings, checkpoint, continued)
        has_limit = options.max_drift is not None or (options.max_forget is not None and options.max_forget < NO_LIMIT)
        if steps and (plan.router or has_limit or self.method.options.rehearses_generated):
            # Scoring comes before the commit here. Neither a crash there nor a rejection should cost the training.
            distributed.on_rank_zero(lambda: checkpoint.save(self.method, None, progress))
        self.trained_rows += [row for step in steps[: progress.step] for row in step]
        self.progress = TrainingProgress(
            total.step + progress.step, total.seconds + progress.seconds, total.log + progress.log
        )


@contextmanager
def _hook(predictor: Predictor, plan: LanguageModelPlan, purpose: str) -> Iterator[None]:
    """Run a method's hook without gradients, and with a seed of its own."""
    with torch.no_grad(), seeded(predictor.backbone.device, plan.settings.seed, plan.names[0], purpose):
        yield


def _add_task(predictor: Predictor, plan: LanguageModelPlan) -> None:
    """Allocate the stage's parameters. A routed task that is learned again starts from one of its earlier adapters."""
    method, name = predictor.method, plan.names[0]
    add_task(method, name, plan.settings.seed)
    # An adapter that has learned this stage's test rows would inflate its score.
    earlier = predictor.router.stages_of(name) if predictor.router and not plan.test_rows_learned_earlier else []
    if isinstance(method, Routed) and earlier:
        # Prefer the adapter that knows most of the new labels, then the one with the most labels, then the newest.
        labels = set(plan.tasks[0].spec.labels or ())
        best = max(
            earlier,
            key=lambda stage: (len(labels & set(stage.spec.labels or ())), len(stage.spec.labels or ()), stage.number),
        )
        method.start_from(best.version)


def _encode_part(predictor: Predictor, part: TaskPlan, examples: Sequence[Example]) -> list[Row]:
    return encode_task(predictor, part.task.spec, examples, part.settings.max_length, part.answers, part.data.classes)


def _task_rows(predictor: Predictor, plan: LanguageModelPlan) -> list[Row]:
    """Encode the stage's own rows. Joint training is one pass, in which each task is repeated for its own epochs."""
    rows: list[Row] = []
    for part in plan.parts:
        repeats = (part.settings.epochs or 1) if len(plan.parts) > 1 else 1
        rows += _encode_part(predictor, part, part.data.train) * repeats
    return rows


def _replay_rows(predictor: Predictor, folder: Folder, stages: Sequence[Stage], name: str) -> list[Row]:
    """Encode the rows that earlier stages stored for experience replay, as rows of the task `name`."""
    return [
        replace(row, task=name)
        for stage in stages
        for examples in read_examples_file(folder, stage, REPLAY_FILE).values()
        for row in encode(predictor, stage.tasks[0].spec, examples, stage.settings["max_length"])
    ]


def _plan_steps(stage: OpenStage, plan: LanguageModelPlan) -> Steps:
    """Return the rows of each step. An adopted adapter has no steps."""
    if plan.adapter:
        return []
    predictor, method, settings, rows = stage.predictor, stage.predictor.method, plan.settings, stage.rows
    each_epoch, generated = [*stage.examples, *stage.mixed_in], stage.generated
    epochs = 1 if len(plan.parts) > 1 else settings.epochs or 1
    augment = functools.partial(_augment_copied_values, predictor, plan, rows=rows, examples=plan.parts[0].data.train)
    if method.options.rehearses_generated:
        steps = mixed_steps(each_epoch, generated, epochs, settings.batch_size, settings.seed, plan.names[0])
        return list(map(weigh_rows, augment(steps)))
    return augment(plan_steps([*each_epoch, *generated], epochs, settings.batch_size, settings.seed, plan.names[0]))


def _steps_with_held_out_rows(predictor: Predictor, plan: LanguageModelPlan, rows: list[Row]) -> Steps:
    """Give each epoch the held-out rows and a fresh sample of the others, which would otherwise be forgotten."""
    settings, part = plan.settings, plan.parts[0]
    held_out = _encode_part(predictor, part, part.data.test)
    n_rehearsed, steps = min(len(rows), max(len(held_out), _MIN_REHEARSED)), []
    for epoch in range(settings.epochs or 1):
        seed = settings.seed, plan.names[0], "held out", epoch
        rehearsed = random.Random(seed_of(*seed)).sample(rows, n_rehearsed)
        steps += plan_steps(held_out + rehearsed, 1, settings.batch_size, *seed)
    return _augment_copied_values(predictor, plan, steps, [*rows, *held_out], [*part.data.train, *part.data.test])


def _augment_copied_values(
    predictor: Predictor, plan: LanguageModelPlan, steps: Steps, rows: Sequence[Row], examples: Sequence[Example]
) -> Steps:
    """If answers copy values from their inputs, put random values in most rows, so that the model learns to copy.

    `rows` are the encoded `examples`. Any other row in the steps is left as it is.
    """
    spec = plan.tasks[0].spec
    if spec.labels or not plan.options.learns_every_row or not (copied := copied_words(examples)):
        return steps
    vocabulary = vocabulary_words(predictor.tokens.tokenizer.get_vocab())
    rng = random.Random(seed_of(plan.settings.seed, spec.name, "values", len(rows)))
    example_of = dict(zip(map(id, rows), examples, strict=True))

    def augment(row: Row) -> Row:
        if (example := example_of.get(id(row))) is None or rng.random() < _UNCHANGED_SHARE:
            return row
        varied = with_random_values(example, copied[example], vocabulary, rng)
        # Made-up words take more tokens, and an answer that is cut short would teach the model not to stop.
        return encode(predictor, replace(spec, max_new_tokens=None), [varied], plan.settings.max_length)[0]

    return [[augment(row) for row in step] for step in steps]


def _with_model_answers(predictor: Predictor, examples: Sequence[Example], max_length: int) -> list[Row]:
    """Answer anchor texts with the current model. Those answers are the behaviour that is to be preserved."""
    backbone, decoding = predictor.backbone, Decoding(max_new_tokens=_ANCHOR_TOKENS)
    limit = predictor.prompt_limit(max_length, _ANCHOR_TOKENS + 1)
    rows, answered = [predictor.tokens.encode(example, limit) for example in examples], []
    for indices in backbone.batches(rows):
        batch = [rows[index] for index in indices]
        for row, generated in zip(batch, generate(backbone, batch, [decoding] * len(batch)), strict=True):
            answered.append(replace(row, answer=(*generated.tokens, predictor.tokens.end_id)))
    return answered
