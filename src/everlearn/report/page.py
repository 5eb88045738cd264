"""The report as one HTML page. It has no script and loads nothing."""

import io
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

from everlearn import results
from everlearn.console import printable
from everlearn.palette import figure_style
from everlearn.report import classifier, method_charts, prose, tables
from everlearn.report.drawing import STYLE, WIDTH, Panel
from everlearn.report.formatting import format_count
from everlearn.report.groups import Group
from everlearn.report.overview import overview_panels
from everlearn.store.files import replacing
from everlearn.store.folder import Folder


def comparison_page(groups: Sequence[Group]) -> str:
    return _render(
        "page.html",
        groups=groups,
        prose=prose,
        tables=tables,
        method_charts=method_charts,
        overview_panels=overview_panels,
        format_count=format_count,
    )


def write_classifier_page(folder: Folder, out: Path, discovered: Sequence[results.Group]) -> None:
    with replacing(out) as draft:
        draft.write_text(classifier_page(folder, discovered), encoding="utf-8")


def classifier_page(folder: Folder, discovered: Sequence[results.Group] | None = None) -> str:
    model = Path(folder.config().model)
    return _render(
        "classifier.html",
        name=folder.path.resolve().name,
        model=model.name if model.is_absolute() else model.as_posix(),
        sections=classifier.head_sections(folder),
        discovered=None if discovered is None else classifier.groups_table(discovered),
    )


def _render(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    panel_numbers = count()
    templates.filters["svg_body"] = lambda panel: _svg_body(panel, next(panel_numbers))
    templates.globals["width"] = WIDTH
    with figure_style(STYLE):
        return templates.get_template(template).render(values)


def _svg_body(panel: Panel, number: int) -> Markup:
    """Render the content of a panel's `<svg>`. Seeding its ids with `number` makes them reproducible and unique."""
    figure, svg = Figure((WIDTH / 72, panel.height / 72), frameon=False), io.StringIO()
    panel.draw(figure)
    with rc_context({"svg.hashsalt": str(number)}):
        figure.savefig(svg, format="svg")
    body = svg.getvalue().partition("</defs>")[2].removesuffix("</svg>\n")
    # Drop the ids of groups, which repeat across panels, and the indentation.
    return Markup(re.sub(r'(?<=<g) id="[^"]*"|(?<=>)\n *', "", body))
