"""Where formats 1 and 2 kept what format 3 keeps in private/."""

from pathlib import Path
from typing import Any

from everlearn.store import files

UNFINISHED_FOLDERS = ("resume", "refused")


def refused_stages(learner: Path) -> list[dict[str, Any]]:
    return [files.read_json(path) for path in sorted(learner.glob("refused/[!.]*.json"))]


def forgotten_name_hashes(learner: Path) -> list[str]:
    return files.read_json(learner / "learner.json").get("forgotten_tasks", [])
