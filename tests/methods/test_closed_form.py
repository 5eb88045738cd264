"""A method that solves for its state on an encoder needs no special case."""

import os

import pytest
import tiny
import torch

from everlearn import ForgettingError, InputError, Learner, methods
from everlearn.methods.base import Method, Traits
from everlearn.models import Encoder


class NearestMean(Method):
    """Each label's summed features, in the row of its first token."""

    traits = Traits(model=Encoder)

    def __init__(self, backbone, options):
        super().__init__(backbone, options)
        self.register_buffer("sums", torch.zeros(len(backbone.tokens.tokenizer), backbone.width))

    def fit(self, rows, train):
        self.sums.index_add_(0, torch.tensor([row.answer[0] for row in rows]), self.backbone.features(rows))

    def answer(self, writers, engine):
        rows, labels = [writer.row for writer in writers], writers[0].decoding.labels.labels
        means = torch.nn.functional.normalize(self.sums[[self.backbone.tokens.answer(one)[0] for one in labels]])
        best = (self.backbone.features(rows) @ means.T).argmax(dim=1)
        for writer, index in zip(writers, best, strict=True):
            writer.take_label(labels[index])


def test_it_learns_is_gated_rolls_back_and_reloads(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setitem(methods.BUILT_IN, "nearest", "")
    monkeypatch.setattr(methods, "_load", lambda name: NearestMean)
    learner = Learner.create(tmp_path, os.environ["EVERLEARN_ENCODER"], "nearest", **tiny.CPU)
    for task in ("fruit", "beasts"):
        status = learner.learn(tiny.rows(task, 60), task, max_forget=5, keep_test=True)
    assert status["matrix"] == [[100, None], [100, 100]] and status["stages"][1]["cost"]["steps"] == 0
    with pytest.raises(ForgettingError, match="would cost fruit"):
        learner.learn([row | {"label": "sharp"} for row in tiny.rows("fruit", 60)[::2]], "tools", max_forget=5)
    reopened = Learner.open(tmp_path, **tiny.CPU)
    assert reopened.evaluate(tiny.rows("fruit", 10, 1) + tiny.rows("beasts", 10, 1))["score"] == 100
    reopened.rollback("fruit")
    assert reopened.predict("look there wolf")[0]["prediction"] in tiny.TASKS["fruit"]
    for refused in (reopened.model, lambda: reopened.export(tmp_path.with_name("out"))):
        with pytest.raises(InputError):
            refused()
