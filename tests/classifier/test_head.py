"""Checks the closed-form head against slow, literal versions of its equations."""

import math

import pytest
import torch
from torch.nn.functional import normalize

from everlearn.classifier import calibration
from everlearn.classifier.head import CalibrationRow, Head, solve
from everlearn.classifier.ridge import choose_ridge, log_marginal_likelihood
from everlearn.classifier.statistics import RidgeStatistics
from everlearn.classifier.stored_sums import SumsReader, sums_bytes
from everlearn.components.random_features import RandomFourierFeatures

FEATURE_MAP, RIDGE = RandomFourierFeatures(8, 48, 1.0), 0.1


def make_rows(count, seed=0, noise=0.8):
    rng, classes = torch.Generator().manual_seed(seed), torch.arange(count) % 5 % 3
    vectors = normalize(torch.eye(8)[classes] + noise * torch.randn(count, 8, generator=rng) / 2)
    return vectors, [("abc"[index],) for index in classes]


def literal_scores(vectors, labels, queries):
    features = FEATURE_MAP(vectors).double()
    targets = torch.tensor([[label in row_labels for label in "abc"] for row_labels in labels]).double()
    weights = torch.linalg.inv(features.T @ features + RIDGE * torch.eye(48)) @ features.T @ targets
    return FEATURE_MAP(queries).double() @ weights


def boost(labels):
    counts = torch.tensor([sum(label in row_labels for row_labels in labels) for label in "abc"]).double()
    return (1 + 50 / counts).sqrt() / ((1 + 50 / counts).sqrt() * counts / counts.sum()).sum()


def test_the_features_approximate_a_gaussian_kernel_and_never_change():
    vectors, feature_map = make_rows(20)[0], RandomFourierFeatures(8, 8192, 1.5)
    expected = torch.exp(-(1.5**2) * torch.cdist(vectors, vectors).square() / 2)
    torch.testing.assert_close(feature_map(vectors) @ feature_map(vectors).T, expected, atol=0.13, rtol=0)
    first = torch.tensor([1.7641, 0.4002, 0.9787, 2.2409, 1.8676, -0.9773, 0.9501, -0.1514])  # of RandomState(0)
    torch.testing.assert_close(FEATURE_MAP.projection[:, 0], math.sqrt(8) * normalize(first, dim=0), atol=1e-3, rtol=0)


def test_statistics_that_were_added_stored_and_subtracted_solve_the_ridge_problem():
    (vectors, labels), (other, _) = make_rows(60), make_rows(9, 1)
    extra = RidgeStatistics.from_rows(FEATURE_MAP, other, [("z",)] * 9)
    content = sums_bytes(RidgeStatistics.from_rows(FEATURE_MAP, vectors[:25], labels[:25]) + extra, None)
    stored = SumsReader(lambda _: content)(1)
    total = (stored + RidgeStatistics.from_rows(FEATURE_MAP, vectors[25:], labels[25:]) - extra).without_empty_labels()
    head = solve(total, FEATURE_MAP, RIDGE, multilabel=False)
    assert head.labels == ("a", "b", "c")
    expected = boost(labels) * literal_scores(vectors, labels, other)
    torch.testing.assert_close((FEATURE_MAP(other) @ head.weights.T).double(), expected, atol=1e-4, rtol=0)


def test_a_calibration_row_is_scored_as_by_a_head_that_lacks_every_copy_of_it():
    vectors, labels = make_rows(40)
    vectors, labels = torch.cat([vectors, vectors[:1]]), [*labels, ("b",)]
    calibration_rows = [
        CalibrationRow(vectors[0], [("a",), ("b",)]),
        *(CalibrationRow(vectors[i], [labels[i]]) for i in range(1, 6)),
    ]
    expected = []
    for row in calibration_rows:
        others = [i for i in range(41) if not torch.equal(vectors[i], row.vector)]
        scores = boost(labels) * literal_scores(vectors[others], [labels[i] for i in others], row.vector[None])
        means = torch.stack([vectors[[i for i in others if label in labels[i]]].mean(dim=0) for label in "abc"])
        expected.append(float((normalize(means) @ row.vector).max() + 0.25 * scores.max()))
    head = solve(RidgeStatistics.from_rows(FEATURE_MAP, vectors, labels), FEATURE_MAP, RIDGE, False, calibration_rows)
    assert head.familiarities.tolist() == pytest.approx(sorted(expected), abs=1e-4)


@pytest.mark.parametrize(("multilabel", "true"), [(False, [4.0, 0.0]), (True, [6.0, -2.0])])
def test_the_scaling_that_made_the_labels_is_found(multilabel, true):
    torch.manual_seed(0)
    scores = torch.rand(6000, 4).double()
    probabilities = calibration.probabilities(scores, torch.tensor(true), multilabel)
    truth = probabilities.bernoulli() if multilabel else torch.eye(4).double()[probabilities.multinomial(1)[:, 0]]
    assert calibration.fit_scaling(scores, truth, multilabel).tolist() == pytest.approx(true, abs=0.25)


@pytest.mark.parametrize(("count", "lowest_share"), [(5, 0.01), (30, 0.01), (800, 0.035)])
def test_no_more_than_the_share_falls_below_the_threshold(count, lowest_share):
    torch.manual_seed(0)
    thresholds = torch.tensor([calibration.threshold(torch.randn(count).sort().values, 0.05) for _ in range(500)])
    assert lowest_share < torch.special.ndtr(thresholds).mean() < 0.05


def test_a_rare_label_is_not_drowned():
    vectors, labels = make_rows(500, noise=0.5)
    subset = [i for i in range(500) if labels[i] != ("c",)] + [2, 7, 12]
    head = solve(
        RidgeStatistics.from_rows(FEATURE_MAP, vectors[subset], [labels[i] for i in subset]),
        FEATURE_MAP,
        RIDGE,
        multilabel=False,
    )
    rare = vectors[17::5]
    plain = literal_scores(vectors[subset], [labels[i] for i in subset], rare).argmax(dim=1) == 2
    assert (head(rare, FEATURE_MAP(rare)).probabilities.argmax(dim=1) == 2).float().mean() > plain.float().mean() + 0.2


def test_the_marginal_likelihood_from_the_statistics_is_that_of_the_rows():
    vectors, labels = make_rows(60)
    labels[:5] = [(), (), ("a", "b"), ("b", "c"), ()]
    features, statistics = FEATURE_MAP(vectors).double(), RidgeStatistics.from_rows(FEATURE_MAP, vectors, labels)
    targets = torch.tensor([[label in row for label in "abc"] for row in labels]).double()

    def literal(ridge):
        covariance = torch.eye(60) + features @ features.T / ridge
        variance = (targets * torch.linalg.solve(covariance, targets)).mean()
        normal = torch.distributions.MultivariateNormal(torch.zeros(60).double(), variance * covariance)
        return float(normal.log_prob(targets.T).mean())

    gain = log_marginal_likelihood(statistics, 2.0) - log_marginal_likelihood(statistics, 0.1)
    assert gain == pytest.approx(literal(2.0) - literal(0.1), abs=1e-2)


def test_noisier_labels_get_a_larger_ridge():
    clean, noisy = (
        choose_ridge(RidgeStatistics.from_rows(FEATURE_MAP, *make_rows(300, noise=noise))) for noise in (0.2, 3)
    )
    assert clean == 0.1 and noisy >= 3


@pytest.mark.parametrize("ridge", [1, 3, 30])
def test_balancing_finds_a_rare_label_at_any_ridge(ridge):
    vectors, labels = make_rows(3000, noise=1.3)
    subset = [i for i in range(3000) if labels[i] == ("a",) or labels[i] == ("b",) and i < 260]
    statistics, (queries, truth) = (
        RidgeStatistics.from_rows(FEATURE_MAP, vectors[subset], [labels[i] for i in subset]),
        make_rows(1000, 1, noise=1.3),
    )

    def recall(head, label):
        answers = head.predict_labels(head(queries, FEATURE_MAP(queries)).probabilities)
        return (
            sum(predicted == [label] for (predicted, _), row in zip(answers, truth, strict=True) if row == (label,))
            / 400
        )

    plain, balanced = (
        Head.from_tensors(solve(statistics, FEATURE_MAP, ridge, False, (), balance).to_tensors())
        for balance in (False, True)
    )
    assert recall(balanced, "b") > max(0.55, recall(plain, "b") + 0.2) and recall(balanced, "a") > 0.75


def test_a_label_between_two_others_is_not_masked():
    torch.manual_seed(0)
    stars = torch.arange(1500) % 3
    vectors = normalize(4 * torch.eye(8)[0] + (stars[:, None] - 1) * torch.eye(8)[1] + 0.4 * torch.randn(1500, 8))
    statistics = RidgeStatistics.from_rows(FEATURE_MAP, vectors[:300], [("abc"[index],) for index in stars[:300]])
    middle = vectors[301::3]

    def recall(balance):
        head = solve(statistics, FEATURE_MAP, 3, multilabel=False, balance=balance)
        return (head(middle, FEATURE_MAP(middle)).probabilities.argmax(dim=1) == 1).float().mean()

    assert recall(balance=True) > 0.7 and recall(balance=False) < 0.4
