"""Each measure on a case whose answer is known, or against a slow and literal version."""

import math

import numpy as np
import pytest
import tiny
import torch

from everlearn.components.adapters import Factors, concatenate
from everlearn.lm.analysis import branches
from everlearn.lm.analysis.divergence import h_divergence, jensen_shannon, tsne
from everlearn.lm.analysis.routes import confusion_matrix
from everlearn.lm.analysis.subspaces import effective_rank, similarity, spectrum
from everlearn.lm.analysis.updates import rank_growth


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def factors(rank, d_out=12, d_in=10):
    return Factors(torch.randn(rank, d_in), torch.randn(d_out, rank))


def along(*axes, size=10):
    """An update whose left singular vectors are these axes, in this order."""
    return spectrum(Factors(torch.eye(size)[: len(axes)], torch.eye(size)[:, axes] * torch.arange(len(axes), 0, -1)))


@pytest.mark.parametrize(
    ("values", "rank"), [([], 0), ([0, 0], 0), ([5], 1), ([3, 1], 1), ([2.9, 1], 2), ([1] * 10, 9), ([1] * 20, 18)]
)
def test_effective_rank(values, rank):
    assert effective_rank(torch.tensor(values)) == rank


@pytest.mark.parametrize("ranks", [(3, 2), (9, 9), (0, 2)])
def test_the_spectrum_of_factors_is_that_of_their_product(ranks):
    new, old = map(factors, ranks)
    dense = new.B.double() @ new.A.double() - old.B.double() @ old.A.double()
    U, values, _ = torch.linalg.svd(dense)
    rank = min(10, sum(ranks))
    for result in (spectrum(new, old), spectrum(dense)):
        torch.testing.assert_close(result.values, values[:rank])
        kept = min(rank, 8)
        torch.testing.assert_close(result.directions[:, :kept].abs(), U[:, :kept].abs().float())
        assert not result.directions[:, kept:].any()


def test_frozen_earlier_tasks_cancel_exactly():
    earlier, latest = factors(6), factors(2)
    small = Factors(latest.A, 1e-5 * latest.B)
    torch.testing.assert_close(spectrum(concatenate([earlier, small]), earlier).values, spectrum(small).values)
    assert len(spectrum(earlier, earlier).values) == len(spectrum(factors(0)).values) == 0


def test_similarity_of_known_subspaces():
    nothing = spectrum(torch.zeros(10, 10))
    # Four tasks of two layers. The second layer counts only for the pair that both changed it.
    tasks = [[along(0, 1), along(0)], [along(1, 0), along(1)], [along(1, 2, 3, 4), nothing], [nothing, nothing]]
    result = similarity(tasks)
    assert result["phi"][0][:3] == pytest.approx([1, (1 + 0) / 2, 1 / 2])
    assert result["chance"][0][:3] == pytest.approx([0.15, 0.15, 0.4])
    assert math.isnan(result["phi"][0][3])
    cosines = np.array(result["cosines"][0][2])
    np.testing.assert_allclose(cosines[:2, :4], [[0, 0, 0, 0], [1, 0, 0, 0]], atol=1e-6)
    assert np.isnan(cosines[2:]).all() and np.isnan(cosines[:, 4:]).all()


def test_random_subspaces_lie_at_the_chance_level():
    result = similarity([[spectrum(factors(rank, d_out=32)) for _ in range(300)] for rank in (3, 8)])
    assert result["chance"][0][1] == pytest.approx(8 / 32)
    assert result["phi"][0][1] == pytest.approx(8 / 32, rel=0.05)
    assert np.nanmean(result["cosines"][0][1]) == pytest.approx(result["cosine_chance"], rel=0.03)


def test_growth_runs_to_the_last_step():
    result = rank_growth([[[0, 8, 8]], [[0, 1, 1], [4, 2, 1], [8, 3, 1]]], steps=[5, 8])
    assert result == {
        "ranks": [[8, 8], [3, 1]],
        "steps": [[0, 5], [0, 4, 8]],
        "history": [[[8, 8], [8, 8]], [[1, 1], [2, 1], [3, 1]]],
    }


def test_confusion_counts_the_base_model_apart():
    result = confusion_matrix({"a": ["a", "a", "b", None], "b": [None, None, "b"]}, ["a", "b"])
    assert (result["counts"], result["base"]) == ([[2, 1], [0, 1]], [1, 2])


@pytest.mark.parametrize("shift", [0, 1, 2, 20])
def test_h_divergence_of_two_gaussians(shift):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(6000, 2)), rng.normal(size=(2000, 2)) + [shift, 0]
    # The best classifier errs with Φ(−shift/2). Neither the scale nor the unequal sizes may matter.
    expected = 2 * math.erf(shift / 2 / math.sqrt(2))
    assert h_divergence(1e-6 * first, 1e-6 * second) == pytest.approx(expected, abs=0.08)


def test_jensen_shannon():
    # By dimension: constant, disjoint, and {0, 1} against {1, 2}.
    first, second = np.array([[7, 0, 0], [7, 0, 1]]), np.array([[7, 5, 1], [7, 6, 2]])
    assert jensen_shannon(first, second) == pytest.approx((0 + 1 + 0.5) * math.log(2) / 3)
    assert jensen_shannon(first, first) == 0


def test_tsne_keeps_clusters_apart_however_small_and_repeats():
    features = 1e-20 * (np.random.default_rng(0).normal(size=(40, 6)) + np.repeat([0, 30], 20)[:, None])
    points = tsne(features.astype(np.float32))
    nearest = np.linalg.norm(points[:, None] - points, axis=2).argsort(axis=1)[:, 1]
    assert (nearest // 20 == np.arange(40) // 20).all()
    assert (tsne(features.astype(np.float32)) == points).all()
    assert not tsne(np.zeros((10, 3))).any()


def test_sparta_is_observed_as_its_equations_say(model):
    method = tiny.method_on(model, "sparta")
    for task in ("fruit", "beasts"):
        tiny.teach(method, task)
    rows, backbone = tiny.encoded(method, "fruit", 5), method.backbone
    assert len({len(row.prompt) for row in rows}) > 1
    adapters = [adapter for adapter in method.adapters if adapter.layer.in_encoder == backbone.encoder_decoder]
    seen, alphas, features = {}, [], {"low": [], "high": []}
    for adapter in adapters:
        adapter.layer.module.register_forward_pre_hook(lambda module, x: seen.update({module: x[0][0]}))
    with torch.no_grad():
        for row in rows:  # each alone, so with no padding
            backbone.stacks[0].module(input_ids=torch.tensor([row.prompt]))
            for adapter in adapters:
                x = seen[adapter.layer.module]
                cosines = torch.cosine_similarity(x[:, None] * adapter.filters(), adapter.keys(), dim=-1)
                alpha = (cosines * math.sqrt(x.shape[1])).softmax(dim=1)
                alphas.append(alpha.mean(dim=0))
            for name, branch in adapter.branches.items():
                gate = 1 + math.sqrt(len(branch.B)) * alpha @ branch.values()
                features[name].append((gate * (x @ branch.A.T @ branch.B.T)).mean(dim=0))
    activations = branches.record(method, rows)
    for name, expected in features.items():
        np.testing.assert_allclose(activations.features[name], torch.stack(expected), rtol=1e-3, atol=1e-6)
    expected = torch.stack(alphas).mean(dim=0)
    result = branches.router_weights({"some": activations}, ["fruit", "beasts"])
    np.testing.assert_allclose(result["weights"], [[expected[:2], expected[2:]]], rtol=1e-4)
    np.testing.assert_allclose(result["shares"], [[expected[:2].sum(), expected[2:].sum()]], rtol=1e-4)
