"""Encrypts the sensitive fields of stage and score records, which are stored outside private/.

A hash of a few rows could confirm a guess at those rows. So such hashes (a stage's `identity` is one), the test
file's path and any saved predictions are moved into one encrypted field, `sealed`.
"""

from dataclasses import asdict
from typing import Any

from everlearn.store import files
from everlearn.store.private import PrivateFolder
from everlearn.store.records import Score, Stage

_TASK_FIELDS = ("train_sha256", "test_sha256", "test_source")


def seal_stage(stage: Stage, private: PrivateFolder | None) -> dict[str, Any]:
    """Return the JSON to store for a stage. Without `private`, as in a serving copy, sensitive fields are dropped."""
    record = asdict(stage)
    tasks = [{name: task.pop(name) for name in _TASK_FIELDS} for task in record["tasks"]]
    fields = {"identity": record.pop("identity"), "tasks": tasks}
    return record | {"sealed": private.seal(fields) if private else ""}


def unseal_stage(record: dict[str, Any], private: PrivateFolder) -> dict[str, Any]:
    """Restore a stored stage's sensitive fields, or fill in placeholders if they cannot be decrypted."""
    if "sealed" not in record:  # formats 1 and 2 stored these fields unencrypted
        return record
    placeholders = {"train_sha256": "", "test_sha256": _placeholder_hash(record)}
    fields = private.unseal(record["sealed"]) or {"tasks": [placeholders] * len(record["tasks"])}
    tasks = [task | task_fields for task, task_fields in zip(record["tasks"], fields["tasks"], strict=True)]
    return record | fields | {"tasks": tasks}


def seal_score(score: Score, private: PrivateFolder | None) -> dict[str, Any]:
    """Return the JSON to store for a score. Without `private`, sensitive fields are dropped."""
    record = asdict(score)
    fields = {name: record.pop(name) for name in ("test_sha256", "predictions")}
    if private is None:
        return record | {"sealed": ""}
    # An empty list lets `status` report that predictions are kept, even when it cannot decrypt them.
    return record | {"predictions": None if score.predictions is None else [], "sealed": private.seal(fields)}


def unseal_score(record: dict[str, Any], private: PrivateFolder) -> dict[str, Any]:
    """Restore a stored score's sensitive fields, or fill in a placeholder if they cannot be decrypted."""
    if "sealed" not in record:  # formats 1 and 2 stored these fields unencrypted
        return record
    return record | (private.unseal(record["sealed"]) or {"test_sha256": _placeholder_hash(record)})


def _placeholder_hash(record: dict[str, Any]) -> str:
    """Return a substitute for `test_sha256`. It differs for different test rows, so reports do not mix them up."""
    return files.sha256_of_json(record["sealed"] or record)  # `sealed` is empty in a serving copy
