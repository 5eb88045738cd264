"""One stage, from its lesson to its folder."""

import logging
import random
from collections.abc import Sequence
from dataclasses import asdict, replace

import torch

from everlearn import world
from everlearn.backbone import Row
from everlearn.backbone.generation import Decoding, generate
from everlearn.config import Settings
from everlearn.data.task import Example, digest
from everlearn.errors import ForgettingError, InputError
from everlearn.evaluation.predictor import Predictor
from everlearn.evaluation.scoring import probe
from everlearn.learner import kept
from everlearn.learner.gate import Gate
from everlearn.learner.lesson import Lesson, encode, prepare
from everlearn.learner.scores import fill_scores
from everlearn.learner.workbench import STATE, Workbench, add_task
from everlearn.store import files
from everlearn.store.records import Cost, Stage
from everlearn.training.checkpoint import Checkpoint, Progress, save_tensors
from everlearn.training.loop import plan_steps, thin, train
from everlearn.training.seeds import seed_of, seeded
from everlearn.training.tracking import check_tracker, tracking

log = logging.getLogger(__name__)


def teach(bench: Workbench, lesson: Lesson) -> None:
    """Add a stage and score it. Given the lesson of the newest stage again, only finish what is left."""
    check_tracker(lesson.track)
    with bench.writing():
        stages = bench.stages()
        bench.tests |= {digest(task.test): task.test for task in lesson.tasks}
        timing = None
        if stages and stages[-1].identity == lesson.identity(bench.header):
            log.info("%s is already learned from these rows.", ", ".join(stages[-1].names))
        else:
            if lesson.adopt and stages:
                raise InputError(
                    "An adapter can be adopted only as a learner's first task. Use a new folder."
                )
            gate = Gate(bench, stages, lesson)
            bench.predictor(stages)
            with bench.changing() as predictor:
                timing = _add_stage(bench, predictor, stages, lesson, gate)
        world.once(lambda: files.remove(bench.folder.resume))
        fill_scores(bench, bench.stages(), keep_predictions=lesson.save_predictions, ms_per_row=timing)


def _add_stage(
    bench: Workbench, predictor: Predictor, stages: list[Stage], lesson: Lesson, gate: Gate
) -> float | None:
    """Gives the milliseconds a row that a routed task's test took, which scoring it will not spend again."""
    method, folder, name = predictor.method, bench.folder, lesson.tasks[0].name
    each = [lesson.settings_of(task, bench.header) for task in lesson.tasks]
    lr = (each[0].lr or method.learning_rate()) * each[0].lr_scale
    settings = replace(each[0], lr=lr, lr_scale=1.0, max_length=max(one.max_length for one in each))
    add_task(method, name, settings.seed)
    prepared = [
        prepare(predictor, task, one, lesson.test_source)
        for task, one in zip(lesson.tasks, each, strict=True)
    ]
    rows = [row for _, task_rows in prepared for row in task_rows]
    with torch.no_grad(), seeded(method.backbone.device, settings.seed, name, "examples"):
        if lesson.adopt:
            method.adopt(lesson.adopt)
        if lesson.anchor:
            method.protect(_with_own_answers(predictor, lesson.anchor, settings))
        if lesson.adopt:
            steps = []
        elif len(prepared) > 1:  # joint training: each task is repeated for its own number of epochs
            union = [
                row for (_, own), one in zip(prepared, each, strict=True) for row in own * (one.epochs or 1)
            ]
            steps = plan_steps(method.examples(union), 1, settings.batch_size, settings.seed)
        else:
            mixed = method.examples(rows) + _replayed(bench, predictor, stages)
            steps = plan_steps(mixed, settings.epochs or 1, settings.batch_size, settings.seed, name)
    bench.establish()

    number, identity = folder.next_number(), lesson.identity(bench.header)
    after = stages[-1].files[STATE] if stages else ""
    checkpoint = Checkpoint(folder.resume / "checkpoint.safetensors", f"{identity}/{after}")
    log.info(
        "Learning %s: %d rows, %d steps.",
        ", ".join(task.name for task in lesson.tasks),
        len(rows),
        len(steps),
    )
    with tracking(lesson.track, folder.path, f"{number:03d}-{files.slug(name)}") as track:
        progress = train(method, steps, settings, checkpoint, track)
    if steps and (
        method.router or lesson.max_forget is not None
    ):  # scoring comes before the stage is written
        world.once(lambda: checkpoint.save(method, None, progress))
    with torch.no_grad(), seeded(method.backbone.device, settings.seed, name, "end"):
        method.end_task(rows)

    try:
        gate.check(predictor)
    except ForgettingError:
        world.once(lambda: files.remove(folder.resume))
        raise
    writers: dict[str, kept.Writer] = {STATE: lambda path: save_tensors(method.state(), path)}
    timing = None
    if method.router:
        probes, timing = probe(predictor, method.router, name, lesson.tasks[0].test)
        writers[kept.PROBES] = kept.probes_writer(probes)
    if lesson.keep_test:
        writers[kept.TESTS] = kept.examples_writer({task.name: task.test for task in lesson.tasks})
    if method.options.replay:
        buffer = _buffer(lesson.tasks[0].train, method.options.replay, seed_of(settings.seed, name, "replay"))
        writers[kept.REPLAY] = kept.examples_writer({name: buffer})
    records = [record for record, _ in prepared]
    keeps = ["trained weights", *method.keeps(), "a score for each test row, and a hash of the rows"]
    keeps += ["the labels"] * any(record.spec.labels for record in records)
    keeps += ["the instruction"] * any(record.spec.instruction or record.spec.prefix for record in records)
    keeps += ["the test file's relative path"] * bool(lesson.test_source)
    stage = Stage(
        number=number,
        tasks=records,
        settings=asdict(settings),
        identity=identity,
        cost=_cost(predictor, steps, progress),
        losses=thin(progress.log),
        details=method.details(),
        keeps=keeps + [kept.DESCRIPTIONS[file] for file in writers if file != STATE],
    )
    world.once(lambda: folder.add_stage(stage, writers))
    bench.now_holds(folder.stages()[-1])
    gate.record(number)
    return timing


def _buffer(examples: Sequence[Example], share: float, seed: int) -> list[Example]:
    return random.Random(seed).sample(examples, max(1, int(share * len(examples))))


def _replayed(bench: Workbench, predictor: Predictor, stages: Sequence[Stage]) -> list[Row]:
    """Every earlier stage's buffer, as rows of the task being learned."""
    return [
        replace(row, task=predictor.method.tasks[-1])
        for stage in stages
        for examples in kept.read_examples(bench.folder, stage, kept.REPLAY).values()
        for row in encode(predictor, stage.tasks[0].spec, examples, stage.settings["max_length"])
    ]


def _with_own_answers(predictor: Predictor, examples: Sequence[Example], settings: Settings) -> list[Row]:
    """General text has no answers, so the model's own stand in: they are what should not change."""
    backbone, decoding = predictor.backbone, Decoding(max_new_tokens=16)
    rows = [
        predictor.tokens.encode(example, predictor.prompt_limit(settings.max_length, 17))
        for example in examples
    ]
    answered = []
    for batch in ([rows[index] for index in batch] for batch in backbone.batches(rows)):
        for row, generated in zip(batch, generate(backbone, batch, [decoding] * len(batch)), strict=True):
            answered.append(replace(row, answer=(*generated.tokens, predictor.tokens.end)))
    return answered


def _cost(predictor: Predictor, steps: Sequence[Sequence[Row]], progress: Progress) -> Cost:
    method, backbone = predictor.method, predictor.backbone
    rows = [row for step in steps for row in step]
    device = (
        torch.cuda.get_device_name(backbone.device)
        if backbone.device.type == "cuda"
        else backbone.device.type
    )
    return Cost(
        steps=len(steps),
        tokens=sum(len(row.prompt) + len(row.answer) for row in rows),
        flops=backbone.flops(rows, trains_weights=method.trains_weights(method.options)),
        seconds=round(progress.seconds, 3),
        trainable_parameters=method.trainable_count(),
        model_parameters=backbone.parameter_count,
        device=f"{world.size()} x {device}" if world.size() > 1 else device,
    )
