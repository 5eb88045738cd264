"""The label of a row whose own label was split. It names all the labels that the row may have.

The ledger and the sums keep it like any other label, so erasure stays exact. It is shared out when a head is solved.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from everlearn.classifier.statistics import RidgeStatistics

_SEPARATOR = "\0"  # which no label from a file can contain


def one_of(labels: Iterable[str]) -> str:
    """Return the label of a row that has one of these labels. Of a single label, that is the label itself."""
    return _SEPARATOR.join(sorted(set(labels)))


def candidates(label: str) -> list[str]:
    return label.split(_SEPARATOR)


def all_candidates(labels: Iterable[str]) -> set[str]:
    return {candidate for label in labels for candidate in candidates(label)}


def is_split(label: str) -> bool:
    return _SEPARATOR in label


def shared_out(statistics: RidgeStatistics) -> RidgeStatistics:
    """Give each candidate of a split label an equal part of its rows."""
    if not any(map(is_split, statistics.labels)):
        return statistics
    labels = tuple(sorted(all_candidates(statistics.labels)))
    shares = torch.tensor([[new in candidates(old) for old in statistics.labels] for new in labels]).double()
    shares /= shares.sum(dim=0)
    return replace(
        statistics,
        labels=labels,
        feature_sums=shares @ statistics.feature_sums,
        vector_sums=shares @ statistics.vector_sums,
        counts=shares @ statistics.counts,
    )


def as_before_splits(statistics: RidgeStatistics) -> RidgeStatistics:
    """Merge each split label with its candidates, so that every row has one certain label again."""
    merged: dict[str, str] = {}
    for label in filter(is_split, statistics.labels):
        group = all_candidates(merged.get(candidate, candidate) for candidate in candidates(label))
        merged |= dict.fromkeys(group, one_of(group))
    return statistics.renamed(lambda label: merged.get(candidates(label)[0], label)) if merged else statistics
