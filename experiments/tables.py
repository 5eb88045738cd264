"""Rewrites the tables in the docs and in experiments/README.md from the results files that they name.

    python experiments/tables.py

A table stands between `<!-- results: NAME -->` and `<!-- end -->`, and is the first of the report on
experiments/results/NAME.json. `<!-- results: NAME, TITLE -->` takes the report's table of that title.
A NAME such as sparta/table-2 stands for the runs of that item of `everlearn reproduce`, in experiments/papers.
"""

import re
import tempfile
from pathlib import Path

from everlearn.papers.items import all_items
from everlearn.papers.jobs import Plan
from everlearn.report import write_report

HERE = Path(__file__).parent
PAGES = [HERE.parent / "docs" / "results.md", HERE.parent / "docs" / "sparta.md", HERE / "README.md"]


def results_files(name: str) -> list[Path]:
    if name not in all_items():
        return [HERE / "results" / f"{name}.json"]
    plan = Plan(out=HERE / "papers")
    return [plan.result_path(job) for job in plan.jobs([all_items()[name]])]


def table(name: str, title: str | None) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        report = write_report(results_files(name), Path(folder) / "report.md")
        first, *others = report.read_text(encoding="utf-8").split("\n### ")
    by_title = {section.partition("\n")[0]: section for section in others}
    return [line for line in (by_title[title] if title else first).splitlines() if line.startswith("|")]


def refreshed(page: str) -> str:
    return re.sub(
        r"(<!-- results: ([\w/-]+)(?:, ([\w ]+))? -->).*?<!-- end -->",
        lambda found: "\n".join([found[1], *table(found[2], found[3]), "<!-- end -->"]),
        page,
        flags=re.S,
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
