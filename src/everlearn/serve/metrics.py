"""The Prometheus metrics at `/metrics`. No request's text goes into them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from everlearn.serve.protocol import BaseRequest
from everlearn.serve.responses import RequestOutput
from everlearn.serve.worker import Worker

_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class ServerMetrics(Collector):
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        self._reloader = reloader = worker.reloader
        self._requests = Counter("everlearn_requests", "Requests, by HTTP status.", ["status"], registry=registry)
        # This counter reaches the registry through `collect`.
        self._answers = Counter("everlearn_answers", "Inputs, by outcome and task.", ["outcome", "task"], registry=None)
        registry.register(self)
        self._tokens = Counter("everlearn_tokens", "Prompt and completion tokens.", ["kind"], registry=registry)
        self._latency = Histogram(
            "everlearn_request_seconds",
            "Time from a request's arrival to its whole answer.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        for outcome in ("abstained", "base"):  # start at 0, so that their share of all answers is always defined
            self._answers.labels(outcome, "")
        for name, description, read in (
            ("waiting", "Requests in the queue.", lambda: len(worker.waiting)),
            ("running", "Requests being answered.", lambda: len(worker.running)),
            ("stage", "The stage being served, or 0.", lambda: served.stage if (served := reloader.served) else 0),
            ("stale", "1 if the folder's newest state did not load.", lambda: bool(reloader.load_error)),
        ):
            Gauge(f"everlearn_{name}", description, registry=registry).set_function(read)

    def collect(self) -> Iterator[Metric]:
        """Yield the answer counters, after dropping those of forgotten tasks, whose names may have been erased."""
        served = self._reloader.served
        current_tasks = served.predictor.specs if served else {}
        counted_tasks = {sample.labels["task"] for metric in self._answers.collect() for sample in metric.samples}
        for task in counted_tasks:
            if task and task not in current_tasks:
                self._answers.remove_by_labels({"task": task})
        yield from self._answers.collect()

    def record_status(self, status: int) -> None:
        self._requests.labels(status).inc()

    def record_success(self, request: BaseRequest, output: RequestOutput, arrival_time: float) -> None:
        self.record_status(200)
        self._latency.observe(time.monotonic() - arrival_time)
        self._tokens.labels("prompt").inc(output.prompt_tokens)
        self._tokens.labels("completion").inc(output.completion_tokens)
        served = self._reloader.served
        if served is None or served.is_base_model(request.model):
            return
        answers: Sequence[Mapping[str, Any]] = output.predictions or [output.details]
        for answer in answers:
            if answer["abstained"]:
                outcome = "abstained"
            elif answer["task"] is None and served.predictor.falls_back_to_base:
                outcome = "base"
            else:
                outcome = "answered"
            self._answers.labels(outcome, answer["task"] or "").inc()
