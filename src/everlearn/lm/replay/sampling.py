"""Building the generated rows that a new stage rehearses."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from everlearn.backend.history import FREE_TEXT
from everlearn.backend.values import StagePlan
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.lm.batched import generate_all, in_batches
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.generator import InputGenerator
from everlearn.lm.requests import Request
from everlearn.methods.base import Method
from everlearn.models import Row, SoftTargets
from everlearn.models.decoding import SequenceState
from everlearn.store.folder import Folder
from everlearn.store.records import GENERATOR_FILE, Stage
from everlearn.training.seeds import seed_of

log = logging.getLogger(__name__)

_MAX_FULL_TASKS = 6  # with more earlier tasks, they share this many tasks' examples, so a stage's cost is bounded
_TEACHER_TOKENS = 64  # the likeliest tokens that are kept at each position of an answer
_MIN_USABLE_SHARE = 0.25  # of a task's samples, below which the user is warned


def generate_replay_rows(
    plan: StagePlan,
    folder: Folder,
    stages: Sequence[Stage],
    per_task: int,
    load: Callable[[Sequence[Stage]], Predictor],
) -> list[Row]:
    """Generate inputs of each earlier task, and have the model as it was just after that task answer them.

    `load` returns the model after some stages. It is called with ever more of them, so the base loads only once. A
    task's own stage is a better teacher than the latest one, whose mistakes would add up from stage to stage.
    """
    sources = _sources(plan, stages)
    count = math.ceil(per_task * min(1, _MAX_FULL_TASKS / max(1, len(sources))))
    prompts: dict[str, list[Example]] = defaultdict(list)
    rows: list[Row] = []
    for n_stages, stage in enumerate(stages, 1):
        name = stage.names[0]
        if name not in sources:
            continue
        if stage in sources[name]:
            generator = InputGenerator.from_bytes(folder.read(stage, GENERATOR_FILE))
            share = range(sources[name].index(stage), count, len(sources[name]))
            seeds = [seed_of(plan.settings.seed, plan.names[0], plan.number, name, index) for index in share]
            prompts[name] += generator.sample(load(stages[:n_stages]).backbone, stage.tasks[0].spec, seeds)
        if not any(name in later.names for later in stages[n_stages:]):
            answered = _answer(load(stages[:n_stages]), name, prompts[name])
            rows += [replace(row, task=plan.names[0]) for row in answered]
            _report(name, len(answered), count)
    return rows


def _sources(plan: StagePlan, stages: Sequence[Stage]) -> dict[str, list[Stage]]:
    """Return each task's stages that have a generator, except those whose rows a later stage has all learned again."""
    replaced: dict[int, set[str]] = defaultdict(set)
    for replaces in (*(stage.replaces for stage in stages), *(task.replaces for task in plan.tasks)):
        for number, labels in replaces.items():
            replaced[number].update(labels)
    sources = defaultdict(list)
    for stage in stages:
        if GENERATOR_FILE in stage.files and not replaced[stage.number] >= set(
            stage.tasks[0].spec.labels or [FREE_TEXT]
        ):
            sources[stage.names[0]].append(stage)
    return dict(sources)


def _answer(teacher: Predictor, name: str, prompts: Sequence[Example]) -> list[Row]:
    """Return a row with the teacher's answer and soft targets for each prompt whose answer came to an end."""
    requests: list[Request] = []
    for prompt in prompts:
        with suppress(InputError):  # the chat template may reject the order of the generated turns
            requests += teacher.requests([prompt], name, abstain=0)
    sequences = [SequenceState(request.row, request.decoding) for request in requests]
    rows, tokens = [], teacher.tokens
    for request, output in zip(requests, generate_all(teacher.method, sequences, f"answering {name}"), strict=True):
        if output.label is not None:
            rows.append(replace(request.row, answer=tokens.encode_answer(output.label), label=output.label))
        elif output.ended:
            rows.append(replace(request.row, answer=(*output.tokens, tokens.end_id)))
    return with_soft_targets(teacher.method, rows)


@torch.no_grad()
def with_soft_targets(teacher: Method, rows: Sequence[Row]) -> list[Row]:
    """Add the teacher's distribution over its likeliest tokens at each position of each row's answer."""
    backbone = teacher.backbone

    def make_batches(indices: list[int]) -> list[list[int]]:
        return backbone.logits_batches([rows[index] for index in indices], teacher.added_tokens)

    def top_tokens(indices: list[int]) -> list[tuple[list[list[int]], list[list[float]]]]:
        batch = [rows[index] for index in indices]
        logits = backbone.logits(teacher.condition(batch))
        values, ids = logits.topk(min(_TEACHER_TOKENS, logits.shape[1]), dim=1)
        lengths = [len(row.targets) for row in batch]
        pairs = zip(ids.cpu().split(lengths), values.softmax(dim=1).cpu().split(lengths), strict=True)
        return [(row_ids.tolist(), probabilities.tolist()) for row_ids, probabilities in pairs]

    distributions = in_batches(backbone, rows, make_batches, top_tokens, None)
    return [
        replace(row, soft_targets=SoftTargets(torch.tensor(ids), torch.tensor(probabilities)))
        for row, (ids, probabilities) in zip(rows, distributions, strict=True)
    ]


def weigh_rows_equally(step: Sequence[Row]) -> list[Row]:
    """Weight tokens so that each row counts the same, or long answers would drown out a task of short ones."""
    mean_length = sum(len(row.targets) for row in step) / len(step)
    return [replace(row, weight=mean_length / len(row.targets)) for row in step]


def _report(name: str, n_usable: int, n_drawn: int) -> None:
    if n_usable >= _MIN_USABLE_SHARE * n_drawn:
        log.info("Rehearsing %d generated examples of %s.", n_usable, name)
    else:
        log.warning(
            "Only %d of %d generated inputs of %s are usable, so it may be forgotten. The others were unfinished, "
            "invalid or copies of real rows. A generator needs many varied rows.",
            *(n_usable, n_drawn, name),
        )
