"""Format 2 shortened some rows before it learned them. Its learners still know those rows, and count each once."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from wrapped_rows import MERGED, ROWS, SIGNED, TEXTS

from everlearn import InputError, Learner
from everlearn.backend.history import scored_rows
from everlearn.data.task import Example, TaskSpec
from everlearn.store.migrate.text import OLD_RULES

STORED = Path(__file__).parents[1] / "fixtures/format_2"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(STORED)  # each learner names its models by relative paths
    return lambda method: Learner.open(shutil.copytree(STORED / "wrapped" / method, tmp_path / method), **tiny.CPU)


def from_nothing(rows, folder):
    """A new learner with the stored one's encoder and options."""
    options = Learner.open(STORED / "wrapped/analytic").status()["options"]
    (learner := Learner.create(folder, "encoder", "analytic", options=options, **tiny.CPU)).learn(rows, "fruit")
    return learner


def assert_same_sums(*learners):
    actual, expected = (tiny.stored_sums(learner) for learner in learners)
    assert actual.pop("labels") == expected.pop("labels")
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def shortened(rows):
    return [row | {"text": OLD_RULES.id_and_text(Example(row["text"]), TaskSpec(name="old"))[1]} for row in rows]


def released_answers(method):
    answers = json.loads((STORED / "wrapped/answers.json").read_text())[method]
    return [pytest.approx(answer, abs=1e-4) for answer in answers]


def test_a_classifier_and_its_export_answer_as_they_did(stored, tmp_path):
    from everlearn.classifier.classify import Classifier

    (learner := stored("analytic")).export(tmp_path / "out")
    assert learner.predict(TEXTS) == released_answers("analytic") == Classifier(tmp_path / "out").predict(TEXTS)


def test_a_routed_learner_answers_as_it_did(stored):
    assert stored("routed").predict(TEXTS) == released_answers("routed")


def test_old_rows_are_erased_by_their_old_vectors(stored, tmp_path):
    emoji = [row for row in SIGNED if "😍" in row["text"]]
    (learner := stored("analytic")).forget(rows=[*SIGNED[:6], *emoji, *MERGED])
    assert_same_sums(learner, from_nothing(shortened(row for row in SIGNED[6:] if row not in emoji), tmp_path / "new"))


def test_rows_that_are_learned_again_count_once_and_can_be_erased(stored, tmp_path):
    corrected = [*SIGNED[:2], SIGNED[2] | {"label": "sour"}, *SIGNED[3:], *MERGED]
    learner = stored("analytic")
    for rows in (corrected[:-1], corrected):
        learner.learn(rows, "fruit", max_forget=100)
    assert_same_sums(learner, from_nothing(corrected, tmp_path / "all"))
    learner.forget(rows=[*corrected[:8], MERGED[0]])
    assert_same_sums(learner, from_nothing([*SIGNED[8:], *MERGED[1:]], tmp_path / "rest"))
    with pytest.raises(InputError, match="already forgotten"):
        learner.forget(rows=corrected[2:3])
    erased = OLD_RULES.id_and_text(Example(SIGNED[2]["text"]), TaskSpec(name="old"))[0].encode()
    assert not any(erased in path.read_bytes() for path in (tmp_path / "analytic").rglob("*") if path.is_file())


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_no_row_that_an_old_stage_trained_on_is_held_out_or_fresh(stored, method, monkeypatch):
    learner = stored(method)
    [old] = learner._backend.history(learner._backend.stages())
    keys = {row["text"]: OLD_RULES.key_of(Example(row["text"]), old.spec.numbers) for row in ROWS}
    trained = [row for row in ROWS if keys[row["text"]] in old.all_learned]
    assert learner.evaluate(trained)["trained_rows"] == len(trained) > 30

    monkeypatch.setattr("everlearn.data.splits.key_fraction", lambda _: 0)  # every row that may be is held out
    more = [{"text": f"taste this {word} {word} today", "label": "sour"} for word in ("lime", "lemon")]
    learner.learn(ROWS + more, "fruit", epochs=1, max_forget=100)
    tested = scored_rows(learner._backend.history(learner._backend.stages()), "fruit")
    assert len(tested) == len(old.tested) + len(more) and {row.stage for row in tested} == {2}
