"""A flag that is given twice is an error, so that no value is silently dropped."""

import argparse
from importlib import import_module

import pytest

from everlearn.cli import COMMANDS, _parse, _Parser, flags
from everlearn.errors import InputError

LEARN = ["learn", "desk", "a.csv", "--name", "a"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "a.csv", "--answer-column", "a", "--answer-column=b"], "--answer-column is given 2 times"),
        ([*LEARN, "--test", "a", "--json", "--test", "b"], "--test is given 2 times"),
        ([*LEARN, "--epochs", "1", "--epochs", "2"], "--epochs is given 2 times"),
        ([*LEARN, "--set", "low-rank=1", "--set", "low_rank=2"], "--set low_rank is given 2 times"),
        (["analyze", "desk", "--inputs", "a", "--inputs", "b"], "all its values after it"),
    ],
)
def test_a_repeated_flag_is_rejected(cli, arguments, message):
    status, out, error = cli(*arguments)
    assert (status, out) == (2, "") and message in error


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_that_takes_a_value_is_covered(command):
    parser = _Parser()
    import_module(f"everlearn.cli.{command}").add_arguments(parser)
    for action in parser._actions:
        if action.option_strings and action.nargs != 0 and not isinstance(action, argparse._AppendAction):
            with pytest.raises(InputError, match="2 times"):
                flags.reject_repeated_flags(parser, [action.option_strings[0], "1"] * 2, argparse.Namespace())


def test_repeats_that_lose_no_value_are_allowed():
    args = _parse([*LEARN, "--set", "rank=1", "--set", "alpha=2", "--json", "--json", "--instruction=--name"])
    assert flags.method_options(args) == {"rank": "1", "alpha": "2"}
    assert _parse(["predict", "desk", "--task", "a", "what does --task mean"]).task == "a"
