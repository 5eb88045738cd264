"""The report as one HTML page. It has no script and loads nothing."""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from everlearn.report import details, tables, words
from everlearn.report.drawing import Panel, svg
from everlearn.report.groups import Group
from everlearn.report.overview import overview
from everlearn.report.tables import Table
from everlearn.terminal import printable

_LOAD_NOTHING = "default-src 'none'; style-src 'unsafe-inline'"
_OPEN_PANELS = 6
"""A section with more starts folded, so that the page stays short on a phone."""


def page(groups: Sequence[Group]) -> str:
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    title = words.title(groups[0]) if len(groups) == 1 else f"{len(groups)} comparisons"
    sections = [_group(group, number) for number, group in enumerate(groups, 1)]
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_LOAD_NOTHING}">',
            f"<title>everlearn: {_text(title)}</title>\n<style>\n{style}</style>\n</head>\n<body>\n<main>",
            '<p class="brand">everlearn report</p>',
            _contents(groups) if len(groups) > 1 else "",
            *sections,
            "</main>\n</body>\n</html>\n",
        ]
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _unbroken(text: str) -> str:
    """A browser would break a line at the hyphen of a name such as CP-Rank."""
    return " ".join(f"<span>{word}</span>" if "-" in word[1:] else word for word in _text(text).split(" "))


def _contents(groups: Sequence[Group]) -> str:
    items = "".join(
        f'<li><a href="#group-{number}">{_text(words.title(group))}</a><br>{_text(words.verdict(group)[0])}'
        f'<br><span class="note">{_text(words.conditions(group))}</span></li>'
        for number, group in enumerate(groups, 1)
    )
    note = "These differ in model, tasks or data, so their scores are never averaged together."
    return f'<nav><h1>{len(groups)} comparisons</h1><p class="note">{note}</p><ol>{items}</ol></nav>'


def _group(group: Group, number: int) -> str:
    headline, *reasons = words.verdict(group)
    scores, *others = tables.all_tables(group)
    cautions = "".join(f"<li>{_text(caution)}</li>" for caution in words.cautions(group))
    return "\n".join(
        [
            f'<article id="group-{number}">\n<h1>{_text(words.title(group))}</h1>',
            f'<div class="verdict"><p class="headline">{_text(headline)}</p>',
            f"<p>{_text(' '.join(reasons))}</p></div>",
            _notes([words.conditions(group)]),
            f'<ul class="cautions">{cautions}</ul>' if cautions else "",
            _panels(overview(group), "overview"),
            _table(scores),
            *(_charts(group, *chart) for chart in details.CHARTS.values()),
            *map(_table, others),
            "</article>",
        ]
    )


def _notes(notes: Sequence[str]) -> str:
    return f'<p class="note">{_text(" ".join(notes))}</p>' if notes else ""


def _panels(panels: Iterable[Panel], kind: str = "panels") -> str:
    return f'<div class="{kind}">{"".join(map(svg, panels))}</div>'


def _charts(group: Group, chart: details.Chart, heading: str, guide: str) -> str:
    folds: list[str] = []
    for order in group.orders:
        if panels := details.panels(chart, group, order):
            shown = not folds and len(panels) <= _OPEN_PANELS
            summary = f"<summary>{_text(order)}: {words.count(len(panels), 'method')}</summary>"
            fold = f"<details{' open' * shown}>{summary}{_panels(panels)}</details>"
            folds.append(_panels(panels) if shown and len(group.orders) == 1 else fold)
    return f"<section><h2>{heading}</h2>{_notes([guide])}{''.join(folds)}</section>" if folds else ""


def _table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        first = '<th scope="row">' if tag == "td" else "<th>"
        rest = (
            f"<{tag}{' class=words' * table.holds_words(column)}>{_unbroken(cell)}</{tag}>"
            for column, cell in enumerate(cells[1:], 1)
        )
        return f"<tr>{first}{_text(cells[0])}</th>{''.join(rest)}</tr>"

    body = "\n".join(row(cells, "td") for cells in table.rows)
    return (
        f"<section><h2>{table.title}</h2>"
        f'<div class="scroll" tabindex="0" role="region" aria-label="{table.title}">'
        f"<table><thead>{row(table.header, 'th')}</thead><tbody>{body}</tbody></table></div>"
        f"{_notes(table.notes)}</section>"
    )
