"""Find the benchmarks' files in the user's data folder, or download them into a cache with the same layout."""

import hashlib
import json
import logging
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from everlearn.caller import argument
from everlearn.config import cache_folder
from everlearn.console import progress
from everlearn.errors import EverlearnError, InputError
from everlearn.streams import hub_math
from everlearn.streams.catalog import Benchmark
from everlearn.streams.layouts import required_files

log = logging.getLogger(__name__)

# The URL of each downloadable subfolder of the data folder, pinned to a commit.
BASE_URLS = {
    "CL_Benchmark/": "https://raw.githubusercontent.com/cmnfriend/O-LoRA/"
    "07117e1fc4a5f5ad9308a815a42cee8f46502dc8/CL_Benchmark/",
    "math/gsm8k/": "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/",
}
# The expected hash of each file under those URLs, by its path in the data folder.
BLOB_IDS: dict[str, str] = json.loads(Path(__file__).with_name("blob_ids.json").read_bytes())

_WHERE_TO_GET = {
    "classification": "Get the CL_Benchmark folder of https://github.com/cmnfriend/O-LoRA",
    "gsm8k": "Get grade_school_math/data from https://github.com/openai/grade-school-math",
    "trace": "TRACE has no stable address. Get the archive linked from https://github.com/BeyonderXX/TRACE",
    "math": "Get MATH through https://github.com/hendrycks/math, "
    "as train and test folders or as train.jsonl and test.jsonl,",
    "nlupp": "Get nlupp/data/banking from https://github.com/PolyAI-LDN/task-specific-datasets",
    "facts": "Write the first 1,000 rows of data/zsre/zsre_3k.json, from https://github.com/ICT-STAR/LocFT, "
    "as JSON lines with the keys question, reworded and answer,",
    "clinc": "Get data_full.json and domains.json from the data folder of https://github.com/clinc/oos-eval",
}
_MAX_ATTEMPTS, _TIMEOUT_SECONDS, _CHUNK_BYTES = 3, 30, 2**16


def ensure_files(benchmarks: Sequence[Benchmark], splits: Sequence[str], data: Path | None) -> Path:
    """Return a folder that holds the benchmarks' files.

    That is `data`, which is never written to. If `data` is None it is the cache, after downloading what is missing.
    """
    use_cache = data is None
    if data is not None and not data.is_dir():
        raise InputError(
            f"The data folder {data} does not exist, or is not a folder. Check {argument('data')}.",
            argument="data",
            path=str(data),
        )
    root = data or cache_folder()
    benchmark_by_file = {
        path.relative_to(root).as_posix(): benchmark
        for benchmark in benchmarks
        for path in required_files(benchmark, root, splits)
    }
    to_download = {}
    for name, benchmark in benchmark_by_file.items():  # all are checked before the first download
        if use_cache and _is_downloadable(benchmark, name):
            to_download[name] = benchmark
        elif not (root / name).exists():
            raise _missing_file_error(benchmark, root, name, in_cache=use_cache)
    announced = set()
    for name, benchmark in to_download.items():
        if _is_cached(name, root / name):
            continue
        if benchmark.folder not in announced:
            announced.add(benchmark.folder)
            log.info("Downloading %s (%s). Licence: %s.", benchmark.folder, benchmark.authors, benchmark.licence)
        if name in BLOB_IDS:
            _download(name, root / name)
        else:
            hub_math.download_split(root / name, _copy_advice(name))
    return root


def _is_downloadable(benchmark: Benchmark, name: str) -> bool:
    return name in BLOB_IDS or benchmark.layout == "math"


def _is_cached(name: str, path: Path) -> bool:
    """Return whether the file exists and, where its hash is known, is intact."""
    if name in BLOB_IDS:
        return _blob_id(path) == BLOB_IDS[name]
    return path.exists()


def _copy_advice(name: str) -> str:
    return f"Or copy the file from another machine to DIR/{name} and pass {argument('data', 'DIR')}."


def _missing_file_error(benchmark: Benchmark, root: Path, name: str, *, in_cache: bool) -> InputError:
    message = f"{root / name} is missing. {_WHERE_TO_GET[benchmark.layout]} and put it there."
    if in_cache:
        message += f" Or put it at DIR/{name} and pass {argument('data', 'DIR')}."
    elif _is_downloadable(benchmark, name):
        message += f" Or leave out {argument('data')} to download it."
    return InputError(message, argument="data", path=str(root / name))


def _download(name: str, path: Path) -> None:
    """Download to a partial file, and rename it to `path` once its hash is right."""
    url = next(base + name.removeprefix(folder) for folder, base in BASE_URLS.items() if name.startswith(folder))
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name}.lock")):
        if _is_cached(name, path):  # another process downloaded it while this one waited for the lock
            return
        for _ in range(_MAX_ATTEMPTS):
            complete = _resume_download(url, partial, name)
            if _blob_id(partial) == BLOB_IDS[name]:
                partial.replace(path)
                return
            if complete:  # but corrupt, so start again
                partial.unlink(missing_ok=True)
    problem = "does not match its recorded hash" if complete else "was interrupted, and can be resumed"
    raise EverlearnError(f"The download of {url} {problem}. Run the command again. {_copy_advice(name)}")


def _resume_download(url: str, partial: Path, name: str) -> bool:
    """Append the rest of the file to `partial`. Return False if the connection broke before the end."""
    offset = partial.stat().st_size if partial.exists() else 0
    request = Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        response = urlopen(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # there are no bytes past `offset`
            return True
        raise EverlearnError(
            f"{url} answered {error.code} {error.reason}. Try again later. {_copy_advice(name)}"
        ) from None
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        message = f"Cannot reach {url} ({reason}). Connect to the internet. {_copy_advice(name)}"
        raise InputError(message, argument="data") from None
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server ignored the range and sends the whole file
        offset = 0
    total = offset + (response.length or 0)
    with response, partial.open("ab" if offset else "wb") as file, progress(name, total, "B", offset) as bar:
        while True:
            try:
                chunk = response.read1(_CHUNK_BYTES)
            except (OSError, HTTPException):
                return False
            if not chunk:
                return file.tell() >= total
            bar.update(file.write(chunk))


def _blob_id(path: Path) -> str | None:
    """Return the file's hash as `git hash-object` computes it, or None if there is no file."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
