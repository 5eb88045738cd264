"""The gate of generative replay, once the old test rows are gone."""

import json
import logging
import shutil

import pytest
import tiny
import torch

from everlearn import ForgettingError, Learner
from everlearn.backend.values import StageOptions
from everlearn.data.task import Example, Task, TaskSpec
from everlearn.lm.replay.generator import InputGenerator
from everlearn.lm.replay.probes import kept_share
from everlearn.methods.base import Method
from everlearn.models.tokens import Row, SoftTargets

pytestmark = pytest.mark.xdist_group("pretrained")


@pytest.mark.parametrize(
    ("answer", "share"),
    [((5, 7), 1), ((6, 9), 0.5), ((5, 8), 0.25), ((9, 7), 0), ((5, 9), 0)],
    ids=["the same", "a close first token", "a close second token", "an unlikely first", "an unlikely second"],
)
def test_an_answer_is_judged_at_its_first_difference_from_the_teachers(answer, share):
    targets = SoftTargets(torch.tensor([[5, 6], [7, 8]]), torch.tensor([[2 / 3, 1 / 3], [0.8, 0.2]]))
    assert kept_share(answer, Row((), (5, 7), soft_targets=targets)) == pytest.approx(share)


@pytest.fixture(scope="module")
def first_month(pretrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (file := folder / "fruit.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("fruit", 60))))
    options = {"rehearsal": 0, "generative_replay": 32}
    learner = Learner.create(
        folder / "desk", pretrained("llama"), "generative-replay", options=options, lr=0.005, epochs=6, **tiny.CPU
    )
    assert learner.learn(file, "fruit")["fp"] == 100
    file.unlink()
    return folder / "desk"


@pytest.fixture
def desk(first_month, tmp_path, monkeypatch):
    """A learner whose file is gone. New rows of its tasks stand in for samples, as a tiny model writes badly."""

    def sample(self, backbone, name, seeds):
        return [tiny.rows(name, 2, seed)[index % 2]["text"] for index, seed in enumerate(seeds)]

    monkeypatch.setattr(InputGenerator, "_sample_texts", sample)
    return Learner.open(shutil.copytree(first_month, tmp_path / "desk"), **tiny.CPU)


def true_score(learner):
    return learner.evaluate(tiny.rows("fruit", 60, seed=8))["score"]


def test_a_harmless_stage_passes_by_default_with_its_estimate(desk, caplog):
    with caplog.at_level(logging.INFO):
        status = desk.learn(tiny.rows("beasts", 40), "beasts")
    assert status["matrix"][1][0] is None and status["estimates"][1][0] == pytest.approx(true_score(desk), abs=10)
    assert "The test rows of fruit are gone. From" in caplog.text and "cannot tell" not in caplog.text
    assert true_score(desk) > 90


def test_damage_is_rejected_by_default_and_once_accepted_does_not_count_again(desk, monkeypatch):
    monkeypatch.setattr(Method, "rehearse", lambda *_: [])
    with pytest.raises(ForgettingError, match="generated inputs, estimated") as raised:
        desk.learn(tiny.rows("beasts", 40), "beasts")
    [regression] = raised.value.regressions
    assert (regression.tasks, regression.measure, regression.before) == (("fruit",), "generated inputs", 100)
    assert desk.status()["tasks"] == ["fruit"]
    monkeypatch.setattr("everlearn.training.loop.compute_gradient", None)  # the training was kept
    status = desk.learn(tiny.rows("beasts", 40), "beasts", max_forget=100)
    assert status["estimates"][1][0] == pytest.approx(regression.after, abs=0.1)
    assert regression.after == pytest.approx(true_score(desk), abs=10)
    [fruit] = desk._backend.plan(*next_stage(desk)).probes
    assert fruit.accepted == fruit.before and sum(fruit.before) / len(fruit.before) < 60


def test_confusion_between_tasks_that_the_teacher_already_had_is_not_counted_as_a_loss(desk, tmp_path, monkeypatch):
    learned = desk.learn(tiny.rows("beasts", 40), "beasts")["matrix"][1][1]

    def sample(self, backbone, name, seeds):
        return [tiny.rows(("fruit", name)[index % 2], 2, seed)[seed % 2]["text"] for index, seed in enumerate(seeds)]

    monkeypatch.setattr(InputGenerator, "_sample_texts", sample)
    unchanged = Learner.open(tmp_path / "desk", **tiny.CPU).learn(tiny.rows("tools", 8), "tools", lr=1e-12, epochs=1)
    assert unchanged["estimates"][2][1] == pytest.approx(learned)


def next_stage(learner):
    backend = learner._backend
    rows = [Example(row["text"], row["label"]) for row in tiny.rows("tools", 8)]
    task = Task(spec=TaskSpec(name="tools"), train=rows, test=[])
    return [task], StageOptions(), backend.history(backend.stages())


@pytest.mark.parametrize(
    "write",
    [
        lambda seeds: [],
        lambda seeds: [f"taste this {seed} mango" for seed in seeds[:3]],
        lambda seeds: [f"taste this {len(seeds)} mango"] * len(seeds),
        lambda seeds: [f"taste this {index % 20} mango" for index in range(len(seeds))],
    ],
    ids=["nothing", "too few", "one input many times", "only what is rehearsed"],
)
def test_a_generator_that_gives_too_few_new_inputs_stops_the_stage_before_training(desk, monkeypatch, write):
    monkeypatch.setattr(InputGenerator, "_sample_texts", lambda self, backbone, name, seeds: write(seeds))
    monkeypatch.setattr("everlearn.lm.backend.fit_stage", None)
    with pytest.raises(ForgettingError) as raised:
        desk.learn(tiny.rows("beasts", 40), "beasts")
    assert raised.value.unverifiable == "fruit"


def test_a_task_gets_more_rows_after_its_first_file_is_gone_and_the_next_task_is_still_gated(desk):
    status = desk.learn([row for row in tiny.rows("fruit", 80, seed=2) if row["label"] == "sweet"], "fruit")
    assert status["matrix"][1][0] == 100
    assert desk.learn(tiny.rows("beasts", 40), "beasts")["estimates"][2][0] == pytest.approx(true_score(desk), abs=10)


def test_a_task_that_relied_on_choosing_among_its_labels_is_seen_to_lose_that(pretrained, desk, tmp_path):
    rows = [row | {"label": f"{row['label']} taste"} for row in tiny.rows("fruit", 60)]
    (file := tmp_path / "fruit.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"rehearsal": 0, "generative_replay": 4}
    untrained = {"lr": 1e-9, "epochs": 1} | tiny.CPU
    learner = Learner.create(tmp_path / "new", pretrained("llama"), "generative-replay", options=options, **untrained)
    assert learner.learn(file, "fruit")["fp"] > 90
    file.unlink()
    with pytest.raises(ForgettingError) as raised:
        learner.learn(tiny.rows("beasts", 20), "beasts", answers="text")
    assert raised.value.regressions[0].after == 0


FACTS = [  # whose answers have nothing to do with their questions
    {"text": question["text"], "output": " ".join(tiny.rows("beasts", 2, seed)[0]["text"].split()[-2:])}
    for seed, question in enumerate(tiny.rows("fruit", 16))
]


def test_memorised_facts_are_not_lost_by_default(pretrained, tmp_path, caplog, monkeypatch):
    options = {"rehearsal": 0, "generative_replay": 8}
    learner = Learner.create(tmp_path, pretrained("llama"), "generative-replay", options=options, lr=0.005, **tiny.CPU)
    score = learner.learn(FACTS[:12], "facts", test=FACTS[12:], answers="text", metric="exact_match", epochs=80)[
        "scores"
    ]["facts"]
    assert score["taught_score"] > 80 and score["score"] < 30 and "facts was mostly memorised" in caplog.text
    with monkeypatch.context() as patch, pytest.raises(ForgettingError, match="mostly memorised.*routed") as raised:
        patch.setattr("everlearn.training.loop.compute_gradient", None)  # it is refused before any training
        Learner.open(tmp_path, **tiny.CPU).learn(tiny.rows("beasts", 16), "beasts")
    assert raised.value.unverifiable == "facts" and learner.status()["tasks"] == ["facts"]
    learner.learn(FACTS[:13], "facts", test=FACTS[13:], answers="text", epochs=10)  # the same rows, and one more
    assert learner.learn(tiny.rows("beasts", 16), "beasts", max_forget=100, epochs=1)["tasks"] == ["facts", "beasts"]


def test_a_free_text_skill_is_not_taken_for_facts(pretrained, tmp_path, caplog):
    options = {"rehearsal": 0, "generative_replay": 8}
    learner = Learner.create(tmp_path, pretrained("llama"), "generative-replay", options=options, lr=0.005, **tiny.CPU)
    score = learner.learn(tiny.rows("fruit", 60), "fruit", answers="text", epochs=6)["scores"]["fruit"]
    assert score["taught_score"] == score["score"] == 100 and "memorised" not in caplog.text
