"""A request as the worker sees it, and the rule that one bad request must not fail its whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from everlearn.data.task import Example
from everlearn.serve.errors import APIError, to_api_error
from everlearn.serve.protocol import BaseRequest
from everlearn.serve.responses import RequestOutput, TextDelta

Event = TextDelta | RequestOutput | APIError
"""A job emits any number of text deltas, and then either its output or an error."""


@dataclass(eq=False)
class Job:
    """A parsed request, with the callback through which the worker's thread answers it."""

    request: BaseRequest
    examples: Sequence[Example]
    """The inputs. Only /v1/classify can have more than one."""
    emit: Callable[[Event], object]
    seed: int
    finished: bool = False
    """Whether the job has succeeded, has failed, or was aborted because its client disconnected."""

    def finish(self, event: RequestOutput | APIError) -> None:
        if not self.finished:
            self.finished = True
            self.emit(event)


def run_isolating_failures(jobs: Sequence[Job], run: Callable[[Sequence[Job]], object]) -> None:
    """Run the jobs as one batch. If that fails, retry each unfinished job alone, so that only a faulty one fails."""
    try:
        run(jobs)
        return
    except Exception as error:
        if len(jobs) == 1:
            jobs[0].finish(to_api_error(error))
    # Retry outside the handler, whose traceback holds the tensors of a batch that may have run out of memory.
    for job in jobs:
        if not job.finished:
            run_isolating_failures([job], run)
