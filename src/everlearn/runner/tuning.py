"""Choose the hyperparameter values that a method's tuning trials try."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any

from everlearn import methods
from everlearn.errors import InputError
from everlearn.learner.backends import method_info

_EXTRA_LR_SCALES = (2.0, 0.5, 10.0, 0.1, 5.0, 0.2, 1.5, 0.7)
"""Added, in this order, to a search space that has fewer combinations than there are trials."""

SearchSpace = dict[str, list[Any]]
"""The values to try, by the name of a setting or option."""


def search_space(
    method: str, fixed: Collection[str], grid_search: Mapping[str, Sequence] | None, trials: int
) -> SearchSpace:
    """Return the grid's `search` for this method if it has one, and otherwise the method's default search space.

    The default leaves out the names in `fixed` and those that a preset sets, so that tuning cannot undo an ablation.
    """
    search = method_info(method).search if grid_search is None else grid_search
    space = {key: list(dict.fromkeys(values)) for key, values in search.items()}
    if grid_search is not None:
        return space
    _, preset_options = methods.PRESETS.get(method, (method, {}))
    space = {key: values for key, values in space.items() if key not in fixed and key not in preset_options}
    if "lr_scale" in space:
        for scale in _EXTRA_LR_SCALES:
            if prod(map(len, space.values())) < trials and scale not in space["lr_scale"]:
                space["lr_scale"].append(scale)
    return space


def choose_trials(space: SearchSpace, trials: int, label: str) -> list[dict[str, Any]]:
    """Return the values of each trial for the variant `label`.

    The first trial takes the first value of every key. Each later trial takes the untried combination whose values
    have been used least so far.
    """
    pairs_by_key = [[(key, value) for value in values] for key, values in space.items()]
    untried = list(product(*pairs_by_key))
    if len(untried) < trials:
        raise InputError(
            f"Every method gets {trials} trials, but {label} has only {len(untried)} to try. "
            "Lower the trials, or give it more values under `search` in a grid."
        )
    uses: Counter[tuple[str, Any]] = Counter()
    chosen = []
    for _ in range(trials):
        least_used = min(untried, key=lambda pairs: sum(uses[pair] for pair in pairs))
        untried.remove(least_used)
        uses.update(least_used)
        chosen.append(dict(least_used))
    return chosen
