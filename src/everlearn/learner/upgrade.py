"""Moving a folder of format 1 or 2 to format 3. It changes no answer, and takes effect as one commit."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from safetensors.torch import load_file

from everlearn.components.routing import Router
from everlearn.errors import InputError
from everlearn.learner.fit import checkpoint_key
from everlearn.learner.loading import PROFILE, routed_stages
from everlearn.learner.undo import checksum_of
from everlearn.store import files
from everlearn.store.folder import Content, Folder
from everlearn.store.migrate import layout
from everlearn.store.records import INPUTS, PRIVATE_FILES, PROBES, ROUTER, STATE, Stage
from everlearn.store.tensors import metadata_of, tensor_bytes
from everlearn.store.unfinished import CHECKPOINT

log = logging.getLogger(__name__)


def upgrade(folder: Folder) -> None:
    """The caller holds the lock. A damaged stage and those after it stay as they are, until they are restored."""
    config = folder.config()
    numbers = [number for number in range(1, config.last + 1) if number not in config.forgotten]
    if config.key_check is None:
        log.info("Moving what could identify a row into %s. Earlier releases cannot open it.", folder.private.path)
        folder.private.create()
        checksums = [checksum_of(folder, name_hash) for name_hash in layout.forgotten_name_hashes(folder.path)]
        _rewrite(folder, numbers, key_check=folder.private.keyed_hash(""), forgotten_checksums=checksums)
    elif folder.can_read_rows() and any(stage.private_files is None for stage in folder.readable(numbers)):
        _rewrite(folder, numbers)
    if folder.can_read_rows():
        _move_unfinished(folder)


def _rewrite(folder: Folder, numbers: Sequence[int], **changes: object) -> None:
    stages = folder.intact(numbers)
    with folder.rewriting(replace(folder.config(), **changes)) as draft:  # type: ignore[arg-type]
        for stage, contents in zip(stages, upgraded_contents(folder, stages), strict=True):
            keeps = stage.keeps + [PRIVATE_FILES[INPUTS]] * (INPUTS in contents and INPUTS not in stage.files)
            draft.write_stage(replace(stage, keeps=keeps), contents)
        for number in (0, *numbers):
            with suppress(InputError):
                for score in folder.scores(number).values():
                    draft.write_score(number, score)


def upgraded_contents(folder: Folder, stages: Sequence[Stage], *, private: bool = True) -> Iterator[dict[str, Content]]:
    """Each stage's files as format 3 has them, with or without the `private` ones."""
    routed = routed_stages(folder, stages) if any(_has_old_router(stage) for stage in stages) else []
    for count, stage in enumerate(stages, 1):
        contents = folder.contents(stage, private=private)
        if _has_old_router(stage):
            router = Router(routed[:count], None)
            contents[ROUTER] = tensor_bytes(router.public_tensors())
            if private and (scatter := router.stages[-1].profile.scatter) is not None:
                contents[INPUTS] = tensor_bytes({"scatter": scatter})
            if ROUTER not in stage.files:  # format 1 keeps the router's statistics among the adapter's weights
                state = load_file(folder.stage_file(stage, STATE))
                contents[STATE] = tensor_bytes({key: state[key] for key in state if not key.startswith(PROFILE)})
        yield contents


def _has_old_router(stage: Stage) -> bool:
    return stage.private_files is None and not stage.head and PROBES in stage.files


def _move_unfinished(folder: Folder) -> None:
    for name in layout.UNFINISHED_FOLDERS:
        for path in folder.path.glob(f"{name}/[!.]*.safetensors"):
            with suppress(InputError, KeyError, ValueError):  # a damaged checkpoint is of no use
                content, reasons = path.read_bytes(), path.with_suffix(".json")
                place = folder.unfinished.folder_of(checkpoint_key(metadata_of(content)["identity"]))
                folder.private.write(place / CHECKPOINT, content)
                folder.unfinished.describe(place, **files.read_json(reasons) if reasons.exists() else {"tasks": []})
        files.remove(folder.path / name)
