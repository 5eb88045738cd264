"""Validating a dataclass of options, whose values may be text."""

import subprocess
import sys
from dataclasses import dataclass
from typing import Literal

import pytest

from everlearn.caller import argument, command_line
from everlearn.config import Settings, build, option
from everlearn.errors import InputError, UnknownNameError


@dataclass(frozen=True)
class Options:
    top_k: int | None = option(None, "", low=1)
    share: float = option(0.5, "", low=0, high=1)
    frozen: bool = False
    note: str | None = None
    side: Literal["left", "right"] | None = None


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("top_k", " +1_000 ", 1000),
        ("top_k", "\uff13", 3),
        ("top_k", "None", None),
        ("share", "1e-3", 0.001),
        ("share", 1, 1.0),
        ("frozen", "Yes", True),
        ("frozen", 0, False),
        ("note", 2024, "2024"),
        ("note", "none", "none"),
        ("side", "left ", "left"),
        ("side", "null", None),
    ],
)
def test_a_value_is_converted_to_its_type(name, value, expected):
    converted = getattr(build(Options, {name: value}), name)
    assert (converted, type(converted)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("top_k", 0, "at least 1, not 0"),
        ("top_k", 2.5, "a whole number"),
        ("top_k", "0-3", "a whole number"),
        ("top_k", True, "a whole number"),
        ("share", "2", "at most 1, not 2"),
        ("share", "nan", "a number"),
        ("share", "inf", "a number"),
        ("share", None, "a number"),
        ("frozen", "maybe", "true or false"),
        ("side", "lift", "Did you mean 'left'"),
        ("shar", 1, "Did you mean 'share'"),
    ],
)
def test_an_invalid_value_names_its_keyword(name, value, message):
    with pytest.raises(InputError, match=message) as raised:
        build(Options, {name: value})
    assert raised.value.argument == name and name in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "in_python", "in_shell", "keyword"),
    [
        ("setting", "`top_k`", "--top-k", "top_k"),
        ("o-lora option", "The option `top_k`", "--set top_k", "options"),
        ("key", "The key top_k", "The key top_k", None),
    ],
)
def test_an_error_spells_the_option_for_its_caller(kind, in_python, in_shell, keyword):
    with pytest.raises(InputError, match=f"^{in_python} must be") as raised:
        build(Options, {"top-k": 0}, kind)
    assert raised.value.argument == keyword
    with command_line(), pytest.raises(InputError, match=f"^{in_shell} must be"):
        build(Options, {"top-k": 0}, kind)


def test_commands_that_overlap_in_threads_restore_python_spelling():
    first, second = command_line(), command_line()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert argument("top_k") == "--top-k"
    second.__exit__(None, None, None)
    assert argument("top_k") == "`top_k`"


def test_an_invalid_choice_lists_the_valid_ones():
    with pytest.raises(UnknownNameError) as raised:
        build(Settings, {"schedule": "liner"})
    assert (raised.value.choices, raised.value.suggestion) == (["constant", "linear"], "linear")


def test_declaring_options_does_not_import_pydantic():
    code = "import sys, everlearn.config; sys.exit('pydantic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
