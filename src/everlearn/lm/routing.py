"""Fitting the router of a new stage. That comes before training, so tasks that it cannot tell apart are known early."""

import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from everlearn import distributed
from everlearn.backend.checks import check_readable, mostly_same_rows
from everlearn.caller import argument, method_option
from everlearn.components.routing import FeatureExtractor, Features, Profile, RoutedStage, Router, fit_profile
from everlearn.components.routing.features import choose_encoder
from everlearn.components.routing.recall import MAX_ROWS
from everlearn.data.copying import copied_words, vocabulary_words, with_random_values
from everlearn.data.general_prompts import prompts
from everlearn.data.keys import key_of
from everlearn.data.message import follow_up_chain
from everlearn.data.task import Example, Task
from everlearn.lm.history import InputStatistics, LanguageModelTask, TestResults
from everlearn.lm.predictor import Predictor
from everlearn.models.sentence import MULTILINGUAL

log = logging.getLogger(__name__)

# The shares of two tasks' test rows that are routed to the other. They add up to 1 if nothing tells the tasks apart.
_CONFUSED_SHARES = 0.6
_MIN_TEST_ROWS = 5  # for those shares to mean anything


def fit_router(
    data: Task,
    task: LanguageModelTask,
    history: Sequence[LanguageModelTask],
    predictor: Predictor,
    max_length: int,
    *,
    recall: bool,
) -> tuple[LanguageModelTask, Router]:
    """Return the task with what the router keeps of its rows, and the router with this stage in it.

    With `recall`, the router will recognise the very rows of free text that this stage learns.
    """
    tolerance, earlier = predictor.method.options.tolerance, predictor.router.stages if predictor.router else []
    extractor = _extractor(data, predictor)
    limit = predictor.prompt_limit(max_length, task.spec.max_new_tokens or 0)
    profile, inputs = _describe_inputs(data, task, predictor, extractor, limit, recall)
    task = replace(task, inputs=inputs)
    stage = RoutedStage(
        number=task.stage,
        version=sum(old.task == data.name for old in earlier),
        spec=task.spec,
        profile=Profile.from_tensors(profile.public_tensors()),  # as it will be when it is loaded
        labels=task.spec.labels,
        replaces=task.replaces,
    )
    router = solve_router([*earlier, stage], [*history, task], tolerance, extractor)
    task = replace(task, test_results=TestResults(router.read(data.test, limit)[0], [], None))
    if not data.published and (shared := _stages_sharing_inputs(task, history, router)):
        router = Router([*earlier, replace(router.stages[-1], shares_inputs=shared)], tolerance, extractor)
        names = router.tasks_sharing_inputs(data.name)
        log.warning(
            "New inputs of %s cannot be distinguished from those of %s, so each such input will get an answer from "
            "each task, unless you name one with %s. If the two tasks are really the same, learn these rows with %s.",
            data.name,
            " or ".join(name for name in names if name != data.name),
            argument("task"),
            argument("name", names[0]),
        )
    return task, router


def _extractor(data: Task, predictor: Predictor) -> FeatureExtractor:
    """Return the learner's feature extractor, which its first task chooses, after checking that it reads the rows."""
    options, backbone = predictor.method.options, predictor.backbone
    extractor = predictor.router.extractor if predictor.router else None
    if extractor is None:
        extractor = FeatureExtractor(backbone, options.blocks, choose_encoder(options.encoder, data, backbone.device))
    if encoder := extractor.encoder:
        check_readable(
            data.train,
            encoder.tokens.cannot_read,
            reader=f"The router's encoder, {encoder.name},",
            task=data.name,
            advice=f"Make a learner with {method_option('encoder', MULTILINGUAL)}.",
        )
    return extractor


def _describe_inputs(
    data: Task, task: LanguageModelTask, predictor: Predictor, extractor: FeatureExtractor, limit: int, recall: bool
) -> tuple[Profile, InputStatistics]:
    """Fit the stage's profile, which has a mean for each label or one for free text, and its private statistics."""

    def embed(examples: Sequence[Example]) -> Features:
        return extractor.features([follow_up_chain(example)[-1] for example in examples], limit)

    class_index = {answer: index for index, answer in enumerate(data.classes)}
    classes = torch.tensor([class_index.get(row.answer, 0) for row in data.train])
    keys = [row.prompt if data.published else key_of(row, task.spec.numbers) for row in data.train]
    features = train_features = embed(data.train)
    is_free_text = extractor.encoder is not None and not task.spec.labels
    general = extractor.features(prompts("rehearsal"), limit) if is_free_text else None
    vectors = None
    if recall and is_free_text:
        if varied := _with_random_values(data.train, predictor):
            features = Features.cat([features, embed(varied)])
            classes, keys = classes.repeat(2), [*keys, *(row.prompt for row in varied)]
        held_out = embed(data.test if task.record.test_learned else [])
        vectors = torch.cat([train_features.means, held_out.means])[_recall_order(data, task)]
    profile = fit_profile(features, classes, keys, states=extractor.encoder is None, general=general)
    distributed.broadcast(list(vars(profile).values()))
    assert profile.scatter is not None
    return profile, InputStatistics(profile.scatter, vectors)


def _with_random_values(examples: Sequence[Example], predictor: Predictor) -> list[Example]:
    """If answers copy values from their inputs, return each row with other values, so the router accepts new ones."""
    if not (copied := copied_words(examples)):
        return []
    vocabulary, rng = vocabulary_words(predictor.tokens.tokenizer.get_vocab()), random.Random(0)
    return [with_random_values(example, copied[example], vocabulary, rng) for example in examples]


def solve_router(
    stages: Sequence[RoutedStage],
    history: Sequence[LanguageModelTask],
    tolerance: float | None,
    extractor: FeatureExtractor | None = None,
) -> Router:
    """Solve the router of these stages from the private statistics in `history`. The result holds none of those."""
    inputs = {task.stage: task.inputs for task in history if task.inputs}
    with_scatter = [
        replace(stage, profile=replace(stage.profile, scatter=inputs[stage.number].scatter)) for stage in stages
    ]
    vectors = {number: statistics.vectors for number, statistics in inputs.items() if statistics.vectors is not None}
    solution = Router.solved(with_scatter, vectors, tolerance, extractor).stages[-1].solution or {}
    distributed.broadcast(list(solution.values()))
    return Router([*stages[:-1], replace(stages[-1], solution=solution)], tolerance, extractor)


def recalled_rows(data: Task, task: LanguageModelTask) -> list[Example]:
    """Return the rows whose vectors a stage of free text keeps, in the order in which it keeps them."""
    examples = [*data.train, *data.test]
    return [examples[index] for index in _recall_order(data, task)]


def _recall_order(data: Task, task: LanguageModelTask) -> list[int]:
    """Shuffle the learned rows, so that the first few are a fair sample."""
    count = len(data.train) + (len(data.test) if task.record.test_learned else 0)
    return random.Random(0).sample(range(count), min(count, MAX_ROWS))


def _stages_sharing_inputs(new: LanguageModelTask, history: Sequence[LanguageModelTask], router: Router) -> list[int]:
    """Return the stages of other tasks that give other answers to the same rows, or to rows just like them."""
    shared, misrouted, keys = [], _misrouted(new, router), new.labels_by_key
    for old in history:
        if old.spec.name == new.spec.name or not set(old.spec.labels or ()).isdisjoint(new.spec.labels or ()):
            continue
        if mostly_same_rows(keys, old.labels_by_key):
            shared.append(old.stage)
        elif min(len(new.tested), len(old.tested)) >= _MIN_TEST_ROWS:
            shares = misrouted[old.stage] / len(new.tested) + _misrouted(old, router)[new.stage] / len(old.tested)
            if shares >= _CONFUSED_SHARES:
                shared.append(old.stage)
    return shared


def _misrouted(task: LanguageModelTask, router: Router) -> Counter[int]:
    """Count, by stage, the task's test rows that are sent to a stage without their label."""
    if task.test_results is None:
        return Counter()
    routes = router.route(task.test_results.features, abstain=0, prefer=task.spec.name, recall=False)
    return Counter(
        route.stage.number
        for route, row in zip(routes, task.tested, strict=True)
        if route.stage and row.label not in (route.stage.spec.labels or ())
    )
