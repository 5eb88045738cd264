"""The method in the tutorial, installed as another package would install it."""

import json
import re
import tomllib
from pathlib import Path

import tiny

from everlearn import Learner

PAGE = (Path(__file__).parents[2] / "docs/tutorials/paper.md").read_text(encoding="utf-8")


def test_the_documented_method_is_found_and_runs(model, tmp_path, monkeypatch, cli):
    blocks = dict(re.findall(r"```(\w+)[^\n]*\n(.*?)```", PAGE, re.DOTALL))
    ((group, points),) = tomllib.loads(blocks["toml"])["project"]["entry-points"].items()
    (tmp_path / "my_methods.py").write_text(blocks["python"])
    (installed := tmp_path / "my_methods-1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Metadata-Version: 2.1\nName: my-methods\nVersion: 1.0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nagreeing = {points['agreeing']}\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert "agreeing" in [method["name"] for method in json.loads(cli("methods", "--json")[1])]
    learner = Learner.create(tmp_path / "desk", model, "agreeing", options={"strength": "2"}, **tiny.CPU)
    for task in ("fruit", "beasts"):
        status = learner.learn(tiny.rows(task), task, epochs=2)
    first, second = learner.stages()
    assert status["options"]["strength"] == 2.0
    assert not any(point["penalty"] for point in first.losses) and any(point["penalty"] for point in second.losses)
    assert Learner.open(tmp_path / "desk", **tiny.CPU).predict("mango") == learner.predict("mango")
