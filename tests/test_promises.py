"""What programs may rely on. These lists may grow; nothing may leave them."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import everlearn
from everlearn import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_public_names_are_all_there():
    promised = {"Learner", "EverlearnError", "InputError", "ForgettingError", "ScoreError"}
    promised |= {"Method", "LoraMethod", "LoraOptions", "load_router"}
    assert set(everlearn.__all__) == promised
    assert all(getattr(everlearn, name).__name__ == name for name in promised)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for command in re.findall(
        r"^everlearn (.*)", "".join(re.findall(r"```.*?```", text.replace("\\\n", ""), re.S)), re.M
    ):
        arguments = shlex.split(command, comments=True)
        assert cli._parse(arguments).command == arguments[0]
    links = re.findall(r"\]\((?!http|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_results_page_has_the_tables_of_the_results_files():
    page = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert "<!-- results: " in page
    assert runpy.run_path(str(ROOT / "experiments/tables.py"))["refreshed"](page) == page
