"""The router's nearest-class and out-of-scope decisions, on synthetic features."""

import numpy as np
import pytest
import torch

from everlearn.components.routing import Features, Profile, RoutedStage, Router, fit_profile
from everlearn.data.task import TaskSpec

WIDTH = 40


def texts(count, lengths, centre, topic=0.0):
    """Means of noisy tokens. With `topic`, a text's tokens also share a shift that no length averages out."""
    lengths = torch.randint(*lengths, (count,)).float()
    spread = (topic**2 + 1 / lengths[:, None]).sqrt()
    return Features(centre + spread * torch.randn(count, WIDTH), lengths)


def accepted(train, queries):
    profile = fit_profile(
        train, torch.zeros(len(train.lengths), dtype=torch.long), range(len(train.lengths)), states=True
    )
    return [float((profile.ood_score(features) <= 3).float().mean()) for features in queries]


def stage(task, features, classes, labels=None, number=1):
    profile = fit_profile(features, classes, range(len(classes)), states=False)
    return RoutedStage(
        number=number, version=0, spec=TaskSpec(name=task, labels=labels), profile=profile, labels=labels
    )


def test_a_task_of_long_texts_rejects_short_unrelated_texts():
    torch.manual_seed(0)
    train, fresh = (texts(400, (100, 200), 0.0, topic=0.3) for _ in range(2))
    kept, unrelated = accepted(train, [fresh, texts(200, (5, 10), 0.5, topic=0.3)])
    assert kept > 0.98 and unrelated < 0.02


def test_a_task_of_short_texts_rejects_long_unrelated_texts():
    torch.manual_seed(0)
    train, fresh = (texts(400, (5, 12), 0.0) for _ in range(2))
    kept, unrelated = accepted(train, [fresh, texts(200, (100, 200), 0.15)])
    assert kept > 0.98 and unrelated < 0.02


def test_the_route_is_the_nearest_label_by_angle_after_whitening():
    torch.manual_seed(0)
    stages, mixing = [], torch.randn(WIDTH, WIDTH)
    owners, means, residuals = [], [], []
    for task in ("b", "a", "c"):
        classes = torch.arange(60) % 3
        rows = (torch.randn(3, WIDTH)[classes] + torch.randn(60, WIDTH)) @ mixing
        stages.append(stage(task, Features(rows, torch.ones(60)), classes, number=len(stages)))
        for label in range(3):
            train = rows[classes == label].double().numpy()
            owners.append(task)
            means.append(train.mean(axis=0))
            residuals += list(train - means[-1])
    scatter = sum(np.outer(residual, residual) for residual in residuals)
    shrunk = 0.7 * scatter + np.diag(0.3 * scatter.diagonal() + 1e-4 * scatter.diagonal().mean())
    whiten, centre = np.linalg.inv(np.linalg.cholesky(shrunk)), np.mean(means, axis=0)

    def unit(vector):
        whitened = whiten @ (vector - centre)
        return whitened / np.linalg.norm(whitened)

    queries = torch.randn(50, WIDTH) @ mixing
    expected = [owners[np.argmax([unit(row) @ unit(mean) for mean in means])] for row in queries.double().numpy()]
    routes = Router(stages, None).route(Features(queries, torch.ones(50)))
    assert [route.stage.task for route in routes] == expected and len(set(expected)) == 3


def test_a_rows_ood_score_is_measured_without_it_and_its_near_duplicates():
    torch.manual_seed(0)
    rows, classes, keys = torch.randn(12, WIDTH), torch.arange(12) % 2, [0, 1, 0, 3, 0, *range(5, 12)]
    expected = []
    for row, key in zip(rows, keys, strict=True):
        others = torch.tensor([other != key for other in keys])
        expected.append(min((row - rows[others & (classes == label)].mean(dim=0)).norm() for label in (0, 1)))
    held_out = fit_profile(Features(rows, torch.ones(12)), classes, keys, states=False).held_out
    torch.testing.assert_close(held_out, torch.stack(expected).sort().values)


@pytest.mark.parametrize("share", [0.02, 0.05, 0.2])
def test_each_task_abstains_on_the_share_asked_for_however_tight_or_loose_it_is(share):
    torch.manual_seed(0)
    centres, classes, spreads = 4 * torch.randn(2, 2, WIDTH), torch.arange(2000) % 2, (0.2, 1.0)

    def draw(task):
        return Features(centres[task][classes] + spreads[task] * torch.randn(2000, WIDTH), torch.ones(2000))

    router = Router([stage(str(task), draw(task), classes, ("a", "b"), task) for task in (0, 1)], 3.0)
    for task in (0, 1):
        abstained = [route.abstained for route in router.route(draw(task), abstain=share)]
        assert np.mean(abstained) == pytest.approx(share, rel=0.4)
    unrelated = Features(4 * torch.randn(20, WIDTH), torch.ones(20))
    assert all(route.abstained and route.stage for route in router.route(unrelated, abstain=share))
    assert not any(route.abstained for route in router.route(unrelated, abstain=0))


def test_a_plane_turns_away_general_prompts_that_lie_near_a_tasks_mean():
    torch.manual_seed(0)
    apart = torch.eye(WIDTH)[0] * 1.5
    train, fresh, general, other = (texts(400, (9, 10), centre) for centre in (0.0, 0.0, apart, apart))

    def kept(background):
        profile = fit_profile(train, torch.zeros(400, dtype=torch.long), range(400), states=False, general=background)
        profile = Profile.from_tensors(vars(profile))  # as it is stored
        limit = profile.threshold(profile.held_out, 3)
        return [float((profile.ood_score(features) <= limit).float().mean()) for features in (fresh, other)]

    assert kept(None)[1] > 0.5
    assert kept(general)[0] > 0.96 and kept(general)[1] < 0.03
    assert kept(texts(96, (9, 10), 0.0))[0] > 0.96  # a task of general chat keeps its own rows


def test_one_row_of_small_talk_does_not_open_a_small_task_to_general_prompts():
    torch.manual_seed(0)
    apart = torch.eye(WIDTH)[0] * 3
    train, fresh, general, other = (
        texts(*args) for args in ((40, (9, 10), 0.0), (400, (9, 10), 0.0), *[(96, (9, 10), apart)] * 2)
    )
    train.means[0] = 1.5 * apart
    profile = fit_profile(train, torch.zeros(40, dtype=torch.long), range(40), states=False, general=general)
    kept = [
        (profile.ood_score(rows) <= profile.threshold(profile.held_out, 3)).float().mean() for rows in (fresh, other)
    ]
    assert kept[0] > 0.9 and kept[1] < 0.03


@pytest.mark.parametrize(("tolerance", "taken"), [(3.0, [True, False, False]), (1.0, [False, False, False])])
def test_a_task_of_near_copies_takes_an_input_that_differs_a_little_more(tolerance, taken):
    torch.manual_seed(0)
    axes = torch.eye(WIDTH)
    train, general = texts(60, (200, 201), 0.0), texts(96, (200, 201), 1.2 * axes[0])
    profile = fit_profile(train, torch.zeros(60, dtype=torch.long), range(60), states=False, general=general)
    assert profile.threshold(profile.held_out, 3) < 0.8
    stage = RoutedStage(number=1, version=0, spec=TaskSpec(name="rooms"), profile=profile, labels=None)
    queries = Features(torch.stack([0.8 * axes[1], 1.1 * axes[1], 0.8 * axes[0]]), torch.ones(3))
    assert [route.stage is stage for route in Router([stage], tolerance).route(queries)] == taken
