"""Which rows are in a head's sums. Only those may be subtracted, and none is added twice."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from everlearn.components.head import Labels
from everlearn.data.keys import key_of
from everlearn.data.message import plain_text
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

    def record(self) -> dict[str, Any]:
        return {"learned": dict(sorted(self.learned.items())), "tested": self.tested, "vectors": sorted(self.vectors)}

    def tensors(self) -> dict[str, Tensor]:
        rows = [self.vectors[id] for id in sorted(self.vectors)]
        return {"vectors": torch.stack(rows) if rows else torch.zeros(0, 0)}

    @classmethod
    def of(cls, head: int, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> "Ledger":
        learned = {id: LearnedRow(key, tuple(labels)) for id, (key, labels) in record["learned"].items()}
        tested = [TestRow(key, tuple(labels), id) for key, labels, id in record["tested"]]
        return cls(head, learned, tested, dict(zip(record["vectors"], tensors["vectors"], strict=True)))


def id_of(text: str) -> str:
    """Of a `plain_text`. Rows with one id have one vector."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def distinct_rows(examples: Iterable[Example], spec: TaskSpec) -> tuple[dict[str, LearnedRow], dict[str, str]]:
    """Each text once, and the texts by id. One that comes with several answers keeps the commonest, or all that tie."""
    texts, keys, answers = {}, {}, defaultdict(list)
    for example in examples:
        if (id := id_of(text := plain_text(example))) not in texts:
            texts[id], keys[id] = text, key_of(example, spec.numbers)
        answers[id].append(example.answer)
    rows = {}
    for id, given in answers.items():
        votes = Counter(given)
        best = (answer for answer, count in votes.items() if count == max(votes.values()))
        rows[id] = LearnedRow(keys[id], tuple(sorted({label for one in best for label in spec.labels_in(one)})))
    return rows, texts
