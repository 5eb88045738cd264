"""Stages that were interrupted, or that the gate rejected. Their checkpoints are kept until a stage is committed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from everlearn.errors import InputError
from everlearn.results import UnfinishedStage
from everlearn.store import files
from everlearn.store.private import PrivateFolder

_RECORD = "stage.json"


@dataclass(frozen=True)
class Workspace:
    """The directory in private/ where one stage saves its checkpoints while it trains."""

    path: Path
    private: PrivateFolder

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"


class UnfinishedStages:
    def __init__(self, private: PrivateFolder) -> None:
        self.private, self.path = private, private.path / "unfinished"

    def workspace(self, key: str) -> Workspace:
        """Return the workspace of the stage with this `checkpoint_key`, so that the same call resumes from it."""
        return Workspace(self.path / self.private.keyed_hash(files.sha256_of_json(key)[:16])[:16], self.private)

    def describe(self, workspace: Workspace, tasks: Sequence[str], losses: Sequence[str] = ()) -> None:
        """Record the stage for `status`. `losses` are the gate's reasons. Without any, it counts as interrupted."""
        self.private.write(workspace.path / _RECORD, json.dumps({"tasks": tasks, "losses": losses}).encode())

    def records(self) -> list[UnfinishedStage]:
        """Return the record of each unfinished stage that this process can read."""
        records = []
        for path in sorted(self.path.glob(f"[!.]*/{_RECORD}")) if self.private.is_open() else ():
            try:
                records.append(json.loads(self.private.read(path)))
            except (InputError, ValueError):  # the writer has just deleted it, or it is damaged
                continue
        return records

    def abandon(self, workspace: Workspace, *, keep_checkpoint: bool) -> None:
        """Delete a workspace, unless it has a checkpoint that is to be kept."""
        if not (keep_checkpoint and workspace.checkpoint.exists()):
            files.remove(workspace.path)

    def discard(self) -> None:
        files.remove(self.path)
