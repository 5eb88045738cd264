import csv
import json
import re
import subprocess
import sys
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import image
from report.made_runs import TASKS, make_run

from everlearn import InputError
from everlearn.cli import main
from everlearn.report import FIGURES, results, write_report
from everlearn.report.sources import find_runs

AWKWARD = ["<b>x</b> & y", "a|b *c* [d](e)", r"$5 \frac{$ 100%_#", "`t` ~~u~~ &amp;"]


@pytest.fixture
def runs(tmp_path):
    for seed in range(2):
        make_run(tmp_path / f"runs/a{seed}", tasks=TASKS[:2], seed=seed, noise=2)
        make_run(tmp_path / f"runs/b{seed}", "sparta", tasks=TASKS[:2], seed=seed, loss_a_stage=2, noise=2)
    return tmp_path / "runs"


@pytest.mark.parametrize("suffix", [".html", ".md", ".csv", ".tex", ".json"])
def test_a_results_file_gives_the_same_report_as_the_folders(runs, tmp_path, suffix):
    saved = write_report([runs], tmp_path / "results.json")
    direct = write_report([runs], tmp_path / f"direct{suffix}").read_text()
    assert write_report([saved], tmp_path / f"again{suffix}").read_text() == direct
    assert write_report([saved, runs], tmp_path / f"both{suffix}").read_text() == direct


def test_a_results_file_is_small_and_holds_no_text_or_path(tmp_path):
    make_run(tmp_path / "run", rows=7600, noise=5, model="/home/someone/t5", options={"anchor": "/home/someone/a.txt"})
    text = write_report(tmp_path / "run", tmp_path / "results.json").read_text()
    assert len(text) < 10_000
    assert "private" not in text and "someone" not in text and str(tmp_path) not in text
    assert json.loads(text)["runs"][0]["model"] == "t5"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 10_000), min_size=1) | st.lists(st.sampled_from([0, 10_000]), min_size=1))
def test_row_scores_survive_packing(rows):
    assert results.unpack_row_scores(results.pack_row_scores(rows), len(rows)) == rows


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"everlearn_results": 1', '"everlearn_results": 2', "Upgrade"),
        ('"everlearn_results"', '"other"', "not a results file"),
        ("]}\n", "", "not a results file"),
        ('"seed":0', '"seed":"zero"', "damaged.*seed"),
        ('"seed":0', '"seed":"0"', "damaged.*seed"),
        ('"steps":125,', "", r"damaged.*\(stages.0.steps\)"),
        ('"losses":[', '"losses":[1e308,', r"damaged.*\(stages.0.losses.0\)"),
        ('"test_rows":100', '"test_rows":900', "damaged"),
        ('"bits:', '"bits:AAAA', "damaged"),
        ('"scores":[', '"scores":[1,', "damaged"),
        ('"losses":[', '"losses":[NaN,', "damaged"),
    ],
)
def test_a_damaged_results_file_is_one_clear_error(tmp_path, old, new, message):
    path = write_report(make_run(tmp_path / "run").path, tmp_path / "results.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message) as error:
        find_runs([path])
    assert error.value.path == str(path)


def test_names_stay_text_in_markdown(tmp_path):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    make_run(tmp_path / "run", "# 1. method", tasks=AWKWARD, stream=None)
    page = parser.render(write_report(tmp_path / "run", tmp_path / "r.md").read_text())
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "h3", "p", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(AWKWARD) <= {unescape(cell) for cell in re.findall(r"<th[^>]*>(.*?)</th>", page)}


def test_names_stay_text_in_latex(tmp_path):
    make_run(tmp_path / "run", "[method]", tasks=AWKWARD, stream=None)
    text = write_report(tmp_path / "run", tmp_path / "r.tex").read_text()
    assert r"\textless{}b\textgreater{}x\textless{}/b\textgreater{} \& y & a\textbar{}b" in text
    assert r"\$5 \textbackslash{}frac\{\$ 100\%\_\#" in text
    assert "\n{[}method{]} & 65.0 & 80.0 & 15.0 & $-$20.0" in text


def test_csv_has_plain_numbers_and_no_formula(tmp_path):
    make_run(tmp_path / "runs/a", "=SUM(A1)", loss_a_stage=20)
    make_run(tmp_path / "runs/b")
    with write_report(tmp_path / "runs", tmp_path / "r.csv").open() as file:
        _, row = csv.DictReader(file)
    assert (row["label"], row["fp"], row["fp_sd"], row["difference"]) == ("'=SUM(A1)", "50.0", "", "-15.0")


@pytest.mark.parametrize("figure", FIGURES)
def test_every_figure_is_drawn(tmp_path, figure):
    make_run(tmp_path / "run", r"$\nothing$", tasks=AWKWARD[1:3], stream=None)
    pixels = image.imread(write_report(tmp_path / "run", tmp_path / "f.png", figure=figure))
    assert ((pixels[..., 2] - pixels[..., 0]) > 0.4).sum() > 100  # the data is blue, and nothing else is


def test_a_pdf_is_the_same_each_time(runs, tmp_path):
    first, second = (write_report(runs, tmp_path / name).read_bytes() for name in ("a.pdf", "b.pdf"))
    assert first.startswith(b"%PDF") and first == second and b"/Type3" not in first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "does not exist"),
        (["empty"], "holds no learner"),
        (["run", "--out", "r.docx"], "ends in one of"),
        (["run", "--out", "run/learner.json"], "left alone"),
        (["run", "--out", "r.html", "--figure", "matrix"], "cannot hold one"),
        (["run", "--out", "r.png", "--figure", "matrics"], "Did you mean 'matrix'"),
        (["run", "--figure", "matrix"], "needs a file"),
        (["run", "--out", "r.md", "--baseline", "x"], "Unknown baseline"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    make_run(tmp_path / "run")
    (tmp_path / "empty").mkdir()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert main(["report", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


@pytest.mark.parametrize(
    ("absent", "outputs"),
    [
        ("torch=None, matplotlib=None", ["r.md", "r.csv", "r.tex", "r.json"]),
        ("torch=None, sklearn=None", ["r.html", "r.png"]),
    ],
)
def test_the_command_needs_no_torch_and_only_charts_need_matplotlib(runs, tmp_path, absent, outputs):
    script = (
        f"import sys; sys.modules.update({absent}); from everlearn.cli import main; "
        f"print(main(['report', 'runs']), {{main(['report', 'runs', '--out', out]) for out in {outputs}}}); "
        "main(['report', '--help'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "| sparta " in done.stdout and "\n0 {0}\nusage:" in done.stdout
