"""Rewrites the tables in docs/results.md from the results files that they name.

    python experiments/tables.py

A table stands between `<!-- results: NAME -->` and `<!-- end -->`, and is made from experiments/results/NAME.json.
"""

import re
from pathlib import Path

from everlearn.report import summary_table

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "results.md"


def refreshed(page: str) -> str:
    def table(found: re.Match) -> str:
        lines = summary_table([HERE / "results" / f"{found[2]}.json"], None).splitlines()
        return "\n".join([found[1], *(line for line in lines if line.startswith("|")), "<!-- end -->"])

    return re.sub(r"(<!-- results: (\S+) -->).*?<!-- end -->", table, page, flags=re.S)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
