"""Errors carry their facts, and speak of flags or of keywords as fits the caller."""

import ast
import copy
import re
from pathlib import Path

import pytest
import tiny

import everlearn
from everlearn import ForgettingError, InputError, UnknownNameError

SOURCE = Path(everlearn.__file__).parent
ONLY_FROM_THE_SHELL = ("cli", "papers", "runner", "serve", "streams", "report", "caller.py")
FOR_OTHER_PROGRAMS = ("card.py", "onnx.py")  # they write READMEs


@pytest.fixture
def desk(tiny_model, tmp_path):
    learner = tiny.classifier(tmp_path / "desk")
    learner.learn(tiny.rows("fruit", 60), "fruit")
    return learner


def test_one_mistake_is_worded_for_python_and_for_the_shell(desk, tmp_path, cli):
    with pytest.raises(InputError) as raised:
        desk.predict("mango", abstain=2)
    assert raised.value.argument == "abstain" and str(raised.value).startswith("`abstain` takes")
    assert cli("predict", tmp_path / "desk", "mango", "--abstain", 2)[2].startswith("error: --abstain takes")


def test_an_unknown_name_comes_with_the_choices(desk):
    with pytest.raises(UnknownNameError) as raised:
        desk.predict("mango", task="friut")
    error = copy.deepcopy(raised.value)
    assert (error.kind, error.name, error.choices, error.suggestion) == ("task", "friut", ["fruit"], "fruit")
    assert str(error) == str(raised.value)
    assert UnknownNameError("label", "x", ["US", "us"]).choices == ["US", "us"]


@pytest.mark.parametrize(
    ("method", "first", "keywords", "argument", "advice"),
    [
        ("learn", "a.csv", {"name": "a", "max_foget": 5}, "max_foget", "Did you mean 'max_forget'"),
        ("learn", "a.csv", {"name": "a", "epoch": 5}, "epoch", "Did you mean 'epochs'"),
        ("learn", "a.csv", {"name": "a", "device": "cpu"}, "device", "`open()`"),
        ("learn", "a.csv", {"name": "a", "model": "t5"}, "model", "`create()`"),
        ("learn", "a.csv", {"name": "a", "max_forget": "5"}, "max_forget", "must be a number"),
        ("learn", "a.csv", {"name": "a", "head": "friut"}, "head", "Did you mean 'fruit'"),
        ("create", "new", {"rank": 4}, "rank", 'options={"rank"'),
        ("predict", "mango", {"top": 1.5}, "top", "whole number"),
        ("predict", "mango", {"task": "friut"}, "task", "Did you mean 'fruit'"),
        ("predict", [{"role": "user", "content": "a"}], {}, "inputs", "inside another list"),
        ("predict", 7, {}, None, "must be a text"),
        ("forget", "sour", {}, "label", 'label="sour"'),
        ("export", "out", {"rank": 2}, "rank", "Leave out `rank`"),
    ],
)
def test_a_slip_names_its_argument_and_the_way_out(desk, method, first, keywords, argument, advice):
    with pytest.raises(InputError, match=re.escape(advice)) as raised:
        getattr(desk, method)(first, **keywords)
    assert raised.value.argument == argument


def test_the_constructor_points_to_create_and_open():
    with pytest.raises(InputError, match="Learner.open"):
        everlearn.Learner("desk")


def test_a_sentence_encoder_is_not_taken_for_a_language_model(tiny_model, tmp_path):
    with pytest.raises(InputError, match="cannot write text"):
        everlearn.Learner.create(tmp_path, tiny.model_for("analytic", None), "routed")


def test_guesses_that_may_be_wrong_are_announced(desk, caplog):
    desk.evaluate(tiny.rows("tools"))
    assert "none of these rows' labels" in caplog.text
    desk.learn([{"text": row["text"], "category": row["label"]} for row in tiny.rows("tools")], "tools")
    assert 'learn it with head="tools"' in caplog.text


def test_a_rejected_update_lists_its_regressions(desk):
    score = desk.status()["scores"]["fruit"]
    with pytest.raises(ForgettingError) as raised:
        desk.learn([row | {"label": "tart"} for row in tiny.rows("fruit", 400, 1)], "more", max_forget=5)
    [regression] = raised.value.regressions
    assert (regression.tasks, regression.before, regression.count) == (("fruit",), score["score"], score["rows"])
    assert regression.after < regression.before - 5 and regression.description in str(raised.value)


def hard_coded_flags(path):
    """Return the strings in a module that name a flag, other than docstrings and those marked as the shell's."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    exempt = [node.value for node in nodes if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)]
    exempt += [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg in ("shell", "flag")]
    skipped = {inner for node in exempt for inner in ast.walk(node)}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in skipped]
    return [text for text in strings if isinstance(text, str) and re.search(r"(?<![\w-])--[a-z]", text)]


def test_no_library_message_hard_codes_a_flag():
    paths = [path for path in SOURCE.rglob("*.py") if path.relative_to(SOURCE).parts[0] not in ONLY_FROM_THE_SHELL]
    flags = {path.name: hard_coded_flags(path) for path in paths if path.name not in FOR_OTHER_PROGRAMS}
    assert len(flags) > 100 and {name: texts for name, texts in flags.items() if texts} == {}
    assert hard_coded_flags(SOURCE / "cli/predict.py")
