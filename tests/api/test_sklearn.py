"""The classifier as a scikit-learn estimator."""

import numpy as np
import pytest
import tiny
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from everlearn.sklearn import ContinualClassifier

joblib, pd = pytest.importorskip("joblib"), pytest.importorskip("pandas")
NUMBERS = {"sweet": 10, "sour": 2, "wild": -1, "tame": 7}


@pytest.fixture
def estimator(tiny_model):
    return ContinualClassifier(options={"features": 128}, device="cpu")


def data(*tasks, seed=0):
    rows = [row for task in tasks for row in tiny.rows(task, 40, seed)]
    return [row["text"] for row in rows], [NUMBERS[row["label"]] for row in rows]


def test_partial_fit_with_new_classes_equals_fit_and_a_learner(estimator, tmp_path):
    stepwise, (texts, truth) = clone(estimator).partial_fit(*data("fruit")), data("fruit", "beasts", seed=1)
    assert stepwise.classes_.tolist() == [2, 10]
    stepwise.partial_fit(*data("beasts"))
    estimator.fit(*data("fruit", seed=5)).fit(*data("fruit", "beasts"))
    assert stepwise.classes_.tolist() == [-1, 2, 7, 10] and stepwise.predict(texts).tolist() == truth
    np.testing.assert_allclose(stepwise.predict_proba(texts), estimator.predict_proba(texts), atol=1e-3)
    learner = tiny.classifier(tmp_path)
    learner.learn(tiny.rows("fruit", 40) + tiny.rows("beasts", 40), "all")
    confidences = [answer["confidence"] for answer in learner.predict(texts)]
    np.testing.assert_allclose(estimator.predict_proba(texts).max(axis=1), confidences, atol=1e-3)


def test_it_works_in_a_pipeline_under_cross_validation_and_joblib(estimator, tmp_path):
    texts, labels = data("fruit", "beasts")
    frame = pd.DataFrame({"id": range(len(texts)), "text": texts})
    pipeline = make_pipeline(make_column_transformer(("passthrough", ["text"])), estimator)
    assert cross_val_score(pipeline, frame, pd.Series(labels), cv=2, scoring="f1_macro").min() > 0.9
    joblib.dump(estimator.fit(texts, labels), tmp_path / "model.joblib")
    loaded = joblib.load(tmp_path / "model.joblib")
    assert np.array_equal(loaded.predict_proba([*texts, None]), estimator.predict_proba([*texts, None]))
    assert texts[0].encode() not in (tmp_path / "model.joblib").read_bytes()
    assert loaded.partial_fit(["taste this mango"], [10], classes=[99]).predict_proba(texts)[:, -1].max() == 0


@pytest.mark.parametrize(
    "check",
    [
        *("estimator_cloneable", "estimator_tags_renamed", "valid_tag_types", "estimator_repr", "mixin_order"),
        *("no_attributes_set_in_init", "do_not_raise_errors_in_init_or_set_params", "estimators_unfitted"),
        *("parameters_default_constructible", "get_params_invariance", "set_params"),
    ],
)
def test_scikit_learns_checks_that_need_no_numeric_input(check, estimator):
    assert getattr(estimator_checks, f"check_{check}")("ContinualClassifier", estimator) is None


@pytest.mark.parametrize(
    ("X", "y"), [("a text", [1]), ([[1.5], [2.5]], [0, 1]), (["a", "b"], [0.5, 1.5]), (["a"], [0, 1]), (["a"], None)]
)
def test_bad_input_is_a_value_error(X, y, estimator):
    with pytest.raises(ValueError, match="."):
        estimator.fit(X, y)
