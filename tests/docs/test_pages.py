"""The docs against the code: generated parts are current, and the commands that a reader will type work."""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import sysconfig
from pathlib import Path

import pytest
import tiny

from everlearn import __version__
from everlearn.cli import _parse
from everlearn.cli.keys import KEYS, key_names

ROOT = Path(__file__).parents[2]
PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
PLAYED = [
    name for name, path in PAGES.items() if "$ everlearn demo --files" in (text := path.read_text()) or "$ pip" in text
]
TRANSCRIPTS = runpy.run_path(str(ROOT / "scripts/transcripts.py"))


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_commands_parse_and_its_links_lead_somewhere(name):
    text = PAGES[name].read_text(encoding="utf-8")
    code = "".join(re.findall(r"```.*?```", text.replace("\\\n", ""), re.S))
    for command in re.findall(r"^(?:\$ )?everlearn (.*?)(?: &)?$", code, re.M):
        arguments = shlex.split(command, comments=True)
        assert _parse(arguments).command == arguments[0]
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file


def test_every_page_is_on_the_site():
    listed = set(re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text()))
    assert listed == {name.removeprefix("docs/") for name in PAGES if name.startswith("docs/")}


def test_the_reference_is_what_the_code_gives():
    for path, text in runpy.run_path(str(ROOT / "scripts/reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run python scripts/reference.py"


def test_the_tables_are_those_of_the_results_files():
    tables = runpy.run_path(str(ROOT / "experiments/tables.py"))
    for path in tables["PAGES"]:
        page = path.read_text(encoding="utf-8")
        assert "<!-- results: " in page and tables["refreshed"](page) == page, "run python experiments/tables.py"


def test_the_version_is_the_changelogs_newest(cli, capsys):
    with pytest.raises(SystemExit):
        cli("--version")
    assert capsys.readouterr().out == f"{__version__}\n"
    assert re.search(r"^## (\d\S+)", PAGES["CHANGELOG.md"].read_text(encoding="utf-8"), re.M)[1] == __version__


def test_the_documented_json_keys_are_those_that_are_printed(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = {name: set() for name in KEYS}

    def run(command):
        status, out, error = cli(*command.split(), "--json")
        assert status == 0, error
        found = json.loads(out)
        printed[command.split()[0]] |= set(found[0] if isinstance(found, list) else found)

    calls = [{"type": "function", "function": {"name": "go", "arguments": "{}"}}]
    for name, rows in {
        "fruit": tiny.rows("fruit"),
        "beasts": tiny.rows("beasts"),
        "size": [row | {"label": "long" if len(row["text"]) > 40 else "short"} for row in tiny.rows("fruit")],
        "object": [{"prompt": "a", "completion": '{"a": 1}'}],
        "call": [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]}],
    }.items():
        Path(f"{name}.json").write_text(json.dumps(rows))
    llama = tiny_model("llama")
    run(f"check fruit.json --model {llama}")
    run("learn desk fruit.json --name fruit --set features=64")
    run("evaluate desk fruit.json --by-label --out-of-scope sour")
    run("learn desk size.json --name size --head size")
    for command in (
        "predict desk mango --top 2",
        "export desk onnx",
        "status desk",
        "forget desk size",
        "discover desk fruit.json",
        "relabel desk sour acid",
    ):
        run(command)
    run("export desk copy --format learner")
    for method in ("routed", "sparta", "cp-rank"):
        for task in ("fruit", "beasts"):
            run(f"learn {method} {task}.json --name {task} --model {llama} --method {method} --epochs 1")
        run(f"analyze {method}")
    run("analyze sparta --inputs fruit.json beasts.json")
    run("evaluate routed object.json --metric json")
    run("evaluate routed call.json --metric tool_call")
    run(f"run demo --model {llama} --epochs 1 --train-size 8 --test-size 2 --out run")
    for command in ("export routed peft", "rollback routed --to fruit", "methods", "streams", "reproduce --list"):
        run(command)
    assert printed == {name: set(key_names(name)) for name in KEYS}


def test_the_readme_and_every_tutorial_are_played():
    assert {"README.md", *(name for name in PAGES if "tutorials" in name)} <= set(PLAYED)


@pytest.mark.parametrize("name", PLAYED)
def test_a_page_runs_from_start_to_end_on_tiny_models(
    name, cli, tiny_model, small_heads, tmp_path, monkeypatch, capsys
):
    page = PAGES[name].read_text(encoding="utf-8")
    for program in ("curl", "llama-completion"):
        if f"$ {program}" in page and not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    # A random model learns little, so the gates are opened. A command that is shown to fail must still fail.
    for real, small in {
        r"HuggingFaceTB/[\w.-]+": tiny_model("llama"),
        r"google/flan-t5-small": tiny_model("t5"),
        r"sentence-transformers/all-MiniLM-L6-v2": os.environ["EVERLEARN_ENCODER"],
        r'(name="passive")': r"\1, max_forget=100",
        r"\b8000\b": port,
        r"--epochs \d+": "--epochs 1 --train-size 16 --test-size 4",
        r"(?m)^((?:\$ )?everlearn learn)(?!.* --max-forget )": r"\1 --max-forget 100",
        r"--method generative-replay": "--method generative-replay --set generative_replay=4",
        r"--min-score 90(?!  # exits)": "--min-score 1",
    }.items():
        page = re.sub(real, small, page)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=":")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shell = TRANSCRIPTS["Shell"](tmp_path)

    def run(command):
        program, *arguments = shlex.split(command, comments=True)
        if program == "pip":
            tiny.install(tmp_path / arguments[-1], tmp_path, monkeypatch)
            return 0, ""
        if program == "python":  # in this process too
            capsys.readouterr()
            runpy.run_path(arguments[0])
            return 0, capsys.readouterr().out
        if program != "everlearn" or arguments[-1] == "&":
            return shell(command)
        status, out, error = cli(*arguments)  # in this process, which has torch loaded
        return status, out + error

    try:
        assert TRANSCRIPTS["play"](page, tmp_path, run).count("\n$ ") == page.count("\n$ ") > 2
    finally:
        shell.close()
