"""Reports as Markdown, LaTeX and CSV. Each format escapes the user's names, so that they never act as markup."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import fields

from everlearn.console import csv_cell, printable
from everlearn.report import prose, tables
from everlearn.report.groups import Group, MethodRuns, mean_or_none
from everlearn.report.runs import RunCost
from everlearn.report.tables import ReportTable

# Only characters that could act as markup are escaped, so that the table also reads well in a terminal.
_MARKDOWN_SPECIAL = re.compile(
    r"[\\`*|<$]|~(?!-?\d)|&(?=#?\w+;)|(?<=\])[(\[:]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@"
)
_LATEX_PREAMBLE = r"% Needs \usepackage{booktabs,adjustbox}."
_LATEX_ESCAPES = {char: f"\\{char}" for char in "&%$#_{}"} | {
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


def to_markdown(groups: Sequence[Group], *, brief: bool = False) -> str:
    """Return each group's verdict and tables. With `brief`, the table of scores is the only table."""
    blocks = []
    for group in groups:
        blocks += [f"## {_escape_markdown(prose.title(group))}", _markdown_paragraph(prose.verdict(group))]
        main_table, *others = [tables.scores(group)] if brief else tables.all_tables(group)
        blocks += [_markdown_table(main_table), _markdown_paragraph(_main_notes(group, main_table))]
        for table in others:
            blocks += [f"### {table.title}", _markdown_table(table)]
            if table.notes:
                blocks.append(_markdown_paragraph(table.notes))
    return "\n\n".join(blocks) + "\n"


def tables_to_markdown(title: str, parts: Sequence[ReportTable], notes: Sequence[str]) -> str:
    """Return tables that belong together, under one title and with shared notes."""
    blocks = [f"## {_escape_markdown(title)}"]
    for table in parts:
        blocks += [f"### {_escape_markdown(table.title)}", _markdown_table(table)]
    return "\n\n".join([*blocks, _markdown_paragraph(notes)]) + "\n"


def _main_notes(group: Group, table: ReportTable) -> list[str]:
    """Return the notes of a group's first table, which also carry the conditions and cautions."""
    return [prose.conditions(group), *table.notes, *prose.cautions(group)]


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(lambda match: f"\\{match[0]}", printable(text))


def _markdown_paragraph(sentences: Sequence[str]) -> str:
    """Put each sentence on a line, and escape a first character that would start a list, a heading or a quote."""
    opening = re.compile(r"^(\d*)([#>+=~-]|(?<=\d)[.)](?= ))")
    return "\n".join(opening.sub(r"\1\\\2", _escape_markdown(sentence).strip()) for sentence in sentences)


def _markdown_table(table: ReportTable) -> str:
    rows = [[_escape_markdown(cell) for cell in row] for row in (table.header, *table.rows)]
    columns = []
    for index, cells in enumerate(zip(*rows, strict=True)):
        width, left = max(3, *map(len, cells)), table.is_text(index)
        head, *body = (cell.ljust(width) if left else cell.rjust(width) for cell in cells)
        columns.append([head, "-" * (width - 1) + ("-" if left else ":"), *body])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def to_latex(groups: Sequence[Group]) -> str:
    blocks = [_LATEX_PREAMBLE]
    for group in groups:
        for index, table in enumerate(tables.all_tables(group)):
            notes = _main_notes(group, table) if index == 0 else table.notes
            blocks.append(_latex_table(table, " ".join([f"{table.title}: {prose.title(group)}.", *notes])))
    return "\n\n".join(blocks) + "\n"


def tables_to_latex(title: str, parts: Sequence[ReportTable], notes: Sequence[str]) -> str:
    """Return tables that belong together. The first one's caption has the notes."""
    captions = [f"{title}. {table.title}." for table in parts]
    captions[0] = " ".join([captions[0], *notes])
    return "\n\n".join([_LATEX_PREAMBLE, *map(_latex_table, parts, captions)]) + "\n"


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(char, char) for char in printable(text))


def _latex_table(table: ReportTable, caption: str) -> str:
    def alignment(column: int) -> str:
        if not table.is_text(column):
            return "r"
        return "p{7cm}" if any(len(row[column]) > 45 for row in table.rows) else "l"

    def cell(text: str, column: int) -> str:
        return (
            _escape_latex(text) if table.is_text(column) else re.sub(r"(?<![\w-])-(?=\d)", "$-$", _escape_latex(text))
        )

    lines = [
        r"\begin{table}[tbp]",
        r"\centering",
        rf"\caption{{{_escape_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{{''.join(map(alignment, range(len(table.header))))}}}",
        r"\toprule",
        " & ".join(map(_escape_latex, table.header)) + r" \\",
        r"\midrule{}",
        *(" & ".join(cell(text, column) for column, text in enumerate(row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines)


def to_csv(groups: Sequence[Group]) -> str:
    """Return a row for each method of each group, with one plain number in each cell."""
    records = [_csv_record(number, group, method) for number, group in enumerate(groups, 1) for method in group.methods]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0])
    writer.writerows([_csv_cell(value) for value in record.values()] for record in records)
    return text.getvalue()


def _csv_record(number: int, group: Group, method: MethodRuns) -> dict[str, object]:
    run, difference = method.first_run, group.differences.get(method)
    record: dict[str, object] = {
        "group": number,
        "model": run.model,
        "four_bit": run.four_bit,
        "benchmark": run.benchmark,
        "dev": run.dev,
        "task_names": run.task_names,
        "train_rows": sum(task.train_rows for task in run.tasks),
        "test_rows": sum(task.test_rows for task in run.tasks),
        "label": method.label,
        "method": run.method,
        "runs": len(method.runs),
    }
    for key, value in method.metrics.items():
        record |= {key: value.mean if value else None, f"{key}_sd": value.std if value else None}
    record |= {
        "estimated": method.estimated,
        "baseline": group.baseline.label if group.baseline else None,
        "difference": difference.mean if difference else None,
        "difference_low": difference.low if difference else None,
        "difference_high": difference.high if difference else None,
        "pairs": difference.pairs if difference else None,
        "wins": difference.wins if difference else None,
        "trials": run.trials,
        "needs_task_id": run.needs_task_id,
        "keeps_examples": run.keeps_examples,
    }
    costs = (field.name for field in fields(RunCost) if field.name != "device")
    return record | {name: mean_or_none(getattr(member.cost, name) for member in method.runs) for name in costs}


def _csv_cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str):
        return printable(csv_cell(value))
    return value
