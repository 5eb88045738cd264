"""Not waiting for a Hugging Face hub that is out of reach."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError

log = logging.getLogger(__name__)

_WAIT_IF_CACHED, _WAIT_IF_NOT = 2.0, 15.0  # seconds
_REMEMBERED = 60  # seconds, so that one wait serves all of a model's files
_silent_until: dict[str, float] = {}


def for_model(name: str, revision: str | None) -> AbstractContextManager[None]:
    """Offline if the hub is silent. Its client retries a file for 23 seconds, some despite `local_files_only`."""
    return nullcontext() if Path(name).is_dir() or _answers(name, revision) else _offline()


def without_kernels() -> AbstractContextManager[None]:
    """For importing bitsandbytes, which on some CPUs asks the hub for a kernel that we never run, with no timeout."""
    for library in ("bitsandbytes.backends.cpu.ops", "kernels"):  # they would advise fetching it
        logging.getLogger(library).setLevel(logging.ERROR)
    return _offline()


def _answers(name: str, revision: str | None) -> bool:
    if time.monotonic() < _silent_until.get(name, 0):
        return False
    cached = isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str)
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
