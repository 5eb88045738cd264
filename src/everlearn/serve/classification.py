"""Runs the requests that `predict` can answer whole: /v1/classify, and any completion on a classifier."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace

from everlearn.data.task import Example
from everlearn.results import Prediction
from everlearn.serve.errors import APIError
from everlearn.serve.job import Job, run_isolating_failures
from everlearn.serve.protocol import ClassifyRequest
from everlearn.serve.responses import RequestOutput, TokenLogprob
from everlearn.serve.served_model import ServedModel
from everlearn.serve.structured_output import label_choice, label_text

_MAX_SLICE_INPUTS, _MAX_SLICE_CHARACTERS = 32, 8192


class ClassificationBatch:
    """Jobs that have the same `model` and want the same number of top labels.

    Each `step` classifies one slice of their inputs, so a long request neither blocks others nor outlives its client.
    """

    def __init__(self, served: ServedModel, jobs: Sequence[Job], abstain: float | None) -> None:
        request = jobs[0].request
        self._served, self._abstain, self._top = served, abstain, request.num_top_labels
        self._task = served.resolve_task(request.model)
        specs = [spec for name, spec in served.predictor.specs.items() if self._task in (None, name)]
        if served.is_base_model(request.model) or any(spec.labels is None for spec in specs):
            raise APIError(400, "not_labels", "This model answers in free text. Use /v1/chat/completions.", "model")
        shortest_first = sorted(jobs, key=lambda job: sum(len(example.text) for example in job.examples))
        self._predictions: dict[Job, list[Prediction]] = {job: [] for job in shortest_first}

    @property
    def unfinished_jobs(self) -> list[Job]:
        return [job for job in self._predictions if not job.finished]

    def step(self) -> None:
        inputs = self._next_slice()
        if inputs:
            run_isolating_failures(list(inputs), lambda jobs: self._classify({job: inputs[job] for job in jobs}))

    def _next_slice(self) -> dict[Job, list[Example]]:
        """Return the next inputs of each job. A slice takes its first input, however long that is."""
        inputs: dict[Job, list[Example]] = {}
        count = characters = 0
        for job in self.unfinished_jobs:
            for example in job.examples[len(self._predictions[job]) :]:
                count, characters = count + 1, characters + len(example.text)
                if inputs and (count > _MAX_SLICE_INPUTS or characters > _MAX_SLICE_CHARACTERS):
                    return inputs
                inputs.setdefault(job, []).append(example)
        return inputs

    def _classify(self, inputs: dict[Job, list[Example]]) -> None:
        examples = [example for job_examples in inputs.values() for example in job_examples]
        new = iter(self._served.predictor.predict(examples, self._task, abstain=self._abstain, top=self._top))
        for job, job_examples in inputs.items():
            predictions = self._predictions[job] + [next(new) for _ in job_examples]
            if len(predictions) == len(job.examples):
                job.finish(self._output(job, predictions))
            self._predictions[job] = predictions  # only now, so that a retry after an error repeats this slice

    def _output(self, job: Job, predictions: list[Prediction]) -> RequestOutput:
        """Build a job's result. In a completion, the label is the text, and it counts as a single token."""
        request, stage = job.request, self._served.stage
        if isinstance(request, ClassifyRequest):
            return RequestOutput(stage=stage, predictions=predictions)
        [prediction] = predictions
        label, confidence, abstained = prediction["prediction"], prediction["confidence"], prediction["abstained"]
        choice = label_choice(request, label, confidence, abstained)
        if request.num_logprobs is not None:
            top_logprobs = [(top["label"], _safe_log(top["confidence"])) for top in prediction.pop("labels", ())]
            token = TokenLogprob(label_text(label), _safe_log(confidence or 0.0), top_logprobs)
            choice = replace(choice, logprobs=[] if abstained else [token])
        return RequestOutput(
            stage=stage,
            choices=[choice] * request.n,
            prompt_tokens=self._served.predictor.count_tokens(job.examples[0].prompt),
            details=dict(prediction),
        )


def _safe_log(probability: float) -> float:
    """Return a logarithm that is finite even for 0, since JSON has no infinity."""
    return math.log(max(probability, sys.float_info.min))
