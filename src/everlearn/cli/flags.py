"""Flags that several commands share. Those of a dataclass come from its fields, so each is defined once."""

import argparse
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from everlearn.config import RECIPES, Hardware, Settings, build, unwrap_optional
from everlearn.errors import InputError


def add_fields(parser: argparse.ArgumentParser, cls: type, title: str, without: Collection[str] = ()) -> Any:
    """A group with a flag for each field of a dataclass made with `config.option`."""
    group, hints = parser.add_argument_group(title), get_type_hints(cls)
    for field in (field for field in fields(cls) if field.name not in without):
        flag, kind = f"--{field.name.replace('_', '-')}", unwrap_optional(hints[field.name])
        text = field.metadata["help"]
        if kind is bool:
            group.add_argument(flag, action="store_true", default=None, help=text)
            continue
        shown = "|".join(get_args(kind)) if get_origin(kind) is Literal else {int: "N", float: "X"}.get(kind)
        default = "" if field.default is None else f" (default: {field.default})"
        action = "append" if list[str] in get_args(hints[field.name]) else "store"
        group.add_argument(flag, action=action, metavar=shown, help=text + default)
    return group


def given(args: argparse.Namespace, cls: type) -> dict[str, Any]:
    """The values of `cls`'s flags that the user typed, still unchecked."""
    values = {field.name: getattr(args, field.name, None) for field in fields(cls)}
    return {name: value for name, value in values.items() if value is not None}


def refuse_repeats(parser: argparse.ArgumentParser, argv: Sequence[str], args: argparse.Namespace) -> None:
    """argparse would keep the last value of a flag that is given twice, and drop the others without a word."""
    actions = parser._option_string_actions
    typed = (actions.get(word.split("=")[0]) for word in takewhile("--".__ne__, argv))
    names = [action.option_strings[-1] for action in typed if isinstance(action, argparse._StoreAction)]
    names += [f"--set {pair.split('=')[0].replace('-', '_')}" for pair in getattr(args, "set", ())]
    for name, count in Counter(names).items():
        if count > 1:
            several = name in actions and actions[name].nargs in ("+", "*")
            way_out = "Give it once, with all its values after it" if several else "It takes one value, so give it once"
            parser.error(f"{name} is given {count} times. {way_out}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_abstain(parser: argparse.ArgumentParser) -> None:
    text = "for labels: share of in-scope inputs that may go unanswered (default: 0.05; 0 always gives a label)"
    parser.add_argument("--abstain", type=float, metavar="SHARE", help=text)


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the learner's folder")


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Hardware, "hardware")


def hardware(args: argparse.Namespace) -> Hardware:
    return build(Hardware, given(args, Hardware), "setting")


def add_model(parser: argparse.ArgumentParser, text: str = "a Hugging Face model's name or folder") -> None:
    parser.add_argument("--model", help=text)
    parser.add_argument("--method", help="see `everlearn methods`")


def add_training(parser: argparse.ArgumentParser) -> None:
    """What `learn`, `run` and `compare` share."""
    method = parser.add_argument_group("the method")
    method.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="see `everlearn methods METHOD`"
    )
    method.add_argument("--recipe", metavar="|".join(RECIPES), help="start from a paper's training recipe")
    method.add_argument("--anchor", type=Path, metavar="FILE", help="anchored: general text to stay true to")
    method.add_argument("--four-bit", action="store_true", help="hold the base model in 4 bits (NF4)")
    training = add_fields(parser, Settings, "training")
    training.add_argument("--track", metavar="tensorboard|wandb|mlflow", help="send training metrics there")
    add_hardware(parser)


def method_options(args: argparse.Namespace) -> dict[str, str]:
    for pair in args.set:
        if "=" not in pair:
            raise InputError(f"--set takes KEY=VALUE, not {pair!r}. `everlearn methods METHOD` lists the keys.")
    return dict(pair.split("=", 1) for pair in args.set)
