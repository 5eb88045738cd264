"""The second step of a stage: the method trains."""

import logging
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from everlearn import distributed
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.data.copying import copied_words, vocabulary_words, with_random_values
from everlearn.data.message import model_input
from everlearn.data.task import Example, TaskSpec
from everlearn.errors import DivergedError, OutOfMemoryError
from everlearn.learner.history import LearnedTask
from everlearn.learner.loading import add_task
from everlearn.learner.plan import MOST_ANSWER_TOKENS, Plan, TaskPlan
from everlearn.learner.probing import score_test_rows, with_taught_scores
from everlearn.lm.predictor import Predictor, warn_of_shortened
from everlearn.methods.routed import Routed
from everlearn.models import Generator, Row
from everlearn.models.decoding import Decoding, generate
from everlearn.models.sentence import SentenceEncoder
from everlearn.models.tokens import Ids, merge_turns
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import STATE, Cost, Stage
from everlearn.store.unfinished import CHECKPOINT
from everlearn.training.checkpoint import Checkpoint, TrainingProgress
from everlearn.training.loop import downsample_log, plan_steps, train
from everlearn.training.seeds import seed_of, seeded
from everlearn.training.tracking import tracking

log = logging.getLogger(__name__)

_FEWEST_REHEARSED = 48  # rows in each epoch with the held-out ones
_UNCHANGED = 0.25  # share of the rows of a copying task that keep their values
_KEPT_ENDING = {"gsm8k": 32, "math": 64}  # tokens of a long solution, by metric: its result comes last


@dataclass(frozen=True)
class FitResult:
    taught: list[LearnedTask]
    cost: Cost
    losses: list[dict[str, float]]
    ms_per_row: float | None
    """What answering a routed task's test rows took, which scoring will not spend again."""
    state: Mapping[str, Tensor]
    sums: RidgeStatistics | None = None


def prepare(
    predictor: Predictor, plan: Plan, replayed: Sequence[tuple[Stage, Sequence[Example]]], rehearsed: Sequence[Row]
) -> tuple[list[Row], list[list[Row]]]:
    """Make room in the model for the stage. Gives its own rows, and those of each step. It writes nothing."""
    method, settings, name = predictor.method, plan.settings, plan.names[0]
    add_task(method, name, settings.seed)
    # An adapter that has learned this stage's test rows would flatter its score, so it is no place to start from.
    earlier = predictor.router.stages_of(name) if predictor.router and not plan.test_rows_known else []
    if isinstance(method, Routed) and earlier:
        # Of labels, the stage that knows the new rows' labels best: one that was taught a single label knows no other.
        wanted = set(plan.parts[0].task.spec.labels or ())
        best = max(
            earlier,
            key=lambda one: (len(wanted.intersection(one.spec.labels or ())), len(one.spec.labels or ()), one.number),
        )
        method.start_from(best.version)
    predictor.router = plan.router
    rows: list[Row] = []
    for part in plan.parts:
        predictor.know(part.taught.spec, part.settings.max_length)
        # Joint training is one pass, in which each task is repeated for its own number of epochs.
        rows += _rows(predictor, part, part.task.train) * (part.settings.epochs or 1 if len(plan.parts) > 1 else 1)
    old = [
        replace(row, task=name)
        for stage, examples in replayed
        for row in encode(predictor, stage.tasks[0].spec, examples, stage.settings["max_length"])
    ]
    with _hook(predictor, plan, "examples"):
        if plan.choices.adopt:
            method.adopt(plan.choices.adopt)
        if plan.choices.anchor:
            method.protect(_with_own_answers(predictor, plan.choices.anchor, settings.max_length))
        method.begin_task(rows)
        mixed = [] if plan.choices.adopt else [*method.examples(rows), *old, *rehearsed]
    epochs = 1 if len(plan.parts) > 1 else settings.epochs or 1
    steps = plan_steps(mixed, epochs, settings.batch_size, settings.seed, name)
    return rows, _with_other_values(predictor, plan, steps, rows, plan.parts[0].task.train)


def _with_other_values(
    predictor: Predictor, plan: Plan, steps: list[list[Row]], rows: Sequence[Row], examples: Sequence[Example]
) -> list[list[Row]]:
    """In a task that copies values from its input, most of each step's `rows` get other values."""
    spec = plan.parts[0].taught.spec
    if spec.labels or not plan.choices.learns_every_row or not (copied := copied_words(examples)):
        return steps
    vocabulary = vocabulary_words(predictor.tokens.tokenizer.get_vocab())
    rng = random.Random(seed_of(plan.settings.seed, spec.name, "values", len(rows)))
    sources = dict(zip(map(id, rows), examples, strict=True))

    def varied(row: Row) -> Row:
        if (example := sources.get(id(row))) is None or rng.random() < _UNCHANGED:
            return row
        other = with_random_values(example, copied[example], vocabulary, rng)
        # Made-up words take more tokens, and an answer that is cut short would teach the model not to stop.
        return encode(predictor, replace(spec, max_new_tokens=None), [other], plan.settings.max_length)[0]

    return [[varied(row) for row in step] for step in steps]


def fit(
    predictor: Predictor, plan: Plan, rows: list[Row], steps: list[list[Row]], checkpoint: Checkpoint, logs: Path
) -> FitResult:
    method, backbone = predictor.method, predictor.backbone
    part, started = plan.parts[0], time.perf_counter()
    progress, trained = TrainingProgress(), list[Row]()

    def run(steps: list[list[Row]], checkpoint: Checkpoint) -> None:
        with tracking(plan.choices.track, logs, f"{plan.number:03d}-{files.slug(plan.names[0])}") as track:
            continued = track and (lambda values, step: track(values, progress.step + step))
            done = train(method, steps, plan.settings, checkpoint, continued)
        if steps and (plan.router or plan.choices.max_forget is not None or plan.choices.max_drift is not None):
            # These score before the stage is written. Neither a crash there nor a refusal should cost the training.
            distributed.once(lambda: checkpoint.save(method, None, done))
        trained.extend(row for step in steps[: done.step] for row in step)
        progress.step, progress.seconds = progress.step + done.step, progress.seconds + done.seconds
        progress.log += done.log

    def descend() -> None:
        log.info("Learning %s: %d rows, %d steps.", ", ".join(plan.names), len(rows), len(steps))
        run(steps, checkpoint)

    with seeded(backbone.device, plan.settings.seed, plan.names[0], "fit"):
        method.fit(rows, descend)
    seconds = progress.seconds or time.perf_counter() - started
    probed = None
    if part.taught.record.test_learned:
        probed = score_test_rows(predictor, plan)
        final_steps = _steps_with_held_out_rows(predictor, plan, rows)
        log.info("Learning the %d held-out rows too: %d steps.", len(part.task.test), len(final_steps))
        run(final_steps, replace(checkpoint, path=checkpoint.path.with_stem("all-rows")))
        seconds = progress.seconds
    with _hook(predictor, plan, "end"):
        method.end_task(rows)
    cost = Cost(
        steps=progress.step,
        tokens=sum(len(row.prompt) + len(row.answer) for row in trained),
        flops=method.flops(trained) if trained else 0.0,
        seconds=round(seconds, 3),
        trainable_parameters=method.trainable_count(),
        model_parameters=backbone.parameter_count,
        device=device_name(backbone),
        precision=backbone.precision,
    )
    if plan.router is None:
        return FitResult([part.taught for part in plan.parts], cost, downsample_log(progress.log), None, method.state())
    taught, ms_per_row = probed or score_test_rows(predictor, plan)
    return FitResult(
        [with_taught_scores(predictor, plan, taught)], cost, downsample_log(progress.log), ms_per_row, method.state()
    )


def _steps_with_held_out_rows(predictor: Predictor, plan: Plan, rows: list[Row]) -> list[list[Row]]:
    """Each epoch has the held-out rows and a fresh sample of the others, which would otherwise be forgotten."""
    settings, part = plan.settings, plan.parts[0]
    held_out = _rows(predictor, part, part.task.test)
    count, steps = min(len(rows), max(len(held_out), _FEWEST_REHEARSED)), []
    for epoch in range(settings.epochs or 1):
        seed = settings.seed, plan.names[0], "held out", epoch
        steps += plan_steps(held_out + random.Random(seed_of(*seed)).sample(rows, count), 1, settings.batch_size, *seed)
    return _with_other_values(predictor, plan, steps, [*rows, *held_out], [*part.task.train, *part.task.test])


def checkpoint_of(folder: Folder, plan: Plan, stages: Sequence[Stage]) -> Checkpoint:
    """The same one for the same rows, settings and previous stage, whether it was interrupted or refused."""
    place = folder.unfinished.folder_of(
        checkpoint_key(f"{plan.fingerprint}/{stages[-1].files[STATE] if stages else ''}")
    )
    distributed.once(lambda: folder.unfinished.describe(place, plan.names))
    return Checkpoint(place / CHECKPOINT, folder.private)


def checkpoint_key(identity: str) -> str:
    return files.sha256_of_json(identity)[:16]


@contextmanager
def leaving_no_dead_end(folder: Folder) -> Iterator[None]:
    """These failures advise other flags, which a learner.json left by a failed first call would refuse."""
    new = not folder.exists()
    try:
        yield
    except (DivergedError, OutOfMemoryError) as error:
        if distributed.rank() == 0:  # not `once`: the other processes may not have failed
            folder.unfinished.discard_newest(with_checkpoint=isinstance(error, DivergedError))
            if new and not folder.unfinished.records():
                folder.unfinished.discard()
                for name in ("logs", "scores", "learner.json"):
                    files.remove(folder.path / name)
        raise


def device_name(backbone: Generator | SentenceEncoder) -> str:
    device = torch.cuda.get_device_name(backbone.device) if backbone.device.type == "cuda" else backbone.device.type
    return f"{distributed.size()} x {device}" if distributed.size() > 1 else device


@contextmanager
def _hook(predictor: Predictor, plan: Plan, purpose: str) -> Iterator[None]:
    with torch.no_grad(), seeded(predictor.backbone.device, plan.settings.seed, plan.names[0], purpose):
        yield


def _rows(predictor: Predictor, part: TaskPlan, examples: Sequence[Example]) -> list[Row]:
    spec = part.taught.spec
    replies = [spec.replies(example) for example in examples]
    each = [_encoded(predictor, spec, some, part.settings.max_length, part.answers) for some in replies]
    pairs = [pair for rows, some in zip(each, replies, strict=True) for pair in zip(rows, some, strict=True)]
    warn_of_shortened([row for row, _ in pairs], f"training rows of {spec.name}")
    if cut := sum(row.answer != part.answers[reply.answer, reply.thought] for row, reply in pairs):
        where = "middle" if spec.metric in _KEPT_ENDING else "end"
        log.warning(
            "%d of %d answers of %s were too long, and lost their %s: at most %d tokens of each are learned.",
            *(cut, len(pairs), spec.name, where, max(len(row.answer) for row, _ in pairs)),
        )
    classes = set(part.task.classes)
    return [
        replace(row, label=example.answer) if example.answer in classes else row
        for rows, example in zip(each, examples, strict=True)
        for row in _together(predictor, rows)
    ]


def encode(predictor: Predictor, spec: TaskSpec, examples: Sequence[Example], max_length: int) -> list[Row]:
    each = (_encoded(predictor, spec, spec.replies(example), max_length) for example in examples)
    return [row for rows in each for row in _together(predictor, rows)]


def _together(predictor: Predictor, replies: list[Row]) -> list[Row]:
    """A method that adapts the model to each prompt would show a chat's earlier replies its later turns."""
    method = predictor.method
    fixed = (method.mergeable or method.traits.isolated) and method.traits.trains != "prompts"
    return merge_turns(replies) if fixed and not predictor.backbone.encoder_decoder else replies


def _encoded(
    predictor: Predictor,
    spec: TaskSpec,
    replies: Sequence[Example],
    max_length: int,
    answers: Mapping[tuple[str, str], Ids] | None = None,
) -> list[Row]:
    tokens, longest = predictor.tokens, spec.max_new_tokens or MOST_ANSWER_TOKENS
    limit, rows = predictor.prompt_limit(max_length, longest), []
    for given in replies:
        reply = model_input(given, spec)
        answer = answers[given.answer, given.thought] if answers else tokens.encode_reply(reply)
        row = tokens.encode(reply, limit, spec.instruction)
        if len(answer) > (most := min(longest, predictor.answer_limit(len(row.prompt)))):
            ending = min(_KEPT_ENDING.get(spec.metric, 0), most // 2)
            answer = answer[: most - ending] + answer[len(answer) - ending :]
        rows.append(replace(row, answer=answer, task=spec.name))
    return rows


def _with_own_answers(predictor: Predictor, examples: Sequence[Example], max_length: int) -> list[Row]:
    """General text has no answers, so the model's own stand in: they are what should not change."""
    backbone, decoding = predictor.backbone, Decoding(max_new_tokens=16)
    rows = [predictor.tokens.encode(example, predictor.prompt_limit(max_length, 17)) for example in examples]
    answered = []
    for batch in ([rows[index] for index in batch] for batch in backbone.batches(rows)):
        for row, generated in zip(batch, generate(backbone, batch, [decoding] * len(batch)), strict=True):
            answered.append(replace(row, answer=(*generated.tokens, predictor.tokens.end_id)))
    return answered
