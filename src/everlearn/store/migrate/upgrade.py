"""Moving a folder of format 1 or 2 to the current layout. This changes no answer, and takes effect as one commit."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from safetensors.torch import load_file

from everlearn.errors import InputError
from everlearn.store import files
from everlearn.store.edits import StageEdit
from everlearn.store.folder import Content, Folder
from everlearn.store.migrate import layout
from everlearn.store.migrate.tensors import adapter_state, sapt_generator_file
from everlearn.store.records import (
    GENERATOR_FILE,
    INPUTS_FILE,
    PRIVATE_FILES,
    PROBES_FILE,
    ROUTER_FILE,
    STATE_FILE,
    Score,
    Stage,
)
from everlearn.store.tensors import metadata_of, tensor_bytes
from everlearn.store.writer import FolderWriter

log = logging.getLogger(__name__)


def upgrade(folder: FolderWriter) -> None:
    """Upgrade a locked folder if it needs it. A damaged stage and those after it wait until they are restored."""
    config = folder.config()
    if config.key_check is None:
        log.info(
            "Moving the files that could identify a row into %s. Earlier releases will not be able to open this "
            "learner.",
            folder.private.path,
        )
        folder.private.create()
        checksums = [folder.private.checksum(name_hash) for name_hash in layout.forgotten_name_hashes(folder.path)]
        folder.rewrite(
            replace(config, key_check=folder.private.keyed_hash(""), forgotten_checksums=checksums), _edits(folder)
        )
    elif folder.can_read_rows() and any(stage.private_files is None for stage in folder.readable(config.stored_stages)):
        folder.rewrite(config, _edits(folder))
    if folder.can_read_rows():
        _move_unfinished(folder)


def _edits(folder: Folder) -> Iterator[StageEdit]:
    """Write every stage and score again. The writer puts private files in private/, and encrypts the hashes."""
    numbers = folder.config().stored_stages
    stages = folder.intact(numbers)
    for stage, contents in zip(stages, upgraded_contents(folder, stages), strict=True):
        added = [PRIVATE_FILES[name] for name in contents if name in PRIVATE_FILES and name not in stage.files]
        yield StageEdit(stage.number, replace(stage, keeps=stage.keeps + added), contents)
    for number in (0, *numbers):
        scores: list[Score] = []
        with suppress(InputError):
            scores += folder.scores(number).values()
        yield StageEdit(number, scores=scores)


def upgraded_contents(folder: Folder, stages: Sequence[Stage], *, private: bool = True) -> Iterator[dict[str, Content]]:
    """Yield each stage's files as the current format has them, with or without the `private` ones."""
    if not any(map(_has_old_router, stages)):
        yield from (_with_private_generator(folder, stage, private) for stage in stages)
        return
    from everlearn.components.routing import Router, read_routed_stages

    routed = read_routed_stages(folder, stages)
    for count, stage in enumerate(stages, 1):
        contents = folder.contents(stage, private=private)
        if _has_old_router(stage):  # its covariance could identify rows, so it moves out of the router's file
            router = Router(routed[:count], None)
            contents[ROUTER_FILE] = tensor_bytes(router.public_tensors())
            if private and (scatter := router.stages[-1].profile.scatter) is not None:
                contents[INPUTS_FILE] = tensor_bytes({"scatter": scatter})
            if ROUTER_FILE not in stage.files:
                contents[STATE_FILE] = tensor_bytes(
                    adapter_state(folder.config(), stage, load_file(folder.stage_file(stage, STATE_FILE)))
                )
        yield contents


def _with_private_generator(folder: Folder, stage: Stage, private: bool) -> dict[str, Content]:
    """A generator could reproduce rows, so it leaves the public file of weights. Only SAPT's is still of use."""
    contents, config = folder.contents(stage, private=private), folder.config()
    if config.method in ("sapt", "lfpt5") and stage.private_files is None:
        state = load_file(folder.stage_file(stage, STATE_FILE))
        contents[STATE_FILE] = tensor_bytes(adapter_state(config, stage, state))
        if private and config.method == "sapt":
            contents[GENERATOR_FILE] = sapt_generator_file(config, state)
    return contents


def _has_old_router(stage: Stage) -> bool:
    return stage.private_files is None and not stage.head and PROBES_FILE in stage.files


def _move_unfinished(folder: FolderWriter) -> None:
    """Move the checkpoints of interrupted and rejected stages into private/."""
    for name in layout.UNFINISHED_FOLDERS:
        for path in folder.path.glob(f"{name}/[!.]*.safetensors"):
            with suppress(InputError, KeyError, ValueError):  # a damaged checkpoint is of no use
                content, reasons = path.read_bytes(), path.with_suffix(".json")
                workspace = folder.unfinished.workspace(metadata_of(content)["identity"])
                folder.private.write(workspace.checkpoint, content)
                folder.unfinished.describe(workspace, **files.read_json(reasons) if reasons.exists() else {"tasks": []})
        files.remove(folder.path / name)
