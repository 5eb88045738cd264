"""The Python API's types are complete, and say what the code does."""

import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_origin, get_type_hints, is_typeddict

import pytest
import tiny
from pydantic import ConfigDict, TypeAdapter

from everlearn import Learner, keywords, results
from everlearn.config import Hardware, Settings
from everlearn.data.options import ReadOptions

ROOT = Path(__file__).parents[2]


def test_a_users_program_type_checks_and_its_mistakes_do_not(tmp_path, monkeypatch):
    pytest.importorskip("mypy")
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    # Without site-packages, mypy does not spend a minute reading torch.
    flags = "--config-file= --no-site-packages --ignore-missing-imports --follow-imports=silent --warn-unused-ignores"
    command = [sys.executable, "-m", "mypy", *flags.split(), Path(__file__).with_name("typed_program.py")]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("typed", "options"),
    [
        (keywords.TrainingKeywords, Settings),
        (keywords.HardwareKeywords, Hardware),
        (keywords.ReadingKeywords, ReadOptions),
    ],
)
def test_typed_keywords_accept_every_setting(typed, options):
    hints = get_type_hints(typed)
    assert list(hints) == [field.name for field in fields(options)]
    for name, hint in get_type_hints(options).items():
        assert set(get_args(hint | None)) <= set(get_args(hints[name])), name


def assert_has_type(value, hint):
    """Check a value strictly against a type, down to nested TypedDicts, which may have no undeclared key."""
    if is_typeddict(hint):
        hints = get_type_hints(hint)
        assert hint.__required_keys__ <= value.keys() <= hints.keys(), hint
        for key, item in value.items():
            assert_has_type(item, hints[key])
    elif get_origin(hint) in (list, dict):
        assert isinstance(value, get_origin(hint))
        for item in value.values() if isinstance(value, dict) else value:
            assert_has_type(item, get_args(hint)[-1])
    else:
        TypeAdapter(hint, config=ConfigDict(strict=True)).validate_python(value)


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_results_have_their_declared_types(method, tiny_model, tmp_path):
    model = tiny.model_for(method, tiny_model("llama"))
    learner = Learner.create(tmp_path / "desk", model, method, options=tiny.quick(method), epochs=1, **tiny.CPU)
    for task in ("fruit", "beasts"):
        learner.learn(tiny.rows(task), task, max_forget=100)
    assert_has_type(learner.rollback("fruit"), results.Status)
    assert_has_type(learner.predict("mango", top=2 if method == "analytic" else None), list[results.Prediction])
    assert_has_type(learner.evaluate(tiny.rows("fruit"), by_label=True, out_of_scope="sour"), results.Evaluation)
    assert_has_type(learner.export(tmp_path / "copy", format="learner"), results.Export)
