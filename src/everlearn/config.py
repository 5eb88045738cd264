"""Training settings, hardware choices and published recipes, and the checking of all typed options."""

import math
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from everlearn.errors import InputError, UnknownNameError

T = TypeVar("T")

DEFAULT_ABSTAIN = 0.05
"""The share of in-scope inputs that a learner abstains on, unless the caller sets another."""

_TRUTH = {"true": True, "yes": True, "on": True, "1": True} | dict.fromkeys(("false", "no", "off", "0"), False)


def option(default: T, help: str, *, low: float | None = None, high: float | None = None) -> T:
    """A dataclass field with its help text and its inclusive range: the one definition of a flag or `--set` key."""
    return field(default=default, metadata={"help": help, "low": low, "high": high})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one task is trained, whatever the method."""

    seed: int = option(0, "seeds the initial weights and the order of the rows", low=0)
    epochs: int | None = option(None, "passes over a task (default: by its size, or the stream's)", low=1)
    lr: float | None = option(None, "learning rate (default: the method's, for this model)", low=1e-12)
    lr_scale: float = option(1.0, "multiplies the learning rate", low=1e-12)
    batch_size: int = option(8, "rows in an optimizer step, over all processes", low=1)
    max_length: int = option(
        512, "tokens of a prompt, past which it is cut. Your own rows get 4096, or 2048 on T5", low=8
    )
    train_size: int | None = option(None, "use at most this many training rows a task", low=1)
    test_size: int | None = option(None, "use at most this many test rows a task", low=1)
    schedule: Literal["constant", "linear"] = option("linear", "of the rate, which linear takes to 0 over a task")
    weight_decay: float = option(0.0, "AdamW's weight decay", low=0)
    model_dropout: bool = option(False, "leave the base model's own dropout on in training")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """Where and how the model runs. A learner does not keep these: they may differ on every call."""

    device: str = option("auto", "auto, cpu, cuda, cuda:N or mps")
    precision: Literal["auto", "fp32", "bf16"] = option("auto", "auto takes bf16 where it is faster")
    micro_tokens: int | None = option(None, "tokens in one forward pass (default: by device)", low=1)
    checkpointing: bool = option(False, "recompute activations in the backward pass, to save memory")
    shard: bool = option(False, "under torchrun, split the frozen model over the processes (FSDP2)")
    trust_remote_code: bool = option(False, "let the model run Python code of its own")


@dataclass(frozen=True)
class Recipe:
    """A paper's training recipe. Its options apply to the methods that have them."""

    settings: dict[str, Any]
    options: dict[str, Any]


_PUBLISHED = {"schedule": "constant", "model_dropout": True}
RECIPES = {
    "o-lora": Recipe(
        _PUBLISHED | {"lr": 1e-3, "batch_size": 64, "epochs": 1}, {"targets": "qv", "scale": 4.0, "dropout": 0.1}
    ),
    "cp-rank": Recipe(
        _PUBLISHED | {"lr": 1e-3, "batch_size": 32, "epochs": 1},
        {"targets": "qv", "scale": 4.0, "dropout": 0.1, "interval": 50},
    ),
    # Its epochs are the streams' own: one, or TRACE's.
    "sparta": Recipe(_PUBLISHED | {"lr": 1e-4, "batch_size": 16}, {"targets": "all", "scale": 2.0, "dropout": 0.1}),
}


def build(cls: type[T], values: Mapping[str, Any], kind: str = "option") -> T:
    """An instance of the dataclass `cls` from a user's values, which may be text. Each is checked."""
    declared = {declared.name: declared for declared in fields(cls)}  # type: ignore[arg-type]
    hints = get_type_hints(cls)
    checked = {}
    for key, given in values.items():
        name = str(key).replace("-", "_")
        if name not in declared:
            raise UnknownNameError(kind, str(key), declared)
        value = checked[name] = _convert(f"{kind} {name}", given, hints[name])
        low, high = declared[name].metadata.get("low"), declared[name].metadata.get("high")
        if value is not None and low is not None and value < low:
            raise InputError(f"The {kind} {name} must be at least {low:g}, not {given}.")
        if value is not None and high is not None and value > high:
            raise InputError(f"The {kind} {name} must be at most {high:g}, not {given}.")
    return cls(**checked)


def split_keywords(keywords: Mapping[str, Any], *classes: type) -> list[dict[str, Any]]:
    """The keywords that belong to each dataclass. None stands for one that was not given."""
    names = [[field.name for field in fields(cls)] for cls in classes]
    for key in keywords:
        if not any(key in own for own in names):
            raise UnknownNameError("keyword", key, sum(names, []))
    return [{key: value for key, value in keywords.items() if key in own and value is not None} for own in names]


def unwrap_optional(hint: Any) -> Any:
    """`X` of `X | None`."""
    optional = get_origin(hint) in (Union, types.UnionType)
    return next(arg for arg in get_args(hint) if arg is not type(None)) if optional else hint


def _convert(what: str, given: Any, hint: Any) -> Any:
    if isinstance(given, list | tuple) and list[str] in get_args(hint):
        return [str(one).strip() for one in given]
    wanted, text = unwrap_optional(hint), str(given).strip()
    if wanted is not hint and (given is None or (wanted is not str and text.lower() in ("none", "null"))):
        return None
    if get_origin(wanted) is Literal:
        if text not in get_args(wanted):
            raise UnknownNameError(f"value of the {what}:", text, get_args(wanted))
        return text
    try:
        value = _TRUTH[text.lower()] if wanted is bool else wanted(text)
        if wanted is float and not math.isfinite(value):
            raise ValueError(text)
    except (KeyError, ValueError):
        expected = {bool: "true or false", int: "a whole number"}.get(wanted, "a number")
        raise InputError(f"The {what} must be {expected}, not {text!r}.") from None
    return value
