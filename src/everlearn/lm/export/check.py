"""An export, loaded again by stock PEFT or plain Transformers, measured against its learner."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from everlearn.components.adapters import grouped
from everlearn.config import Hardware
from everlearn.data.task import Example
from everlearn.errors import require
from everlearn.lm.export.adapter import own_keys
from everlearn.lm.export.router import MANIFEST, Adapter, read_predictor, taught_in
from everlearn.lm.predictor import Answer, Predictor
from everlearn.lm.requests import Request
from everlearn.methods.base import Method, Options
from everlearn.metrics.answers import score_answer
from everlearn.models import Generator, Row, hub
from everlearn.store import files

# A learner keeps no text, so these stand in for its inputs.
PROBES = (
    "Hello, can you help me?",
    "What is 17 plus 25?",
    "I ordered a lamp last week and it arrived broken. I would like my money back.",
    "The council met on Tuesday and voted to repair the old bridge before winter. Summarise this.",
)
_LABELS = 4  # of each task, which serve as prompts too
_TOKENS = 12  # written for a probe, and compared of any answer


def require_peft() -> Any:
    return require("peft", "peft", "Checking a PEFT export")


class _Stock(Method):
    """Runs whatever PEFT has put into the model, by each row's route."""

    def __init__(self, backbone: Generator, adapters: Mapping[Adapter, Path]) -> None:
        super().__init__(backbone, Options())
        self.names = {task: f"adapter_{index}" for index, task in enumerate(adapters)}
        self.tuner: Any = None
        keys = own_keys(backbone)
        with hub.without_kernels():  # PEFT imports bitsandbytes here
            for task, path in adapters.items():
                if self.tuner is None:
                    self.tuner = require_peft().PeftModel.from_pretrained(
                        backbone.model, path, self.names[task], key_mapping=keys
                    )
                else:
                    self.tuner.load_adapter(path, self.names[task], key_mapping=keys)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.names and (None, None) not in self.names:
            self.choose((rows[0].task, rows[0].version))
        return rows

    def choose(self, task: Adapter) -> None:
        if task == (None, None):
            self.tuner.base_model.disable_adapter_layers()
        else:
            self.tuner.base_model.enable_adapter_layers()
            self.tuner.set_adapter(self.names[task])


class _StockByName(_Stock):
    needs_task_id = True


def check(
    folder: Path,
    adapters: Mapping[Adapter, Path],
    learner: Predictor,
    tests: Mapping[str, Sequence[Example]],
    hardware: Hardware,
) -> tuple[dict[str, Any], float]:
    """The disagreement, and the largest logit as its scale. With no `adapters`, of a merged model."""
    manifest = files.read_json(folder / MANIFEST)
    base = {"revision": manifest["revision"], "four_bit": manifest["four_bit"]} if adapters else {}
    base |= taught_in(manifest) if adapters else {"today": taught_in(manifest)["today"]}
    told = learner.method.traits.isolated  # tasks are named to the learner only where that chooses their weights
    kind = _StockByName if told and not manifest["router"] else _Stock
    stock = kind(Generator(manifest["model"] if adapters else str(folder), hardware, stock=True, **base), adapters)
    exported = read_predictor(folder, stock)
    same, gaps, scores, everything = [], [], {}, []
    for name, spec in exported.specs.items():
        rows = list(tests.get(name, ()))
        probes = [*map(Example, [*PROBES, *(spec.labels or ())[:_LABELS]])]
        everything += rows + probes
        if exported.router:
            stock.choose((None, None))  # a router may read the base model
        asked = [
            _requests(one, rows, name, told, whole=not exported.router)
            + _requests(one, probes, name, told, whole=not exported.router, max_new_tokens=_TOKENS)
            for one in (learner, exported)
        ]
        ours, theirs = learner.answer(asked[0], "checking"), exported.answer(asked[1], "checking")
        same += [a.text == b.text for a, b in zip(ours, theirs, strict=True)]
        gaps += _logit_gaps(learner, exported, asked, ours)
        if rows:
            scores[name] = {"rows": len(rows)} | {
                side: fmean(score_answer(spec.metric, a.text, row) for a, row in zip(found, rows, strict=False))
                for side, found in (("learner", ours), ("export", theirs))
            }
    same_routes = None
    if exported.router:
        stock.choose((None, None))
        routes = [
            [(request.row.task, request.row.version, request.abstained) for request in one.requests(everything)]
            for one in (learner, exported)
        ]
        same_routes = sum(a == b for a, b in zip(*routes, strict=True))
    difference, largest = torch.stack(gaps).amax(dim=0).tolist()
    found = {"prompts": len(same), "same_answers": sum(same), "same_routes": same_routes}
    return found | {"logit_difference": difference, "scores": scores}, largest


def _requests(
    predictor: Predictor, rows: Sequence[Example], name: str, told: bool, whole: bool, max_new_tokens: int | None = None
) -> list[Request]:
    """An export without a router reads each message `whole`, so the learner that it is compared with must too."""
    task, routes = name if told else None, None
    if whole and predictor.router:
        routes = [replace(route, message=None) for route in predictor.route(rows, task)]
    return predictor.requests(rows, task, scoring=name, routes=routes, max_new_tokens=max_new_tokens)


@torch.no_grad()
def _logit_gaps(
    learner: Predictor, exported: Predictor, asked: list[list[Request]], answers: list[Answer]
) -> list[torch.Tensor]:
    """For each batch, the largest difference and the largest logit, along the learner's own answers."""
    written = [learner.tokens.encode_answer(answer.text)[:_TOKENS] for answer in answers]
    rows = [[replace(one.row, answer=ids) for one, ids in zip(own, written, strict=True)] for own in asked]
    gaps = []
    same_routes = grouped(range(len(answers)), lambda index: (rows[0][index].version, rows[1][index].version))
    batches = [
        [same[i] for i in batch]
        for same in same_routes
        for batch in learner.backbone.batches([rows[0][i] for i in same], training=True)
    ]
    for batch in batches:
        ours, theirs = (
            one.backbone.logits(one.method.condition([own[index] for index in batch]))
            for one, own in zip((learner, exported), rows, strict=True)
        )
        gaps.append(torch.stack([(ours - theirs).abs().max(), ours.abs().max()]))
    return gaps
