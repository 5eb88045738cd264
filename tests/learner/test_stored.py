"""Learners written by a release open, answer as they did, and go on learning."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny

from everlearn import ForgettingError, InputError, Learner
from everlearn.components.routing import FeatureExtractor
from everlearn.data.splits import held_out_count
from everlearn.data.task import Example, hold_out

FIXTURES = Path(__file__).parents[1] / "fixtures"
STORED = {path.parent: json.loads(path.read_text()) for path in FIXTURES.glob("format_*/**/expected.json")}
CASES = [pytest.param(root, name, id=f"{root.name}-{name}") for root in STORED for name in STORED[root]["learners"]]


@pytest.mark.parametrize(("root", "name"), CASES)
def test_a_stored_learner_opens_whole(root, name, tmp_path, monkeypatch):
    monkeypatch.chdir(root)  # each names its base model as ./model
    expected = STORED[root]["learners"][name]
    if key := expected.get("key"):
        monkeypatch.setenv("EVERLEARN_KEY", key)
    learner = Learner.open(shutil.copytree(root / name, tmp_path / name), **tiny.CPU)
    assert learner.status()["matrix"] == expected["matrix"]
    answers = learner.predict(STORED[root]["texts"], task=expected["task"], max_new_tokens=2)
    assert answers == [
        {"abstained": False}
        | one
        | {key: pytest.approx(one[key], abs=1e-4) for key in ("confidence", "familiarity") if key in one}
        for one in expected["answers"]
    ]
    status = learner.learn(tiny.rows("tools", 12), "tools", epochs=1)
    assert status["tasks"] == ["fruit", "beasts", "tools"] and status["matrix"][len(expected["matrix"])][0] is not None


@pytest.mark.parametrize("name", ["routed", "seq-lora"])
def test_format_1_knows_its_rows_again_in_the_same_file_and_in_a_grown_one(name, tmp_path, monkeypatch):
    monkeypatch.chdir(root := FIXTURES / "format_1")
    learner = Learner.open(shutil.copytree(root / name, tmp_path / name), **tiny.CPU)
    assert len(learner.learn(tiny.rows("beasts", 12), "beasts")["stages"]) == 2
    trained = {row.text for row in hold_out([Example(*row.values()) for row in tiny.rows("beasts", 12)], 2)[0]}
    monkeypatch.setattr("everlearn.data.splits.key_fraction", lambda _: 0)  # every row that may be is held out
    status = learner.learn(tiny.rows("beasts", 40), "beasts", epochs=1, keep_test=True, max_forget=100)
    held = json.loads(next(tmp_path.glob(f"{name}/private/stages/003/*-tests.json")).read_text())["beasts"]
    assert len(held) == status["scores"]["beasts"]["rows"] > 20 and not trained & {row["text"] for row in held}
    assert learner.rollback(2)["matrix"] == STORED[root]["learners"][name]["matrix"]


def test_one_lost_row_passes_only_the_default_gate_and_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(root := FIXTURES / "format_1")
    learner = Learner.open(shutil.copytree(root / "routed", tmp_path / "desk"), **tiny.CPU)
    with pytest.raises(ForgettingError, match="beasts 50.0 points"):
        learner.learn(tiny.rows("tools", 12), "tools", epochs=1, max_forget=10)
    assert learner.learn(tiny.rows("tools", 12), "tools", epochs=1)["tasks"][-1] == "tools"
    assert "which may be chance" in caplog.text


def test_a_classifier_of_format_2_goes_on_with_its_fixed_ridge_and_no_balancing(tmp_path, monkeypatch):
    monkeypatch.chdir(root := FIXTURES / "format_2")
    learner = Learner.open(shutil.copytree(root / "analytic", tmp_path / "desk"), **tiny.CPU)
    learner.learn(tiny.rows("tools", 12), "tools")
    [head] = Learner.open(tmp_path / "desk", **tiny.CPU)._backend.trained_predictor().heads.values()
    assert head.ridge == 0.1 and not head.offsets.any()


def test_format_2_keeps_its_undone_stage_and_its_deleted_weights(tmp_path):
    stored = FIXTURES / "format_2"
    routed, lwf = (Learner.open(shutil.copytree(stored / name, tmp_path / name)) for name in ("routed", "lwf"))
    assert [stage["tasks"] for stage in routed.rollback(3)["stages"]] == [["fruit"], ["beasts"], ["fruit"]]
    with pytest.raises(InputError, match="`keep_weights` deleted"):
        lwf.rollback(1)


def test_format_1_names_a_missing_last_stage(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_1/routed", tmp_path / "desk")
    shutil.rmtree(folder / "stages/002-beasts")
    with pytest.raises(InputError, match="stage 002 is missing"):
        Learner.open(folder).status()


def test_rules_that_loading_applies_again_and_tiny_learners_do_not_reach(tiny_model):
    signs = FeatureExtractor(SimpleNamespace(width=4096), 2, None)._projection * 32
    assert signs.shape == (4096, 1024)
    assert (int(signs.sum()), signs[-1, -8:].tolist()) == (-876, [-1, 1, 1, 1, 1, -1, 1, -1])
    assert [held_out_count(rows) for rows in (2, 100, 1000, 10**5)] == [1, 15, 150, 500]
    sparta = tiny.method_on(tiny_model("llama"), "sparta")
    sparta.backbone.depth = 32
    sparta.add_task()
    assert {len(bank.newest) for bank in sparta.banks} == {8}
