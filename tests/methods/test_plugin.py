"""The method in the tutorial, installed as another package would install it."""

import json
import re
from pathlib import Path

import tiny

from everlearn import Learner

PAGE = (Path(__file__).parents[2] / "docs/tutorials/paper.md").read_text(encoding="utf-8")


def test_the_documented_method_is_found_and_runs(model, tmp_path, monkeypatch, cli):
    blocks = dict(re.findall(r"```(\w+)[^\n]*\n(.*?)```", PAGE, re.DOTALL))
    (tmp_path / "my_methods.py").write_text(blocks["python"])
    (tmp_path / "pyproject.toml").write_text(blocks["toml"])
    tiny.install(tmp_path, tmp_path, monkeypatch)

    assert "agreeing" in [method["name"] for method in json.loads(cli("methods", "--json")[1])]
    learner = Learner.create(tmp_path / "desk", model, "agreeing", options={"strength": "2"}, **tiny.CPU)
    for task in ("fruit", "beasts"):
        status = learner.learn(tiny.rows(task), task, epochs=2)
    first, second = learner._backend.stages()
    assert status["options"]["strength"] == 2.0
    assert not any(point["penalty"] for point in first.losses) and any(point["penalty"] for point in second.losses)
    assert Learner.open(tmp_path / "desk", **tiny.CPU).predict("mango") == learner.predict("mango")
