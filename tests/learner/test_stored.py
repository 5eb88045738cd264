"""Learners written by a release open, answer as they did, and go on learning."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

from everlearn import Learner

STORED = {path.parent: json.loads(path.read_text()) for path in Path(__file__).parent.glob("format_*/expected.json")}
CASES = [pytest.param(root, name, id=f"{root.name}-{name}") for root in STORED for name in STORED[root]["learners"]]


@pytest.mark.parametrize(("root", "name"), CASES)
def test_a_stored_learner_opens_whole(root, name, tmp_path, monkeypatch):
    monkeypatch.chdir(root)  # each names its base model as ./model
    learner = Learner.open(shutil.copytree(root / name, tmp_path / name), **tiny.CPU)
    expected = STORED[root]["learners"][name]
    assert learner.status()["matrix"] == expected["matrix"]
    answers = learner.predict(STORED[root]["texts"], task=expected["task"], max_new_tokens=2)
    assert answers == [one | {"confidence": pytest.approx(one["confidence"], abs=1e-4)} for one in expected["answers"]]
    status = learner.learn(tiny.rows("tools", 12), "tools", epochs=1)
    assert status["tasks"] == ["fruit", "beasts", "tools"] and status["matrix"][2][0] is not None
