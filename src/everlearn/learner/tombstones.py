"""The marks that erasure leaves in learner.json, so that repeated commands are safe. None of them reveals a name."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from everlearn.data.phrases import quoted
from everlearn.data.task import TaskSpec, known_labels
from everlearn.store.folder import Folder
from everlearn.store.records import LearnerConfig, Stage, task_specs

log = logging.getLogger(__name__)


def _checksum(folder: Folder, name: str) -> str:
    return folder.private.checksum(hashlib.sha256(name.encode()).hexdigest()[:16])


def with_forgotten_name(folder: Folder, config: LearnerConfig, name: str) -> LearnerConfig:
    return replace(config, forgotten_checksums=sorted({*config.forgotten_checksums, _checksum(folder, name)}))


def is_forgotten_name(folder: Folder, name: str) -> bool:
    """Return whether a task or label of this name may have been forgotten. A checksum is one byte, so a few collide."""
    checksums = folder.config().forgotten_checksums if folder.exists() else []
    return bool(checksums) and _checksum(folder, name) in checksums


def warn_of_forgotten_labels(folder: Folder, stages: Sequence[Stage], spec: TaskSpec) -> None:
    checksums = folder.config().forgotten_checksums if folder.exists() else []
    new_labels = set(spec.labels or ()).difference(known_labels(task_specs(stages).values())) if checksums else ()
    if returning := sorted(label for label in new_labels if _checksum(folder, label) in checksums):
        log.warning(
            "These rows may bring back labels that were forgotten or changed: %s. If so, forget or relabel them again.",
            quoted(returning, 5),
        )


def with_erased_calls(folder: Folder, config: LearnerConfig, stages: Iterable[Stage]) -> LearnerConfig:
    """Record the `learn` calls that made these stages."""
    calls = {folder.private.keyed_hash(stage.identity) for stage in stages if stage.identity}
    return replace(config, erased_calls=sorted({*config.erased_calls, *calls}))


def is_erased_call(folder: Folder, identity: str) -> bool:
    return folder.exists() and folder.private.keyed_hash(identity) in folder.config().erased_calls
