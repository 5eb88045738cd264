"""Requests for labels, answered a slice at a time so that a long one neither blocks others nor outlives its client."""

from collections.abc import Sequence

from everlearn.data.task import Example
from everlearn.results import Prediction
from everlearn.serve.follower import Served
from everlearn.serve.job import Job, together_or_alone
from everlearn.serve.protocol import Classify, Refusal

_SLICE_INPUTS, _SLICE_CHARACTERS = 32, 8192


class Labelling:
    """Jobs that ask alike, on one state of the learner."""

    def __init__(self, served: Served, jobs: Sequence[Job], abstain: float | None) -> None:
        model = jobs[0].ask.model
        self.served, self.task, self.abstain = served, served.task_of(model), abstain
        specs = [spec for name, spec in served.predictor.specs.items() if self.task in (None, name)]
        if served.is_base(model) or any(spec.labels is None for spec in specs):
            raise Refusal(400, "not_labels", "This model answers in free text. Use /v1/chat/completions.", "model")
        shortest_first = sorted(jobs, key=lambda job: sum(len(example.text) for example in job.examples))
        self._answers: dict[Job, list[Prediction]] = {job: [] for job in shortest_first}

    @property
    def jobs(self) -> list[Job]:
        """Those that are still waited for."""
        return [job for job in self._answers if not job.over]

    def step(self) -> None:
        inputs = self._next_slice()
        if inputs:
            together_or_alone([*inputs], lambda jobs: self._answer({job: inputs[job] for job in jobs}))

    def _next_slice(self) -> dict[Job, list[Example]]:
        inputs: dict[Job, list[Example]] = {}
        count = characters = 0
        for job in self.jobs:
            for example in job.examples[len(self._answers[job]) :]:
                count, characters = count + 1, characters + len(example.text)
                if inputs and (count > _SLICE_INPUTS or characters > _SLICE_CHARACTERS):
                    return inputs
                inputs.setdefault(job, []).append(example)
        return inputs

    def _answer(self, inputs: dict[Job, list[Example]]) -> None:
        examples, top = [example for some in inputs.values() for example in some], top_of(next(iter(inputs)))
        answers = iter(self.served.predictor.predict(examples, self.task, abstain=self.abstain, top=top))
        for job, some in inputs.items():
            so_far = self._answers[job] + [next(answers) for _ in some]
            if len(so_far) == len(job.examples):
                job.classified(self.served, so_far)
            self._answers[job] = so_far


def top_of(job: Job) -> int | None:
    """How many of the likeliest labels it wants."""
    return job.ask.top if isinstance(job.ask, Classify) else job.ask.alternatives
