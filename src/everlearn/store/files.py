"""Writes that either happen whole or not at all, and reads that name what is damaged."""

import hashlib
import json
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from everlearn.errors import InputError

TEMPORARY = ".tmp-"


def slug(name: str) -> str:
    """A file name for `name` that is safe on every system, and its own even where case is ignored."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:48]
    return name if safe == name else f"{safe or 'task'}.{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def damaged(path: Path, problem: str) -> InputError:
    return InputError(f"{path} is damaged: {problem}. Restore it from a copy, or roll back to a stage before it.")


def check_posix(what: str) -> None:
    """A commit renames a folder whose files may be open or mapped, here or in a reader. Windows forbids that."""
    if platform.system() == "Windows":
        raise InputError(f"{what} cannot be written safely on Windows. Run everlearn in WSL, on its own Linux disk.")


def check_can_be_folder(path: Path) -> None:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, so {path} cannot be a folder. Choose another.")


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[Path]:
    """A temporary path for a file or folder, which takes the name `path` once the block has filled it.

    Its files get `mode`, or else the one that the umask gives.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{TEMPORARY}{os.getpid()}-{path.name}")
    delete(temporary)  # in a container, a killed process has the same number as the next
    try:
        temporary.touch()
        usual = mode or temporary.stat().st_mode  # safetensors would let only the owner read
        temporary.unlink()
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            if written.is_file() and written.stat().st_mode != usual:
                with suppress(PermissionError):  # some shared disks have no modes
                    written.chmod(usual)
            _sync(written)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        delete(temporary)


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Like `replacing`, for an export. A failure also removes the folders that were created to hold it."""
    created = [parent for parent in out.parents if not parent.exists()]
    try:
        with replacing(out) as draft:
            yield draft
    except Exception as error:
        with suppress(OSError):
            for parent in created:
                parent.rmdir()
        if isinstance(error, SafetensorError) or "os error" in str(error):  # as the Rust libraries report one
            raise OSError(f"Could not write {out}: {error}") from None
        raise


def remove(path: Path) -> None:
    """Delete a file or folder so that a reader finds it whole or not at all."""
    if path.exists():
        delete(path.replace(path.with_name(f"{TEMPORARY}{os.getpid()}-gone-{path.name}")))


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """For a file that never changes, so that rewriting a stage does not need room for its weights twice."""
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        raise damaged(path, "it is missing") from None
    except ValueError:
        raise damaged(path, "it is not valid JSON") from None


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
