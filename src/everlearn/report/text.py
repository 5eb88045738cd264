"""Reports as Markdown, LaTeX and CSV. In each, a user's names stay text."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import fields

from everlearn.console import csv_cell, printable
from everlearn.report import tables, words
from everlearn.report.groups import Entry, Group, mean
from everlearn.report.runs import RunCost
from everlearn.report.tables import Table

# Only what could take effect, so that the table also reads well in a terminal.
_MARKDOWN = re.compile(r"[\\`*|<$]|~(?!-?\d)|&(?=#?\w+;)|(?<=\])[(\[:]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\ or a rule, these would be read as arguments
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
    "“": "``",
    "”": "''",
}


def markdown(groups: Sequence[Group], *, brief: bool = False) -> str:
    blocks = []
    for group in groups:
        blocks += [f"## {_md(words.title(group))}", _md_paragraph(words.verdict(group))]
        for index, table in enumerate([tables.scores(group)] if brief else tables.all_tables(group)):
            blocks += [f"### {table.title}"] * bool(index) + [_md_table(table)]
            notes = table.notes if index else [words.conditions(group), *table.notes, *words.cautions(group)]
            blocks += [_md_paragraph(notes)] * bool(notes)
    return "\n\n".join(blocks) + "\n"


def _md(text: str) -> str:
    return _MARKDOWN.sub(lambda match: f"\\{match[0]}", printable(text))


def _md_paragraph(sentences: Sequence[str]) -> str:
    """A sentence on each line. A label that begins one must not open a list, a heading or a quote."""
    opening = re.compile(r"^(\d*)([#>+=~-]|(?<=\d)[.)](?= ))")
    return "\n".join(opening.sub(r"\1\\\2", _md(sentence).strip()) for sentence in sentences)


def _md_table(table: Table) -> str:
    rows = [[_md(cell) for cell in row] for row in (table.header, *table.rows)]
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        width, left = max(3, *map(len, cells)), table.holds_words(index)
        head, *body = (cell.ljust(width) if left else cell.rjust(width) for cell in cells)
        columns.append([head, "-" * (width - 1) + ("-" if left else ":"), *body])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def latex(groups: Sequence[Group]) -> str:
    blocks = [r"% Needs \usepackage{booktabs,adjustbox}."]
    for group in groups:
        for index, table in enumerate(tables.all_tables(group)):
            notes = table.notes if index else [words.conditions(group), *table.notes, *words.cautions(group)]
            blocks.append(_tex_table(table, " ".join([f"{table.title}: {words.title(group)}.", *notes])))
    return "\n\n".join(blocks) + "\n"


def _tex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in printable(text))


def _tex_table(table: Table, caption: str) -> str:
    def alignment(column: int) -> str:
        if not table.holds_words(column):
            return "r"
        return "p{7cm}" if any(len(row[column]) > 45 for row in table.rows) else "l"

    def cell(text: str, column: int) -> str:
        return _tex(text) if table.holds_words(column) else re.sub(r"(?<![\w-])-(?=\d)", "$-$", _tex(text))

    lines = [
        r"\begin{table}[tbp]",
        r"\centering",
        rf"\caption{{{_tex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{''.join(map(alignment, range(len(table.header))))}}}",
        r"\toprule",
        " & ".join(map(_tex, table.header)) + r" \\",
        r"\midrule{}",
        *(" & ".join(cell(text, column) for column, text in enumerate(row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def spreadsheet(groups: Sequence[Group]) -> str:
    """A row for each method of each group, with one plain number in each cell."""
    records = [_record(number, group, entry) for number, group in enumerate(groups, 1) for entry in group.entries]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows([_csv_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def _record(number: int, group: Group, entry: Entry) -> dict[str, object]:
    run, gap = entry.first, group.differences.get(entry)
    record: dict[str, object] = {
        "group": number,
        "model": run.model,
        "four_bit": run.four_bit,
        "benchmark": run.benchmark,
        "dev": run.dev,
        "task_names": run.task_names,
        "train_rows": sum(task.train_rows for task in run.tasks),
        "test_rows": sum(task.test_rows for task in run.tasks),
        "label": entry.label,
        "method": run.method,
        "runs": len(entry.runs),
    }
    for key, figure in entry.figures.items():
        record |= {key: figure and figure.mean, f"{key}_sd": figure and figure.spread}
    record |= {
        "estimated": entry.estimated,
        "baseline": group.baseline and group.baseline.label,
        "difference": gap and gap.mean,
        "difference_low": gap and gap.low,
        "difference_high": gap and gap.high,
        "pairs": gap and gap.pairs,
        "wins": gap and gap.wins,
        "trials": run.trials,
        "needs_task_id": run.needs_task_id,
        "keeps_examples": run.keeps_examples,
    }
    costs = (field.name for field in fields(RunCost) if field.name != "device")
    return record | {name: mean(getattr(member.cost, name) for member in entry.runs) for name in costs}


def _csv_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str):
        return printable(csv_cell(value))
    return value
