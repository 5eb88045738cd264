"""How far apart two sets of features lie, and a map of several. Features are (rows, dimensions)."""

import warnings

import numpy as np

FOLDS = 5
_BINS = 32


def h_divergence(first: np.ndarray, second: np.ndarray) -> float:
    """2·(1 − 2·error) of a logistic classifier on rows that it has not seen: 0 for alike, 2 for apart."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    first, second = _equal(first, second)
    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=300))
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        right = cross_val_score(classifier, np.vstack([first, second]), np.repeat([0, 1], len(first)), cv=folds)
    return max(0.0, 2 * (1 - 2 * (1 - float(right.mean()))))


def jensen_shannon(first: np.ndarray, second: np.ndarray) -> float:
    """In nats, from 0 to ln 2: of each dimension's histograms on shared bins, then the mean."""
    both = np.stack(_equal(first, second)).astype(float)  # (2, rows, dimensions)
    low, span = both.min(axis=(0, 1)), np.ptp(both, axis=(0, 1))
    bins = np.minimum(((both - low) / np.where(span > 0, span, 1) * _BINS).astype(int), _BINS - 1)
    shares = np.stack([(bins == index).mean(axis=1) for index in range(_BINS)], axis=-1)
    return max(0.0, float((_entropy(shares.mean(axis=0)) - _entropy(shares).mean(axis=0)).mean()))


def tsne(features: np.ndarray) -> np.ndarray:
    """(rows, 2), seeded. The perplexity is 30, or less where the rows are too few for that."""
    from sklearn.manifold import TSNE

    if not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2))
    # One scale for all dimensions, since a branch's output may be so small that distances underflow.
    scaled = features / features.std(axis=0).max()
    return TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(scaled)


def _equal(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Samples of one size, or a classifier would do well by always naming the larger."""
    count, random = min(len(first), len(second)), np.random.default_rng(0)
    return first[random.permutation(len(first))[:count]], second[random.permutation(len(second))[:count]]


def _entropy(shares: np.ndarray) -> np.ndarray:
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=-1)
