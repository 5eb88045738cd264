"""On routed, every row of free text is learned, and a later month takes none of them away."""

import random
import shutil

import pytest
import tiny
import torch
from torch.nn.functional import normalize

from everlearn import ForgettingError, Learner
from everlearn.components.routing import recall
from everlearn.data.task import Example

WORDS = [word for labels in tiny.TASKS.values() for words in labels.values() for word in words.split()]


def facts(month, count=24):
    """Every month's questions have the same distribution, and no answer follows from its question."""
    chance = random.Random(month)
    questions = [" ".join(chance.sample(WORDS, 5)) for _ in range(count)]
    return [{"question": question, "answer": " ".join(chance.sample(WORDS, 2))} for question in questions]


def stages_reached(learner, rows):
    return {
        route.stage and route.stage.number
        for route in learner._backend.trained_predictor().route([Example(r["question"]) for r in rows])
    }


def right(learner, rows):
    answers = learner.predict([row["question"] for row in rows])
    return sum(answer["prediction"] == row["answer"] for answer, row in zip(answers, rows, strict=True))


@pytest.fixture(scope="module")
def first_month(tiny_model, tmp_path_factory):
    path, model = tmp_path_factory.mktemp("facts") / "bot", tiny_model("llama")
    learner = Learner.create(path, model, "routed", options={"targets": "all", "rank": 16}, **tiny.CPU)
    learner.learn(facts(1), "facts", answers="text", epochs=60, lr=0.01, batch_size=24)
    return path


@pytest.fixture
def bot(first_month, tmp_path):
    return Learner.open(shutil.copytree(first_month, tmp_path / "bot"), **tiny.CPU)


def test_held_out_rows_are_scored_first_and_then_learned(bot, cli, first_month):
    score, result = bot.status()["scores"]["facts"], bot.evaluate(facts(1), answers="text")
    assert right(bot, facts(1)) >= 23 and (result["trained_rows"], result["fresh_score"]) == (24, None)
    assert score["score"] < 50 and score["taught_rows"] == 24
    assert score["taught_score"] == pytest.approx(result["score"])
    assert f"{score['score']:.1f} ({result['score']:.1f})" in cli("status", first_month)[1]


@pytest.mark.parametrize("name", ["facts", "more"])
def test_a_later_month_takes_no_fact_away(bot, name, tmp_path):
    questions = [row["question"] for row in facts(1)]
    before, taught = bot.predict(questions), bot.status()["scores"]["facts"]["taught_score"]
    for month in (2, 3):
        status = bot.learn(facts(month), name, answers="text", epochs=1)
    bot.export(tmp_path / "copy", format="learner")
    for learner in (bot, Learner.open(tmp_path / "copy", **tiny.CPU)):
        assert learner.predict(questions) == before
        assert [stages_reached(learner, facts(month)) for month in (1, 2, 3)] == [{1}, {2}, {3}]
    assert name == "facts" or status["scores"]["facts"]["taught_score"] == taught


def test_a_corrected_fact_moves_to_the_new_stage_and_the_others_stay(bot):
    corrected = [row | {"answer": "lemon wolf"} for row in facts(1)[:22]]
    status = bot.learn(corrected, "facts", answers="text", epochs=1, max_forget=100)
    assert stages_reached(bot, corrected) == {2} and stages_reached(bot, facts(1)[22:]) == {1}
    assert status["scores"]["facts"]["taught_rows"] == 24


def test_forgetting_a_month_gives_the_router_that_never_had_it(bot, tiny_model, tmp_path):
    bot.learn(facts(2), "more", answers="text", epochs=1)
    bot.forget("facts")
    alone = Learner.create(tmp_path / "alone", tiny_model("llama"), "routed", **tiny.CPU)
    alone.learn(facts(2), "more", answers="text", epochs=1)
    ours, theirs = (learner._backend.trained_predictor().router.stages[-1].solution for learner in (bot, alone))
    assert all(torch.equal(ours[name], theirs[name]) for name in ("directions", "recall"))


def test_the_gate_refuses_a_month_that_takes_taught_rows(bot, monkeypatch):
    monkeypatch.setattr(recall, "MAX_ROWS", 8)
    with pytest.raises(ForgettingError, match="taught"):
        bot.learn(facts(2), "facts", answers="text", epochs=1)


def test_a_month_that_swaps_two_labels_is_refused_after_the_old_rows_are_gone(tiny_model, tmp_path):
    learner = Learner.create(tmp_path, tiny_model("llama"), "routed", lr=0.01, epochs=4, **tiny.CPU)
    learner.learn(tiny.rows("fruit", 120), "fruit")
    swapped = [row | {"label": {"sweet": "sour", "sour": "sweet"}[row["label"]]} for row in tiny.rows("fruit", 120, 7)]
    learner = Learner.open(tmp_path, **tiny.CPU)
    with pytest.raises(ForgettingError, match="estimated"):
        learner.learn(swapped, "fruit")
    assert len(learner.learn(tiny.rows("fruit", 120, 7), "fruit")["stages"]) == 2


def test_a_stage_of_format_2_keeps_its_inputs(tiny_model, tmp_path):
    """It has no vectors of its rows, like a stage that is learned from a sample of a file."""
    learner = Learner.create(tmp_path, tiny_model("llama"), "routed", epochs=1, **tiny.CPU)
    learner.learn(facts(1), "facts", answers="text", train_size=1000)
    kept = [row for row in facts(1) if stages_reached(learner, [row]) == {1}]
    learner.learn(facts(2), "facts", answers="text")
    assert len(kept) > 20 and sum(stages_reached(learner, [row]) != {1} for row in kept) <= 3
    assert stages_reached(learner, facts(2)) == {2}


def test_the_recall_weights_are_those_of_kernel_ridge_regression():
    vectors = normalize(torch.randn(30, 16, generator=torch.Generator().manual_seed(0)))
    asked = normalize(vectors + 0.1 * vectors.roll(1, 1))
    weights = recall.fit_recall([vectors[:10], vectors[10:]], ["a", "b"])
    scores = recall.RowRecall(stages=[], weights=weights).scores(asked)
    kernel, across = (torch.exp(-2 * torch.cdist(rows, vectors).square()) for rows in (vectors, asked))
    targets = torch.tensor([[1.0, 0]] * 10 + [[0, 1.0]] * 20)
    assert torch.allclose(scores, across @ torch.linalg.solve(kernel, targets), atol=0.05)
    assert recall._max_rows_per_stage([40, 9000, 100, 5000]) == (8192 - 140) // 2
