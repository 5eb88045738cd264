"""One stage, from its lesson to its folder."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace

import torch

from everlearn import world
from everlearn.backbone import Row
from everlearn.backbone.generation import Decoding, generate
from everlearn.config import Settings
from everlearn.data.task import Example, digest
from everlearn.errors import DivergedError, InputError, OutOfMemoryError
from everlearn.evaluation.predictor import Predictor
from everlearn.evaluation.scoring import probe
from everlearn.learner import kept
from everlearn.learner.gate import Gate
from everlearn.learner.lesson import Lesson, encode, prepare
from everlearn.learner.scores import fill_scores
from everlearn.learner.workbench import STATE, Workbench, add_task
from everlearn.methods.base import Method
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import Cost, Stage, TaskRecord
from everlearn.training.checkpoint import Checkpoint, Progress, checkpoint_seconds, save_tensors
from everlearn.training.loop import plan_steps, thin, train
from everlearn.training.seeds import seed_of, seeded
from everlearn.training.tracking import check_tracker, tracking

log = logging.getLogger(__name__)


def teach(bench: Workbench, lesson: Lesson) -> None:
    """Add a stage and score it. Given the lesson of the newest stage again, only finish what is left."""
    check_tracker(lesson.track)
    checkpoint_seconds()  # a bad value is refused before anything is written
    with bench.writing():
        stages, identity, timing = bench.stages(), lesson.identity(bench.header), None
        bench.tests |= {digest(task.test): task.test for task in lesson.tasks}
        if stages and stages[-1].identity == identity:
            log.info("%s is already learned from these rows.", ", ".join(stages[-1].names))
        elif lesson.adopt and stages:
            raise InputError("An adapter can be adopted only as a learner's first task. Use a new folder.")
        else:
            gate = Gate(bench, stages, lesson)
            bench.predictor(stages)
            with bench.changing() as predictor, _leaving_no_dead_end(bench.folder):
                stage = _NewStage(bench, predictor, stages, lesson, identity)
                progress = stage.train()
                gate.check(predictor)
                timing = stage.write(progress)
            gate.record(stage.number)
        finish(bench, score_old=lesson.score_old, keep_predictions=lesson.save_predictions, ms_per_row=timing)


def finish(
    bench: Workbench, *, score_old: bool, keep_predictions: bool = False, ms_per_row: float | None = None
) -> None:
    """What is left once the newest stage is written: its checkpoint goes, and its scores are filled in."""
    world.once(lambda: files.remove(bench.folder.resume))
    fill_scores(bench, bench.stages(), score_old=score_old, keep_predictions=keep_predictions, ms_per_row=ms_per_row)


@contextmanager
def _leaving_no_dead_end(folder: Folder) -> Iterator[None]:
    """These failures advise other flags, which a learner.json left by a failed first call would refuse."""
    new = not folder.exists()
    try:
        yield
    except (DivergedError, OutOfMemoryError) as error:
        if world.rank() == 0:  # not `once`: the other processes may not have failed
            if isinstance(error, DivergedError):
                files.remove(folder.resume)
            if new and not folder.resume.exists():
                files.remove(folder.path / "logs")
                files.remove(folder.path / "learner.json")
        raise


class _NewStage:
    """Making one checks the lesson against the model and plans its steps. It writes nothing."""

    def __init__(
        self, bench: Workbench, predictor: Predictor, before: list[Stage], lesson: Lesson, identity: str
    ) -> None:
        self.bench, self.predictor, self.before, self.lesson, self.identity = bench, predictor, before, lesson, identity
        self.method, self.name, self.number = predictor.method, lesson.tasks[0].name, bench.folder.next_number()
        each = [lesson.settings_of(task, bench.header) for task in lesson.tasks]
        lr = (each[0].lr or self.method.learning_rate()) * each[0].lr_scale
        self.settings = replace(each[0], lr=lr, lr_scale=1.0, max_length=max(own.max_length for own in each))
        add_task(self.method, self.name, self.settings.seed)
        self.records: list[TaskRecord] = []
        self.rows: list[Row] = []
        for task, own in zip(lesson.tasks, each, strict=True):
            record, rows = prepare(predictor, task, own, lesson.test_source)
            self.records.append(record)
            # Joint training is one pass, in which each task is repeated for its own number of epochs.
            self.rows += rows * (own.epochs or 1) if len(each) > 1 else rows
        with self._hook("examples"):
            if lesson.adopt:
                self.method.adopt(lesson.adopt)
            if lesson.anchor:
                self.method.protect(_with_own_answers(predictor, lesson.anchor, self.settings))
            mixed = [] if lesson.adopt else self.method.examples(self.rows) + _replayed(bench, predictor, before)
        epochs = 1 if len(each) > 1 else self.settings.epochs or 1
        self.steps = plan_steps(mixed, epochs, self.settings.batch_size, self.settings.seed, self.name)

    @contextmanager
    def _hook(self, purpose: str) -> Iterator[None]:
        with torch.no_grad(), seeded(self.method.backbone.device, self.settings.seed, self.name, purpose):
            yield

    def train(self) -> Progress:
        self.bench.establish()
        folder, after = self.bench.folder, self.before[-1].files[STATE] if self.before else ""
        checkpoint = Checkpoint(folder.resume / "checkpoint.safetensors", f"{self.identity}/{after}")
        names = ", ".join(task.name for task in self.lesson.tasks)
        log.info("Learning %s: %d rows, %d steps.", names, len(self.rows), len(self.steps))
        with tracking(self.lesson.track, folder.path, f"{self.number:03d}-{files.slug(self.name)}") as track:
            progress = train(self.method, self.steps, self.settings, checkpoint, track)
        if self.steps and (self.method.router or self.lesson.max_forget is not None):
            # These score before the stage is written, and a crash while scoring should cost no training.
            world.once(lambda: checkpoint.save(self.method, None, progress))
        with self._hook("end"):
            self.method.end_task(self.rows)
        return progress

    def write(self, progress: Progress) -> float | None:
        """Gives the milliseconds a row that a routed task's test took, which scoring will not spend again."""
        method, lesson, timing = self.method, self.lesson, None
        writers: dict[str, kept.Writer] = {}
        if method.router:
            probes, timing = probe(self.predictor, method.router, self.name, lesson.tasks[0].test)
            writers[kept.PROBES] = kept.probes_writer(probes)
        if lesson.keep_test:
            writers[kept.TESTS] = kept.examples_writer({task.name: task.test for task in lesson.tasks})
        if method.options.replay:
            seed = seed_of(self.settings.seed, self.name, "replay")
            buffer = _buffer(lesson.tasks[0].train, method.options.replay, seed)
            writers[kept.REPLAY] = kept.examples_writer({self.name: buffer})
        keeps = ["trained weights", *method.keeps(), "a score for each test row, and a hash of the rows"]
        keeps += ["the labels"] * any(record.spec.labels for record in self.records)
        keeps += ["the instruction"] * any(record.spec.instruction or record.spec.prefix for record in self.records)
        keeps += ["the test file's relative path"] * bool(lesson.test_source)
        stage = Stage(
            number=self.number,
            tasks=self.records,
            settings=asdict(self.settings),
            identity=self.identity,
            cost=_cost(method, self.steps, progress),
            losses=thin(progress.log),
            details=method.details(),
            needs_task_id=self.predictor.needs_task,
            keeps=keeps + [kept.DESCRIPTIONS[name] for name in writers],
        )
        writers[STATE] = lambda path: save_tensors(method.state(), path)
        world.once(lambda: self.bench.folder.add_stage(stage, writers))
        self.bench.now_holds(self.bench.stages()[-1])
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
    rows = [predictor.tokens.encode(example, predictor.prompt_limit(settings.max_length, 17)) for example in examples]
    answered = []
    for batch in ([rows[index] for index in batch] for batch in backbone.batches(rows)):
        for row, generated in zip(batch, generate(backbone, batch, [decoding] * len(batch)), strict=True):
            answered.append(replace(row, answer=(*generated.tokens, predictor.tokens.end)))
    return answered


def _cost(method: Method, steps: Sequence[Sequence[Row]], progress: Progress) -> Cost:
    backbone = method.backbone
    rows = [row for step in steps for row in step]
    device = torch.cuda.get_device_name(backbone.device) if backbone.device.type == "cuda" else backbone.device.type
    return Cost(
        steps=len(steps),
        tokens=sum(len(row.prompt) + len(row.answer) for row in rows),
        flops=method.flops(rows),
        seconds=round(progress.seconds, 3),
        trainable_parameters=method.trainable_count(),
        model_parameters=backbone.parameter_count,
        device=f"{world.size()} x {device}" if world.size() > 1 else device,
        precision=backbone.precision,
    )
