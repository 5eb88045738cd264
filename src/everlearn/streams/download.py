"""The benchmarks' files: found in a data folder, or downloaded into a cache that is laid out alike."""

import hashlib
import json
import logging
import os
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock

from everlearn.console import progress
from everlearn.errors import EverlearnError, InputError
from everlearn.streams import hub_math
from everlearn.streams.catalog import Benchmark
from everlearn.streams.layouts import files_of

log = logging.getLogger(__name__)

# A folder of the data -> its address, at a fixed commit.
ADDRESSES = {
    "CL_Benchmark/": "https://raw.githubusercontent.com/cmnfriend/O-LoRA/"
    "07117e1fc4a5f5ad9308a815a42cee8f46502dc8/CL_Benchmark/",
    "math/gsm8k/": "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/",
}
BLOB_IDS: dict[str, str] = json.loads(Path(__file__).with_name("blob_ids.json").read_bytes())

_WHERE_TO_GET = {
    "classification": "Get the CL_Benchmark folder of https://github.com/cmnfriend/O-LoRA",
    "gsm8k": "Get grade_school_math/data from https://github.com/openai/grade-school-math",
    "trace": "TRACE has no stable address. Get the archive linked from https://github.com/BeyonderXX/TRACE",
    "math": "Get MATH through https://github.com/hendrycks/math, "
    "as train and test folders or as train.jsonl and test.jsonl,",
    "nlupp": "Get nlupp/data/banking from https://github.com/PolyAI-LDN/task-specific-datasets",
    "clinc": "Get data_full.json and domains.json from the data folder of https://github.com/clinc/oos-eval",
}
_USE_DATA = "Or copy the file from another machine to DIR/{} and pass --data DIR."
_ATTEMPTS, _TIMEOUT_SECONDS, _CHUNK_BYTES = 3, 30, 2**16


def cache_folder() -> Path:
    if chosen := os.environ.get("EVERLEARN_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everlearn"


def locate(benchmarks: Sequence[Benchmark], splits: Sequence[str], data: Path | None) -> Path:
    """The folder that holds these benchmarks' files: `data` as it is, or else the cache, once filled."""
    root = cache_folder() if data is None else data
    if data is not None and not data.is_dir():
        raise InputError(f"The data folder {data} does not exist, or is not a folder. Check --data.")
    wanted = {
        path.relative_to(root).as_posix(): benchmark
        for benchmark in benchmarks
        for path in files_of(benchmark, root, splits)
    }
    offered = [name for name in wanted if data is None and _has_address(wanted[name], name)]
    for name, benchmark in wanted.items():
        if name not in offered and not (root / name).exists():
            raise _missing(benchmark, root, name, in_cache=data is None)
    announced = set()
    for name in offered:
        if _blob_id(root / name) == BLOB_IDS[name] if name in BLOB_IDS else (root / name).exists():
            continue
        benchmark = wanted[name]
        if benchmark.folder not in announced:
            announced.add(benchmark.folder)
            log.info("Downloading %s (%s). Licence: %s.", benchmark.folder, benchmark.authors, benchmark.licence)
        if name in BLOB_IDS:
            _fetch(name, root / name)
        else:
            hub_math.fetch(root / name, _USE_DATA.format(name))
    return root


def _has_address(benchmark: Benchmark, name: str) -> bool:
    return name in BLOB_IDS or benchmark.layout == "math"


def _missing(benchmark: Benchmark, root: Path, name: str, *, in_cache: bool) -> InputError:
    if in_cache:
        other_way = f" Or put it at DIR/{name} and pass --data DIR."
    else:
        other_way = " Or leave out --data to download it." if _has_address(benchmark, name) else ""
    return InputError(f"{root / name} is missing. {_WHERE_TO_GET[benchmark.layout]} and put it there.{other_way}")


def _fetch(name: str, path: Path) -> None:
    """Download to a partial file, which takes the name `path` only when its hash is right."""
    url = next(url + name.removeprefix(start) for start, url in ADDRESSES.items() if name.startswith(start))
    partial = path.with_name(f"{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f"{path.name}.lock")):
        if _blob_id(path) == BLOB_IDS[name]:  # another process was quicker
            return
        for _ in range(_ATTEMPTS):
            ended = _continue(url, partial, name)
            if _blob_id(partial) == BLOB_IDS[name]:
                partial.replace(path)
                return
            if ended:
                partial.unlink(missing_ok=True)
    problem = "does not match its recorded hash" if ended else "was cut short, and what arrived is kept"
    raise EverlearnError(f"The download of {url} {problem}. Run the command again. {_USE_DATA.format(name)}")


def _continue(url: str, partial: Path, name: str) -> bool:
    """Add the bytes that `partial` lacks. False if the connection broke before their end."""
    have = partial.stat().st_size if partial.exists() else 0
    request = Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    try:
        response = urlopen(request, timeout=_TIMEOUT_SECONDS)
    except HTTPError as error:
        error.close()
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return True
        raise EverlearnError(
            f"{url} answered {error.code} {error.reason}. Try again later. {_USE_DATA.format(name)}"
        ) from None
    except (OSError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise InputError(f"Cannot reach {url} ({reason}). Connect to the internet. {_USE_DATA.format(name)}") from None
    if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server starts again
        have = 0
    total = have + (response.length or 0)
    with response, partial.open("ab" if have else "wb") as file, progress(name, total, "B", have) as bar:
        while True:
            try:
                chunk = response.read1(_CHUNK_BYTES)
            except (OSError, HTTPException):
                return False
            if not chunk:
                return file.tell() >= total
            bar.update(file.write(chunk))


def _blob_id(path: Path) -> str | None:
    """The name that git gives the file's content."""
    if not path.is_file():
        return None
    content = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
