import json
import subprocess
import sys

import pytest

from everlearn.cli import main
from everlearn.data.task import Example, digest


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a.csv").write_text("text;label\nred \x1b[31m;y\x07\nno label;\nb;x\nc;x\n")
    return str(tmp_path / "a.csv")


def test_json_goes_to_stdout_and_notes_to_stderr(file, capsys):
    assert main(["check", file, "--json"]) == 0
    out, err = capsys.readouterr()
    sha256 = digest([Example("red \x1b[31m", "y\x07"), Example("b", "x"), Example("c", "x")])
    assert json.loads(out) == {"rows": 3, "replies": 3, "skipped": 1, "labels": {"x": 2, "y\x07": 1}, "sha256": sha256}
    assert "Skipped line 3: no answer." in err


def test_plain_form_shows_the_reading_and_cannot_drive_a_terminal(file, capsys):
    assert main(["check", file]) == 0
    out = capsys.readouterr().out
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert {"separator ;", "rows 3", "x 2", r"input red \x1b[31m"} < set(lines)
    assert "note: Skipped line 3: no answer." in lines
    assert out.replace("\n", "").isprintable()


def test_flags_reach_the_reader(file, capsys):
    assert main(["check", file, "--json", "--no-header", "--answers", "text"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["rows"], summary["labels"]) == (4, None)
    assert main(["check", file, "--separator", "tab"]) == 2
    assert "--text-column" in capsys.readouterr().err


def test_check_never_imports_torch(file):
    script = "import sys, everlearn.cli as cli; sys.exit(cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, "check", file], capture_output=True).returncode == 0


def test_a_real_support_file(shared_data, capsys):
    assert main(["check", str(shared_data / "support" / "hwu64.csv"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["rows"], summary["skipped"], len(summary["labels"])) == (3000, 0, 64)
