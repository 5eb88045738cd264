"""Windows is only pretended here."""

import pytest
import tiny

from everlearn import InputError, Learner


def test_on_windows_a_learner_is_read_and_nothing_is_written(tiny_model, tmp_path, monkeypatch):
    learner = Learner.create(tmp_path / "desk", tiny_model("gpt2"), "seq-lora", epochs=1, **tiny.CPU)
    learner.learn(tiny.rows("fruit", 4), "fruit")
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr("platform.system", lambda: "Windows")
    for change in (
        lambda: Learner.create(tmp_path / "new", "no such model", "seq-lora"),
        lambda: learner.learn(tiny.rows("beasts", 4), "beasts"),
        lambda: learner.forget("fruit"),
        lambda: learner.export(tmp_path / "out"),
    ):
        with pytest.raises(InputError, match="on Windows.*WSL"):
            change()
    assert learner.predict("mango") and sorted(tmp_path.rglob("*")) == before
