"""Which rows train and which are scored. Nothing here depends on a run's seed, so runs are paired."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from rapidfuzz import fuzz, process

from everlearn.data.keys import fraction
from everlearn.data.task import Example, hold_out, sample
from everlearn.errors import InputError

log = logging.getLogger(__name__)

_SHARE, _MOST = 0.15, 500
_FEWEST_TO_SPARE_ONE = 3
_NUMBER = re.compile(r"\d+")
_NEAR, _MOST_COPIES = 88, 20  # similarity from 0 to 100, and rows


def choose_held_out(labels: Mapping[str, str], sides: Mapping[str, bool], tested: Collection[str] = ()) -> set[str]:
    """Which keys to hold out. `labels` gives each key's label, which is empty for free text.

    A key's hash decides, unless `sides` remembers whether it was held out. Then every label gets a row to train
    on and, unless earlier rows have `tested` it, one to be scored on. A row that was trained on never moves.
    """
    share = min(_SHARE, _MOST / len(labels))
    held = {key for key in labels if sides.get(key, fraction(key) < share)}
    by_label = defaultdict(list)
    for key in sorted(labels):
        by_label[labels[key]].append(key)
    for label, keys in by_label.items():
        if held.issuperset(keys):
            held.remove(keys[-1])
        elif held.isdisjoint(keys) and len(keys) >= _FEWEST_TO_SPARE_ONE and label not in tested:
            held.update([key for key in keys if sides.get(key, True)][:1])
    if not held and not tested:
        fullest = max(by_label.values(), key=len)
        held.update([key for key in fullest if sides.get(key, True)][: len(labels) > 1])
    return held


def held_out_count(rows: int) -> int:
    """Of a development split. Learners of format 1 also find their test rows again by this rule."""
    return max(1, min(_MOST, round(_SHARE * rows)))


def with_near_copies(
    held: set[str], texts: Mapping[str, str], labels: Mapping[str, str], sides: Mapping[str, bool]
) -> set[str]:
    """`held`, changed so that rows a typo or a short word apart are on one side. `texts` are by key.

    One member decides for a group. If any could, the test would be mostly the commonest, easiest phrasings.
    """
    by_label: dict[str, dict[str, str]] = defaultdict(dict)
    for key, text in texts.items():
        by_label[labels[key]][key] = text
    found, spare = set[str](), dict[str, list[str]]()
    for key in sorted(held):
        group = _near_copies(key, by_label[labels[key]])
        if all(sides.get(member, True) for member in group):
            spare.setdefault(labels[key], group)
            if key in sides or min(group, key=texts.__getitem__) == key:
                found.update(group)
    tested = {labels[key] for key in found}
    return found.union(*(group for label, group in spare.items() if label not in tested)) or held


def _near_copies(key: str, texts: Mapping[str, str]) -> list[str]:
    group, most = [key], min(_MOST_COPIES, len(texts) // 3)
    for member in group:  # which grows
        near = process.extract(texts[member], texts, scorer=fuzz.ratio, score_cutoff=_NEAR, limit=most + 1)
        numbers = _NUMBER.findall(texts[member])  # a text has them only where they count
        group += [other for text, _, other in near if other not in group and _NUMBER.findall(text) == numbers]
        if len(group) > most:  # the rows follow a template, and so will fresh ones
            return [key]
    return group


def development_split(
    name: str, rows: Sequence[Example], train_size: int | None, test_size: int | None
) -> tuple[list[Example], list[Example]]:
    """Split training rows into (train, development), which share no prompt.

    Where `train_size` leaves enough over, the first are the very rows that an ordinary run trains on.
    """
    train = sample(rows, train_size)
    used = _prompts(train)
    spare = [row for row in rows if (row.history, row.prompt) not in used]
    usual = held_out_count(len(rows))
    if len(spare) >= min(usual, test_size or usual):
        return train, sample(spare, test_size or usual)
    rest, held = hold_out(rows, usual)
    if not held:
        raise too_few(name)
    return sample(rest, train_size), sample(held, test_size)


def too_few(name: str) -> InputError:
    return InputError(f"The task {name!r} has too few different rows to set any aside for scoring. Add more rows.")


def warn_of_overlap(name: str, train: Sequence[Example], test: Sequence[Example]) -> None:
    seen = _prompts(train)
    if count := sum((row.history, row.prompt) in seen for row in test):
        log.warning("%s: %d of %d test rows are also training rows, which flatters the score.", name, count, len(test))


def _prompts(rows: Sequence[Example]) -> set[tuple[object, str]]:
    return {(row.history, row.prompt) for row in rows}
