"""The one thread that runs the model. Between two tokens it takes in whatever is waiting."""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext

from everlearn.components.adapters import grouped
from everlearn.lm.batched import make_engine, prompt_batches
from everlearn.models.decoding import Engine, SequenceState
from everlearn.serve.follower import Follower, Served
from everlearn.serve.job import Job, Writing, together_or_alone
from everlearn.serve.labelling import Labelling, top_of
from everlearn.serve.limits import Limits
from everlearn.serve.protocol import Classify, Refusal

log = logging.getLogger(__name__)

_PATIENCE = 0.15  # of the time that the last batch took


class _Lane:
    """The jobs that run on one state of the learner, or with its adapters off."""

    def __init__(self, served: Served, unadapted: bool) -> None:
        self.served, self.unadapted, self.method = served, unadapted, served.generator.method
        self.engine = self._new_engine()
        self.writings: list[Writing] = []
        self.unread: deque[list[SequenceState]] = deque()
        """Batches of prompts that wait for room in the engine's cache."""

    def add(self, writings: Sequence[Writing]) -> None:
        self.writings += writings
        self.unread += self._batches(writings)

    def step(self) -> None:
        with self.method.backbone.unadapted() if self.unadapted else nullcontext():
            if not self._stepped():
                self._each_alone()
        self.writings = [one for one in self.writings if not one.job.over]

    def _new_engine(self) -> Engine:
        return Engine(self.method.backbone) if self.unadapted else make_engine(self.method)

    def _batches(self, writings: Sequence[Writing]) -> list[list[SequenceState]]:
        return prompt_batches(self.method, [writer for one in writings for writer in one.writers if not writer.done])

    def _stepped(self) -> bool:
        """False if a pass failed. Its tensors are then gone, in case memory ran out."""
        try:
            while self.unread and self.engine.has_room(self.unread[0]):
                self.engine.add(self.unread.popleft())
            if self.engine.sequences:
                self.engine.step()
        except Exception as error:
            log.warning("A pass failed with %s. Its requests are answered one at a time.", type(error).__name__)
            return False
        return True

    def _each_alone(self) -> None:
        """Each job is begun again and run by itself, so that only one at fault is refused."""
        self.unread.clear()
        for writing in (one for one in self.writings if not one.job.over):
            self.engine = self._new_engine()
            try:
                for batch in self._batches([writing]):
                    self.engine.add(batch)
                    self.engine.finish()
            except Exception as error:
                writing.job.end(Refusal.of(error))
        self.engine = self._new_engine()


class Worker:
    def __init__(self, follower: Follower, limits: Limits) -> None:
        self.follower, self.limits = follower, limits
        self.waiting: list[Job] = []
        self._changed = threading.Condition()
        self._lanes: list[_Lane] = []
        self._labellings: list[Labelling] = []
        self._closed = self._in_turn = False
        self._expected, self._patient = 0, 0.0
        """How many jobs the next batch waits for, and until when."""

    @property
    def running(self) -> list[Job]:
        writing = [writing.job for lane in self._lanes for writing in lane.writings]
        return writing + [job for labelling in self._labellings for job in labelling.jobs]

    @property
    def busy(self) -> bool:
        """Whether any request that it has accepted is still to be answered."""
        with self._changed:
            return bool(self._in_turn or self.waiting or self.running)

    def submit(self, job: Job) -> None:
        with self._changed:
            if len(self.waiting) >= self.limits.max_queue:
                message = f"The queue is full: {self.limits.max_queue} requests are waiting. Try again soon."
                raise Refusal(503, "queue_full", message)
            self.waiting.append(job)
            self._changed.notify()

    def withdraw(self, job: Job) -> None:
        """Nobody waits for the job any more. It gives up its place, or stops at its next token or slice of inputs."""
        with self._changed:
            job.over = True
            if job in self.waiting:
                self.waiting.remove(job)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def run(self) -> None:
        while self._turn():
            pass

    def _turn(self) -> bool:
        with self._changed:
            self._in_turn = False
            self._changed.wait_for(lambda: self.waiting or self._lanes or self._labellings or self._closed)
            self._in_turn = True
            if not (self._lanes or self._labellings):
                # Clients that were just answered together are about to ask again. The first would get a pass to itself.
                self._changed.wait_for(lambda: len(self.waiting) >= self._expected, self._patient - time.monotonic())
            if self._closed:
                return False
            jobs, room = [], self.limits.max_batch - sum(job.ask.n for job in self.running)
            while self.waiting and room > 0:
                jobs.append(self.waiting.pop(0))
                room -= jobs[-1].ask.n
        started = time.monotonic()
        self._admit(jobs)
        for labelling in self._labellings:
            labelling.step()
        for lane in self._lanes if jobs or self._labellings else ():
            lane.engine.invalidate_conditioning()
        self._labellings = [labelling for labelling in self._labellings if labelling.jobs]
        if jobs:
            self._expected = min(self.limits.max_batch, len(self.waiting) + sum(job.over for job in jobs))
            self._patient = time.monotonic() + _PATIENCE * (time.monotonic() - started)
        for lane in self._lanes:
            lane.step()
        self._lanes = [lane for lane in self._lanes if lane.writings]
        return True

    def _admit(self, jobs: Sequence[Job]) -> None:
        """A job ends on the state that it began on, whatever is served by then."""
        for alike in grouped(jobs, lambda job: (type(job.ask), job.ask.model, job.ask.max_tokens, top_of(job))):
            together_or_alone(alike, self._begin)

    def _begin(self, alike: Sequence[Job]) -> None:
        """Of jobs that ask alike, so that a router reads them all in one pass."""
        served, ask = self.follower.current(), alike[0].ask
        task, base = served.task_of(ask.model), served.is_base(ask.model)
        if isinstance(ask, Classify) or served.language_model is None:
            self._labellings.append(Labelling(served, alike, self.limits.abstain))
            return
        predictor, examples, most = served.generator, [job.examples[0] for job in alike], ask.max_tokens
        if base:
            requests = predictor.base_requests(examples, most)
        else:
            requests = predictor.requests(examples, task, max_new_tokens=most, abstain=self.limits.abstain)
        others = predictor.other_requests(examples, requests, most)
        writings = [Writing(job, served, own, more) for job, own, more in zip(alike, requests, others, strict=True)]
        for writing in writings:
            writing.begin(self.limits.max_new_tokens)
        self._lane(served, base and not predictor.method.mixes_routes).add(writings)

    def _lane(self, served: Served, unadapted: bool) -> _Lane:
        for lane in self._lanes:
            if lane.served is served and lane.unadapted == unadapted:
                return lane
        self._lanes.append(_Lane(served, unadapted))
        return self._lanes[-1]
