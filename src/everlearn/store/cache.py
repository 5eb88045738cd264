"""A cache of results that are slow to compute and the same for every learner. It never holds anything of a user's data.

It is the folder `computed` in `config.cache_folder()`. It may be deleted at any time, or be read-only.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

from everlearn.config import cache_folder
from everlearn.store import files


def read(key: Any) -> bytes | None:
    """Return what was written under this JSON value, or None if it is absent or damaged."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    content = stored[4:]
    return content if stored[:4] == _checksum(content) else None


def write(key: Any, content: bytes) -> None:
    with suppress(OSError), files.replacing(_path(key)) as temporary:
        temporary.write_bytes(_checksum(content) + content)


def _checksum(content: bytes) -> bytes:
    return crc32(content).to_bytes(4)


def _path(key: Any) -> Path:
    return cache_folder() / "computed" / files.sha256_of_json(key)
