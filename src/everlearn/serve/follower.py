"""The model being served, which follows the learner's folder."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from everlearn.backend.predictor import BasePredictor
from everlearn.config import Hardware
from everlearn.errors import UnknownNameError
from everlearn.learner.backends import AnyBackend, language_model, open_backend
from everlearn.lm.predictor import Predictor
from everlearn.serve.protocol import Refusal
from everlearn.store.records import LearnerConfig, Stage

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 60.0  # after a failure that left the files as they were, such as a lack of memory


@dataclass(frozen=True)
class Served:
    """One state of the learner. It never changes, so a request that began on it ends on it."""

    name: str
    config: LearnerConfig
    stages: list[Stage]
    predictor: BasePredictor
    language_model: Predictor | None
    """The same predictor, if it can generate text."""
    loaded_at: int

    @property
    def generator(self) -> Predictor:
        assert self.language_model is not None
        return self.language_model

    def models(self) -> dict[str, str | None]:
        """What `model` may be, and the task that each names."""
        itself: dict[str, str | None] = {} if self.predictor.needs_task else {self.name: None}
        models = itself | {f"{self.name}:{task}": task for task in self.predictor.specs}
        if self.language_model and self.language_model.method.traits.trains != "weights":  # the base is intact
            models.setdefault(f"{self.name}:base", None)
        return models

    def is_base(self, model: str | None) -> bool:
        """A task of that name takes precedence."""
        return model == f"{self.name}:base" and "base" not in self.predictor.specs

    def task_of(self, model: str | None) -> str | None:
        models, model = self.models(), model or self.name
        if model in models:
            return models[model]
        if model == self.name:
            message = f"This method must be told the task. Set model to one of: {', '.join(models)}."
            raise Refusal(400, "task_required", message, "model")
        raise Refusal(404, "model_not_found", str(UnknownNameError("model", model[:200], models)), "model")


class Follower:
    def __init__(self, path: Path, hardware: Hardware) -> None:
        self.path, self.hardware = path, hardware
        self.name = path.resolve().name if path.name in ("", "..") else path.name
        self.problem: str | None = None
        """Why the folder's newest state is not the one being served."""
        self._seen, self._tried = self._look(), time.monotonic()
        backend = open_backend(path, hardware)
        self.served: Served | None = self._load(backend, backend.require_stages())
        self._retired: Callable[[], object] = lambda: None

    def current(self) -> Served:
        if (served := self.served) is None:
            raise Refusal(503, "no_task", "The learner holds no task now. Teach it one.")
        return served

    def run(self, closing: threading.Event) -> None:
        while not closing.wait(POLL_SECONDS):
            self.check()

    def check(self) -> None:
        """Load a second model if the folder has changed, and swap only once it is whole."""
        try:
            seen = self._look()
            if seen != self._seen or (self.problem and time.monotonic() > self._tried + RETRY_SECONDS):
                self._seen, self._tried = seen, time.monotonic()
                self._follow()
                self.problem = None
        except Exception as error:
            if (problem := str(error) or type(error).__name__) != self.problem:
                log.warning("The learner changed but did not load, so nothing new is served: %s", problem)
            self.problem = problem
        if self._retired():  # hooks tie a model into cycles, and its last batch may still be running
            gc.collect()
            torch.cuda.empty_cache()

    def _follow(self) -> None:
        backend, old = open_backend(self.path, self.hardware), self.served
        stages = backend.stages()
        if old and (old.config.fixed_fields, old.stages) == (backend.config.fixed_fields, stages):
            return
        # A task that was forgotten must stop answering, even if it was the only one.
        self.served = self._load(backend, stages) if stages else None
        if old and old.language_model:
            self._retired = weakref.ref(old.language_model.backbone)
        log.info("Now serving %s", f"stage {stages[-1].number}" if stages else "nothing: no task is left")

    def _load(self, backend: AnyBackend, stages: list[Stage]) -> Served:
        predictor, generating = backend.predictor(stages), language_model(backend)
        generator = generating.predictor(stages) if generating else None
        return Served(self.name, backend.config, stages, predictor, generator, int(time.time()))

    def _look(self) -> list[tuple[Path, int, int, int]]:
        """Differs whenever the learner's files do, and is cheap enough to take every second."""
        found = []
        for path in sorted([self.path / "learner.json", *self.path.glob("stages/[!.]*/*")]):
            try:
                stat = path.stat()
            except (FileNotFoundError, NotADirectoryError):
                continue
            found.append((path, stat.st_ino, stat.st_size, stat.st_mtime_ns))
        return found
