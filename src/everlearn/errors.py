"""Errors that are shown to the user as one message. Each has an exit status, and its facts as attributes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from everlearn.caller import argument
from everlearn.results import Evaluation


class EverlearnError(Exception):
    """The base class. The message says all that a user needs, so the command line shows it without a traceback."""

    exit_status = 1

    def __reduce__(self) -> tuple[Any, ...]:
        # For copies and process pools, which would otherwise call `__init__` with just the message.
        return type(self).__new__, (type(self), *self.args), vars(self)


class InputError(EverlearnError, ValueError):
    """The caller's input is invalid. Nothing was changed.

    Where they are known, `argument` is the keyword to add, change or leave out, and `path` and `line` locate the
    problem in a file.
    """

    exit_status = 2

    def __init__(
        self, message: str, *, argument: str | None = None, path: str | None = None, line: int | None = None
    ) -> None:
        super().__init__(message)
        self.argument, self.path, self.line = argument, path, line


class UnknownNameError(InputError):
    """`name` is not one of the `choices` for its `kind`, such as "task". `suggestion` is the closest choice, if any."""

    def __init__(
        self, kind: str, name: str, choices: Iterable[str], advice: str | None = None, *, argument: str | None = None
    ) -> None:
        """`advice` replaces the list of choices in the message."""
        self.kind, self.name, self.choices = kind, name, list(dict.fromkeys(choices))
        by_lowercase = {choice.lower(): choice for choice in self.choices}
        closest = get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.5)
        self.suggestion = by_lowercase[closest[0]] if closest else None
        hint = f" Did you mean {self.suggestion!r}?" if closest else ""
        listing = f"Choose from: {', '.join(self.choices)}." if self.choices else "There are none."
        super().__init__(f"Unknown {kind} {name!r}.{hint} {advice or listing}", argument=argument)


class MissingExtraError(InputError):
    """An optional dependency is not installed. `extra` is the extra of everlearn that provides it."""

    def __init__(self, module: str, extra: str, purpose: str) -> None:
        self.extra = extra
        super().__init__(
            f"{purpose} needs the {module.split('.')[0]} package. "
            f'In a clone of everlearn, run: pip install ".[{extra}]" '
            f"(elsewhere, add [{extra}] to the wheel or the name that you installed)."
        )


class NotLowRankError(InputError):
    """The method's update cannot be written as LoRA factors. `reason` is the message without its advice."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason} {advice}".strip())
        self.reason = reason


@dataclass(frozen=True, kw_only=True)
class Regression:
    """A fall in the score of earlier tasks. Scores run from 0 to 100."""

    tasks: tuple[str, ...]
    """One task, or several that ask the same question and were judged together."""
    measure: Literal["test rows", "taught rows", "labels", "generated inputs"]
    """What was scored. "taught rows" are a sample of the training rows. For "labels", the scores are the percentage of
    the task's labels that are still predicted. "generated inputs" give an estimate where the test rows are gone."""
    metric: str
    """The name of the metric, or "estimate" for generated inputs."""
    before: float
    """The score before the update."""
    after: float
    """The score after it."""
    count: int
    """The number of rows or labels that were scored."""
    cumulative: bool = False
    """Whether `before` is the last score that the user accepted, and not the score just before this update."""
    description: str
    """The same facts in words, as they appear in the error's message."""


class ForgettingError(EverlearnError):
    """The gate rejected an update, so the learner is unchanged.

    `regressions` lists the losses that are over the limit. `drift` is set if replies to general chat moved too far
    from the base model's: it is the percentage of their tokens that changed. `unverifiable` names a task that the
    gate could not check, because its test rows are gone or because it was memorised.
    """

    exit_status = 3

    def __init__(
        self,
        message: str,
        *,
        regressions: Sequence[Regression] = (),
        drift: float | None = None,
        unverifiable: str | None = None,
    ) -> None:
        super().__init__(message)
        self.regressions, self.drift, self.unverifiable = list(regressions), drift, unverifiable

    @property
    def reasons(self) -> list[str]:
        """Each regression, and the drift, in words."""
        drift = [] if self.drift is None else [f"general chat {self.drift:.1f} points of drift"]
        return [*(regression.description for regression in self.regressions), *drift]


class ScoreError(EverlearnError):
    """A score is below `min_score`. `result` is what `evaluate` would have returned."""

    exit_status = 3

    def __init__(self, message: str, result: Evaluation) -> None:
        super().__init__(message)
        self.result = result


class DivergedError(EverlearnError):
    """The loss or a gradient became infinite or NaN during training. The learner is unchanged."""


class RoundingError(EverlearnError):
    """A merged export that defaulted to bf16 answers too differently from the learner."""


class OutOfMemoryError(EverlearnError):
    """Even the smallest batch does not fit on the device."""

    def __str__(self) -> str:
        return (
            f"The device is out of memory. Use {argument('checkpointing', True)}, {argument('four_bit', True)}, or a "
            f"smaller {argument('max_length')} or {argument('micro_tokens')}. The learner's finished stages are "
            "unchanged."
        )


def is_out_of_memory(error: RuntimeError) -> bool:
    """Recognise an allocation failure. CUDA has an exception class for it, but Apple's GPU and the CPU do not."""
    phrases = ("out of memory", "can't allocate memory")
    return type(error).__name__ == "OutOfMemoryError" or any(phrase in str(error) for phrase in phrases)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(module, extra, purpose) from error
