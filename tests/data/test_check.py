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


FILES = {
    "labels.csv": "Tickets\nID;Text;Category\n1; Cafe\u0301 card ;billing\n2;My parcel;shipping\n3;Hello;\n",
    "lists.jsonl": '{"text": "a", "labels": ["pin", "card"]}\n{"text": "b", "labels": []}\n',
    "alpaca.json": '[{"instruction": "Add.", "input": "1 2", "output": "It is 3.", "system": "Be brief."}]',
    "code.jsonl": '{"prompt": "def f(a):\\n", "completion": "    b = a\\n    return b"}\n',
    "tools.jsonl": (
        '{"tools": [{"name": "stock"}], "messages": [{"role": "user", "content": "Any hinges?"}, '
        '{"role": "assistant", "reasoning": "Look.", "tool_calls": [{"name": "stock", "arguments": {"n": 1}}]}, '
        '{"role": "tool", "content": {"left": 12}}, {"role": "assistant", "content": "Twelve."}]}\n'
    ),
    "intents.yml": "nlu:\n- intent: book\n  examples: |\n    - a court for [Friday](day)\n    - a court\n",
}
SHA256 = {
    "labels.csv": "0b8ef1ef0463c892fd74786d4a4e60430ae3b62001a48edd36e682f77764c0b6",
    "lists.jsonl": "6f453e69b93527661e69fe6e908cc1655e7b0e568f9baade7abb0e46851efdd8",
    "alpaca.json": "7552d50424fee0197cdfb249c03fb0fc309358c62947ca8d7b4414e15fceb10a",
    "code.jsonl": "c3493c3862b8652356713dd34f4b27c4cbf3860246c0bc064cecf69dc5f8e59b",
    "tools.jsonl": "05a4b40c62f21037bb56ef4460dda8a9b4931051f8aec7919342e307728485db",
    "intents.yml": "273c70c2cd070043effff8edc8d24887a68c46032a89aec008cc80cf7c43b530",
}


@pytest.mark.parametrize("name", FILES)
def test_the_hash_of_a_file_never_changes(tmp_path, capsys, name):
    """Stored learners recognise their rows by these hashes, so a new value here breaks them."""
    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    assert main(["check", str(tmp_path / name), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sha256"] == SHA256[name]


def test_a_note_spells_the_columns_to_join_as_flags(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("Subject,Body,label\na,b,x\n")
    assert main(["check", str(tmp_path / "a.csv")]) == 0
    assert "--text-column 'Subject' --text-column 'Body'" in capsys.readouterr().out
