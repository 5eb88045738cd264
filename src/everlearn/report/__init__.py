"""Pages, tables and figures from finished runs. Nothing here imports torch, and only charts need matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from everlearn.errors import InputError, UnknownNameError
from everlearn.report import results, text
from everlearn.report.groups import make_groups
from everlearn.report.runs import Run
from everlearn.report.sources import find_runs
from everlearn.store.files import replacing
from everlearn.store.folder import Folder

__all__ = ["summary_table", "write_report"]

FIGURES = ("overview", "matrix", "curves", "losses")
_TEXTS = {".md": text.markdown, ".csv": text.spreadsheet, ".tex": text.latex}
_PICTURES = (".png", ".pdf")

Paths = str | Path | Sequence[str | Path]


def summary_table(paths: Paths, baseline: str | None = None) -> str:
    """The verdict and the table of scores, in Markdown."""
    return text.markdown(make_groups(_runs(paths), baseline), brief=True)


def write_report(paths: Paths, out: str | Path, baseline: str | None = None, *, figure: str | None = None) -> Path:
    """Write the runs under `paths` to `out`, in the format that its extension names.

    A path is a learner's folder, a comparison's, a folder of those, or a results file. `baseline` is the
    label that differences are taken from, and `figure` chooses what a PNG or PDF shows.
    """
    out = Path(out)
    suffix = out.suffix.lower()
    _check_target(out, figure)
    runs = _runs(paths)
    groups = make_groups(runs, baseline)
    with replacing(out) as temporary:
        if suffix in _PICTURES:
            from everlearn.report.figures import write_figure

            write_figure(groups, figure or FIGURES[0], temporary)
        elif suffix == ".html":
            from everlearn.report.page import classifier_page, page

            folder = _classifier(paths)
            temporary.write_text(classifier_page(folder) if folder else page(groups), encoding="utf-8")
        else:
            content = results.dump(runs) if suffix == ".json" else _TEXTS[suffix](groups)
            # Excel reads a CSV file as UTF-8 only after a byte order mark.
            marked = suffix == ".csv" and not content.isascii()
            temporary.write_text(content, encoding="utf-8-sig" if marked else "utf-8")
    return out


def _listed(paths: Paths) -> Sequence[str | Path]:
    return [paths] if isinstance(paths, str | Path) else paths


def _runs(paths: Paths) -> list[Run]:
    return find_runs(_listed(paths))


def _classifier(paths: Paths) -> Folder | None:
    """A learner with heads that is reported on by itself."""
    first, *others = map(Folder, _listed(paths))
    return first if not others and first.exists() and any(stage.head for stage in first.stages()) else None


def _check_target(out: Path, figure: str | None) -> None:
    suffix, known = out.suffix.lower(), [".html", *_TEXTS, *_PICTURES, ".json"]
    if out.is_dir() or suffix not in known:
        raise InputError(f"Cannot write a report to {out}. Name a file that ends in one of: {', '.join(known)}.")
    if figure is not None and figure not in FIGURES:
        raise UnknownNameError("figure", figure, FIGURES)
    if figure is not None and suffix not in _PICTURES:
        raise InputError(f"A figure is written as {' or '.join(_PICTURES)}, so {out} cannot hold one.")
    if suffix == ".json" and out.exists() and not results.is_results_file(out):
        raise InputError(f"{out} exists and is not a results file, so it is left alone. Choose another name.")
