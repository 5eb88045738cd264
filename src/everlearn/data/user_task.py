"""A task made of a user's own rows."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from everlearn.console import is_printable
from everlearn.data.keys import choose_numbers, gist, key_of, reply_keys
from everlearn.data.message import alone, sentences
from everlearn.data.reading import Dataset, ReadOptions, read_examples
from everlearn.data.splits import choose_held_out, development_split, too_few, with_near_copies
from everlearn.data.table import quoted
from everlearn.data.task import Example, Numbers, Task, TaskSpec, joined_columns, known_labels, label_set, sample
from everlearn.data.wrapping import without_quotation
from everlearn.errors import InputError
from everlearn.metrics.answers import check_metric, detect_structured_metric

log = logging.getLogger(__name__)

_AUTOMATIC = ReadOptions()
_MOST_SPOT_FIXES = 20  # rows of one label


@dataclass(frozen=True)
class TaskRows:
    """A task as it was read, before any row is held out."""

    spec: TaskSpec
    examples: Sequence[Example]
    test: Sequence[Example]
    """Those that the user gave, if any."""


@dataclass(frozen=True)
class KnownRows:
    """What a learner remembers of the rows of earlier stages."""

    sides: Mapping[str, bool] = field(default_factory=dict)
    """By key, whether a row was held out."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """By key, the newest label of each of the task's rows."""
    tested: Collection[str] = ()
    """The task's labels that have test rows. Free text has one label, the empty one."""
    older: Mapping[str, bool] = field(default_factory=dict)
    """By the keys of stages with an older `text_rule`, whether a row was learned, even if after it was held out."""
    older_key: Callable[[Example, Numbers], str] = key_of

    def with_keys_of(self, rows: TaskRows) -> tuple["KnownRows", list[tuple[str, str]]]:
        """With what the `older` stages know of these rows also under their current keys, and the `former_keys`."""
        spec, sides, labels, pairs = rows.spec, dict(self.sides), dict(self.labels), set()
        to_learn = set(rows.examples) if self.older else set()
        for row in (*rows.examples, *rows.test) if self.older else ():
            for reply in spec.replies(row):
                key, former = key_of(reply, spec.numbers), self.older_key(reply, spec.numbers)
                if former == key or former not in self.older:
                    continue
                pairs.add((key, former))
                # A test row that is not learned again leaves its old entry in a head, where scoring cannot find it.
                held = self.sides[former] if row in to_learn else not self.older[former]
                sides[key] = held and sides.get(key, True)
                if former in self.labels:
                    labels.setdefault(key, self.labels[former])
        return replace(self, sides=sides, labels=labels), sorted(pairs)


def check_name(name: str) -> None:
    if not isinstance(name, str) or not name.strip() or not is_printable(name):
        raise InputError(f"A task's name must be printable text on one line, such as billing, not {name!r}.")


def default_metric(examples: Sequence[Example], labels: object, multilabel: bool = False) -> str:
    if multilabel or labels:
        return "f1" if multilabel else "accuracy"
    return detect_structured_metric([row.answer for row in examples]) or "text_overlap"


def column_hash(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:8]


def free_text(name: str) -> InputError:
    return InputError(
        f"The answers of {name} are free text, and analytic gives only labels. If they are labels, give --answers "
        "labels. If not, make a learner with --model, such as google/flan-t5-small."
    )


def read_answered(source: Any, reading: ReadOptions, specs: Collection[TaskSpec], multilabel: bool | None) -> Dataset:
    """`multilabel` is whether rows are known to have sets of labels, and None if the method gives one answer."""
    if isinstance(source, Dataset):
        return source
    if multilabel is None and reading.label_separator is None:
        reading = replace(reading, label_separator="none")
    dataset = read_examples(
        source, reading, known=known_labels(specs), multilabel=bool(multilabel), joined=joined_columns(specs)
    )
    if dataset.multilabel and multilabel is None:
        raise InputError(
            "These rows have several labels, which only the method analytic can give. "
            "Learn them in a new folder, with no --model and no --method."
        )
    return dataset


def read_rows(
    name: str,
    train: Any,
    test: Any = None,
    *,
    reading: ReadOptions = _AUTOMATIC,
    instruction: str | None = None,
    metric: str | None = None,
    earlier: Mapping[str, TaskSpec] | None = None,
    sets: bool = False,
) -> TaskRows:
    """`train` and `test` are any source that `read_examples` takes, and `earlier` is the tasks learned so far.

    A task learned again keeps its kind of answer, its metric and its instruction. Labels keep their spelling.
    With `sets`, a row may have several labels.
    """
    check_name(name)
    if metric is not None:
        check_metric(metric)
    known = list((earlier or {}).values())
    before = (earlier or {}).get(name)
    if before and before.labels is None:
        reading = replace(reading, answers="text")
    dataset = _read(name, train, reading, known, bool(before and before.multilabel) if sets else None)
    examples, labels, multilabel = dataset.examples, tuple(dataset.labels or ()), dataset.multilabel
    if before and before.labels and not (labels or multilabel):
        if not {row.answer for row in examples} <= set(before.labels):
            raise InputError(
                f"{name} is a task of labels, and the new answers were read as free text. "
                "If they are labels, give --answers labels; if not, use another --name."
            )
        labels = tuple(sorted({row.answer for row in examples}))
    if len(examples) < 2 and not before:
        raise InputError(f"The task {name!r} has too few rows to learn from: {len(examples)}. Add more rows.")
    given = (
        test
        if test is None
        else _read(
            f"{name} (test)",
            test,
            reading,
            [*known, TaskSpec(name=name, labels=labels, joined=dataset.joined)],
            multilabel if sets else None,
        )
    )
    if given and given.multilabel and not multilabel:
        examples, multilabel = [replace(row, answer=label_set([row.answer])) for row in examples], True
    shouted = sum(row.text.isupper() for row in examples) / len(examples)
    texts = [alone(row) for row in examples]
    spec = TaskSpec(
        name=name,
        metric=metric
        or (
            before.metric
            if before and before.multilabel == multilabel
            else default_metric(examples, labels, multilabel)
        ),
        labels=labels if labels or multilabel else None,
        multilabel=multilabel,
        instruction=instruction or (before.instruction if before else None),
        history=len({row.history for row in examples}) > 1 or bool(sets and before and before.history),
        capitals=0.1 <= shouted <= 0.9,
        one_sentence=sum(len(sentences(row)) > 1 for row in texts) <= 0.02 * len(examples),
        quotations=sum(without_quotation(row.text) != row.text for row in texts) > 0.1 * len(examples),
        thinks=any(row.chat.reasoning for row in examples) or bool(before and before.thinks),
        joined=dataset.joined,
        columns=tuple(map(column_hash, dataset.asked)) if sets else (),
        numbers=before.numbers if before else choose_numbers(examples, bool(labels)),
    )
    return TaskRows(spec, examples, given.examples if given else [])


def split(
    rows: TaskRows,
    seen: KnownRows | None = None,
    train_size: int | None = None,
    test_size: int | None = None,
    *,
    learns_all: bool = False,
    closed_form: bool = False,
) -> Task:
    """No test row is one that is or was trained on, or nearly so. Without given test rows, some are held out.

    A method that `learns_all` is scored without those, and then learns them too. In `closed_form` it can take a row
    out again exactly, so a corrected row may stay a test row.
    """
    spec, name, seen = rows.spec, rows.spec.name, seen or KnownRows()
    seen, former_keys = seen.with_keys_of(rows)
    keys = {row: key_of(row, spec.numbers) for row in (*rows.examples, *rows.test)}
    train = list(rows.examples)
    trained = {
        key for row in sample(train, train_size) for key in (reply_keys(row, spec) if row.history else [keys[row]])
    } | {key for key, held in seen.sides.items() if not held}
    test = [row for row in rows.test if keys[row] not in trained]
    if left_out := len(rows.test) - len(test):
        log.warning("%s: %d of %d test rows are also training rows, so are not scored.", name, left_out, len(rows.test))
    if held_out := not test:
        labels = {keys[row]: spec.label_of(row) for row in train}
        fixes = _spot_fixes(name, labels, seen, learns_all)
        sides = dict(seen.sides) | dict.fromkeys(() if closed_form else fixes, False)
        if spec.multilabel:  # or no row with a rare set of labels would be scored
            labels = dict.fromkeys(labels, "")
        held = choose_held_out(labels, sides, seen.tested)
        if spec.numbers != "counted":  # there, one sign or digit makes another row
            held = with_near_copies(held, {keys[row]: gist(row, spec.numbers)[:1000] for row in train}, labels, sides)
        train, test = ([row for row in train if (keys[row] in held) == side] for side in (False, True))
        # A chat that is the opening of a longer one is trained with it.
        begun = {key for row in train if row.history for key in reply_keys(row, spec)}
        train, test = (
            train + [row for row in test if keys[row] in begun],
            [row for row in test if keys[row] not in begun],
        )
        if not (test or seen.tested or seen.labels):
            raise too_few(name)
        then = ", and then learned too" * learns_all
        if test:
            log.info("%s: %d of %d rows are held out for scoring%s.", name, len(test), len(rows.examples), then)
    train, test = sample(train, train_size), sample(test, test_size)
    if spec.labels:
        taught, asked = ({label for row in rows for label in spec.labels_in(row.answer)} for rows in (train, test))
        taught |= asked if closed_form and held_out else set()
        spec = replace(spec, labels=tuple(sorted(taught)))
        if unseen := sorted(asked.difference(taught, seen.tested)):
            log.warning("%s: no training row has these labels of the test rows: %s.", name, quoted(unseen, 5))
    return Task(spec=spec, train=train, test=test, held_out=held_out, former_keys=former_keys)


def _spot_fixes(name: str, labels: Mapping[str, str], seen: KnownRows, learns_all: bool) -> list[str]:
    """The keys of a few corrected rows, which are meant to be learned. A label's worth of them still needs a test."""
    corrected = [key for key, label in labels.items() if (seen.labels.get(key) or label) != label]
    counts = Counter(labels[key] for key in corrected)
    fixes = [key for key in corrected if counts[labels[key]] <= _MOST_SPOT_FIXES]
    if corrected:
        held = sum(seen.sides.get(key, False) for key in set(corrected).difference(fixes))
        but = f" {held} of those are test rows and are not trained on; to fix one, send it by itself." * bool(
            held and not learns_all
        )
        log.info("%s: %d rows that it has seen before now have another label.%s", name, len(corrected), but)
    return fixes


def for_development(spec: TaskSpec, rows: Sequence[Example], train_size: int | None, test_size: int | None) -> Task:
    """A task that is scored on a further split of its training rows."""
    train, test = development_split(spec.name, rows, train_size, test_size)
    trained = {key_of(row, spec.numbers) for row in train}
    if not (test := [row for row in test if key_of(row, spec.numbers) not in trained]):
        raise too_few(spec.name)
    return Task(spec=spec, train=train, test=test)


def _read(
    name: str, source: Any, reading: ReadOptions, known: Collection[TaskSpec], multilabel: bool | None
) -> Dataset:
    dataset = read_answered(source, reading, known, multilabel)
    for note in dataset.notes:
        log.warning("%s: %s", name, note)
    return dataset
