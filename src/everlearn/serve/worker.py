"""The one thread that runs the model. Whatever is waiting when it comes free is its next batch."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from everlearn.components.adapters import grouped
from everlearn.inference.predictor import Request
from everlearn.models.generation import Generated
from everlearn.serve.follower import Follower, Served
from everlearn.serve.job import Job
from everlearn.serve.limits import Limits
from everlearn.serve.protocol import Classify, Refusal


class Worker:
    def __init__(self, follower: Follower, limits: Limits) -> None:
        self.follower, self.limits = follower, limits
        self.waiting: list[Job] = []
        self._changed = threading.Condition()
        self._batch: list[Job] = []
        self._closed = False

    def submit(self, job: Job) -> None:
        with self._changed:
            if len(self.waiting) >= self.limits.max_queue:
                message = f"The queue is full: {self.limits.max_queue} requests are waiting. Try again soon."
                raise Refusal(503, "queue_full", message)
            self.waiting.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        """Nobody waits for the job any more. It gives up its place, or stops at its next token."""
        with self._changed:
            job.over = True
            if job in self.waiting:
                self.waiting.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            for job in self._batch:
                job.over = True
            self._changed.notify()

    def run(self) -> None:
        while True:
            with self._changed:
                self._batch = []
                self._changed.wait_for(lambda: self.waiting or self._closed)
                if self._closed:
                    return
                size = self.limits.max_batch
                self._batch, self.waiting = self.waiting[:size], self.waiting[size:]
            _together_or_alone(self._batch, self._answer)

    def _answer(self, jobs: Sequence[Job]) -> None:
        served = self.follower.current()
        whole = [job for job in jobs if isinstance(job.ask, Classify) or served.predictor.method.traits.solves]
        for alike in grouped(whole, lambda job: (job.ask.model, getattr(job.ask, "top", None))):
            _together_or_alone(alike, lambda some: self._classify(served, some))
        if not (jobs := [job for job in jobs if job not in whole]):
            return
        requests: dict[Job, Request] = {}
        for alike in grouped(jobs, lambda job: (job.ask.model, job.ask.max_tokens)):
            _together_or_alone(alike, lambda some: requests.update(self._encode(served, some)))
        ready, heard = list(requests), {}

        def listen(index: int, so_far: Generated) -> bool:
            job = ready[index]
            heard[job] = so_far
            return job.over or job.hear(served, requests[job], so_far)

        served.predictor.answer(list(requests.values()), listen)
        for job in ready:
            if not job.over:  # it ran out of the model's positions
                job.finish(served, requests[job], heard[job])

    def _classify(self, served: Served, alike: Sequence[Job]) -> None:
        task, specs = served.task_of(alike[0].ask.model), served.predictor.specs
        if any(spec.labels is None for name, spec in specs.items() if task in (None, name)):
            raise Refusal(400, "not_labels", "This model answers in free text. Use /v1/chat/completions.", "model")
        examples, top = [one for job in alike for one in job.examples], getattr(alike[0].ask, "top", None)
        answers = iter(served.predictor.predict(examples, task, abstain=self.limits.abstain, top=top))
        for job in alike:
            job.classified(served, [next(answers) for _ in job.examples])

    def _encode(self, served: Served, alike: Sequence[Job]) -> dict[Job, Request]:
        """Of jobs with one `model` and one `max_tokens`, so that a router reads them all in one pass."""
        task, most = served.task_of(alike[0].ask.model), alike[0].ask.max_tokens
        examples = [job.examples[0] for job in alike]
        plain = served.predictor.requests(examples, task, max_new_tokens=most, abstain=self.limits.abstain)
        for job, others in zip(alike, served.predictor.each_answer(examples, plain, most), strict=True):
            job.others = others
        requests = {}
        for job, request in zip(alike, plain, strict=True):
            decoding = replace(
                request.decoding,
                max_new_tokens=min(request.decoding.max_new_tokens, self.limits.max_new_tokens),
                temperature=job.ask.temperature,
                top_p=job.ask.top_p,
                seed=job.seed,
            )
            requests[job] = replace(request, decoding=decoding)
        return requests


def _together_or_alone(jobs: Sequence[Job], work: Callable[[Sequence[Job]], object]) -> None:
    """If the work fails, each unfinished job gets another try by itself, so only one at fault is refused."""
    try:
        work(jobs)
        return
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].end(Refusal.of(error))
    # Outside the handler, whose traceback holds the tensors of a batch that may have run out of memory.
    for job in jobs:
        if not job.over:
            _together_or_alone([job], work)
