import argparse
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.console import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", nargs="?", metavar="METHOD", help="show its options, for --set")
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn.learner.backends import method_names

    found = [describe(name) for name in ([args.method] if args.method else method_names())]
    if args.method:
        rows = [[key, str(one["default"]).lower(), one["help"]] for key, one in found[0]["options"].items()]
        text = f"{args.method}: {found[0]['summary']}\n\n{table([['option', 'default', ''], *rows])}"
    else:
        text = table([["method", "needs task", "keeps examples", "mergeable", ""], *map(_row, found)])
    show(found[0] if args.method else found, args.json, text)


def _row(one: dict[str, Any]) -> list[str]:
    told, keeps, merges = ("yes" if one[trait] else "no" for trait in ("needs_task_id", "keeps_examples", "mergeable"))
    return [one["name"], told, "all, at once" if one["joint"] else keeps, merges, one["summary"]]


def describe(name: str) -> dict[str, Any]:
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
