"""A change to a committed stage, as a value. `FolderWriter.rewrite` applies any number of them as one commit."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from everlearn.store.folder import Content
from everlearn.store.records import Score, Stage


@dataclass(frozen=True)
class StageEdit:
    number: int
    stage: Stage | None = None
    """The stage's new record, or None to leave its record and files as they are."""
    contents: Mapping[str, Content] = field(default_factory=dict)
    """All the files that go with the new record."""
    scores: Sequence[Score] = ()
    """Scores to add or replace."""
    removed_scores: Collection[str] = ()
    """The tasks whose scores are deleted."""
    outdated: Collection[Literal["base", "general"]] = ()
    """Other measurements to delete: the drift from the `base` model, and the `general` ability."""
