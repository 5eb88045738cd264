"""A user's program, for mypy. Each `type: ignore` marks a mistake that must be caught, since unused ones are errors."""

from typing import assert_type

import everlearn
from everlearn import ForgettingError, InputError, Learner, ScoreError, load_router
from everlearn.results import Prediction, Status


def update(path: str) -> Status:
    learner = Learner.create(path, "google/flan-t5-small", seed=1, device="cpu")
    try:
        status = learner.learn("march.csv", "march", epochs=2, text_column=["subject", "body"], max_forget=5)
    except ForgettingError as error:
        assert_type(error.regressions[0].after, float)
        return learner.status()
    except InputError as error:
        assert_type(error.argument, str | None)
        raise
    assert_type(status["scores"]["march"]["score"], float)
    assert_type(status["matrix"][0][0], float | None)
    return status


def answer(learner: Learner) -> Prediction:
    try:
        learner.evaluate("test.csv", min_score=90, answers="labels")
    except ScoreError as error:
        assert_type(error.result["rows"], int)
    [prediction] = learner.predict("my card is lost", top=3)
    assert_type(prediction["abstained"], bool)
    assert_type(prediction["labels"][0]["confidence"], float)
    return prediction


def mistakes(learner: Learner) -> None:
    learner.learn("march.csv", "march", epoch=2)  # type: ignore[call-arg]
    learner.learn("march.csv", "march", epochs="two")  # type: ignore[arg-type]
    learner.forget(rows="gone.csv", answers="label")  # type: ignore[arg-type]
    learner.export("out", format="pdf")  # type: ignore[arg-type]
    learner.learn("march.csv", "march", track="tensorbord")  # type: ignore[arg-type]
    load_router("out", devise="cpu")  # type: ignore[call-arg]
    print(everlearn.Lerner)  # type: ignore[attr-defined]
    Learner.open("desk", epochs=2)  # type: ignore[call-arg]
    print(learner.status()["score"])  # type: ignore[typeddict-item]
