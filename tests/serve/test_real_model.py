"""A real model and the real sentence encoder, from a file to a server, with default settings except for `epochs`."""

from pathlib import Path

import pytest
import transformers

import everlearn
from everlearn import Learner, load_router
from everlearn.data.reading import read_examples
from everlearn.models.sentence import SMALL_ENCODER

MODEL = "google/flan-t5-small"
DEMO = Path(everlearn.__file__).parent / "data/demo"


def test_learn_predict_export_and_serve(serve, tmp_path, monkeypatch):
    for name in (MODEL, SMALL_ENCODER):
        try:
            transformers.utils.cached_file(name, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    monkeypatch.delenv("EVERLEARN_ENCODER")
    learner = Learner.create(tmp_path / "desk", MODEL)
    rows = read_examples(DEMO / "billing.csv").examples[:60]  # half of the file is enough, with 11 to 18 rows a label
    learner.learn([row for row in rows if row.answer != "refund"], "billing", epochs=3)
    learner.learn([row for row in rows if row.answer == "refund"], "billing", epochs=2)
    assert learner.evaluate(DEMO / "billing-test.csv")["score"] >= 80
    texts = [
        "I would like my money back",
        "Hi team,\nI WOULD LIKE MY MONEY BACK\n\nThanks, Jo",
        "who won the world cup",
    ]
    labels = ["?" if answer["abstained"] else answer["prediction"] for answer in learner.predict(texts)]
    assert labels == ["refund", "refund", "?"]
    check = learner.export(tmp_path / "out")["check"]
    assert check["same_routes"] == check["prompts"]
    assert [route.task for route in load_router(tmp_path / "out").route(texts)] == ["billing", "billing", None]
    client = serve(tmp_path / "desk", hardware={}).client
    assert [client.completions.create(model="desk", prompt=text).choices[0].text for text in texts] == labels
