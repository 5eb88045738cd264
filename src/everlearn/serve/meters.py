"""What `/metrics` tells Prometheus. No request's text goes into it."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from everlearn.serve.protocol import Ask
from everlearn.serve.replies import Result
from everlearn.serve.worker import Worker

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Meters(Collector):
    def __init__(self, worker: Worker) -> None:
        self.registry = ours = CollectorRegistry()
        self._follower = follower = worker.follower
        self.requests = Counter("everlearn_requests", "By HTTP status.", ["status"], registry=ours)
        self._answers = Counter("everlearn_answers", "Inputs, by route.", ["outcome", "task"], registry=None)
        ours.register(self)
        self._tokens = Counter("everlearn_tokens", "Of completions.", ["kind"], registry=ours)
        self._seconds = Histogram(
            "everlearn_request_seconds", "From arrival to the whole answer.", buckets=_SECONDS, registry=ours
        )
        for outcome in ("abstained", "base"):  # a share of these is defined from the start
            self._answers.labels(outcome, "")
        for name, about, read in (
            ("waiting", "Requests in the queue.", lambda: len(worker.waiting)),
            ("running", "Requests being written.", lambda: len(worker.running)),
            ("stage", "The one served, or 0.", lambda: served.stages[-1].number if (served := follower.served) else 0),
            ("stale", "1 if the folder's newest state did not load.", lambda: bool(follower.problem)),
        ):
            Gauge(f"everlearn_{name}", about, registry=ours).set_function(read)

    def collect(self) -> Iterator[Metric]:
        """The answers' counters, without those of a task that the learner no longer has: its name may be erased."""
        served = self._follower.served
        tasks = {sample.labels["task"] for metric in self._answers.collect() for sample in metric.samples}
        for task in tasks.difference(served.predictor.specs if served else (), [""]):
            self._answers.remove_by_labels({"task": task})
        yield from self._answers.collect()

    def answered(self, ask: Ask, result: Result, arrived: float) -> None:
        self.requests.labels("200").inc()
        self._seconds.observe(time.monotonic() - arrived)
        self._tokens.labels("prompt").inc(result.prompt_tokens)
        self._tokens.labels("completion").inc(result.completion_tokens)
        served = self._follower.served
        if served is None or served.is_base(ask.model):
            return
        for one in result.facts.get("data", [result.facts]):
            strange = one["task"] is None and served.predictor.falls_back_to_base
            outcome = "abstained" if one["abstained"] else "base" if strange else "answered"
            self._answers.labels(outcome, one["task"] or "").inc()
