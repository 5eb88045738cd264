"""The last step of a stage: its record and its files, which are written as one."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor

from everlearn.classifier.statistics import RidgeStatistics
from everlearn.components.routing import Router
from everlearn.data.task import Example
from everlearn.learner.fit import FitResult
from everlearn.learner.history import LearnedTask, keys_record
from everlearn.learner.plan import Plan
from everlearn.lm.predictor import Predictor
from everlearn.store.folder import Content
from everlearn.store.records import (
    FORMAT,
    INPUTS,
    KEYS,
    PRIVATE_FILES,
    PROBES,
    REPLAY,
    ROUTER,
    STATE,
    SUMS,
    TESTS,
    Routing,
    Stage,
)
from everlearn.store.tensors import save_tensors, tensor_bytes
from everlearn.training.seeds import seed_of

_DESCRIPTIONS = PRIVATE_FILES | {ROUTER: "the router's weights, and the mean of each label's or task's inputs"}


def stage_files(predictor: Predictor, plan: Plan, fitted: FitResult) -> tuple[Stage, dict[str, Content]]:
    method, choices, specs = predictor.method, plan.choices, [one.spec for one in fitted.taught]
    contents: dict[str, Content] = {STATE: partial(save_tensors, fitted.state)}
    if fitted.sums:
        contents |= head_files(fitted.taught[0], fitted.state, fitted.sums)
    elif keys := {one.spec.name: keys_record(one) for one in fitted.taught if one.trained}:
        contents[KEYS] = _json(keys)
    if plan.router:
        assert (inputs := fitted.taught[0].inputs) is not None
        contents[ROUTER], contents[INPUTS] = tensor_bytes(plan.router.public_tensors()), tensor_bytes(inputs.tensors())
        contents[PROBES] = _probes(fitted.taught[0])
    if choices.keep_test:
        contents[TESTS] = _examples({part.task.name: part.task.test for part in plan.parts})
    if share := method.options.replay:
        task, chance = plan.parts[0].task, random.Random(seed_of(plan.settings.seed, plan.names[0], "replay"))
        contents[REPLAY] = _examples({task.name: chance.sample(task.train, max(1, int(share * len(task.train))))})
    keeps = ["trained weights", *method.keeps(), "a score for each test row"]
    keeps += ["the labels"] * any(spec.labels for spec in specs)
    keeps += ["the instruction"] * any(spec.instruction or spec.prefix for spec in specs)
    keeps += ["the test file's relative path"] * bool(choices.test_source)
    stage = Stage(
        format=FORMAT,
        number=plan.number,
        tasks=[one.record for one in fitted.taught],
        settings=asdict(plan.settings),
        identity=choices.identity,
        cost=fitted.cost,
        losses=fitted.losses,
        details=method.details(),
        needs_task_id=predictor.needs_task,
        keeps=keeps + [_DESCRIPTIONS[name] for name in contents if name != STATE],
        replaces={number: list(labels) for number, labels in fitted.taught[0].replaces.items()},
        max_forget=choices.max_forget.points if choices.max_forget else 100.0,
        routing=_routing(plan.router) if plan.router else None,
        head=fitted.taught[0].rows.head if fitted.sums else None,
    )
    return stage, contents


def head_files(taught: LearnedTask, state: Mapping[str, Tensor], sums: RidgeStatistics) -> dict[str, bytes]:
    tensors = {STATE: state, SUMS: sums.packed(), PROBES: taught.rows.tensors()}
    return {KEYS: _json({taught.spec.name: taught.rows.record()})} | {
        name: tensor_bytes(some) for name, some in tensors.items()
    }


def _routing(router: Router) -> Routing:
    stage, encoder = router.stages[-1], router.extractor.encoder if router.extractor else None
    return Routing(
        **(
            {"encoder": encoder.name, "revision": encoder.revision, "fingerprint": encoder.fingerprint}
            if encoder
            else {}
        ),
        labels=list(stage.labels) if stage.labels else None,
        shares_inputs=list(stage.shares_inputs),
    )


def _probes(taught: LearnedTask) -> bytes:
    assert (probes := taught.probes) is not None
    tensors = probes.features._asdict() | {"told": torch.tensor(probes.scores, dtype=torch.double)}
    if labels := taught.spec.labels:
        tensors["answers"] = torch.tensor([*map(labels.index, probes.answers or ())], dtype=torch.long)
    return tensor_bytes(tensors)


def _examples(by_task: Mapping[str, Sequence[Example]]) -> bytes:
    return _json({name: [*map(asdict, rows)] for name, rows in by_task.items()})


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()
