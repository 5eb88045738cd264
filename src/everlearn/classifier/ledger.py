"""The record of which rows are in a head's statistics, so that none is added twice or subtracted by mistake."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from everlearn.classifier.statistics import Labels
from everlearn.data.keys import id_and_text, key_of
from everlearn.data.task import Example, TaskSpec


class LearnedRow(NamedTuple):
    key: str
    """A hash that its near-duplicates share. Its id, by contrast, stands for its exact text."""
    labels: Labels


class TestRow(NamedTuple):
    key: str
    labels: Labels
    id: str


@dataclass(frozen=True)
class Ledger:
    """One stage's rows, by id. A row that the task had learned before has these labels from this stage on."""

    learned: Mapping[str, LearnedRow]
    tested: Sequence[TestRow]
    vectors: Mapping[str, Tensor]
    """The encoder's vectors of the test rows, and of the rows that may be used for calibration."""
    retired: Collection[str] = ()
    """The ids of the task's entries under an older `text_rule` that this stage replaced with new entries."""
    former_keys: Collection[tuple[str, str]] = ()
    """As in `Task`."""

    def to_json(self) -> dict[str, Any]:
        record = {"learned": dict(sorted(self.learned.items())), "tested": self.tested, "vectors": sorted(self.vectors)}
        optional = {"retired": sorted(self.retired), "former_keys": sorted(self.former_keys)}
        return record | {name: values for name, values in optional.items() if values}

    def to_tensors(self) -> dict[str, Tensor]:
        rows = [self.vectors[row_id] for row_id in sorted(self.vectors)]
        return {"vectors": torch.stack(rows) if rows else torch.zeros(0, 0)}

    @classmethod
    def from_stored(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        learned = {row_id: LearnedRow(key, tuple(labels)) for row_id, (key, labels) in record["learned"].items()}
        tested = [TestRow(key, tuple(labels), row_id) for key, labels, row_id in record["tested"]]
        vectors = dict(zip(record["vectors"], tensors["vectors"], strict=True))
        former_keys = [(key, former) for key, former in record.get("former_keys", ())]
        return cls(learned, tested, vectors, record.get("retired", ()), former_keys)


def distinct_rows(examples: Iterable[Example], spec: TaskSpec) -> tuple[dict[str, LearnedRow], dict[str, str]]:
    """Merge rows with the same text, and return the rows and the texts to encode, both by id.

    A text that comes with different answers keeps the most common one, or all that tie.
    """
    texts, keys, answers = {}, {}, defaultdict(list)
    for example in examples:
        row_id, text = id_and_text(example, spec)
        if row_id not in texts:
            texts[row_id], keys[row_id] = text, key_of(example, spec.numbers)
        answers[row_id].append(example.answer)
    rows = {}
    for row_id in texts:
        votes = Counter(answers[row_id])
        winners = (answer for answer, count in votes.items() if count == max(votes.values()))
        labels = {label for answer in winners for label in spec.labels_in(answer)}
        rows[row_id] = LearnedRow(keys[row_id], tuple(sorted(labels)))
    return rows, texts
