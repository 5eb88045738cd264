"""Pages, tables and figures from finished runs. Nothing here imports torch, and only charts need matplotlib.

Data flows one way: `sources` finds the runs, `runs` reads each one, `groups` decides which are comparable, and `prose`,
`tables` and the chart modules describe a group. `page`, `figures` and `text_formats` then write the file.
"""

from collections.abc import Sequence
from pathlib import Path

from everlearn.errors import InputError, UnknownNameError
from everlearn.report import results, text_formats
from everlearn.report.groups import make_groups
from everlearn.report.sources import find_runs
from everlearn.store.files import replacing
from everlearn.store.folder import Folder

__all__ = ["summary_table", "write_report"]

FIGURES = ("overview", "matrix", "curves", "losses")
_TEXT_FORMATS = {".md": text_formats.to_markdown, ".csv": text_formats.to_csv, ".tex": text_formats.to_latex}
_IMAGE_FORMATS = (".png", ".pdf")

Paths = str | Path | Sequence[str | Path]


def summary_table(paths: Paths, baseline: str | None = None) -> str:
    """Return the verdict and the table of scores for the runs under `paths`, in Markdown."""
    return text_formats.to_markdown(make_groups(find_runs(_as_list(paths)), baseline), brief=True)


def write_report(paths: Paths, out: str | Path, baseline: str | None = None, *, figure: str | None = None) -> Path:
    """Write a report on the runs under `paths` to `out`, in the format that its extension names.

    A path is a learner's folder, a comparison's folder, a folder of those, or a results file. `baseline` is the label
    of the method that the others are compared with, and `figure` chooses what a PNG or PDF shows.
    """
    out, paths = Path(out), _as_list(paths)
    suffix = out.suffix.lower()
    _check_output(out, figure)
    runs = find_runs(paths)
    groups = make_groups(runs, baseline)
    with replacing(out) as temporary:
        if suffix in _IMAGE_FORMATS:
            from everlearn.report.figures import write_figure

            write_figure(groups, figure or FIGURES[0], temporary)
        elif suffix == ".html":
            from everlearn.report.page import classifier_page, comparison_page

            html = classifier_page(Folder(paths[0])) if _is_one_classifier(paths) else comparison_page(groups)
            temporary.write_text(html, encoding="utf-8")
        else:
            content = results.dump(runs) if suffix == ".json" else _TEXT_FORMATS[suffix](groups)
            # Excel reads a CSV file as UTF-8 only if it has a byte order mark.
            needs_bom = suffix == ".csv" and not content.isascii()
            temporary.write_text(content, encoding="utf-8-sig" if needs_bom else "utf-8")
    return out


def _as_list(paths: Paths) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else paths


def _is_one_classifier(paths: Sequence[str | Path]) -> bool:
    """Return whether `paths` is just one classifier's folder. No other code in this package asks for the backend."""
    folder = Folder(paths[0])
    return len(paths) == 1 and folder.exists() and any(stage.head for stage in folder.stages())


def _check_output(out: Path, figure: str | None) -> None:
    suffix, supported = out.suffix.lower(), [".html", *_TEXT_FORMATS, *_IMAGE_FORMATS, ".json"]
    if out.is_dir() or suffix not in supported:
        message = f"Cannot write a report to {out}. Name a file that ends in one of: {', '.join(supported)}."
        raise InputError(message, argument="out", path=str(out))
    if figure is not None and figure not in FIGURES:
        raise UnknownNameError("figure", figure, FIGURES)
    if figure is not None and suffix not in _IMAGE_FORMATS:
        message = f"A figure is written as {' or '.join(_IMAGE_FORMATS)}, so {out} cannot hold one."
        raise InputError(message, argument="figure", path=str(out))
    if suffix == ".json" and out.exists() and not results.is_results_file(out):
        message = f"{out} exists and is not a results file, so it is left alone. Choose another name."
        raise InputError(message, argument="out", path=str(out))
