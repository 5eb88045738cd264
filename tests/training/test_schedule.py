import pytest
import tiny
import torch

from everlearn import Learner


@pytest.mark.parametrize(("settings", "factors"), [({}, [1, 0.75, 0.5, 0.25]), ({"schedule": "constant"}, [1] * 4)])
def test_the_rate_falls_to_zero_even_within_one_epoch(tiny_model, tmp_path, monkeypatch, settings, factors):
    rates, step = [], torch.optim.AdamW.step

    def watched(optimizer):
        rates.append(optimizer.param_groups[0]["lr"])
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", watched)
    rows = tiny.rows("fruit", 32)
    Learner.create(tmp_path, tiny_model("t5"), **tiny.CPU).learn(
        rows, "fruit", test=tiny.rows("fruit", 2, seed=1), epochs=1, lr=0.01, **settings
    )
    assert rates == pytest.approx([0.01 * factor for factor in factors])
