"""A routed stage's router. It is fitted first, so that tasks which it cannot tell apart are known before training."""

import logging
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from everlearn import distributed
from everlearn.components.routing import FeatureExtractor, Features, Profile, RoutedStage, Router, fit_profile
from everlearn.components.routing.features import choose_encoder
from everlearn.components.routing.recall import MAX_ROWS
from everlearn.data.copying import copied_words, vocabulary_words, with_random_values
from everlearn.data.general_prompts import prompts
from everlearn.data.keys import key_of
from everlearn.data.message import follow_up_chain
from everlearn.data.task import Example, Task
from everlearn.errors import InputError
from everlearn.learner.history import Inputs, LearnedTask, Probes
from everlearn.lm.predictor import Predictor
from everlearn.models.sentence import MULTILINGUAL

log = logging.getLogger(__name__)

_UNREADABLE = 0.1  # share of a task's rows past which it is refused
_CONFUSED = 0.6  # shares of two tasks' rows that go to the other. They add up to 1 where nothing tells them apart


def with_router(
    task: Task, taught: LearnedTask, max_length: int, history: Sequence[LearnedTask], predictor: Predictor, recall: bool
) -> tuple[LearnedTask, Router]:
    """The task with its test rows' features, and the router as it will be with this stage.

    With `recall`, the router remembers which rows of free text this stage is taught.
    """
    options, backbone = predictor.method.options, predictor.backbone
    earlier = predictor.router.stages if predictor.router else []
    extractor = predictor.router and predictor.router.extractor
    extractor = extractor or FeatureExtractor(
        backbone, options.blocks, choose_encoder(options.encoder, task, backbone.device)
    )
    if extractor.encoder and sum(
        extractor.encoder.tokens.cannot_read(row.text) for row in task.train
    ) > _UNREADABLE * len(task.train):
        raise InputError(
            f"The router's encoder, {extractor.encoder.name}, cannot read the inputs of {task.name}. "
            f"Make a learner with --set encoder={MULTILINGUAL}."
        )
    index = {answer: number for number, answer in enumerate(task.classes)}  # each gets a mean; free text has one
    classes = torch.tensor([index.get(row.answer, 0) for row in task.train])
    keys = [row.prompt if task.published else key_of(row, taught.spec.numbers) for row in task.train]
    limit = predictor.prompt_limit(max_length, taught.spec.max_new_tokens or 0)
    features = extractor.features([follow_up_chain(row)[-1] for row in task.train], limit)
    general = extractor.features(prompts("rehearsal"), limit) if extractor.encoder and not taught.spec.labels else None
    described = features
    if recall and general is not None and (varied := _with_other_values(task, predictor)):
        more = extractor.features([follow_up_chain(row)[-1] for row in varied], limit)
        described = Features.cat([features, more])
        classes, keys = classes.repeat(2), [*keys, *(row.prompt for row in varied)]
    profile = fit_profile(described, classes, keys, states=extractor.encoder is None, general=general)
    distributed.broadcast(list(vars(profile).values()))
    assert profile.scatter is not None
    vectors = None
    if recall and general is not None:
        held_out = extractor.features(
            [follow_up_chain(row)[-1] for row in task.test if taught.record.test_learned], limit
        )
        vectors = torch.cat([features.means, held_out.means])[_recall_order(task, taught)]
    taught = replace(taught, inputs=Inputs(profile.scatter, vectors))
    stage = RoutedStage(
        number=taught.stage,
        version=sum(one.task == task.name for one in earlier),
        spec=taught.spec,
        profile=Profile.from_tensors(profile.public_tensors()),  # as it will be loaded
        labels=taught.spec.labels,
        replaces=taught.replaces,
    )
    router = solve_router([*earlier, stage], [*history, taught], options.tolerance, extractor)
    taught = replace(taught, probes=Probes(router.read(task.test, limit)[0], [], None))
    if not task.published and (shared := _sharing_inputs(taught, history, router)):
        router = Router([*earlier, replace(router.stages[-1], shares_inputs=shared)], options.tolerance, extractor)
        names = router.tasks_sharing_inputs(task.name)
        log.warning(
            "New inputs of %s cannot be told from those of %s, so each such input will get an answer from each "
            "task, unless you name one with --task. If it is the same job, learn these rows with --name %s.",
            *(task.name, " or ".join(name for name in names if name != task.name), names[0]),
        )
    return taught, router


def _with_other_values(task: Task, predictor: Predictor) -> list[Example]:
    """In a task that copies values, each row with other ones, so that the router accepts new values too."""
    if not (copied := copied_words(task.train)):
        return []
    vocabulary, rng = vocabulary_words(predictor.tokens.tokenizer.get_vocab()), random.Random(0)
    return [with_random_values(row, copied[row], vocabulary, rng) for row in task.train]


def solve_router(
    stages: Sequence[RoutedStage],
    history: Sequence[LearnedTask],
    tolerance: float | None,
    extractor: FeatureExtractor | None = None,
) -> Router:
    """The router of these stages, from what `history` keeps of their inputs. It holds only what can be served."""
    inputs = {taught.stage: taught.inputs for taught in history if taught.inputs}
    with_scatter = [
        replace(stage, profile=replace(stage.profile, scatter=inputs[stage.number].scatter)) for stage in stages
    ]
    vectors = {number: kept.vectors for number, kept in inputs.items() if kept.vectors is not None}
    solution = Router.solved(with_scatter, vectors, tolerance, extractor).stages[-1].solution or {}
    distributed.broadcast(list(solution.values()))
    return Router([*stages[:-1], replace(stages[-1], solution=solution)], tolerance, extractor)


def recalled_rows(task: Task, taught: LearnedTask) -> list[Example]:
    """The rows whose vectors a stage of free text keeps, in the order that it keeps them."""
    rows = [*task.train, *task.test]
    return [rows[index] for index in _recall_order(task, taught)]


def _recall_order(task: Task, taught: LearnedTask) -> list[int]:
    """Shuffled, so that the first rows are a fair sample."""
    count = len(task.train) + len(task.test) * taught.record.test_learned
    return random.Random(0).sample(range(count), min(count, MAX_ROWS))


def _sharing_inputs(new: LearnedTask, history: Sequence[LearnedTask], router: Router) -> list[int]:
    """The stages of other tasks that have other answers for the very same rows, or for rows just like them."""

    def strays(taught: LearnedTask) -> Counter[int]:
        if taught.probes is None:
            return Counter()
        routes = router.route(taught.probes.features, abstain=0, prefer=taught.spec.name, recall=False)
        return Counter(
            route.stage.number
            for route, row in zip(routes, taught.tested, strict=True)
            if route.stage and row.label not in (route.stage.spec.labels or ())
        )

    found, ours, labels = [], strays(new), new.labels
    for old in history:
        if old.spec.name == new.spec.name or set(old.spec.labels or ()) & set(new.spec.labels or ()):
            continue
        same = len(labels.keys() & old.labels.keys()) > 0.5 * min(len(labels), len(old.labels) or math.inf)
        enough = min(len(new.tested), len(old.tested)) >= 5
        if same or enough and ours[old.stage] / len(new.tested) + strays(old)[new.stage] / len(old.tested) >= _CONFUSED:
            found.append(old.stage)
    return found
