"""Writes four pages of docs/reference/ from the code. A test fails when those pages are out of date.

Run it as `python scripts/reference.py`. Each function named `*_page` yields one page's blocks of Markdown.
"""

import argparse
import ast
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args, get_type_hints, is_typeddict

import everlearn
from everlearn import cli, keywords, methods, results
from everlearn.cli.keys import KEYS
from everlearn.cli.methods import describe
from everlearn.lm.own_trainer import TrainingStage
from everlearn.sklearn import ContinualClassifier

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_NOTE = "<!-- Made by scripts/reference.py. Change the code, not this page. -->"
_LEARNER_MEMBERS = (
    *("create", "open", "learn", "training", "predict", "evaluate", "evaluate_suite", "status", "rollback", "forget"),
    *("relabel", "discover", "export", "analyze", "model", "tokenizer"),
)
_MAX_SIGNATURE_WIDTH = 80
_SHARED_GROUPS = ("reading files", "the stream", "general ability", "the method", "training", "hardware")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    # Markdown would end a cell at a bar, and Python-Markdown leaves an escaped one as it is inside code.
    return "\n".join("| " + " | ".join(cell.replace("|", "&#124;") for cell in line) + " |" for line in lines)


def sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def one_line(docstring: str | None) -> str:
    return " ".join((docstring or "").split())


def flag_rows(group: argparse._ArgumentGroup) -> list[list[str]]:
    """Return a table row for each argument in the group: how to type it, and its help."""
    rows = []
    for action in group._group_actions:
        if isinstance(action, argparse._HelpAction):
            continue
        words = list(action.option_strings)
        if action.nargs != 0:
            words.append("|".join(action.choices or ()) or str(action.metavar or action.dest.upper()))
        usage = " ".join("`" + word.replace("|", "`, `") + "`" for word in words)
        help_text = re.sub(r"(?<![`\w-])--[\w-]+", r"`\g<0>`", action.help or "")  # set flags as code
        rows.append([usage, help_text])
    return rows


def commands_page() -> Iterator[str]:
    yield "# Commands\n\nResults go to standard output, and progress and warnings to standard error."
    _, parsers = cli.build_parsers(cli.COMMANDS)
    shared = {
        group.title: flag_rows(group)
        for name in ("learn", "run")
        for group in parsers[name]._action_groups
        if group.title in _SHARED_GROUPS
    }
    for name, summary in cli.COMMANDS.items():
        yield f"## {name}\n\n{sentence(summary)}\n\n```text\n{parsers[name].format_usage().strip()}\n```"
        command_rows, shared_links = [], []
        for group in parsers[name]._action_groups:
            rows = flag_rows(group)
            if group.title in shared and shared[group.title] == rows:
                shared_links.append(f"[{group.title}](#{group.title.replace(' ', '-')})")
            else:
                command_rows += rows
        yield table(["Argument", "Meaning"], command_rows)
        if shared_links:
            yield f"It also takes the flags for {', '.join(shared_links)}."
    yield "## Shared flags"
    for title, rows in shared.items():
        yield f"### {title.capitalize()}\n\n{table(['Flag', 'Meaning'], rows)}"
    yield "## Exit statuses"
    yield table(["Status", "Meaning"], ([str(status), text] for status, text in cli.EXIT_STATUSES.items()))


def documented_fields(cls: type) -> dict[str, str]:
    """Return the docstring under each field of a class, which Python itself does not keep."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    return {
        field.target.id: one_line(doc.value.value)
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


def json_page() -> Iterator[str]:
    yield "# JSON keys"
    yield (
        "This page lists what each command prints with `--json`. A `Learner` method of the same name returns the "
        "same dictionary. Keys are never removed. Scores run from 0 to 100. The types named below are "
        "TypedDicts in `everlearn.results`."
    )
    notes = {
        "status": ", ".join(f"`{name}`" for name in KEYS if KEYS[name] is results.Status) + " all print this.",
        "predict": "It prints one line for each input.",
        "evaluate": (
            "With `--suite`, it prints a [SuiteScore](#suitescore) for each suite. The keys below are for a file."
        ),
        "reproduce": "With `--list`, it prints a list of these.",
        "methods": "It prints a list of these, or only one if a method is named.",
        "streams": "It prints a list of these, or only one if a stream is named.",
    }
    for name, cls in KEYS.items():
        if cls is results.Status and name != "status":
            continue
        introduction = [notes[name]] if name in notes else []
        if cls.__module__ == results.__name__:  # the other types are not public
            introduction.append(f"The type is `{cls.__name__}`.")
        yield f"## {name}"
        if introduction:
            yield " ".join(introduction)
        yield key_table(cls)
    yield "## Nested types"
    for name, cls in vars(results).items():
        if is_typeddict(cls) and cls not in KEYS.values():
            yield f"### {name}\n\n{cls.__doc__}\n\n{key_table(cls)}"


def options_page() -> Iterator[str]:
    yield "# Methods' options"
    yield "Give one as `--set KEY=VALUE` when a learner is made, or in Python as `options={KEY: VALUE}`."
    for method in map(describe, ["analytic", *methods.BUILT_IN]):
        yield f"## {method['name']}\n\n{method['summary']}"
        rows = [
            [f"`{name}`", str(option["default"]).lower(), option["help"]] for name, option in method["options"].items()
        ]
        yield table(["Option", "Default", "Meaning"], rows)
    yield "## Presets"
    yield table(["Name", "Meaning"], ([f"`{name}`", describe(name)["summary"]] for name in methods.PRESETS))


def signature(name: str, function: Callable[..., Any]) -> str:
    """Return a function's signature as its source spells it, without `self` or `cls`.

    `inspect.signature` would not do: how it prints `Unpack`, `Literal` and unions varies with the version of Python.
    """
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name == "self":
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parameters:
            parameters.append("*")
        [node] = [
            node for node in ast.walk(definition.args) if isinstance(node, ast.arg) and node.arg == parameter.name
        ]
        text = f"**{ast.unparse(node)}" if parameter.kind is parameter.VAR_KEYWORD else ast.unparse(node)
        if parameter.default is not parameter.empty:
            text += f" = {literal(parameter.default)}"
        parameters.append(
            text.replace("ExportFormat", f"Literal[{', '.join(map(literal, get_args(results.ExportFormat)))}]")
        )
    returns = ast.unparse(definition.returns).strip("'")
    single_line = f"{name}({', '.join(parameters)}) -> {returns}"
    if len(single_line) <= _MAX_SIGNATURE_WIDTH:
        return single_line
    return "\n".join([f"{name}(", *(f"    {text}," for text in parameters), f") -> {returns}"])


def literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


def type_links() -> dict[str, str]:
    """Return where each TypedDict that a signature may name is documented."""
    links = {name: "#keywords" for name, cls in vars(keywords).items() if is_typeddict(cls)}
    links |= {name: f"json.md#{name.lower()}" for name, cls in vars(results).items() if is_typeddict(cls)}
    # A command's type is under the first command that prints it.
    return links | {cls.__name__: f"json.md#{command}" for command, cls in reversed(KEYS.items())}


def entry(name: str, member: Any) -> str:
    """Document a function or a property, with links to the TypedDicts in its signature."""
    if isinstance(member, property):
        return f"### {name}\n\n{inspect.getdoc(member)}"
    code, targets = signature(name, member), type_links()
    text = f"### {name}\n\n```python\n{code}\n```\n\n{inspect.getdoc(member)}"
    if links := [f"[{word}]({targets[word]})" for word in re.findall(r"\w+", code) if word in targets]:
        text += f"\n\nSee {' and '.join(links)}."
    return text


def stage_and_estimator() -> Iterator[str]:
    yield f"## TrainingStage\n\n{inspect.getdoc(TrainingStage)}"
    source = textwrap.dedent(inspect.getsource(TrainingStage.__init__))
    attributes = re.findall(r'self\.([a-z]\w+): .*?"""(.*?)"""', source, re.S)
    yield table(["Attribute", "Meaning"], ([f"`{name}`", text] for name, text in attributes))
    yield f"## ContinualClassifier\n\nIt is in `everlearn.sklearn`. {inspect.getdoc(ContinualClassifier)}"
    yield f"```python\n{signature('ContinualClassifier', ContinualClassifier.__init__)}\n```"
    for name in ("fit", "partial_fit", "predict", "predict_proba"):
        yield entry(f"ContinualClassifier.{name}", getattr(ContinualClassifier, name))


def python_page() -> Iterator[str]:
    yield "# Python"
    yield (
        "These names of `everlearn`, and the [result types](json.md) in `everlearn.results`, keep working in later "
        "releases. Anything in another submodule may change."
    )
    yield "`everlearn.__version__` is the release. Messages go to the `everlearn` logger."
    yield f"## Learner\n\n{inspect.getdoc(everlearn.Learner)}"
    for name in _LEARNER_MEMBERS:
        yield entry(f"Learner.{name}", getattr(everlearn.Learner, name))
    yield "## Keywords\n\nThese types are in `everlearn.keywords`. Each keyword has [a flag](commands.md#shared-flags)."
    groups = {name: cls for name, cls in vars(keywords).items() if is_typeddict(cls)}
    yield table(
        ["Type", "Keywords"],
        ([f"`{name}`", ", ".join(f"`{key}`" for key in cls.__annotations__)] for name, cls in groups.items()),
    )
    yield from stage_and_estimator()
    yield f"## Routers\n\n{entry('load_router', everlearn.load_router)}"
    classes = {name: getattr(everlearn, name) for name in everlearn.__all__ if name not in ("Learner", "load_router")}
    errors = {name: cls for name, cls in classes.items() if issubclass(cls, Exception)}
    yield "## Errors"
    yield table(
        ["Error", "Exit status", "Meaning"],
        ([f"`{name}`", str(error.exit_status), one_line(error.__doc__)] for name, error in errors.items()),
    )
    yield f"### Regression\n\n{classes.pop('Regression').__doc__}"
    fields = documented_fields(everlearn.Regression)
    yield table(["Field", "Meaning"], ([f"`{name}`", text] for name, text in fields.items()))
    yield "## For new methods\n\n[Hooks and rules](../extending.md) says what to override."
    summaries = {name: cls.__doc__.partition("\n")[0] for name, cls in classes.items() if name not in errors}
    yield table(["Class", "Purpose"], ([f"`{name}`", text] for name, text in summaries.items()))


def pages() -> dict[Path, str]:
    """Return the text of each page, by its path."""
    generators = {"commands": commands_page, "json": json_page, "options": options_page, "python": python_page}
    return {FOLDER / f"{name}.md": "\n\n".join([*blocks(), _NOTE]) + "\n" for name, blocks in generators.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
