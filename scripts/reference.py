"""Writes docs/reference/ from the code. A test fails when those pages are out of date.

python scripts/reference.py
"""

import argparse
import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, get_type_hints, is_typeddict

import everlearn
from everlearn import cli, keywords, methods, results
from everlearn.cli.keys import KEYS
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


def documented_fields(cls: type) -> dict[str, str]:
    """Return the docstring under each field of a class, which Python itself does not keep."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    return {
        field.target.id: " ".join(doc.value.value.split())
        for field, doc in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


def key_table(cls: type) -> str:
    """Tabulate a TypedDict's keys. A value that is itself a TypedDict gets a link to its own table."""
    rows, hints = [], get_type_hints(cls)
    for key, text in documented_fields(cls).items():
        nested = [name for name in re.findall(r"everlearn\.results\.(\w+)", str(hints[key])) if name != cls.__name__]
        rows.append([f"`{key}`", " ".join([text, *(f"See [{name}](#{name.lower()})." for name in nested)])])
    return table(["Key", "Meaning"], rows)


def json_keys() -> Iterator[str]:
    yield "# JSON keys"
    yield (
        "What `--json` prints, and what the `Learner` method of the same name returns. Keys are never removed. "
        "Scores run from 0 to 100. The types named below are TypedDicts in `everlearn.results`."
    )
    notes = {
        "status": ", ".join(f"`{name}`" for name in KEYS if KEYS[name] is results.Status) + " all print this.",
        "predict": "One line for each input.",
        "evaluate": "With `--suite`, it prints a [SuiteScore](#suitescore) for each suite instead.",
        "methods": "A list of these, or one if a method is named.",
        "streams": "A list of these, or one if a stream is named.",
    }
    for name, keys in KEYS.items():
        if keys is results.Status and name != "status":
            continue
        yield f"## {name}"
        if isinstance(keys, type):
            yield " ".join(filter(None, [notes.get(name), f"Its type is `{keys.__name__}`."]))
            yield key_table(keys)
        else:
            yield from [notes[name]] if name in notes else []
            yield table(["Key", "Meaning"], ([f"`{key}`", sentence(text)] for key, text in keys.items()))
    yield "## Nested types"
    for name, cls in vars(results).items():
        if is_typeddict(cls) and cls not in KEYS.values():
            yield f"### {name}\n\n{cls.__doc__}\n\n{key_table(cls)}"


def method_options() -> Iterator[str]:
    yield "# Methods' options"
    yield "Give one as `--set KEY=VALUE` when a learner is made, or in Python as `options={KEY: VALUE}`."
    for found in map(describe, ["analytic", *methods.BUILT_IN]):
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
    yield (
        "These names of `everlearn`, and the [result types](json.md) in `everlearn.results`, keep working in later "
        "releases. Anything in another submodule may change."
    )
    yield "`everlearn.__version__` is the release. Messages go to the `everlearn` logger."
    yield f"## Learner\n\n{inspect.getdoc(everlearn.Learner)}"
    for name in _LEARNER.split():
        yield entry(f"Learner.{name}", getattr(everlearn.Learner, name))
    yield "## Keywords\n\nEach is described under [the flag of the same name](commands.md#shared-flags)."
    groups = {name: cls for name, cls in vars(keywords).items() if is_typeddict(cls)}
    yield table(
        ["Type", "Keywords"],
        ([f"`{name}`", ", ".join(f"`{key}`" for key in cls.__annotations__)] for name, cls in groups.items()),
    )
    yield f"## Routers\n\n{entry('load_router', everlearn.load_router)}"
    classes = {name: getattr(everlearn, name) for name in everlearn.__all__ if name not in ("Learner", "load_router")}
    errors = {name: one for name, one in classes.items() if issubclass(one, Exception)}
    yield "## Errors"
    yield table(
        ["Error", "Exit status", "Meaning"],
        ([f"`{name}`", str(error.exit_status), " ".join(error.__doc__.split())] for name, error in errors.items()),
    )
    yield f"### Regression\n\n{classes.pop('Regression').__doc__}"
    fields = documented_fields(everlearn.Regression)
    yield table(["Field", "Meaning"], ([f"`{name}`", text] for name, text in fields.items()))
    yield "## For new methods\n\n[Hooks and rules](../extending.md) says what to override."
    others = {name: one.__doc__.partition("\n")[0] for name, one in classes.items() if name not in errors}
    yield table(["Class", "Is"], ([f"`{name}`", text] for name, text in others.items()))


def pages() -> dict[Path, str]:
    made = {"commands": commands, "json": json_keys, "options": method_options, "python": python}
    return {FOLDER / f"{name}.md": "\n\n".join([*parts(), _NOTE]) + "\n" for name, parts in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
