"""Training settings, hardware choices, the papers' recipes, and the validation of any dataclass of options."""

import functools
import os
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from everlearn.caller import argument, method_option
from everlearn.errors import InputError, UnknownNameError

if TYPE_CHECKING:
    from pydantic import TypeAdapter
    from pydantic_core import ErrorDetails

T = TypeVar("T")

DEFAULT_ABSTAIN = 0.05
"""The share of in-scope inputs that a learner abstains on, unless the caller sets another."""


def cache_folder() -> Path:
    """Return the folder for downloaded benchmarks, and for results that all learners share."""
    if folder := os.environ.get("EVERLEARN_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "everlearn"


def option(default: T, help: str, *, low: float | None = None, high: float | None = None) -> T:
    """Declare a dataclass field with help text and an inclusive range. Its flag or `--set` key is derived from it."""
    return field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The training settings that every method shares."""

    seed: int = option(0, "seeds the initial weights and the order of the rows", low=0)
    epochs: int | None = option(None, "passes over a task (default: from the task's size, or the stream)", low=1)
    lr: float | None = option(None, "learning rate (default: the method's, for this model)", low=1e-12)
    lr_scale: float = option(1.0, "multiplies the learning rate", low=1e-12)
    batch_size: int = option(8, "rows per optimizer step, across all processes", low=1)
    max_length: int = option(
        512, "truncate prompts to this many tokens (default: 4096, or 2048 on T5; a benchmark has its own)", low=8
    )
    train_size: int | None = option(None, "use at most this many training rows per task", low=1)
    test_size: int | None = option(None, "use at most this many test rows per task", low=1)
    schedule: Literal["constant", "linear"] = option("linear", "learning rate schedule; linear decays to 0 over a task")
    weight_decay: float = option(0.0, "AdamW's weight decay", low=0)
    model_dropout: bool = option(False, "leave the base model's own dropout on in training")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Where and how the model runs. A learner does not store these choices, so they may differ on every call."""

    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps")
    precision: Literal["auto", "fp32", "bf16"] = option("auto", "auto uses bf16 where it is faster")
    micro_tokens: int | None = option(None, "tokens per forward pass (default: depends on the device)", low=1)
    checkpointing: bool = option(False, "recompute activations in the backward pass, to save memory")
    shard: bool = option(False, "under torchrun, split the frozen model over the processes (FSDP2)")
    trust_remote_code: bool = option(False, "run the Python code in the model's repository")


@dataclass(frozen=True)
class Recipe:
    """A paper's training recipe. Each of its `options` applies only to the methods that have that option."""

    settings: dict[str, Any]
    options: dict[str, Any]


_COMMON_SETTINGS = {"schedule": "constant", "model_dropout": True}
RECIPES = {
    "o-lora": Recipe(
        _COMMON_SETTINGS | {"lr": 1e-3, "batch_size": 64, "epochs": 1}, {"targets": "qv", "scale": 4.0, "dropout": 0.1}
    ),
    "cp-rank": Recipe(
        _COMMON_SETTINGS | {"lr": 1e-3, "batch_size": 32, "epochs": 1},
        {"targets": "qv", "scale": 4.0, "dropout": 0.1, "interval": 50},
    ),
    # No epochs here, because SPARTA uses each stream's: 1, or TRACE's number for each task.
    "sparta": Recipe(
        _COMMON_SETTINGS | {"lr": 1e-4, "batch_size": 16}, {"targets": "all", "scale": 2.0, "dropout": 0.1}
    ),
}


def build(cls: type[T], values: Mapping[str, Any], kind: str = "setting") -> T:
    """Validate a user's values, which may be text, and return them as an instance of the dataclass `cls`.

    `kind` decides how an error names a value. A "setting" or a "limit" is named as a flag or keyword, and a
    "METHOD option" as a method's option. Any other kind, such as a file's "key", is printed before the name.
    """
    names = [declared.name for declared in fields(cls)]  # type: ignore[arg-type]
    validated = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name not in names:
            error = UnknownNameError(kind, str(key), names)
            _, error.argument = _name_for_caller(kind, name)
            raise error
        validated[name] = _validate(cls, name, value, kind)
    return cls(**validated)


def from_keywords(cls: type[T], keywords: Mapping[str, Any]) -> T:
    """Build the dataclass `cls` from a function's further keywords. One that is None counts as not given."""
    return build(cls, {name: value for name, value in keywords.items() if value is not None})


def split_keywords(keywords: Mapping[str, Any], *classes: type) -> list[dict[str, Any]]:
    """Return, for each dataclass, the keywords that are its fields. Keywords whose value is None are dropped."""
    names_by_class = [{declared.name for declared in fields(cls)} for cls in classes]
    return [
        {key: value for key, value in keywords.items() if key in names and value is not None}
        for names in names_by_class
    ]


def unwrap_optional(hint: Any) -> Any:
    """Return `X` for the type hint `X | None`, and any other hint unchanged."""
    if get_origin(hint) in (Union, types.UnionType):
        return next(member for member in get_args(hint) if member is not type(None))
    return hint


def _validate(cls: type, name: str, value: Any, kind: str) -> Any:
    """Convert one field's value to its type and check its range.

    The value is parsed from its text, so that Python, YAML and the command line accept the same values.
    """
    from pydantic import ValidationError  # imported late, to keep `--help` fast

    hint, adapter = _field_validator(cls, name)
    if isinstance(value, list | tuple) and list[str] in get_args(hint):
        return [str(item).strip() for item in value]
    value_type, text = unwrap_optional(hint), str(value).strip()
    spells_none = value_type is not str and text.lower() in ("none", "null")
    if value_type is not hint and (value is None or spells_none):
        return None
    try:
        return adapter.validate_python(text)
    except ValidationError as error:
        raise _input_error(error.errors()[0], text, value_type, kind, name) from None


@functools.cache
def _field_validator(cls: type, name: str) -> tuple[Any, "TypeAdapter[Any]"]:
    """Return a field's type hint, and a validator for its values other than None."""
    from pydantic import Field, PlainValidator, TypeAdapter

    hint = get_type_hints(cls)[name]
    value_type = unwrap_optional(hint)
    metadata = next(declared.metadata for declared in fields(cls) if declared.name == name)
    steps: list[Any] = []
    if value_type is not bool and get_origin(value_type) is not Literal:
        # The type parses its own text. pydantic's parser reads "0-3" as -3, and knows no types that a plug-in defines.
        steps.append(PlainValidator(lambda text: value_type(text)))
    if value_type is float:
        steps.append(Field(allow_inf_nan=False))
    steps.append(Field(ge=metadata.get("low"), le=metadata.get("high")))
    constrained_type: Any = Annotated[value_type, *steps]
    return hint, TypeAdapter(constrained_type)


def _input_error(problem: "ErrorDetails", text: str, value_type: Any, kind: str, name: str) -> InputError:
    """Reword pydantic's report as one sentence that names the option."""
    subject, keyword = _name_for_caller(kind, name)
    if get_origin(value_type) is Literal:
        error = UnknownNameError(f"value of {subject}:", text, get_args(value_type))
        error.argument = keyword
        return error
    if problem["type"] == "greater_than_equal":
        requirement = f"at least {problem['ctx']['ge']:g}, not {text}"
    elif problem["type"] == "less_than_equal":
        requirement = f"at most {problem['ctx']['le']:g}, not {text}"
    else:
        expected = {bool: "true or false", int: "a whole number"}.get(value_type, "a number")
        requirement = f"{expected}, not {text!r}"
    return InputError(f"{subject[0].upper()}{subject[1:]} must be {requirement}.", argument=keyword)


def _name_for_caller(kind: str, name: str) -> tuple[str, str | None]:
    """Return how a message should name a field, and the keyword through which Python passes it, if any."""
    if kind in ("setting", "limit"):
        return argument(name), name
    if kind.endswith("option"):
        return method_option(name), "options"
    return f"the {kind} {name}", None
