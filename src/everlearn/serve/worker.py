"""The request queue, and the one thread that runs the model. It admits waiting requests between any two tokens."""

import threading
import time
from collections.abc import Hashable, Sequence

from everlearn.components.adapters import grouped
from everlearn.lm.predictor import Predictor
from everlearn.serve.classification import ClassificationBatch
from everlearn.serve.config import ServerConfig
from everlearn.serve.errors import APIError
from everlearn.serve.generation import GenerationBatch
from everlearn.serve.job import Job, run_isolating_failures
from everlearn.serve.protocol import ClassifyRequest
from everlearn.serve.reloader import ModelReloader
from everlearn.serve.sequence_group import SequenceGroup

_BATCH_WAIT_FRACTION = 0.15  # an idle worker waits for a full batch for this fraction of the time that the last took


class Worker:
    """Schedules and runs jobs. `run` belongs to the worker's thread, and other threads may use the other members."""

    def __init__(self, reloader: ModelReloader, config: ServerConfig) -> None:
        self.reloader, self.config = reloader, config
        self.waiting: list[Job] = []
        self._condition = threading.Condition()
        self._generations: list[GenerationBatch] = []
        self._classifications: list[ClassificationBatch] = []
        self._closed = self._in_step = False
        self._expected_jobs, self._wait_deadline = 0, 0.0
        """How many jobs an idle worker waits for, and until when."""

    @property
    def running(self) -> list[Job]:
        generating = [group.job for batch in self._generations for group in batch.groups]
        return generating + [job for batch in self._classifications for job in batch.unfinished_jobs]

    @property
    def busy(self) -> bool:
        """Whether any accepted request is still to be answered."""
        with self._condition:
            return bool(self._in_step or self.waiting or self.running)

    def submit(self, job: Job) -> None:
        with self._condition:
            if len(self.waiting) >= self.config.max_queue:
                message = f"The queue is full: {self.config.max_queue} requests are waiting. Try again soon."
                raise APIError(503, "queue_full", message)
            self.waiting.append(job)
            self._condition.notify()

    def abort(self, job: Job) -> None:
        """Take a job out of the queue or, if it is running, stop it at its next token or slice of inputs."""
        with self._condition:
            job.finished = True
            if job in self.waiting:
                self.waiting.remove(job)

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._condition.notify()

    def run(self) -> None:
        while (jobs := self._take_waiting_jobs()) is not None:
            self._step(jobs)
            del jobs  # an idle worker must not keep the last requests' text

    def _take_waiting_jobs(self) -> list[Job] | None:
        """Block until there is work, and dequeue as many jobs as there is room for. Return None once closed."""
        with self._condition:
            self._in_step = False
            self._condition.wait_for(lambda: self.waiting or self._generations or self._classifications or self._closed)
            self._in_step = True
            if not (self._generations or self._classifications):
                # Clients that were just answered together are likely to ask again together. Without a short wait, the
                # first of them would get a whole forward pass to itself.
                timeout = self._wait_deadline - time.monotonic()
                self._condition.wait_for(lambda: len(self.waiting) >= self._expected_jobs, timeout)
            if self._closed:
                return None
            jobs, room = [], self.config.max_batch - sum(job.request.n for job in self.running)
            while self.waiting and room > 0:
                jobs.append(self.waiting.pop(0))
                room -= jobs[-1].request.n
            return jobs

    def _step(self, new_jobs: Sequence[Job]) -> None:
        """Start the new jobs, and advance every batch by one token or one slice of inputs."""
        started = time.monotonic()
        for jobs in grouped(new_jobs, _batch_key):
            run_isolating_failures(jobs, self._start)
        for classification in self._classifications:
            classification.step()
        if new_jobs or self._classifications:  # routing and classifying may have switched the model's adapters
            for generation in self._generations:
                generation.engine.invalidate_conditioning()
        self._classifications = [batch for batch in self._classifications if batch.unfinished_jobs]
        if new_jobs:
            just_answered = sum(job.finished for job in new_jobs)
            self._expected_jobs = min(self.config.max_batch, len(self.waiting) + just_answered)
            self._wait_deadline = time.monotonic() + _BATCH_WAIT_FRACTION * (time.monotonic() - started)
        for generation in self._generations:
            generation.step()
        self._generations = [batch for batch in self._generations if batch.groups]

    def _start(self, jobs: Sequence[Job]) -> None:
        """Start jobs that have the same `_batch_key`. They finish on the current model, even if it is then replaced."""
        served, request = self.reloader.require_model(), jobs[0].request
        predictor, abstain = served.lm_predictor, self.config.abstain
        if predictor is None or isinstance(request, ClassifyRequest):
            self._classifications.append(ClassificationBatch(served, jobs, abstain))
            return
        task, is_base = served.resolve_task(request.model), served.is_base_model(request.model)
        examples = [job.examples[0] for job in jobs]
        if is_base:
            prompts = predictor.base_requests(examples, request.max_tokens)
        else:
            prompts = predictor.requests(examples, task, max_new_tokens=request.max_tokens, abstain=abstain)
        other_prompts = predictor.other_requests(examples, prompts, request.max_tokens)
        groups = [
            SequenceGroup(job, predictor, served.stage, prompt, others, self.config.max_new_tokens)
            for job, prompt, others in zip(jobs, prompts, other_prompts, strict=True)
        ]
        # A method that mixes routes in one batch can leave single sequences unadapted, so it needs no second engine.
        self._generation_batch(predictor, adapters_off=is_base and not predictor.method.mixes_routes).add(groups)

    def _generation_batch(self, predictor: Predictor, adapters_off: bool) -> GenerationBatch:
        for batch in self._generations:
            if batch.predictor is predictor and batch.adapters_off == adapters_off:
                return batch
        self._generations.append(GenerationBatch(predictor, adapters_off))
        return self._generations[-1]


def _batch_key(job: Job) -> Hashable:
    """Jobs with the same key start together, so that the router reads all their inputs in one pass."""
    request = job.request
    return type(request), request.model, request.max_tokens, request.num_top_labels
