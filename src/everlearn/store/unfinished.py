"""Stages that were interrupted, or that the gate refused. Each keeps its checkpoints until a stage is committed."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everlearn.errors import InputError
from everlearn.store import files
from everlearn.store.private import PrivateFolder

CHECKPOINT, _RECORD = "checkpoint.safetensors", "stage.json"


class UnfinishedStages:
    def __init__(self, private: PrivateFolder) -> None:
        self.private, self.path = private, private.path / "unfinished"
        self._newest: Path | None = None

    def folder_of(self, key: str) -> Path:
        """`key` is a hash of all that decides the stage's training."""
        return self.path / self.private.keyed_hash(key)[:16]

    def describe(self, folder: Path, tasks: Sequence[str], losses: Sequence[str] = ()) -> None:
        """`losses` are the gate's reasons. A stage without any is still training, or was interrupted."""
        self.private.write(folder / _RECORD, json.dumps({"tasks": tasks, "losses": losses}).encode())
        self._newest = folder

    def discard_newest(self, *, with_checkpoint: bool) -> None:
        """Delete the stage that this process began: only if it has no checkpoint yet, unless `with_checkpoint`."""
        if self._newest and (with_checkpoint or not (self._newest / CHECKPOINT).exists()):
            files.remove(self._newest)

    def records(self) -> list[dict[str, Any]]:
        """Each one's `tasks` and `losses`, as far as this process can read them."""
        records = []
        for path in sorted(self.path.glob(f"[!.]*/{_RECORD}")) if self.private.is_open() else ():
            try:
                records.append(json.loads(self.private.read(path)))
            except (InputError, ValueError):  # the writer has just deleted it, or it is damaged
                continue
        return records

    def discard(self) -> None:
        files.remove(self.path)
