"""The router's two questions, on made-up features."""

from types import SimpleNamespace

import numpy as np
import torch

from everlearn.routing import Features, Profile, Router

WIDTH = 40


def texts(count, lengths, centre, topic=0.0):
    """Means of noisy tokens. With `topic`, a text's tokens also share a shift that no length averages out."""
    lengths = torch.randint(*lengths, (count,)).float()
    spread = (topic**2 + 1 / lengths[:, None]).sqrt()
    return Features(centre + spread * torch.randn(count, WIDTH), lengths)


def accepted(own, asked):
    profile = Profile()
    profile.fit(own, torch.zeros(len(own.lengths), dtype=torch.long))
    return [float((profile.surprise(features) <= 3).float().mean()) for features in asked]


def test_a_task_of_long_texts_turns_short_strangers_away():
    torch.manual_seed(0)
    own, fresh = (texts(400, (100, 200), 0.0, topic=0.3) for _ in range(2))
    kept, strangers = accepted(own, [fresh, texts(200, (5, 10), 0.5, topic=0.3)])
    assert kept > 0.98 and strangers < 0.02


def test_a_task_of_short_texts_turns_long_strangers_away():
    torch.manual_seed(0)
    own, fresh = (texts(400, (5, 12), 0.0) for _ in range(2))
    kept, strangers = accepted(own, [fresh, texts(200, (100, 200), 0.15)])
    assert kept > 0.98 and strangers < 0.02


def test_the_route_is_the_nearest_label_by_angle_after_whitening():
    torch.manual_seed(0)
    router, mixing = Router(SimpleNamespace(width=WIDTH), 1, None), torch.randn(WIDTH, WIDTH)
    owners, means, residuals = [], [], []
    for task in ("b", "a", "c"):
        classes = torch.arange(60) % 3
        rows = (torch.randn(3, WIDTH)[classes] + torch.randn(60, WIDTH)) @ mixing
        router.add(task).fit(Features(rows, torch.ones(60)), classes)
        for label in range(3):
            own = rows[classes == label].double().numpy()
            owners.append(task)
            means.append(own.mean(axis=0))
            residuals += list(own - means[-1])
    scatter = sum(np.outer(residual, residual) for residual in residuals)
    shrunk = 0.7 * scatter + np.diag(0.3 * scatter.diagonal() + 1e-4 * scatter.diagonal().mean())
    whiten, centre = np.linalg.inv(np.linalg.cholesky(shrunk)), np.mean(means, axis=0)

    def unit(vector):
        whitened = whiten @ (vector - centre)
        return whitened / np.linalg.norm(whitened)

    asked = torch.randn(50, WIDTH) @ mixing
    expected = [owners[np.argmax([unit(row) @ unit(mean) for mean in means])] for row in asked.double().numpy()]
    assert router.route(Features(asked, torch.ones(50))) == expected and len(set(expected)) == 3
