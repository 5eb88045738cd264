"""The Hugging Face hub: not waiting when it is out of reach, and telling an absent file from an uncached one."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_cached_repo_tree,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import tqdm

from everlearn.errors import InputError

log = logging.getLogger(__name__)

_WAIT_IF_CACHED, _WAIT_IF_NOT = 2.0, 15.0  # seconds
_REMEMBERED = 60  # seconds, so that one wait serves all of a model's files
_silent_until: dict[str, float] = {}


class NotCachedError(InputError):
    """The hub is out of reach, and the cache holds a part of a model but not this file."""

    def __init__(self, name: str, file: str, exists: bool) -> None:
        problem = f"its {file} is not" if exists else f"the cache does not show whether it has a {file}"
        super().__init__(
            f"The Hugging Face hub is out of reach and only a part of {name} is cached: {problem}. "
            "Run this once with a connection, or give a folder that holds the whole model."
        )
        self.exists = exists
        """False if the model may have no such file."""


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


def for_model(name: str, revision: str | None) -> AbstractContextManager[None]:
    """Offline if the hub is silent. Its client retries a file for 23 seconds, some despite `local_files_only`."""
    return nullcontext() if Path(name).is_dir() or _answers(name, revision) else _offline()


def without_kernels() -> AbstractContextManager[None]:
    """For importing bitsandbytes, which on some CPUs asks the hub for a kernel that we never run, with no timeout."""
    for library in ("bitsandbytes.backends.cpu.ops", "kernels"):  # they would advise fetching it
        logging.getLogger(library).setLevel(logging.ERROR)
    return _offline()


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit whose files are in the cache, if any are. A static encoder has no config.json."""
    paths = (cached_path(name, file, revision) for file in ("config.json", "modules.json"))
    return next((Path(path).parent.name for path in paths if path), None)


def cached_path(name: str, file: str, revision: str | None) -> str | None:
    path = try_to_load_from_cache(name, file, revision=revision)
    return path if isinstance(path, str) else None


def download(name: str, file: str, revision: str | None) -> str | None:
    """The path of a hub model's file, or None if the model is known to have no such file."""
    if revision and ((path := cached_path(name, file, revision)) or _exists(name, file, revision) is False):
        return path  # a commit never changes
    with for_model(name, revision):
        try:
            return hf_hub_download(name, file, revision=revision)
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
                # The client does not remember a mirror's plain 404. A cached list of files serves offline instead.
                with suppress(OSError, ValueError):
                    snapshot_download(name, revision=revision, allow_patterns=[file], tqdm_class=_NoBar)
                return None
            if (exists := _exists(name, file, revision)) is False:
                return None
            if cached_commit(name, revision):
                raise NotCachedError(name, file, bool(exists)) from None
            raise


def _exists(name: str, file: str, revision: str | None) -> bool | None:
    """Whether the model has this file, or None if the cache does not say."""
    if (cached := try_to_load_from_cache(name, file, revision=revision)) is not None:
        return isinstance(cached, str)  # anything else records that the hub has no such file
    try:
        return any(entry.path == file for entry in get_cached_repo_tree(name, revision=revision))
    except CachedRepoTreeNotFoundError:
        return None


def _answers(name: str, revision: str | None) -> bool:
    if time.monotonic() < _silent_until.get(name, 0):
        return False
    cached = cached_commit(name, revision) is not None
    if _reached(name, revision, _WAIT_IF_CACHED if cached else _WAIT_IF_NOT):
        return True
    if cached:
        log.info("The Hugging Face hub is out of reach, so %s is read from the cache.", name)
        _silent_until[name] = time.monotonic() + _REMEMBERED
    return False


def _reached(name: str, revision: str | None, seconds: float) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=seconds)
    except HfHubHTTPError as error:
        return error.response.status_code < 500  # a refusal is an answer, which loading will explain
    except Exception:  # the classes of a failed connection belong to the client's own HTTP library
        return False
    return True


@contextmanager
def _offline() -> Iterator[None]:
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
