"""Checking the arguments of `Learner`'s methods against their signatures, so that a slip gets a useful message."""

import functools
import inspect
from collections.abc import Callable
from numbers import Integral, Real
from typing import ParamSpec, TypeVar, get_args

from everlearn.errors import InputError, UnknownNameError
from everlearn.keywords import CreateKeywords, HardwareKeywords, ReadingKeywords

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS = {float | None: (Real, "a number"), int | None: (Integral, "a whole number")}
_SETTINGS = {*CreateKeywords.__annotations__, *ReadingKeywords.__annotations__}  # `config.build` checks their values
_CREATION_KEYWORDS = ("model", "method", "options", "recipe", "four_bit")


def checked(method: Callable[P, R]) -> Callable[P, R]:
    """Make a method reject an unknown keyword, naming the closest one, and a keyword that should be a number."""
    parameters = list(inspect.signature(method).parameters.values())[1:]
    hints = {parameter.name: parameter.annotation for parameter in parameters}
    if parameters[-1].kind is inspect.Parameter.VAR_KEYWORD:
        [further_keywords] = get_args(hints.pop(parameters[-1].name))  # Unpack[a TypedDict]
        hints |= {name: None if name in _SETTINGS else hint for name, hint in further_keywords.__annotations__.items()}

    @functools.wraps(method)
    def wrapper(*args: P.args, **keywords: P.kwargs) -> R:
        for name, value in keywords.items():
            if name not in hints:
                raise _unknown_keyword(method.__name__, name, list(hints))
            number_type, description = _NUMBERS.get(hints[name], (object, ""))
            if value is not None and not isinstance(value, number_type):
                raise InputError(f"`{name}` must be {description}, not {value!r}.", argument=name)
        return method(*args, **keywords)

    return wrapper


def _unknown_keyword(method: str, name: str, choices: list[str]) -> InputError:
    if name in HardwareKeywords.__annotations__:
        return InputError(f"`{name}` is a keyword of `create()` and `open()`, not of `{method}()`.", argument=name)
    if name in _CREATION_KEYWORDS:
        return InputError(f"`{name}` is chosen once, in `create()`, and not in `{method}()`.", argument=name)
    advice = f"Choose from: {', '.join(choices)}."
    if "options" in choices:
        advice += f' An option of the method goes in options={{"{name}": ...}}.'
    return UnknownNameError("keyword", name, choices, advice, argument=name)
