"""`export --format learner`: the current stages and their scores, with nothing that is in private/."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from everlearn.learner.upgrade import upgraded_contents
from everlearn.lm.export.write import drafting
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.records import PRIVATE_FILES


def export_learner(folder: Folder, out: Path) -> dict[str, Any]:
    with drafting(out.resolve()) as draft:
        folder.consistently(lambda: _copy(folder, Folder(draft, for_serving=True)))
    return {"format": "learner", "stages": len(Folder(out).stages()), "bytes": Folder(out).size()}


def _copy(folder: Folder, copy: Folder) -> None:
    files.delete(copy.path)
    config, stages = folder.config(), folder.stages()
    for stage, contents in zip(stages, upgraded_contents(folder, stages, private=False), strict=True):
        public = {name: digest for name, digest in stage.files.items() if name not in PRIVATE_FILES}
        copy.write_stage(replace(stage, files=public), contents)
    for number in (0, *(stage.number for stage in stages)):
        for score in folder.scores(number).values():
            copy.write_score(number, score)
        for part in folder.scores_path(number).glob("[!.]*/"):  # general ability and drift
            shutil.copytree(part, copy.scores_path(number) / part.name)
    gone = sorted([*config.forgotten, *config.undone])
    copy.write_config(
        replace(config, forgotten=gone, undone=[], forgotten_checksums=[], erased_calls=[], key_check="serving copy")
    )
