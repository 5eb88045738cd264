"""The last step of a stage: its record and its files, which are written as one."""

import json
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from everlearn.components.head import Sums
from everlearn.components.routing import Router
from everlearn.data.task import Example
from everlearn.inference.predictor import Predictor
from everlearn.learner.fit import FitResult
from everlearn.learner.history import LearnedTask, keys_record
from everlearn.learner.plan import Plan
from everlearn.store.records import FORMAT, KEYS, PROBES, REPLAY, ROUTER, STATE, SUMS, TESTS, Routing, Stage
from everlearn.training.checkpoint import save_tensors
from everlearn.training.seeds import seed_of

Writer = Callable[[Path], None]

_DESCRIPTIONS = {
    KEYS: "a hash of each row's text, with its label",
    ROUTER: "router statistics: counts, means and covariances of each task's features",
    PROBES: "a feature vector for each test row",
    SUMS: "sums over the rows' vectors, and the vectors of up to 1,000 rows a stage to calibrate on",
    TESTS: "TEXT: test rows",
    REPLAY: "TEXT: a share of each task's training rows, for replay",
}


def stage_files(predictor: Predictor, plan: Plan, fitted: FitResult) -> tuple[Stage, dict[str, Writer]]:
    method, choices, specs = predictor.method, plan.choices, [one.spec for one in fitted.taught]
    writers: dict[str, Writer] = {STATE: partial(save_tensors, fitted.state)}
    if fitted.sums:
        writers = head_files(fitted.taught[0], fitted.state, fitted.sums)
    elif keys := {one.spec.name: keys_record(one) for one in fitted.taught if one.trained}:
        writers[KEYS] = _json(keys)
    if plan.router:
        writers[ROUTER] = partial(save_tensors, vars(plan.router.stages[-1].profile))
        writers[PROBES] = _probes(fitted.taught[0])
    if choices.keep_test:
        writers[TESTS] = _examples({part.task.name: part.task.test for part in plan.parts})
    if share := method.options.replay:
        task, chance = plan.parts[0].task, random.Random(seed_of(plan.settings.seed, plan.names[0], "replay"))
        writers[REPLAY] = _examples({task.name: chance.sample(task.train, max(1, int(share * len(task.train))))})
    keeps = ["trained weights", *method.keeps(), "a score for each test row, and a hash of the rows"]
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
        keeps=keeps + [_DESCRIPTIONS[name] for name in writers if name != STATE],
        replaces={number: list(labels) for number, labels in fitted.taught[0].replaces.items()},
        routing=_routing(plan.router) if plan.router else None,
        head=fitted.taught[0].rows.head if fitted.sums else None,
    )
    return stage, writers


def head_files(taught: LearnedTask, state: Mapping[str, Tensor], sums: Sums) -> dict[str, Writer]:
    tensors = {STATE: state, SUMS: sums.packed(), PROBES: taught.rows.tensors()}
    return {KEYS: _json({taught.spec.name: taught.rows.record()})} | {
        name: partial(save_tensors, some) for name, some in tensors.items()
    }


def _routing(router: Router) -> Routing:
    stage, encoder = router.stages[-1], router.reader.encoder if router.reader else None
    return Routing(
        **(
            {"encoder": encoder.name, "revision": encoder.revision, "fingerprint": encoder.fingerprint}
            if encoder
            else {}
        ),
        labels=list(stage.labels) if stage.labels else None,
        shares_inputs=list(stage.shares_inputs),
    )


def _probes(taught: LearnedTask) -> Writer:
    assert (probes := taught.probes) is not None
    tensors = probes.features._asdict() | {"told": torch.tensor(probes.scores, dtype=torch.double)}
    if labels := taught.spec.labels:
        tensors["answers"] = torch.tensor([*map(labels.index, probes.answers or ())], dtype=torch.long)
    return partial(save_tensors, tensors)


def _examples(by_task: Mapping[str, Sequence[Example]]) -> Writer:
    return _json({name: [*map(asdict, rows)] for name, rows in by_task.items()})


def _json(value: Any) -> Writer:
    def write(path: Path) -> None:
        path.write_text(json.dumps(value), encoding="utf-8")

    return write
