"""Using the Hugging Face hub without long waits when it is unreachable, and telling absent files from uncached ones."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import huggingface_hub  # imports a function on first use, and those for whole repositories are slow to import
from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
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

_TIMEOUT_IF_CACHED, _TIMEOUT_IF_NOT_CACHED = 2.0, 15.0  # seconds
_RETRY_AFTER = 60  # seconds, so that one timeout covers all of a model's files
_unreachable_until: dict[str, float] = {}


class NotCachedError(InputError):
    """The hub is unreachable, and the cache holds part of the model but not a file that is needed."""

    def __init__(self, name: str, file: str, exists: bool) -> None:
        problem = f"its {file} is not" if exists else f"the cache does not show whether it has a {file}"
        super().__init__(
            f"The Hugging Face hub cannot be reached and only a part of {name} is cached: {problem}. Run this once "
            "with a connection, or give a folder that holds the whole model."
        )
        self.exists = exists
        """Whether the model is known to have the file. If False, it may or may not."""


class _HiddenProgressBar(tqdm):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords | {"disable": True})


def silence() -> None:
    """Hide the warnings of the hub's client, but not its download bars."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)


def offline_if_unreachable(name: str, revision: str | None) -> AbstractContextManager[None]:
    """Return a context that puts the hub's client in offline mode if the hub does not respond for this model.

    Otherwise the client retries each file for 23 seconds, and some files despite `local_files_only`.
    """
    if constants.HF_HUB_OFFLINE or Path(name).is_dir() or _is_reachable(name, revision):
        return nullcontext()
    return offline()


def without_kernels() -> AbstractContextManager[None]:
    """Return an offline context for importing bitsandbytes.

    On some CPUs that import asks the hub, with no timeout, for a kernel that we never run.
    """
    for library in ("bitsandbytes.backends.cpu.ops", "kernels"):  # they would advise fetching it
        logging.getLogger(library).setLevel(logging.ERROR)
    return offline()


def cached_commit(name: str, revision: str | None) -> str | None:
    """Return the commit whose files are in the cache, or None if none are."""
    # A static encoder has no config.json.
    paths = (cached_path(name, file, revision) for file in ("config.json", "modules.json"))
    return next((Path(path).parent.name for path in paths if path), None)


def cached_path(name: str, file: str, revision: str | None) -> str | None:
    path = try_to_load_from_cache(name, file, revision=revision)
    return path if isinstance(path, str) else None


def download(name: str, file: str, revision: str | None) -> str | None:
    """Return the local path of a hub model's file, or None if the model is known to have no such file."""
    if revision:  # a commit never changes, so the cache can be trusted
        path = cached_path(name, file, revision)
        if path or _exists(name, file, revision) is False:
            return path
    with offline_if_unreachable(name, revision):
        try:
            return hf_hub_download(name, file, revision=revision)
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if isinstance(error.__cause__, HfHubHTTPError) and error.__cause__.response.status_code == 404:
                # The client does not cache a mirror's plain 404, so cache the list of files for offline use.
                with suppress(OSError, ValueError):
                    huggingface_hub.snapshot_download(
                        name, revision=revision, allow_patterns=[file], tqdm_class=_HiddenProgressBar
                    )
                return None
            if (exists := _exists(name, file, revision)) is False:
                return None
            if cached_commit(name, revision):
                raise NotCachedError(name, file, bool(exists)) from None
            raise


def _exists(name: str, file: str, revision: str | None) -> bool | None:
    """Return whether the model has this file, or None if the cache does not say."""
    if (cached := try_to_load_from_cache(name, file, revision=revision)) is not None:
        return isinstance(cached, str)  # anything else records that the hub has no such file
    try:
        return any(entry.path == file for entry in huggingface_hub.get_cached_repo_tree(name, revision=revision))
    except CachedRepoTreeNotFoundError:
        return None


def _is_reachable(name: str, revision: str | None) -> bool:
    """Probe the hub. If the model is cached, the timeout is short and a failure is remembered for a while."""
    if time.monotonic() < _unreachable_until.get(name, 0):
        return False
    cached = cached_commit(name, revision) is not None
    if _responds(name, revision, _TIMEOUT_IF_CACHED if cached else _TIMEOUT_IF_NOT_CACHED):
        return True
    if cached:
        log.info("The Hugging Face hub cannot be reached, so %s is read from the cache.", name)
        _unreachable_until[name] = time.monotonic() + _RETRY_AFTER
    return False


def _responds(name: str, revision: str | None, seconds: float) -> bool:
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision), timeout=seconds)
    except HfHubHTTPError as error:
        return error.response.status_code < 500  # a 4xx is still a response, and loading will explain it
    except Exception:  # connection errors are classes of whichever HTTP library the client uses
        return False
    return True


@contextmanager
def offline() -> Iterator[None]:
    """Put the hub's client in offline mode within the block."""
    previous, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = previous
