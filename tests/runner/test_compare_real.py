"""A whole comparison with real training, on a tiny model."""

import gc
import json
from pathlib import Path

import tiny

from everlearn.models.generator import Generator
from everlearn.report.sources import find_runs

STREAM = "tasks: [{train: fruit.jsonl, test: fruit-test.jsonl}, {train: tools.jsonl, test: tools-test.jsonl}]"
GRID = """
streams: [toy.yaml]
settings: {epochs: 1}
forward_transfer: true
trials: 2
methods:
  - {method: seq-lora, search: {lr_scale: [2], weight_decay: [1e60, 0]}}  # the first overflows
  - {label: both branches, method: sparta}
"""


def live_models():
    return sum(type(thing) is Generator for thing in gc.get_objects())


def test_a_tuned_comparison_from_grid_to_page(tiny_model, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for task in ("fruit", "tools"):
        for name, rows in ((task, tiny.rows(task, 30)), (f"{task}-test", tiny.rows(task, 6, seed=1))):
            Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("toy.yaml").write_text(STREAM)
    Path("grid.yaml").write_text(GRID)
    command = ["compare", "grid.yaml", "--model", tiny_model("t5"), "--device", "cpu", "--out", "out"]
    gc.collect()
    before = live_models()

    code, table, log = cli(*command)
    assert code == 0, log
    assert live_models() == before
    assert "Diverged: the trial of seq-lora lr_scale=2 weight_decay=1e+60" in log
    runs = {run.label: run for run in find_runs(["out"])}
    assert runs.keys() == {"seq-lora", "both branches"}
    assert runs["seq-lora"].tuned == {"lr_scale": 2, "weight_decay": 0}
    assert runs["seq-lora"].settings["lr"] == 2e-3  # twice the default
    assert len(list(Path("out/base-scores").iterdir())) == 2
    assert all(run.dev for run in find_runs(["out/tuning"]))

    stored = json.loads(cli("status", "out/runs/seq-lora/toy-seed-0", "--json")[1])
    assert (
        f"{stored['fp']:.1f}"
        == next(line for line in table.splitlines() if line.startswith("| seq-lora")).split("|")[2].strip()
    )
    code, again, log = cli(*command)
    assert (code, again) == (0, table) and "Running" not in log
    assert cli("report", "out", "--out", "page.html")[0] == 0
    assert str(tmp_path.parent) not in Path("page.html").read_text()
