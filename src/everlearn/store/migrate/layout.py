"""Reads what formats 1 and 2 stored in the open, and format 3 stores in private/ or as keyed checksums."""

from pathlib import Path

from everlearn.results import UnfinishedStage
from everlearn.store import files

UNFINISHED_FOLDERS = ("resume", "refused")
"""These held the checkpoints of interrupted stages, and of stages that the gate rejected."""


def refused_stages(folder: Path) -> list[UnfinishedStage]:
    """Return the records of the stages that the gate rejected, in a learner that has not been upgraded."""
    return [files.read_json(path) for path in sorted(folder.glob("refused/[!.]*.json"))]


def forgotten_name_hashes(folder: Path) -> list[str]:
    """Return the plain hashes of the names that were given to `forget`."""
    return files.read_json(folder / "learner.json").get("forgotten_tasks", [])
