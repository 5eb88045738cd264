"""Writes docs/reference/ from the code. A test fails when those pages are out of date.

python scripts/reference.py
"""

import argparse
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import everlearn
from everlearn import cli, methods
from everlearn.cli.keys import KEYS, STATUS
from everlearn.cli.methods import describe

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_NOTE = "<!-- Made by scripts/reference.py. Change the code, not this page. -->"
_LEARNER = "create open learn predict evaluate evaluate_suite status rollback forget export analyze model tokenizer"
_SHARED_GROUPS = ("reading files", "the stream", "general ability", "the method", "training", "hardware")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    # Markdown would end a cell at a bar, and Python-Markdown leaves an escaped one as it is inside code.
    return "\n".join("| " + " | ".join(cell.replace("|", "&#124;") for cell in line) + " |" for line in lines)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def flag_rows(group: Any) -> list[list[str]]:
    rows = []
    for action in group._group_actions:
        if not isinstance(action, argparse._HelpAction):
            value = "|".join(action.choices or ()) or action.metavar or action.dest.upper()
            names = [*action.option_strings, *[value] * (action.nargs != 0)]
            text = re.sub(r"(?<![`\w-])--[\w-]+", r"`\g<0>`", action.help or "")
            rows.append([" ".join("`" + name.replace("|", "`, `") + "`" for name in names), text])
    return rows


def commands() -> Iterator[str]:
    yield "# Commands\n\nResults go to standard output, and progress and warnings to standard error."
    shared: dict[str, list[list[str]]] = {}
    parsers = cli.parsers(cli.COMMANDS)[1]
    for group in (group for name in ("learn", "run") for group in parsers[name]._action_groups):
        if group.title in _SHARED_GROUPS:
            shared[group.title] = flag_rows(group)
    for name, summary in cli.COMMANDS.items():
        yield f"## {name}\n\n{sentence(summary)}\n\n```text\n{parsers[name].format_usage().strip()}\n```"
        own, others = [], []
        for group in parsers[name]._action_groups:
            if shared.get(group.title or "") == (rows := flag_rows(group)):
                others.append(f"[{group.title}](#{group.title.replace(' ', '-')})")
            else:
                own += rows
        yield table(["Argument", "Meaning"], own)
        if others:
            yield f"It also takes the flags for {', '.join(others)}."
    yield "## Shared flags"
    for title, rows in shared.items():
        yield f"### {title.capitalize()}\n\n{table(['Flag', 'Meaning'], rows)}"
    yield "## Exit statuses"
    yield table(["Status", "Meaning"], ([str(status), text] for status, text in cli.EXIT_STATUSES.items()))


def json_keys() -> Iterator[str]:
    yield "# JSON keys"
    yield "What `--json` prints, and what the `Learner` method of the same name returns. Keys are never removed."
    notes = {
        "status": ", ".join(f"`{name}`" for name in KEYS if KEYS[name] is STATUS) + " all print this.",
        "predict": "One line for each input.",
        "evaluate": "With `--suite`, it prints each suite's `score`, `base`, `metric` and `rows` instead.",
        "methods": "A list of these, or one if a method is named.",
        "streams": "A list of these, or one if a stream is named.",
    }
    for name, keys in KEYS.items():
        if keys is not STATUS or name == "status":
            yield "\n\n".join(filter(None, [f"## {name}", notes.get(name)]))
            yield table(["Key", "Is"], ([f"`{key}`", text] for key, text in keys.items()))


def method_options() -> Iterator[str]:
    yield "# Methods' options"
    yield "Give one as `--set KEY=VALUE` when a learner is made, or in Python as `options={KEY: VALUE}`."
    for found in map(describe, methods.BUILT_IN):
        yield f"## {found['name']}\n\n{found['summary']}"
        rows = [[f"`{key}`", str(one["default"]).lower(), one["help"]] for key, one in found["options"].items()]
        yield table(["Option", "Default", "Meaning"], rows)
    yield "## Presets"
    yield table(["Name", "Is"], ([f"`{name}`", describe(name)["summary"]] for name in methods.PRESETS))


def entry(name: str, thing: Any) -> str:
    if isinstance(thing, property):
        return f"### {name}\n\n{inspect.getdoc(thing)}"
    signature = inspect.signature(thing)
    signature = signature.replace(parameters=[one for one in signature.parameters.values() if one.name != "self"])
    plain = re.sub(r"\b(?:[a-z_]+\.)+(?=[A-Z])|'", "", str(signature))
    if len(plain) > 70:
        plain = re.sub(r"(^\(|, )(?=\w+:|\*)", lambda found: f"{found[1].strip()}\n    ", plain).replace(
            ") ->", ",\n) ->"
        )
    return f"### {name}\n\n```python\n{name}{plain}\n```\n\n{inspect.getdoc(thing)}"


def python() -> Iterator[str]:
    yield "# Python"
    yield "These names of `everlearn` keep working in later releases. Anything in a submodule may change."
    yield "`everlearn.__version__` is the release. Messages go to the `everlearn` logger."
    yield f"## Learner\n\n{inspect.getdoc(everlearn.Learner)}"
    for name in _LEARNER.split():
        yield entry(f"Learner.{name}", getattr(everlearn.Learner, name))
    yield f"## Routers\n\n{entry('load_router', everlearn.load_router)}"
    classes = {name: getattr(everlearn, name) for name in everlearn.__all__ if name not in ("Learner", "load_router")}
    errors = {name: one for name, one in classes.items() if issubclass(one, Exception)}
    yield "## Errors"
    yield table(
        ["Error", "Exit status", "Meaning"],
        ([f"`{name}`", str(one.exit_status), one.__doc__] for name, one in errors.items()),
    )
    yield "## For new methods\n\n[Hooks and rules](../extending.md) says what to override."
    others = {name: one.__doc__.partition("\n")[0] for name, one in classes.items() if name not in errors}
    yield table(["Class", "Is"], ([f"`{name}`", text] for name, text in others.items()))


def pages() -> dict[Path, str]:
    made = {"commands": commands, "json": json_keys, "options": method_options, "python": python}
    return {FOLDER / f"{name}.md": "\n\n".join([*parts(), _NOTE]) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
