"""`Learner.export`: the checks that every format shares, and the serving copy, which both backends have."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import get_args

from everlearn import distributed
from everlearn.caller import argument
from everlearn.errors import InputError, UnknownNameError
from everlearn.learner.backends import AnyBackend
from everlearn.results import Export, ExportFormat
from everlearn.store import files
from everlearn.store.folder import Folder
from everlearn.store.migrate.upgrade import upgraded_contents
from everlearn.store.records import PRIVATE_FILES
from everlearn.store.writer import FolderWriter


def export(backend: AnyBackend, out: Path, format: str | None, task: str | None, rank: int | None) -> Export:
    format = format or backend.export_formats[0]
    _check_format(backend, format, task, rank)
    _check_destination(backend.folder, out)
    backend.require_stages()
    if format != "learner":
        return backend.export(out, format, task, rank)
    with files.drafting(out.resolve()) as draft:
        backend.folder.consistently(lambda: _copy_for_serving(backend.folder, FolderWriter(draft, for_serving=True)))
    return {"format": "learner", "stages": len(Folder(out).stages()), "bytes": Folder(out).size()}


def _check_format(backend: AnyBackend, format: str, task: str | None, rank: int | None) -> None:
    if format not in get_args(ExportFormat):
        raise UnknownNameError("format", format, get_args(ExportFormat), argument="format")
    if format not in (formats := [*backend.export_formats, "learner"]):
        choices = f"{argument('format', formats[0])} or {argument('format', 'learner')}"
        raise InputError(f"{backend.config.method} cannot be exported as {format}. Use {choices}.", argument="format")
    if rank is not None and "peft" not in formats:
        raise InputError(
            f"{backend.config.method} has no adapter to compress. Leave out {argument('rank')}.", argument="rank"
        )
    if rank is not None and (format != "peft" or rank < 1):
        raise InputError(
            f"{argument('rank')} compresses an adapter: it must be at least 1, and goes with "
            f"{argument('format', 'peft')}.",
            argument="rank",
        )
    if format == "learner" and task is not None:
        raise InputError(
            f"{argument('format', 'learner')} copies every task. Leave out {argument('task')}.", argument="task"
        )


def _check_destination(folder: Folder, out: Path) -> None:
    files.check_posix("An export")
    if distributed.size() > 1:
        raise InputError("An export is written by one process. Run it without torchrun.")
    resolved = out.resolve()
    if out.is_symlink() or (out.exists() and (out.is_file() or any(out.iterdir()))):
        raise InputError(f"{out} already exists, and an export never overwrites. Choose a new folder.")
    if resolved == Path.cwd() or resolved.is_mount():
        raise InputError(f"An export replaces its output folder, and {out} is in use. Give a new folder inside it.")
    if resolved.is_relative_to(folder.path.resolve()):
        raise InputError(f"{out} is inside the learner's folder. Choose one outside it.")
    files.check_can_be_folder(out)


def _copy_for_serving(folder: Folder, copy: FolderWriter) -> None:
    """Copy the current stages and their scores, with nothing from private/."""
    files.delete(copy.path)  # an attempt that a concurrent writer disturbed may have left files
    config, stages = folder.config(), folder.stages()
    for stage, contents in zip(stages, upgraded_contents(folder, stages, private=False), strict=True):
        public = {name: digest for name, digest in stage.files.items() if name not in PRIVATE_FILES}
        copy.write_stage(replace(stage, files=public), contents)
    for number in (0, *(stage.number for stage in stages)):
        for score in folder.scores(number).values():
            copy.write_score(number, score)
        for directory in folder.scores_path(number).glob("[!.]*/"):  # general ability and drift
            shutil.copytree(directory, copy.scores_path(number) / directory.name)
    absent = sorted([*config.forgotten, *config.undone])
    copy.write_config(
        replace(config, forgotten=absent, undone=[], forgotten_checksums=[], erased_calls=[], key_check="serving copy")
    )
