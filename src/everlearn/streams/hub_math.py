"""Download MATH from EleutherAI's copy on the Hugging Face hub, since its authors give it no stable URL."""

import json
from pathlib import Path

from filelock import FileLock
from huggingface_hub import hf_hub_download

from everlearn.errors import EverlearnError, require

REPOSITORY, REVISION = "EleutherAI/hendrycks_math", "21a5633873b6a120296cce3e2df9d5550074f4a3"
SUBJECTS = (
    *("algebra", "counting_and_probability", "geometry", "intermediate_algebra"),
    *("number_theory", "prealgebra", "precalculus"),
)


def download_split(path: Path, advice: str) -> None:
    """Write all subjects' rows to `path`, which is train.jsonl or test.jsonl. An error message ends with `advice`."""
    parquet = require("pyarrow.parquet", "files", "Downloading MATH")
    names = [f"{subject}/{path.stem}-00000-of-00001.parquet" for subject in SUBJECTS]
    try:
        files = [hf_hub_download(REPOSITORY, name, repo_type="dataset", revision=REVISION) for name in names]
    except Exception as error:  # connection errors come from whichever HTTP library the hub's client uses
        reason = str(error).strip().partition("\n")[0]
        raise EverlearnError(f"Cannot download {REPOSITORY} ({reason}). Try again later. {advice}") from None
    lines = (json.dumps(row) + "\n" for file in files for row in parquet.read_table(file).to_pylist())
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    with FileLock(path.with_name(f"{path.name}.lock")):
        partial.write_text("".join(lines), encoding="utf-8")
        partial.replace(path)
