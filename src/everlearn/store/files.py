"""File helpers: atomic writes and deletions, hashes, and reads whose errors name the damaged file."""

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
"""The prefix of files that are being written or deleted. Readers skip them, and the next writer deletes them."""


def slug(name: str) -> str:
    """Return a portable file name for `name`. Different names stay different, even on a case-insensitive disk."""
    safe = re.sub(r"[^a-z0-9_-]+", "-", name.lower()).strip("-")[:48]
    return name if safe == name else f"{safe or 'task'}.{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def damaged(path: Path, problem: str) -> InputError:
    """Return the error to raise for a learner's file that is missing or corrupt."""
    return InputError(
        f"{path} is damaged: {problem}. Restore it from a copy, or roll back to a stage before it.", path=str(path)
    )


def check_posix(subject: str) -> None:
    """Raise on Windows, where a commit could not rename a folder whose files are open or memory-mapped."""
    if platform.system() == "Windows":
        raise InputError(f"{subject} cannot be written safely on Windows. Run everlearn in WSL, on its own Linux disk.")


def check_can_be_folder(path: Path) -> None:
    """Raise if `path`, or the nearest of its parents that exists, is a file."""
    existing = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, so {path} cannot be a folder. Choose another.", path=str(existing))


@contextmanager
def replacing(path: Path, mode: int | None = None) -> Iterator[Path]:
    """Write a file or folder atomically. The block fills the temporary path, which is then renamed to `path`.

    The files get the permissions `mode`, or by default those that the umask gives.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{TEMPORARY}{os.getpid()}-{path.name}")
    delete(temporary)  # in a container, a process that was killed may have had the same id
    try:
        # An empty file reveals the umask's mode. It is applied below, because safetensors writes owner-only files.
        temporary.touch()
        file_mode = mode or temporary.stat().st_mode
        temporary.unlink()
        yield temporary
        for written in [*temporary.rglob("*"), temporary]:
            if written.is_file() and written.stat().st_mode != file_mode:
                with suppress(PermissionError):  # some network disks do not support permissions
                    written.chmod(file_mode)
            _sync(written)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        delete(temporary)


@contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """Write an export atomically, as `replacing` does. A failure also removes the parent folders that it created."""
    created = [parent for parent in out.parents if not parent.exists()]
    try:
        with replacing(out) as draft:
            yield draft
    except Exception as error:
        with suppress(OSError):
            for parent in created:
                parent.rmdir()
        # safetensors and tokenizers report a full disk with their own exceptions, and not with OSError.
        if isinstance(error, SafetensorError) or "os error" in str(error):
            raise OSError(f"Could not write {out}: {error}") from None
        raise


def remove(path: Path) -> None:
    """Delete a file or folder atomically. It is renamed first, so a reader never sees half of it."""
    if path.exists():
        delete(path.replace(path.with_name(f"{TEMPORARY}{os.getpid()}-gone-{path.name}")))


def delete(path: Path) -> None:
    """Delete a file or folder, if it exists. Use `remove` for a folder that another process may be reading."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file that never changes, or else copy it. A link saves storing a rewritten stage's weights twice."""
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
    """Flush a file, or a folder's list of entries, to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
