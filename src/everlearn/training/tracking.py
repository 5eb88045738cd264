"""Training metrics for TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from everlearn import distributed
from everlearn.errors import InputError, UnknownNameError

TRACKERS = ("tensorboard", "wandb", "mlflow")
Track = Callable[[dict[str, float], int], None]


def check_tracker(name: str | None) -> None:
    if name is not None and name not in TRACKERS:
        raise UnknownNameError("tracker", name, TRACKERS)
    if name is not None and find_spec(name) is None:
        raise InputError(f"--track {name} needs the {name} package. Run: pip install {name}")


@contextmanager
def tracking(name: str | None, folder: Path, run: str) -> Iterator[Track | None]:
    """A function that logs numbers at a step. It is given no text of the data."""
    if name is None or distributed.rank():
        yield None
        return
    from accelerate import PartialState
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    PartialState()  # the trackers log through it
    project = folder.resolve().name
    make = LOGGER_TYPE_TO_CLASS[name]
    tracker = {
        "tensorboard": lambda: make(run, folder / "logs"),
        "wandb": lambda: make(project, name=run),
        "mlflow": lambda: make(project, run_name=run),
    }[name]()
    tracker.start()
    try:
        yield lambda values, step: tracker.log(values, step=step)
    finally:
        tracker.finish()
