"""Logs training metrics to TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from everlearn import distributed
from everlearn.caller import argument
from everlearn.errors import InputError, UnknownNameError

TRACKERS = ("tensorboard", "wandb", "mlflow")
LogMetrics = Callable[[dict[str, float], int], None]


def check_tracker(name: str | None) -> None:
    """Raise an error if the tracker is unknown or its package is not installed."""
    if name is None:
        return
    if name not in TRACKERS:
        raise UnknownNameError("tracker", name, TRACKERS, argument="track")
    if find_spec(name) is None:
        raise InputError(
            f"{argument('track', name)} needs the {name} package. Run: pip install {name}", argument="track"
        )


@contextmanager
def tracking(name: str | None, folder: Path, run: str) -> Iterator[LogMetrics | None]:
    """Start a run and yield a function that logs metrics at a step. The tracker never sees the data's text.

    Yields None if `name` is None, and on every process but rank 0.
    """
    if name is None or distributed.rank() != 0:
        yield None
        return
    from accelerate import PartialState
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    PartialState()  # the trackers log through it
    project = folder.resolve().name
    tracker_class = LOGGER_TYPE_TO_CLASS[name]
    if name == "tensorboard":
        tracker = tracker_class(run, folder / "logs")
    elif name == "wandb":
        tracker = tracker_class(project, name=run)
    else:
        tracker = tracker_class(project, run_name=run)
    tracker.start()
    try:
        yield lambda values, step: tracker.log(values, step=step)
    finally:
        tracker.finish()
