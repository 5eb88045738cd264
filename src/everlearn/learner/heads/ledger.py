"""Which rows are in a head's sums. Only those may be subtracted, and none is added twice."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from everlearn.classifier.statistics import Labels
from everlearn.data.keys import id_and_text, key_of
from everlearn.data.task import Example, TaskSpec


class LearnedRow(NamedTuple):
    key: str
    """Which its near-duplicates share."""
    labels: Labels


class TestRow(NamedTuple):
    key: str
    labels: Labels
    id: str


@dataclass(frozen=True)
class Ledger:
    """One stage's rows, by id. A row that its task had learned before has these labels from now on."""

    head: int
    """The number of the stage that began its head."""
    learned: Mapping[str, LearnedRow]
    tested: Sequence[TestRow]
    vectors: Mapping[str, Tensor]
    """Of the test rows, and of those that may calibrate."""
    retired: Collection[str] = ()
    """Ids of its task's rows under an older `text_rule`, which it took out of the sums to learn their whole text."""
    former_keys: Collection[tuple[str, str]] = ()
    """As `Task.former_keys`."""

    def record(self) -> dict[str, Any]:
        record = {"learned": dict(sorted(self.learned.items())), "tested": self.tested, "vectors": sorted(self.vectors)}
        older = {"retired": sorted(self.retired), "former_keys": sorted(self.former_keys)}
        return record | {name: values for name, values in older.items() if values}

    def tensors(self) -> dict[str, Tensor]:
        rows = [self.vectors[id] for id in sorted(self.vectors)]
        return {"vectors": torch.stack(rows) if rows else torch.zeros(0, 0)}

    @classmethod
    def of(cls, head: int, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Ledger":
        learned = {id: LearnedRow(key, tuple(labels)) for id, (key, labels) in record["learned"].items()}
        tested = [TestRow(key, tuple(labels), id) for key, labels, id in record["tested"]]
        vectors = dict(zip(record["vectors"], tensors["vectors"], strict=True))
        former_keys = [(key, former) for key, former in record.get("former_keys", ())]
        return cls(head, learned, tested, vectors, record.get("retired", ()), former_keys)


def distinct_rows(examples: Iterable[Example], spec: TaskSpec) -> tuple[dict[str, LearnedRow], dict[str, str]]:
    """Each text once, and the texts by id. One that comes with several answers keeps the commonest, or all that tie."""
    texts, keys, answers = {}, {}, defaultdict(list)
    for example in examples:
        id, text = id_and_text(example, spec)
        if id not in texts:
            texts[id], keys[id] = text, key_of(example, spec.numbers)
        answers[id].append(example.answer)
    rows = {}
    for id, given in answers.items():
        votes = Counter(given)
        best = (answer for answer, count in votes.items() if count == max(votes.values()))
        rows[id] = LearnedRow(keys[id], tuple(sorted({label for one in best for label in spec.labels_in(one)})))
    return rows, texts
