"""Divergences between two sets of features, and a t-SNE embedding. Features have the shape (rows, dimensions)."""

import warnings

import numpy as np

FOLDS = 5
_BINS = 32


def h_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """Return 2·(1 − 2·error) for a cross-validated logistic regression: 0 if the sets are alike, 2 if separable."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    first, second = _equal_samples(first, second)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        accuracies = cross_val_score(classifier, np.vstack([first, second]), np.repeat([0, 1], len(first)), cv=folds)
    return max(0.0, 2 * (1 - 2 * (1 - float(accuracies.mean()))))


def jensen_shannon(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Jensen-Shannon divergence of each dimension's histograms, averaged. It is in nats, from 0 to ln 2."""
    both = np.stack(_equal_samples(first, second)).astype(float)  # (2, rows, dimensions)
    low, span = both.min(axis=(0, 1)), np.ptp(both, axis=(0, 1))
    bins = np.minimum(((both - low) / np.where(span > 0, span, 1) * _BINS).astype(int), _BINS - 1)
    probabilities = np.stack([(bins == index).mean(axis=1) for index in range(_BINS)], axis=-1)
    return max(0.0, float((_entropy(probabilities.mean(axis=0)) - _entropy(probabilities).mean(axis=0)).mean()))


def tsne(features: np.ndarray) -> np.ndarray:
    """Return a seeded (rows, 2) embedding. The perplexity is 30, or less if there are too few rows for that."""
    from sklearn.manifold import TSNE

    if not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2))
    # Rescale all dimensions by one factor, since a branch's output may be so small that distances underflow.
    scaled = features / features.std(axis=0).max()
    return TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(scaled)


def _equal_samples(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Subsample both sets to the same size, so that a classifier gains nothing by always predicting the larger."""
    count, rng = min(len(first), len(second)), np.random.default_rng(0)
    return first[rng.permutation(len(first))[:count]], second[rng.permutation(len(second))[:count]]


def _entropy(probabilities: np.ndarray) -> np.ndarray:
    return -(probabilities * np.log(np.where(probabilities > 0, probabilities, 1))).sum(axis=-1)
