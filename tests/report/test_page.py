"""The page in a real browser."""

import shutil

import matplotlib
import pytest
from report.made_runs import TASKS, make_run

from everlearn.report import write_report

# Finds the texts that overflow their chart or overlap each other. A text's box is taller than its letters.
CLASHES = """() => [...document.querySelectorAll("svg")].flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const texts = [...svg.querySelectorAll("text")].map(t => [t.textContent, t.getBoundingClientRect()]);
    const shared = (a, b, low, high) => Math.min(a[high], b[high]) - Math.max(a[low], b[low]);
    return texts.flatMap(([text, a], i) => [
        ...(Math.max(frame.left - a.left, a.right - frame.right, a.bottom - frame.bottom) > 3 ? [text] : []),
        ...texts.slice(0, i)
            .filter(([, b]) => shared(a, b, "left", "right") > 1.5 && shared(a, b, "top", "bottom") > 3)
            .map(([other]) => text + " on " + other),
    ]);
})"""

IN_READING_ORDER = """texts => texts
    .map(text => [text.textContent, text.getBoundingClientRect()])
    .sort(([, a], [, b]) => Math.abs(a.top - b.top) > 4 ? a.top - b.top : a.left - b.left)
    .map(([text]) => text)"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


def opened(browser, runs, widths=(360,)):
    """Write the page, open it, and check its layout at each width."""
    page, requests = browser.new_page(viewport={"width": widths[0], "height": 800}, offline=True), []
    page.on("request", lambda request: requests.append(request.url))
    address = write_report(runs, runs / "report.html").as_uri()
    page.goto(address)
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    for width in widths:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CLASHES) == [], width
    assert requests == [address]
    ids = page.locator("[id]").evaluate_all("all => all.map(element => element.id)")
    assert len(set(ids)) == len(ids)
    return page


def test_many_methods_and_many_tasks_stay_readable(browser, tmp_path):
    for number in range(21):  # two tasks each, since every task adds a frame to draw
        method = f"cp-rank threshold=0.{number}"
        make_run(tmp_path / f"m{number}", method, tasks=TASKS[:2], loss_a_stage=3 * (number % 7), noise=1, rows=30)
    make_run(
        tmp_path / "long", tasks=[f"task number {k}" for k in range(15)], stream="long-4", learned=100, loss_a_stage=5
    )
    page = opened(browser, tmp_path, widths=(360, 1280))
    assert page.locator("article").count() == 2
    assert page.locator("svg[aria-label^='The score matrix']").count() == 22
    assert "ends equal highest" in page.locator("nav li").first.inner_text()


def test_the_verdict_is_on_a_phones_first_screen_and_the_matrix_is_right(browser, tmp_path):
    make_run(tmp_path / "a", tasks=["x", "y"])
    make_run(tmp_path / "b", "sparta", tasks=["x", "y"], loss_a_stage=2)
    page = opened(browser, tmp_path)
    box = page.locator(".verdict").bounding_box()
    assert box["y"] + box["height"] < 600
    assert page.locator(".headline").inner_text() == "sparta ends highest, at 79.0: it learned to 80.0 and forgot 1.0."
    texts = page.locator("svg[aria-label^='The score matrix of seq-lora'] text").evaluate_all(IN_READING_ORDER)
    assert texts[2:] == ["x", "y", "untrained", "30.0", "30.0", "x", "80.0", "y", "70.0", "80.0"]


def test_names_stay_text(browser, tmp_path):
    names = ['<img src="x.png">', '"><b>bold</b>', "请求" * 30, "w" * 90]
    make_run(tmp_path / "a", "</title><i>m", tasks=names, stream=None, model="<u>model", estimated=True)
    page = opened(browser, tmp_path)
    assert page.locator("img, b, i, u, script").count() == 0
    assert set(names) <= set(page.locator("thead th").all_text_contents())
    assert "~50.0" in page.locator("svg text").all_text_contents()


def test_dollar_signs_are_no_formula_and_a_matplotlibrc_changes_nothing(browser, tmp_path):
    make_run(tmp_path / "a", r"$\nothing$", tasks=["$a$", r"\$b"], stream=None)
    texts = opened(browser, tmp_path).locator("svg text").all_text_contents()
    assert {r"$\nothing$", "$a$", r"\$b"} <= set(texts)
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "savefig.bbox": "tight"}):
        again = write_report(tmp_path, tmp_path / "again.html")
    assert again.read_bytes() == (tmp_path / "report.html").read_bytes()
