"""Loads an export with stock PEFT or plain Transformers, and compares its answers and logits with the learner's."""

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
from everlearn.lm.export.adapter import NO_TASK, AdapterKey, peft_key_mapping
from everlearn.lm.export.router import read_manifest, read_predictor, training_date
from everlearn.lm.predictor import Answer, Predictor
from everlearn.lm.requests import Request
from everlearn.methods.base import Method, Options
from everlearn.metrics.answers import score_answer
from everlearn.models import hub
from everlearn.models.generator import Generator
from everlearn.models.tokens import Row

# A learner usually keeps no text, so these prompts stand in for its inputs.
PROBES = (
    "Hello, can you help me?",
    "What is 17 plus 25?",
    "I ordered a lamp last week and it arrived broken. I would like my money back.",
    "The council met on Tuesday and voted to repair the old bridge before winter. Summarise this.",
)
_LABEL_PROBES = 4  # this many of each task's labels are used as prompts too
_MAX_TOKENS = 12  # the length of a probe's answer, and of the part of any answer whose logits are compared


def require_peft() -> Any:
    return require("peft", "peft", "Checking a PEFT export")


class _PeftMethod(Method):
    """Runs the adapters that PEFT has loaded, chosen by each batch's route. With none, it runs the model as it is."""

    def __init__(self, backbone: Generator, adapters: Mapping[AdapterKey, Path]) -> None:
        super().__init__(backbone, Options())
        self.names = {key: f"adapter_{index}" for index, key in enumerate(adapters)}
        self.peft_model: Any = None
        key_mapping = peft_key_mapping(backbone)
        with hub.without_kernels():  # PEFT imports bitsandbytes here
            for key, path in adapters.items():
                if self.peft_model is None:
                    self.peft_model = require_peft().PeftModel.from_pretrained(
                        backbone.model, path, self.names[key], key_mapping=key_mapping
                    )
                else:
                    self.peft_model.load_adapter(path, self.names[key], key_mapping=key_mapping)

    def condition(self, rows: Sequence[Row]) -> Sequence[Row]:
        if self.names and NO_TASK not in self.names:
            self.activate((rows[0].task, rows[0].version))
        return rows

    def activate(self, key: AdapterKey) -> None:
        if key == NO_TASK:
            self.peft_model.base_model.disable_adapter_layers()
        else:
            self.peft_model.base_model.enable_adapter_layers()
            self.peft_model.set_adapter(self.names[key])


class _PeftMethodWithTaskId(_PeftMethod):
    needs_task_id = True


def compare_with_learner(
    folder: Path,
    adapters: Mapping[AdapterKey, Path],
    learner: Predictor,
    tests: Mapping[str, Sequence[Example]],
    hardware: Hardware,
) -> tuple[dict[str, Any], float]:
    """Return the `check` of an `Export`, and the learner's largest logit as a scale for the difference in logits.

    With no `adapters`, `folder` holds a merged model.
    """
    name_task = learner.method.traits.isolated  # the task is named only where that selects the weights
    method = _load_export(folder, adapters, hardware, name_task)
    exported = read_predictor(folder, method)
    if not name_task:  # or the two would encode a prompt for different tasks
        exported.needs_task = learner.needs_task
    n_prompts = n_same = 0
    differences, scores, all_examples = [], {}, []
    for task, spec in exported.specs.items():
        test_rows = list(tests.get(task, ()))
        probes = [Example(text) for text in (*PROBES, *(spec.labels or ())[:_LABEL_PROBES])]
        all_examples += test_rows + probes
        if exported.router:
            method.activate(NO_TASK)  # a router may read the base model's hidden states
        learner_requests, export_requests = (
            _requests(predictor, test_rows, probes, task, name_task=name_task, whole_input=not exported.router)
            for predictor in (learner, exported)
        )
        expected, actual = learner.answer(learner_requests, "checking"), exported.answer(export_requests, "checking")
        n_prompts += len(expected)
        n_same += sum(a.text == b.text for a, b in zip(expected, actual, strict=True))
        differences += _logit_differences(learner, exported, learner_requests, export_requests, expected)
        if test_rows:
            scores[task] = {
                "rows": len(test_rows),
                "learner": _mean_score(spec.metric, expected, test_rows),
                "export": _mean_score(spec.metric, actual, test_rows),
            }
    same_routes = None
    if exported.router:
        method.activate(NO_TASK)
        pairs = zip(_routes(learner, all_examples), _routes(exported, all_examples), strict=True)
        same_routes = sum(a == b for a, b in pairs)
    logit_difference, largest_logit = torch.stack(differences).amax(dim=0).tolist()
    check = {
        "prompts": n_prompts,
        "same_answers": n_same,
        "same_routes": same_routes,
        "logit_difference": logit_difference,
        "scores": scores,
    }
    return check, largest_logit


def _load_export(folder: Path, adapters: Mapping[AdapterKey, Path], hardware: Hardware, name_task: bool) -> _PeftMethod:
    manifest = read_manifest(folder)
    if adapters:
        backbone = Generator(
            manifest["model"],
            hardware,
            revision=manifest["revision"],
            four_bit=manifest["four_bit"],
            chat_template=manifest["chat_template"],
            today=training_date(manifest),
            stock=True,
        )
    else:
        backbone = Generator(str(folder), hardware, today=training_date(manifest), stock=True)
    method_class = _PeftMethodWithTaskId if name_task and not manifest["router"] else _PeftMethod
    return method_class(backbone, adapters)


def _requests(
    predictor: Predictor,
    test_rows: Sequence[Example],
    probes: Sequence[Example],
    task: str,
    *,
    name_task: bool,
    whole_input: bool,
) -> list[Request]:
    """Return the requests of the test rows, and then those of the probes.

    A router may answer from a part of an input, which an export without one cannot. `whole_input` turns that off.
    """
    named_task, requests = task if name_task else None, []
    for examples, max_new_tokens in ((test_rows, None), (probes, _MAX_TOKENS)):
        routes = None
        if whole_input and predictor.router:
            routes = [replace(route, message=None) for route in predictor.route(examples, named_task)]
        requests += predictor.requests(examples, named_task, scoring=task, routes=routes, max_new_tokens=max_new_tokens)
    return requests


def _routes(predictor: Predictor, examples: Sequence[Example]) -> list[tuple[str | None, int | None, bool]]:
    return [(request.row.task, request.row.version, request.abstained) for request in predictor.requests(examples)]


def _mean_score(metric: str, answers: Sequence[Answer], test_rows: Sequence[Example]) -> float:
    """The answers to the probes come last, and are not scored."""
    return fmean(score_answer(metric, answer.text, row) for answer, row in zip(answers, test_rows, strict=False))


@torch.no_grad()
def _logit_differences(
    learner: Predictor,
    exported: Predictor,
    learner_requests: Sequence[Request],
    export_requests: Sequence[Request],
    answers: Sequence[Answer],
) -> list[torch.Tensor]:
    """Teacher-force both models on the learner's answers. Return each batch's largest difference and largest logit."""
    targets = [learner.tokens.encode_answer(answer.text)[:_MAX_TOKENS] for answer in answers]
    learner_rows, export_rows = (
        [replace(request.row, answer=ids) for request, ids in zip(requests, targets, strict=True)]
        for requests in (learner_requests, export_requests)
    )
    differences = []
    for indices in grouped(range(len(answers)), lambda i: (learner_rows[i].version, export_rows[i].version)):
        for positions in learner.backbone.batches([learner_rows[i] for i in indices], training=True):
            batch = [indices[position] for position in positions]
            expected = learner.backbone.logits(learner.method.condition([learner_rows[i] for i in batch]))
            actual = exported.backbone.logits(exported.method.condition([export_rows[i] for i in batch]))
            differences.append(torch.stack([(expected - actual).abs().max(), expected.abs().max()]))
    return differences
