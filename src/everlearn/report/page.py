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

from everlearn.console import printable
from everlearn.palette import styled
from everlearn.report import classifier, details, tables, words
from everlearn.report.drawing import STYLE, WIDTH, Panel
from everlearn.report.groups import Group
from everlearn.report.overview import overview
from everlearn.store.folder import Folder


def page(groups: Sequence[Group]) -> str:
    return _render("page.html", groups=groups, words=words, tables=tables, details=details, overview=overview)


def classifier_page(folder: Folder) -> str:
    model = Path(folder.config().model)
    named = {"name": folder.path.resolve().name, "model": model.name if model.is_absolute() else model.as_posix()}
    return _render("classifier.html", sections=classifier.sections(folder), **named)


def _render(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    numbers = count()
    templates.filters["shapes"] = lambda panel: _shapes(panel, next(numbers))
    templates.globals["width"] = WIDTH
    with styled(STYLE):
        return templates.get_template(template).render(values)


def _shapes(panel: Panel, number: int) -> Markup:
    """The inside of the panel's SVG. Its ids are the same on every run, and differ from other panels'."""
    figure, svg = Figure((WIDTH / 72, panel.height / 72), frameon=False), io.StringIO()
    panel.draw(figure)
    with rc_context({"svg.hashsalt": str(number)}):
        figure.savefig(svg, format="svg")
    inside = svg.getvalue().partition("</defs>")[2].removesuffix("</svg>\n")
    return Markup(re.sub(r'(?<=<g) id="[^"]*"|(?<=>)\n *', "", inside))
