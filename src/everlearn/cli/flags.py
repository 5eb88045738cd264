"""Flags that several commands share. Many are derived from a dataclass's fields, so that each is defined once."""

import argparse
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from everlearn.config import DEFAULT_ABSTAIN, RECIPES, Hardware, Settings, build, unwrap_optional
from everlearn.data.options import ReadOptions
from everlearn.errors import InputError
from everlearn.store.folder import Folder


def add_fields(
    parser: argparse.ArgumentParser, cls: type, title: str, without: Collection[str] = ()
) -> argparse._ArgumentGroup:
    """Add a group with a flag for each field of the dataclass `cls`, whose fields are made with `config.option`.

    Every flag defaults to None, so that `values` can tell which ones the user typed.
    """
    group, hints = parser.add_argument_group(title), get_type_hints(cls)
    for field in fields(cls):
        if field.name in without:
            continue
        flag, help_text = f"--{field.name.replace('_', '-')}", field.metadata["help"]
        value_type = unwrap_optional(hints[field.name])
        if value_type is bool:
            group.add_argument(flag, action="store_true", default=None, help=help_text)
            continue
        if field.default is not None and "(default:" not in help_text:
            help_text += f" (default: {field.default})"
        action = "append" if list[str] in get_args(hints[field.name]) else "store"
        group.add_argument(flag, action=action, metavar=_metavar(value_type), help=help_text)
    return group


def _metavar(value_type: Any) -> str | None:
    if get_origin(value_type) is Literal:
        return "|".join(get_args(value_type))
    return {int: "N", float: "X"}.get(value_type)


def values(args: argparse.Namespace, cls: type) -> dict[str, Any]:
    """Return the values that the user typed for the fields of the dataclass `cls`. They are not validated yet."""
    by_name = {field.name: getattr(args, field.name, None) for field in fields(cls)}
    return {name: value for name, value in by_name.items() if value is not None}


def reject_repeated_flags(parser: argparse.ArgumentParser, argv: Sequence[str], args: argparse.Namespace) -> None:
    """Raise if a flag or a `--set` key is repeated, because argparse would silently keep only the last value."""
    actions = parser._option_string_actions
    words = takewhile(lambda word: word != "--", argv)  # all words after "--" are positional
    used_actions = (actions.get(word.split("=")[0]) for word in words)
    names = [action.option_strings[-1] for action in used_actions if isinstance(action, argparse._StoreAction)]
    names += [f"--set {pair.split('=')[0].replace('-', '_')}" for pair in getattr(args, "set", ())]
    for name, count in Counter(names).items():
        if count > 1:
            takes_list = name in actions and actions[name].nargs in ("+", "*")
            advice = (
                "Give it once, with all its values after it" if takes_list else "It takes one value, so give it once"
            )
            parser.error(f"{name} is given {count} times. {advice}")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_abstain(parser: argparse.ArgumentParser) -> None:
    text = (
        f"for labels: the share of in-scope inputs to abstain on (default: {DEFAULT_ABSTAIN}; 0 always gives a label)"
    )
    parser.add_argument("--abstain", type=float, metavar="SHARE", help=text)


def add_threshold(parser: argparse.ArgumentParser) -> None:
    text = "analytic: predict LABEL if and only if its probability is at least P; repeat it for other labels"
    parser.add_argument("--threshold", action=_AddThreshold, metavar="LABEL=P", help=text)


class _AddThreshold(argparse._AppendAction):
    """Collects the flag's values in a dict."""

    def __call__(self, parser: argparse.ArgumentParser, args: argparse.Namespace, value: Any, _: Any = None) -> None:
        label, equals, probability = value.rpartition("=")
        if label in (thresholds := args.threshold or {}):
            parser.error(f"--threshold is given twice for {label!r}")
        try:
            args.threshold = thresholds | {label: float(probability if equals else "")}
        except ValueError:
            parser.error(f"--threshold takes LABEL=P, such as refund=0.2, not {value!r}")


def add_input_reading(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, ReadOptions, "reading files", without=("answers", "label_case", "label_separator"))


def add_folder(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the learner's folder")


def check_folder(args: argparse.Namespace) -> None:
    """Raise if DIR is not a learner. Commands call this before they import torch, which takes seconds."""
    Folder(args.folder).config()


def add_hardware(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, Hardware, "hardware")


def hardware(args: argparse.Namespace) -> Hardware:
    return build(Hardware, values(args, Hardware))


def add_model(parser: argparse.ArgumentParser, help_text: str = "a Hugging Face model's name or folder") -> None:
    parser.add_argument("--model", help=help_text)
    parser.add_argument("--method", help="the continual-learning method; see `everlearn methods`")


def add_training(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the method, training and hardware, which `learn`, `run` and `compare` share."""
    method = parser.add_argument_group("the method")
    method.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set an option of the method; see `everlearn methods METHOD`",
    )
    method.add_argument("--recipe", metavar="|".join(RECIPES), help="start from a paper's training recipe")
    method.add_argument(
        "--anchor", type=Path, metavar="FILE", help="anchored: general text on which to preserve the model's behaviour"
    )
    method.add_argument("--four-bit", action="store_true", help="quantise the base model to 4 bits (NF4)")
    training = add_fields(parser, Settings, "training")
    training.add_argument("--track", metavar="tensorboard|wandb|mlflow", help="log training metrics to this tracker")
    add_hardware(parser)


def method_options(args: argparse.Namespace) -> dict[str, str]:
    """Return the KEY=VALUE pairs of `--set`."""
    for pair in args.set:
        if "=" not in pair:
            raise InputError(
                f"--set takes KEY=VALUE, not {pair!r}. `everlearn methods METHOD` lists the keys.", argument="options"
            )
    return dict(pair.split("=", 1) for pair in args.set)
