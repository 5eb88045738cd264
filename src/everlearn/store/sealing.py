"""Records as they are stored. A hash of a few rows would confirm a guess at them, so such fields are encrypted."""

from dataclasses import asdict
from typing import Any

from everlearn.store import files
from everlearn.store.private import PrivateFolder
from everlearn.store.records import Score, Stage

_TASK_FIELDS = ("train_sha256", "test_sha256", "test_source")


def sealed_stage(stage: Stage, private: PrivateFolder | None) -> dict[str, Any]:
    """Without `private`, the fields are left out, as in a copy for serving."""
    record = asdict(stage)
    tasks = [{name: task.pop(name) for name in _TASK_FIELDS} for task in record["tasks"]]
    fields = {"identity": record.pop("identity"), "tasks": tasks}
    return record | {"sealed": private.seal(fields) if private else ""}


def unsealed_stage(record: dict[str, Any], private: PrivateFolder) -> dict[str, Any]:
    if "sealed" not in record:
        return record
    unknown = {"train_sha256": "", "test_sha256": _stand_in(record)}
    fields = private.unseal(record["sealed"]) or {"tasks": [unknown] * len(record["tasks"])}
    tasks = [task | hidden for task, hidden in zip(record["tasks"], fields["tasks"], strict=True)]
    return record | fields | {"tasks": tasks}


def sealed_score(score: Score, private: PrivateFolder | None) -> dict[str, Any]:
    record = asdict(score)
    fields = {name: record.pop(name) for name in ("test_sha256", "predictions")}
    if private is None:
        return record | {"sealed": ""}
    # An empty list lets `status` say that answers are kept, even where it cannot read them.
    return record | {"predictions": None if score.predictions is None else [], "sealed": private.seal(fields)}


def unsealed_score(record: dict[str, Any], private: PrivateFolder) -> dict[str, Any]:
    if "sealed" not in record:
        return record
    return record | (private.unseal(record["sealed"]) or {"test_sha256": _stand_in(record)})


def _stand_in(record: dict[str, Any]) -> str:
    """Replaces a hash that cannot be read, so that a report never takes different test rows for the same ones."""
    return files.sha256_of_json(record["sealed"] or record)
