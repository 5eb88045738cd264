"""Step 4 of reading: which of a task's rows are trained on, and which are scored.

Nothing here depends on a run's seed, so different runs are scored on the same rows and can be compared in pairs.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from rapidfuzz import fuzz, process

from everlearn.data.keys import canonical_text, key_fraction, key_of, reply_keys
from everlearn.data.phrases import counted, quoted
from everlearn.data.task import Example, Task, TaskSpec, hold_out, sample, where
from everlearn.data.user_task import TaskRows
from everlearn.errors import InputError

log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.15
_MAX_HELD_OUT = 500
_MIN_ROWS_TO_TEST_LABEL = 3
_MAX_SPOT_FIXES = 20  # corrected rows of one label
_MIN_SIMILARITY = 88  # from 0 to 100, between near-duplicates
_MAX_NEAR_DUPLICATES = 20
_MAX_COMPARED_CHARACTERS = 1000
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class KnownRows:
    """What a learner remembers about the rows of its earlier stages. Rows are identified by `keys.key_of`."""

    held_out: Mapping[str, bool] = field(default_factory=dict)
    """By key, True for a row that was held out and False for one that was trained on."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """By key, the newest label of each of the task's rows."""
    tested_labels: Collection[str] = ()
    """The task's labels that already have test rows. Free text counts as one label, the empty string."""


def split_task(
    rows: TaskRows,
    known: KnownRows | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
    *,
    former_keys: Collection[tuple[str, str]] = (),
    trains_on_held_out: bool = False,
    can_unlearn: bool = False,
) -> Task:
    """Split a task so that no test row is, or ever was, a training row. Rows are held out if the user supplied none.

    `trains_on_held_out` says that the caller learns the held-out rows too, once it has scored them. `can_unlearn`
    says that it can remove a learned row exactly, so that a corrected row may stay a test row. `former_keys` is
    passed on to the `Task`.
    """
    spec, known = rows.spec, known or KnownRows()
    keys = {row: key_of(row, spec.numbers) for row in (*rows.examples, *rows.test)}
    train = list(rows.examples)
    test = _unseen_test_rows(rows, keys, known, train_size)
    held_out = not test
    if held_out:
        labels = {keys[row]: spec.label_of(row) for row in train}
        fixes = _spot_fixes(spec.name, labels, known, trains_on_held_out)
        if not can_unlearn:  # a correction takes effect only if it is trained on
            known = replace(known, held_out=dict(known.held_out) | dict.fromkeys(fixes, False))
        train, test = _hold_out_by_key(spec, train, keys, known)
        if test:
            suffix = ", and then learned too" if trains_on_held_out else ""
            log.info("%s: %d of %d rows are held out for scoring%s.", spec.name, len(test), len(rows.examples), suffix)
        elif not (known.tested_labels or known.labels):
            raise _too_few_error(spec.name)

    train, test = sample(train, train_size), sample(test, test_size)
    if spec.labels:
        learned = _labels_of(spec, [*train, *test] if held_out and trains_on_held_out else train)
        spec = replace(spec, labels=tuple(sorted(learned)))
        if unseen := sorted(_labels_of(spec, test).difference(learned, known.tested_labels)):
            log.warning("%s: no training row has these labels of the test rows: %s.", spec.name, quoted(unseen, 5))
    return Task(spec=spec, train=train, test=test, held_out=held_out, former_keys=former_keys)


def _labels_of(spec: TaskSpec, rows: Sequence[Example]) -> set[str]:
    return {label for row in rows for label in spec.labels_in(row.answer)}


def _unseen_test_rows(
    rows: TaskRows, keys: Mapping[Example, str], known: KnownRows, train_size: int | None
) -> list[Example]:
    """Return the user's test rows, without those that this stage or an earlier one trains on."""
    trained = {key for key, held_out in known.held_out.items() if not held_out}
    for row in sample(rows.examples, train_size):
        trained.update(reply_keys(row, rows.spec) if row.history else [keys[row]])
    test = [row for row in rows.test if keys[row] not in trained]
    if n_dropped := len(rows.test) - len(test):
        log.warning(
            "%s: %d of %d test rows are also training rows, so are not scored%s.",
            rows.spec.name,
            n_dropped,
            len(rows.test),
            where(row for row in rows.test if keys[row] in trained),
        )
    return test


def _spot_fixes(name: str, labels: Mapping[str, str], known: KnownRows, trains_on_held_out: bool) -> list[str]:
    """Return the keys of known rows whose label has changed, where a label has only a few such rows.

    A few corrections are meant to be learned. Many are more like a new label, which needs test rows of its own.
    """
    corrected = [key for key, label in labels.items() if known.labels.get(key) and known.labels[key] != label]
    counts = Counter(labels[key] for key in corrected)
    fixes = [key for key in corrected if counts[labels[key]] <= _MAX_SPOT_FIXES]
    if corrected:
        n_held_out = sum(known.held_out.get(key, False) for key in set(corrected).difference(fixes))
        caveat = ""
        if n_held_out and not trains_on_held_out:
            caveat = f" {n_held_out} of those are test rows and are not trained on; to fix one, send it by itself."
        log.info(
            "%s: another label is given to %s that it has seen before.%s", name, counted(len(corrected), "row"), caveat
        )
    return fixes


def _hold_out_by_key(
    spec: TaskSpec, rows: Sequence[Example], keys: Mapping[Example, str], known: KnownRows
) -> tuple[list[Example], list[Example]]:
    """Split the rows into (train, test), keeping duplicates and near-duplicates on the same side."""
    # Multi-label rows are not stratified, or no row with a rare set of labels would ever be scored.
    strata = {keys[row]: "" if spec.multilabel else spec.label_of(row) for row in rows}
    test_keys = _choose_test_keys(strata, known)
    if spec.numbers != "counted":  # where every number counts, one sign or digit makes a different row
        texts = {keys[row]: canonical_text(row, spec.numbers)[:_MAX_COMPARED_CHARACTERS] for row in rows}
        test_keys = _with_near_duplicates(test_keys, texts, strata, known)
    train = [row for row in rows if keys[row] not in test_keys]
    test = [row for row in rows if keys[row] in test_keys]
    # A chat that is the opening of a longer training chat is trained on as part of it.
    openings = {key for row in train if row.history for key in reply_keys(row, spec)}
    train += [row for row in test if keys[row] in openings]
    return train, [row for row in test if keys[row] not in openings]


def _choose_test_keys(labels: Mapping[str, str], known: KnownRows) -> set[str]:
    """Choose the keys to hold out. `labels` gives each key's label, which is empty for free text.

    A known row stays on its side, and a new row's hash decides. Then every label is given a training row and, unless
    it already has test rows, a test row. A row that was trained on is never held out.
    """

    def never_trained(keys: Sequence[str]) -> list[str]:
        return [key for key in keys if known.held_out.get(key, True)]

    share = min(_HELD_OUT_SHARE, _MAX_HELD_OUT / len(labels))
    test_keys = {key for key in labels if known.held_out.get(key, key_fraction(key) < share)}
    by_label = defaultdict(list)
    for key in sorted(labels):
        by_label[labels[key]].append(key)
    for label, keys in by_label.items():
        if test_keys.issuperset(keys):
            test_keys.remove(keys[-1])
        elif test_keys.isdisjoint(keys) and len(keys) >= _MIN_ROWS_TO_TEST_LABEL and label not in known.tested_labels:
            test_keys.update(never_trained(keys)[:1])
    if not test_keys and not known.tested_labels and len(labels) > 1:
        largest = max(by_label.values(), key=len)
        test_keys.update(never_trained(largest)[:1])
    return test_keys


def _with_near_duplicates(
    test_keys: set[str], texts: Mapping[str, str], labels: Mapping[str, str], known: KnownRows
) -> set[str]:
    """Adjust `test_keys` so that rows which differ by a typo or a short word are on the same side.

    A new group is held out only if its alphabetically first member was chosen. If any member could pull its group
    in, large groups would be favoured, and the test would consist mostly of the commonest, easiest phrasings.
    """
    texts_by_label: dict[str, dict[str, str]] = defaultdict(dict)
    for key, text in texts.items():
        texts_by_label[labels[key]][key] = text
    adjusted: set[str] = set()
    fallbacks: dict[str, list[str]] = {}  # by label, a group to hold out if the label gets no other
    for key in sorted(test_keys):
        group = _near_duplicates(key, texts_by_label[labels[key]])
        if all(known.held_out.get(member, True) for member in group):
            fallbacks.setdefault(labels[key], group)
            if key in known.held_out or min(group, key=texts.__getitem__) == key:
                adjusted.update(group)
    tested_labels = {labels[key] for key in adjusted}
    for label, group in fallbacks.items():
        if label not in tested_labels:
            adjusted.update(group)
    return adjusted or test_keys


def _near_duplicates(key: str, texts: Mapping[str, str]) -> list[str]:
    """Return `key` and every key that is linked to it by a chain of similar texts."""
    group, max_size = [key], min(_MAX_NEAR_DUPLICATES, len(texts) // 3)
    for member in group:  # a breadth-first search, so the list grows during the loop
        near = process.extract(
            texts[member], texts, scorer=fuzz.ratio, score_cutoff=_MIN_SIMILARITY, limit=max_size + 1
        )
        numbers = _NUMBER.findall(texts[member])  # `gist` has already removed the numbers that do not matter
        group += [other for text, _, other in near if other not in group and _NUMBER.findall(text) == numbers]
        if len(group) > max_size:  # the rows follow a template, as future inputs will, so this is no leak
            return [key]
    return group


def development_task(spec: TaskSpec, rows: Sequence[Example], train_size: int | None, test_size: int | None) -> Task:
    """Make a task that is scored on a development split of its training rows."""
    train, test = development_split(spec.name, rows, train_size, test_size)
    trained = {key_of(row, spec.numbers) for row in train}
    test = [row for row in test if key_of(row, spec.numbers) not in trained]
    if not test:
        raise _too_few_error(spec.name)
    return Task(spec=spec, train=train, test=test)


def development_split(
    name: str, rows: Sequence[Example], train_size: int | None, test_size: int | None
) -> tuple[list[Example], list[Example]]:
    """Split training rows into (train, development), which share no prompt.

    If `train_size` leaves enough rows over, the training rows are the same as in an ordinary run.
    """
    train = sample(rows, train_size)
    trained = _prompts(train)
    spare = [row for row in rows if (row.history, row.prompt) not in trained]
    default_size = held_out_count(len(rows))
    if len(spare) >= min(default_size, test_size or default_size):
        return train, sample(spare, test_size or default_size)
    train, development = hold_out(rows, default_size)
    if not development:
        raise _too_few_error(name)
    return sample(train, train_size), sample(development, test_size)


def held_out_count(n_rows: int) -> int:
    """Return the size of a development split. Learners of format 1 also find their test rows again by this rule."""
    return max(1, min(_MAX_HELD_OUT, round(_HELD_OUT_SHARE * n_rows)))


def warn_of_overlap(name: str, train: Sequence[Example], test: Sequence[Example]) -> None:
    trained = _prompts(train)
    if count := sum((row.history, row.prompt) in trained for row in test):
        log.warning("%s: %d of %d test rows are also training rows, which inflates the score.", name, count, len(test))


def _prompts(rows: Sequence[Example]) -> set[tuple[object, str]]:
    return {(row.history, row.prompt) for row in rows}


def _too_few_error(name: str) -> InputError:
    return InputError(f"The task {name!r} has too few different rows to set any aside for scoring. Add more rows.")
