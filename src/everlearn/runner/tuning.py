"""Choosing which values a method's tuning trials try."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from everlearn import methods
from everlearn.errors import InputError

_MORE_RATES = (2.0, 0.5, 10.0, 0.1, 5.0, 0.2, 1.5, 0.7)
"""For a method with too few values of its own to use up its trials."""

Space = dict[str, list[Any]]


def search_space(method: str, fixed: Collection[str], given: Mapping[str, Sequence] | None, trials: int) -> Space:
    """The values to choose from, by setting or option: the grid's if `given`, or else the method's own.

    Of the method's own, what a variant or its preset has `fixed` stays so: an ablation is not tuned away.
    """
    own = methods.resolve(method)[0].search if given is None else given
    space = {key: list(dict.fromkeys(values)) for key, values in own.items()}
    if given is not None:
        return space
    preset = methods.PRESETS.get(method, (method, {}))[1]
    space = {key: values for key, values in space.items() if key not in fixed and key not in preset}
    for rate in _MORE_RATES if "lr_scale" in space else ():
        if prod(map(len, space.values())) < trials and rate not in space["lr_scale"]:
            space["lr_scale"].append(rate)
    return space


def candidates(space: Space, trials: int, label: str) -> list[dict[str, Any]]:
    """The first value of each key, and then each time the combination whose values have been tried least."""
    untried = list(product(*([(key, value) for value in values] for key, values in space.items())))
    if len(untried) < trials:
        raise InputError(
            f"Every method gets {trials} trials, but {label} has only {len(untried)} to try. "
            "Lower the trials, or give it more values under `search` in a grid."
        )
    tried: Counter[tuple[str, Any]] = Counter()
    chosen = []
    for _ in range(trials):
        best = min(untried, key=lambda pairs: sum(tried[pair] for pair in pairs))
        untried.remove(best)
        tried.update(best)
        chosen.append(dict(best))
    return chosen
