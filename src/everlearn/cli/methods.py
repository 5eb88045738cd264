"""`everlearn methods` lists the methods, or one method's options."""

import argparse
from dataclasses import fields
from typing import Literal, get_args, get_origin, get_type_hints

from everlearn.cli import flags
from everlearn.cli.keys import MethodSummary
from everlearn.cli.show import show
from everlearn.console import table

_N_MAIN_METHODS = 3  # analytic, routed and generative-replay are listed first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", nargs="?", metavar="METHOD", help="show this method's options, which --set takes")
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner.backends import method_names

    if args.method:
        method = describe(args.method)
        show(method, args.json, _options_text(method))
    else:
        methods = [describe(name) for name in method_names()]
        show(methods, args.json, _methods_table(methods))


def _options_text(method: MethodSummary) -> str:
    rows = [[name, str(option["default"]).lower(), option["help"]] for name, option in method["options"].items()]
    return f"{method['name']}: {method['summary']}\n\n{table([['option', 'default', ''], *rows])}"


def _methods_table(methods: list[MethodSummary]) -> str:
    rows = [["method", "needs task", "keeps examples", "mergeable", ""]]
    for method in methods:
        keeps = "all, at once" if method["joint"] else _yes_no(method["keeps_examples"])
        rows.append(
            [method["name"], _yes_no(method["needs_task_id"]), keeps, _yes_no(method["mergeable"]), method["summary"]]
        )
    header, *lines = table(rows).splitlines()
    sections = (
        ["Main methods:", *lines[:_N_MAIN_METHODS]],
        ["Research methods and baselines:", *lines[_N_MAIN_METHODS:]],
    )
    return "\n\n".join([header, *map("\n".join, sections)])


def _yes_no(value: bool) -> str:
    return "yes" if value else "no"


def describe(name: str) -> MethodSummary:
    """Return a method's traits and the options that it can use, with its own before those that it inherits."""
    from everlearn.learner.backends import method_info

    method = method_info(name)
    hints = get_type_hints(type(method.options))
    choices = {key: f" ({', '.join(get_args(hint))})" for key, hint in hints.items() if get_origin(hint) is Literal}
    return {
        "name": name,
        "needs_task_id": method.needs_task_id,
        "keeps_examples": method.keeps_examples,
        "joint": method.joint,
        "mergeable": method.mergeable,
        "summary": method.summary,
        "options": {
            field.name: {
                "default": getattr(method.options, field.name),
                "help": field.metadata.get("help", "") + choices.get(field.name, ""),
            }
            for field in reversed(fields(method.options))
            if field.name not in method.unused_options
        },
    }
