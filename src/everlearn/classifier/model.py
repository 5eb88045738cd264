"""The frozen part of a classifier, which turns texts into vectors, vectors into statistics, and those into a head."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from everlearn.backend.predictor import input_log
from everlearn.caller import method_option
from everlearn.classifier.head import CalibrationRow, Head, solve
from everlearn.classifier.ridge import choose_ridge
from everlearn.classifier.split_labels import as_before_splits, shared_out
from everlearn.classifier.statistics import Labels, RidgeStatistics
from everlearn.components.random_features import RandomFourierFeatures
from everlearn.config import option
from everlearn.console import progress
from everlearn.data.language import is_non_latin
from everlearn.data.task import Example, where
from everlearn.models.sentence import ENGLISH_ENCODERS, SentenceEncoder

_CHUNK = 2048  # rows whose features are in memory at once


@dataclass(frozen=True, kw_only=True)
class AnalyticOptions:
    features: int = option(
        3072, "number of random features; a stage takes twice its square in bytes", low=8, high=16384
    )
    gamma: float = option(1.0, "inverse width of the Gaussian kernel", low=1e-3)
    ridge: float | None = option(None, "the penalty on the head's weights (default: chosen from the data)", low=1e-3)
    balance: bool = option(True, "where the ridge is over 0.1, give rare labels the same chance as common ones")
    middle: float = option(1.0, "weight of the encoder's middle layer beside its output", low=0)
    windows: int = option(256, "a long text is read in at most this many of the encoder's windows", low=1)


class ClassifierModel:
    """A sentence encoder followed by random features. All of a learner's heads share it, and it never changes."""

    def __init__(self, encoder: SentenceEncoder, options: AnalyticOptions) -> None:
        self.encoder, self.options = encoder, options
        self.features = RandomFourierFeatures(encoder.dimensions(options.middle), options.features, options.gamma)

    def encode(self, texts: Sequence[str], bar: Any = None, *, exact: bool = True) -> Tensor:
        """Return a unit vector for each text, as (texts, width). `bar` is a progress bar to advance.

        Whatever is learned must be `exact`, so that any machine can encode a row again to erase it.
        """
        return self.encoder.vectors(texts, self.options.middle, self.options.windows, bar, exact=exact)

    def statistics(self, vectors: Tensor, labels: Sequence[Labels], weights: Sequence[float] = ()) -> RidgeStatistics:
        """Sum the statistics of rows with these vectors and labels, and optionally weights."""
        total = RidgeStatistics.from_rows(self.features, vectors[:_CHUNK], labels[:_CHUNK], weights[:_CHUNK])
        for start in range(_CHUNK, len(labels), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            total += RidgeStatistics.from_rows(self.features, vectors[chunk], labels[chunk], weights[chunk])
        return total

    def encode_update(
        self,
        texts: Mapping[str, str],
        labels: Mapping[str, Labels],
        old_labels: Mapping[str, Labels] = {},
        keep: Collection[str] = (),
    ) -> tuple[RidgeStatistics, dict[str, Tensor]]:
        """Encode rows a chunk at a time. Returns what they add to a head, and the vectors of the rows to `keep`.

        Everything is keyed by row id. A row in `old_labels` was learned before, so its old entry is subtracted.
        """
        total, kept = None, dict[str, Tensor]()
        order = sorted(texts, key=lambda row_id: len(texts[row_id]))  # similar lengths need little padding
        with progress("encoding", len(order), "row") as bar:
            for start in range(0, len(order), _CHUNK):
                ids = order[start : start + _CHUNK]
                vectors = self.encode([texts[row_id] for row_id in ids], bar)
                added = self.statistics(vectors, [labels[row_id] for row_id in ids])
                total = added if total is None else total + added
                if relabelled := [index for index, row_id in enumerate(ids) if row_id in old_labels]:
                    total -= self.statistics(vectors[relabelled], [old_labels[ids[index]] for index in relabelled])
                kept |= {row_id: vectors[index].clone() for index, row_id in enumerate(ids) if row_id in keep}
        return total or RidgeStatistics.empty(self.features), kept

    def solve(
        self,
        statistics: RidgeStatistics,
        multilabel: bool,
        calibration_rows: Sequence[CalibrationRow] = (),
        ridge: float | None = None,
        unfaded: RidgeStatistics | None = None,
        balance: bool = True,
    ) -> Head | None:
        """Solve for a head, or return None if no label is left. Passing a `ridge` skips the search for one."""
        statistics = statistics.without_empty_labels()
        if not statistics.labels:
            return None
        # Rows that are shared out would look like noise, and call for too large a ridge. A multilabel row may have
        # several of the candidates, so there they cannot be merged.
        merged, statistics = as_before_splits(statistics), shared_out(statistics)
        ridge = self.options.ridge or ridge or choose_ridge(statistics if multilabel else merged)
        counts = unfaded.counts[[unfaded.labels.index(label) for label in statistics.labels]] if unfaded else None
        balance &= self.options.balance
        return solve(statistics, self.features, ridge, multilabel, calibration_rows, balance, counts)

    def cannot_read(self, text: str) -> bool:
        """Return whether the text is mostly unknown tokens, or in a script that the encoder was not trained on."""
        return self.encoder.tokens.cannot_read(text) or (self.encoder.name in ENGLISH_ENCODERS and is_non_latin(text))

    def warn_of_truncation(self, examples: Sequence[Example], texts: Sequence[str]) -> None:
        max_windows = self.options.windows
        max_tokens = max_windows * self.encoder.window
        truncated = [
            example
            for example, text in zip(examples, texts, strict=True)
            if len(text) > max_tokens  # a token has at least one character
            if len(self.encoder.windows([text], max_windows + 1)[0]) > max_windows
        ]
        if truncated:
            input_log.warning(
                "%d of %d inputs have over %d tokens, and are truncated%s. See %s.",
                *(len(truncated), len(texts), max_tokens, where(truncated), method_option("windows")),
            )
