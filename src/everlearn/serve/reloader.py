"""Watches the learner's folder, and reloads the served model when the folder changes."""

import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from everlearn.config import Hardware
from everlearn.data.phrases import quoted
from everlearn.data.task import known_labels
from everlearn.learner.backends import open_backend
from everlearn.serve.errors import APIError
from everlearn.serve.served_model import ServedModel
from everlearn.store.records import task_specs

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
RETRY_SECONDS = 60.0  # a failed load is retried even if the files are unchanged, since memory may have been short


class ModelReloader:
    """Holds the model being served. The first one is loaded at once, and later ones by the thread that calls `run`."""

    def __init__(self, path: Path, hardware: Hardware, thresholds: Mapping[str, float] | None = None) -> None:
        self.path, self.hardware, self._thresholds = path, hardware, thresholds
        self.name = path.resolve().name if path.name in ("", "..") else path.name  # "." has no name
        self.load_error: str | None = None
        """Why the folder's newest state failed to load, if it did."""
        self._signature, self._last_attempt = self._folder_signature(), time.monotonic()
        backend = open_backend(path, hardware)
        self.served: ServedModel | None = ServedModel(self.name, backend, backend.require_stages(), thresholds)
        """None once the learner's last task has been forgotten."""
        self._previous_backbone: Callable[[], object] = lambda: None  # a weak reference, after a reload

    def require_model(self) -> ServedModel:
        if (served := self.served) is None:
            raise APIError(503, "no_task", "The learner holds no task now. Teach it one.")
        return served

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(POLL_SECONDS):
            self.poll()

    def poll(self) -> None:
        """Reload if the folder has changed. The old model keeps serving until the new one is fully loaded."""
        try:
            signature = self._folder_signature()
            retry_is_due = self.load_error is not None and time.monotonic() > self._last_attempt + RETRY_SECONDS
            if signature != self._signature or retry_is_due:
                self._signature, self._last_attempt = signature, time.monotonic()
                self._reload()
                self.load_error = None
        except Exception as error:
            message = str(error) or type(error).__name__
            if message != self.load_error:
                log.warning("The learner changed but did not load, so nothing new is served: %s", message)
            self.load_error = message
        # Hooks tie a model into reference cycles. Collect at each poll, as the old one may still be running a batch.
        if self._previous_backbone() is not None:
            gc.collect()
            torch.cuda.empty_cache()

    def _reload(self) -> None:
        backend, previous = open_backend(self.path, self.hardware), self.served
        stages = backend.stages()
        if previous and (previous.config.fixed_fields, previous.stages) == (backend.config.fixed_fields, stages):
            return
        # A task that was forgotten must stop answering, even if it was the only one.
        labels = set(known_labels(task_specs(stages).values()))
        thresholds = {label: value for label, value in (self._thresholds or {}).items() if label in labels}
        if gone := sorted(set(self._thresholds or ()) - labels):
            log.warning("The learner no longer has %s, so that threshold is not used.", quoted(gone))
        self.served = ServedModel(self.name, backend, stages, thresholds) if stages else None
        if previous and previous.lm_predictor:
            self._previous_backbone = weakref.ref(previous.lm_predictor.backbone)
        log.info("Now serving %s", f"stage {stages[-1].number}" if stages else "nothing: no task is left")

    def _folder_signature(self) -> list[tuple[Path, int, int, int]]:
        """Return a value that changes whenever the learner's files do, and is cheap enough to compute every second."""
        signature = []
        # A stage folder whose name starts with a dot is not committed.
        for path in sorted([self.path / "learner.json", *self.path.glob("stages/[!.]*/*")]):
            try:
                stat = path.stat()
            except (FileNotFoundError, NotADirectoryError):
                continue
            signature.append((path, stat.st_ino, stat.st_size, stat.st_mtime_ns))
        return signature
