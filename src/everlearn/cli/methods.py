import argparse
import inspect
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from everlearn.cli import flags
from everlearn.cli.show import show
from everlearn.console import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("method", nargs="?", metavar="METHOD", help="show its options, for --set")
    flags.add_json(parser)


def main(args: argparse.Namespace) -> None:
    from everlearn import methods

    found = [describe(name) for name in ([args.method] if args.method else methods.names())]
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
    from everlearn import methods

    kind, options = methods.resolve(name)
    summary = (inspect.getdoc(kind) or "").split("\n")[0]
    if name in methods.PRESETS:
        base, preset = methods.PRESETS[name]
        summary = f"{base} with " + ", ".join(f"{key}={value:g}" for key, value in preset.items())
    hints = get_type_hints(kind.Options)
    choices = {key: f" ({', '.join(get_args(hint))})" for key, hint in hints.items() if get_origin(hint) is Literal}
    return {
        "name": name,
        "needs_task_id": kind.needs_task_id,
        "keeps_examples": options.replay > 0,
        "joint": kind.traits.tasks == "joint",
        "mergeable": kind.mergeable,
        "summary": summary,
        "options": {
            field.name: {
                "default": getattr(options, field.name),
                "help": field.metadata.get("help", "") + choices.get(field.name, ""),
            }
            for field in reversed(fields(options))
            if not methods.refusal(name, kind, field.name)
        },
    }
