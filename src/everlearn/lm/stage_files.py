"""The record and the files of a language model's trained stage."""

import json
import random
from collections.abc import Sequence
from functools import partial

from everlearn.components.routing import Router
from everlearn.lm.history import LanguageModelTask, examples_file
from everlearn.lm.planning import LanguageModelPlan
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.generator import InputGenerator
from everlearn.store.folder import Content
from everlearn.store.records import (
    GENERATOR_FILE,
    INPUTS_FILE,
    KEYS_FILE,
    PROBES_FILE,
    REPLAY_FILE,
    ROUTER_FILE,
    STATE_FILE,
    TESTS_FILE,
    Cost,
    Routing,
    Stage,
)
from everlearn.store.tensors import save_tensors, tensor_bytes
from everlearn.training.seeds import seed_of


def stage_files(
    predictor: Predictor,
    plan: LanguageModelPlan,
    tasks: Sequence[LanguageModelTask],
    cost: Cost,
    losses: list[dict[str, float]],
    generator: InputGenerator | None,
) -> tuple[Stage, dict[str, Content]]:
    method, first = predictor.method, tasks[0]
    contents: dict[str, Content] = {STATE_FILE: partial(save_tensors, method.state())}
    if keys := {task.spec.name: task.keys_to_json() for task in tasks if task.trained}:
        contents[KEYS_FILE] = json.dumps(keys).encode()
    if plan.router:
        assert first.inputs is not None and first.test_results is not None
        contents[ROUTER_FILE] = tensor_bytes(plan.router.public_tensors())
        contents[INPUTS_FILE] = tensor_bytes(first.inputs.to_tensors())
        contents[PROBES_FILE] = tensor_bytes(first.test_results.to_tensors(first.spec.labels))
    if generator:
        contents[GENERATOR_FILE] = generator.to_bytes()
    if plan.options.keep_test:
        contents[TESTS_FILE] = examples_file({part.data.name: part.data.test for part in plan.parts})
    if share := method.options.replay:
        data, rng = plan.parts[0].data, random.Random(seed_of(plan.settings.seed, first.spec.name, "replay"))
        contents[REPLAY_FILE] = examples_file({data.name: rng.sample(data.train, max(1, int(share * len(data.train))))})
    stage = plan.stage_record(
        tasks,
        contents,
        method.keeps(),
        cost=cost,
        losses=losses,
        details=method.details(),
        needs_task_id=predictor.needs_task,
        routing=_routing(plan.router) if plan.router else None,
    )
    return stage, contents


def _routing(router: Router) -> Routing:
    stage, encoder = router.stages[-1], router.extractor.encoder if router.extractor else None
    return Routing(
        encoder=encoder.name if encoder else None,
        revision=encoder.revision if encoder else None,
        fingerprint=encoder.fingerprint if encoder else None,
        labels=list(stage.labels) if stage.labels else None,
        shares_inputs=list(stage.shares_inputs),
    )
