"""Finding a model's files by its name or folder, and explaining why they cannot be used.

This module does not import Transformers, which takes longer than a classifier needs to answer.
"""

import hashlib
import textwrap
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from everlearn.caller import argument
from everlearn.errors import InputError
from everlearn.models import hub

_SUGGESTED_MODELS = (  # offered as corrections of a misspelled name
    "google-t5/t5-small",
    "google-t5/t5-base",
    "google-t5/t5-large",
    "google/flan-t5-small",
    "google/flan-t5-base",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def model_name(model: str | Path) -> str:
    """Return the name to store for a model: a hub name, or an absolute path so that the learner opens from anywhere."""
    return str(Path(model).resolve()) if Path(model).is_dir() else str(model)


def optional_file(name: str, file: str, revision: str | None = None) -> str | None:
    """Return the path of one of a model's files, or None if it has no such file.

    Raises `hub.NotCachedError` if the hub is unreachable and the cache cannot answer.
    """
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    hub.silence()
    try:
        return hub.download(name, file, revision)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise explain_failure(name, error) from error


def loaded_revision(name: str, revision: str | None) -> str | None:
    """Return the hub commit that was loaded, for the learner to pin. A local folder has none."""
    if Path(name).is_dir():
        return None
    return hub.cached_commit(name, revision) or revision


def fingerprint(weights: Iterable[Any]) -> str:
    """Hash a sample of each weight's values. The result is the same in fp32 and bf16. Quantised weights are skipped."""
    samples = []
    for weight in weights:
        if weight.is_floating_point():
            flat = weight.detach().flatten()
            samples.append(flat[:: max(1, len(flat) // 61)].bfloat16().float().cpu().numpy().tobytes())
    return hashlib.sha256(b"".join(sorted(samples))).hexdigest()


def no_tokenizer(name: str) -> InputError:
    return InputError(f"The model {name} has no tokenizer. Save one into its folder.")


def untrusted_code(name: str, class_name: str | None = None) -> InputError:
    detail = f" ({class_name})" if class_name else ""
    return InputError(
        f"The model {name} runs Python code of its own{detail}. "
        f"To allow it, pass {argument('trust_remote_code', True)}.",
        argument="trust_remote_code",
    )


def explain_failure(name: str, error: Exception) -> InputError:
    """Turn a library's loading error into a short message that says what to do."""
    first_line, _, details = str(error).strip().partition("\n")
    reason = f"{first_line} {' '.join(details.split())[:200]}" if first_line.endswith(":") else first_line
    if "trust_remote_code" in str(error):
        return untrusted_code(name)
    if Path(name).is_dir():
        return InputError(f"{name} is not a text model's folder with safetensors weights: {reason}", argument="model")
    by_short_name = {model.split("/")[1].lower(): model for model in _SUGGESTED_MODELS}
    nearest = get_close_matches(name.split("/")[-1].lower(), by_short_name, n=1, cutoff=0.7)
    hint = f" Did you mean {by_short_name[nearest[0]]!r}?" if nearest and name not in _SUGGESTED_MODELS else ""
    return InputError(
        f"The model {name!r} is not a folder, and could not be loaded from the Hugging Face hub.{hint} "
        f"Check its name, your connection, and `hf auth login` if it is gated. ({textwrap.shorten(reason, 160)})",
        argument="model",
    )
