"""The failures that reach a user as one message, and the exit status of each."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any


class EverlearnError(Exception):
    """A failure whose message says all that a user needs, so it is shown without a traceback."""

    exit_status = 1


class InputError(EverlearnError, ValueError):
    """The caller's input is at fault. Nothing was changed."""

    exit_status = 2


class NotLowRankError(InputError):
    def __init__(self, reason: str, way_out: str = "") -> None:
        super().__init__(f"{reason} {way_out}".strip())
        self.reason = reason


class ForgettingError(EverlearnError):
    """The forgetting gate refused a stage. The learner is as it was."""

    exit_status = 3


class ScoreError(EverlearnError):
    """A score is below `min_score`. `result` is what `evaluate` would have given."""

    exit_status = 3

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


class DivergedError(EverlearnError):
    """Training met a loss or a gradient that is not finite. The learner is as it was."""


class RoundingError(EverlearnError):
    """A merged export in bf16, which nobody asked for, answers too differently."""


class OutOfMemoryError(EverlearnError):
    def __str__(self) -> str:
        return (
            "The device is out of memory. Use --checkpointing, --four-bit, or a smaller --max-length or "
            "--micro-tokens. The last good stage is unchanged."
        )


def is_out_of_memory(error: RuntimeError) -> bool:
    """CUDA has a class for it, while Apple's GPU and the CPU say so only in words."""
    words = ("out of memory", "can't allocate memory")
    return type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error) for phrase in words)


def unknown(kind: str, name: str, valid: Iterable[str], choices: str | None = None) -> InputError:
    """The error for a name that is not among `valid`, with the nearest one that is. `choices` replaces their list."""
    by_lowercase = {candidate.lower(): candidate for candidate in valid}
    nearest = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lowercase[nearest[0]]!r}?" if nearest else ""
    listed = f" Choose from: {', '.join(by_lowercase.values())}." if by_lowercase else " There are none."
    return InputError(f"Unknown {kind} {name!r}.{hint}{f' {choices}' if choices else listed}")


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {module.split('.')[0]} package. "
            f'In a clone of everlearn, run: pip install ".[{extra}]" '
            f"(elsewhere, add [{extra}] to the wheel or the name that you installed)."
        ) from error
