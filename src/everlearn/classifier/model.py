"""analytic: labels from a ridge head on a frozen sentence encoder, after ACIL, RanPAC and KLDA."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from everlearn.classifier.head import CalibrationRow, Head, solve
from everlearn.classifier.ridge import choose_ridge
from everlearn.classifier.statistics import Labels, RidgeStatistics
from everlearn.components.random_features import RandomFourierFeatures
from everlearn.config import option
from everlearn.console import progress
from everlearn.methods.base import Method, Options, Traits
from everlearn.models.sentence import SentenceEncoder

_CHUNK = 2048  # rows whose features are in memory at once


@dataclass(frozen=True, kw_only=True)
class AnalyticOptions(Options):
    features: int = option(3072, "random features; a stage takes twice their square in bytes", low=8, high=16384)
    gamma: float = option(1.0, "how narrow the kernel is", low=1e-3)
    ridge: float | None = option(None, "the penalty on the head's weights (default: chosen from the data)", low=1e-3)
    balance: bool = option(True, "where the ridge is over 0.1, give rare labels the same chance as common ones")
    middle: float = option(1.0, "weight of the encoder's middle layer beside its own vector", low=0)
    windows: int = option(256, "a long text is read in at most this many of the encoder's windows", low=1)


class Analytic(Method):
    """Labels in closed form on a sentence encoder: month by month gives exactly what all at once would."""

    Options = AnalyticOptions
    traits = Traits(model=SentenceEncoder, trains="head")
    search = {"ridge": (None, 0.1, 1.0)}

    def __init__(self, backbone: SentenceEncoder, options: AnalyticOptions) -> None:
        super().__init__(backbone, options)  # type: ignore[arg-type]
        self.encoder = backbone
        self.lift = RandomFourierFeatures(backbone.dimensions(options.middle), options.features, options.gamma)

    def learning_rate(self) -> float:
        return self.small_decoder_rate  # recorded in a stage's settings, but never used

    def vectors(self, texts: Sequence[str], bar: Any = None) -> Tensor:
        return self.encoder.vectors(texts, self.options.middle, self.options.windows, bar)

    def sums(self, vectors: Tensor, labels: Sequence[Labels]) -> RidgeStatistics:
        total = RidgeStatistics.of(self.lift, vectors[:_CHUNK], labels[:_CHUNK])
        for start in range(_CHUNK, len(labels), _CHUNK):
            total += RidgeStatistics.of(self.lift, vectors[start : start + _CHUNK], labels[start : start + _CHUNK])
        return total

    def change(
        self, texts: Sequence[str], labels: Sequence[Labels], old: Mapping[int, Labels], kept: Collection[int]
    ) -> tuple[RidgeStatistics, dict[int, Tensor]]:
        """What these rows add to the sums, and the vectors of those at the places `kept`.

        The rows at the places in `old` were learned before, with those labels.
        """
        total, found = None, dict[int, Tensor]()
        order = sorted(range(len(texts)), key=lambda place: len(texts[place]))  # like lengths need little padding
        with progress("encoding", len(order), "row") as bar:
            for places in (order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK)):
                vectors = self.vectors([texts[place] for place in places], bar)
                added = self.sums(vectors, [labels[place] for place in places])
                total = added if total is None else total + added
                if again := [index for index, place in enumerate(places) if place in old]:
                    total -= self.sums(vectors[again], [old[places[index]] for index in again])
                found |= {place: vectors[index].clone() for index, place in enumerate(places) if place in kept}
        return total or RidgeStatistics.empty(self.lift), found

    def solve(
        self, sums: RidgeStatistics, multilabel: bool, probes: Sequence[CalibrationRow] = (), ridge: float | None = None
    ) -> Head | None:
        """None once no label is left. A `ridge` that was already chosen for nearly the same rows saves the search."""
        sums = sums.without_empty_labels()
        if not sums.labels:
            return None
        ridge = self.options.ridge or ridge or choose_ridge(sums)
        return solve(sums, self.lift, ridge, multilabel, probes, self.options.balance)
