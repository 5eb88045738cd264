"""`analyze` on saved learners."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from everlearn import InputError, Learner, methods
from everlearn.config import Hardware
from everlearn.lm.analysis import branches, inputs
from everlearn.models.generator import Generator
from everlearn.results import Analysis

ODD = r"_costs $5 or $\frac"  # matplotlib fails on this if it reads it as a formula


def teach(path, model, method, tasks=("fruit", "beasts"), options=None, rows=8, **settings):
    learner = Learner.create(path, model, method, options=options, epochs=1, batch_size=2, **tiny.CPU)
    for seed, task in enumerate(tasks):
        toy = task if task in tiny.TASKS else "tools"
        learner.learn(tiny.rows(toy, rows, seed), task, test=tiny.rows(toy, 6, seed=9), **settings)
    return learner


def states(path):
    return [load_file(file) for file in sorted(path.glob("stages/*/state.safetensors"))]


def assert_spectrum(analysis, matrix):
    values = torch.linalg.svdvals(matrix.double())
    values = values[values > 1e-9 * values[0]]
    assert analysis == pytest.approx(values.tolist(), rel=1e-3)


def product(state, prefix="layers.1."):
    return state[f"{prefix}B"].double() @ state[f"{prefix}A"].double()


def write_rows(path, task, count=6):
    path.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows(task, count, seed=3)))
    return path


@pytest.mark.parametrize("name", [name for name in tiny.WRITERS if name not in methods.PRESETS])
def test_every_method_is_analysed_or_says_why_not(name, tiny_model, tmp_path, cli):
    learner = teach(tmp_path / "l", tiny_model("llama"), name, rows=4)
    task = "fruit" if learner.status()["needs_task_id"] else None
    before = learner.predict("taste this lime", task=task)
    result = learner.analyze()
    json.dumps(result, allow_nan=False)
    assert Analysis.__required_keys__ <= result.keys() <= Analysis.__annotations__.keys()
    assert learner.predict("taste this lime", task=task) == before
    if name in ("l2p", "lfpt5", "prog-prompt"):
        assert result["skipped"].keys() == {"effective_rank", "similarity"}
    else:
        assert min(result["effective_rank"]["mean"]) >= 1
        assert 0 < result["similarity"]["phi"][0][1] < 1
    status, out, _ = cli("analyze", tmp_path / "l", "--device", "cpu")
    assert status == 0
    assert ("Skipped" in out) == (name in ("l2p", "lfpt5", "prog-prompt", "sparta"))


@pytest.mark.parametrize("name", ["inc-lora", "routed", "sapt", "seq-lora", "sparta"])
def test_an_update_is_the_stage_s_own(name, tiny_model, tmp_path):
    analysis = teach(tmp_path, tiny_model("t5"), name).analyze()["effective_rank"]
    if name == "sparta":
        totals = [sum(product(s, f"layers.1.branches.{b}.") for b in ("low", "high")) for s in states(tmp_path)]
    else:
        totals = [4 * product(state) for state in states(tmp_path)]
    assert_spectrum(analysis["spectra"][0][1], totals[0])
    assert_spectrum(analysis["spectra"][1][1], totals[1] - totals[0] * (name in ("seq-lora", "sparta")))
    assert analysis["layers"][1] == {
        "name": "encoder.block.0.layer.0.SelfAttention.v",
        "module": "encoder SelfAttention.v",
        "block": 0,
    }


@pytest.mark.parametrize("name", ["seq-ft", "per-task"])
def test_full_fine_tuning_is_measured_from_weight_differences(name, tiny_model, tmp_path):
    result = teach(tmp_path, tiny_model("gpt2"), name).analyze()
    analysis, base = result["effective_rank"], Generator(tiny_model("gpt2"), Hardware(**tiny.CPU))
    layer = base.all_layers[0]
    first, second = (state[f"model.{layer.name}.weight"] for state in states(tmp_path))
    assert_spectrum(analysis["spectra"][0][0], first - layer.module.weight)
    assert_spectrum(analysis["spectra"][1][0], second - (first if name == "seq-ft" else layer.module.weight))
    # GPT-2 stores its weights transposed, and the directions compared must still be the outputs'.
    chance = sum(8 / item.d_out for item in base.all_layers) / len(base.all_layers)
    assert result["similarity"]["chance"][0][1] == pytest.approx(chance, rel=1e-3)


def test_cp_rank_grows_at_each_check(tiny_model, tmp_path):
    options = {"rank": 3, "threshold": 1.1, "interval": 2}
    learner = teach(tmp_path / "l", tiny_model("llama"), "cp-rank", ("fruit", ODD, "fruit"), options, rows=10)
    result = learner.analyze(tmp_path / "out", format="pdf")
    analysis = result["rank_growth"]
    assert analysis["tasks"] == ["fruit (1)", ODD, "fruit (3)"]
    assert analysis["ranks"] == [[3] * 4] * 3
    assert analysis["steps"][:2] == [[0, 5], [0, 2, 4, 5]]
    assert analysis["history"][1] == [[rank] * 4 for rank in (1, 2, 3, 3)]
    names = ["effective-rank", "spectra", "similarity", "cosines", "ranks", "rank-growth"]
    assert [Path(file).name for file in result["files"]] == ["analysis.json", *(f"{item}.pdf" for item in names)]
    assert all(Path(file).read_bytes().startswith(b"%PDF") for file in result["files"][1:])


def test_routes_are_those_that_predict_takes_and_the_learner_is_untouched(tiny_model, tmp_path, cli):
    learner = teach(tmp_path / "l", tiny_model("llama"), "routed", ("fruit",), rows=32)
    test = [*tiny.rows("tools", 4, 9), *tiny.rows("fruit", 2, 9), {"text": "QZX 0192 ~~ {[#]}", "label": "sharp"}]
    learner.learn(tiny.rows("tools", 32), ODD, test=test, answers="text")
    sent = [answer["task"] for answer in learner.predict([row["text"] for row in test], abstain=0)]
    assert set(sent) == {"fruit", ODD, None}
    before = {path: path.read_bytes() for path in (tmp_path / "l").rglob("*") if path.is_file()}
    status, out, _ = cli("analyze", tmp_path / "l", "--out", tmp_path / "out", "--json", "--device", "cpu")
    result = json.loads(out)
    assert result["routes"]["counts"][1] == [sent.count("fruit"), sent.count(ODD)]
    assert result["routes"]["base"][1] == sent.count(None)
    assert json.loads((tmp_path / "out/analysis.json").read_text()) | {"files": result["files"]} == result
    assert (tmp_path / "out/routes.png").read_bytes().startswith(b"\x89PNG")
    assert {path: path.read_bytes() for path in (tmp_path / "l").rglob("*") if path.is_file()} == before


def test_sparta_finds_inputs_or_says_how_to_give_them(tiny_model, tmp_path, caplog):
    path, test = tmp_path / "l", write_rows(tmp_path / "test.jsonl", "tools", 7)
    teach(path, tiny_model("t5"), "sparta", ["beasts"])
    learner = Learner.open(path, **tiny.CPU)
    skipped = learner.analyze()["skipped"]
    assert "`inputs`" in skipped["branches"] and "`inputs`" in skipped["router_weights"]
    learner.learn(tiny.rows("fruit", 8), "fruit", test=tiny.rows("fruit", 5, seed=1), keep_test=True)
    learner.learn(tiny.rows("tools", 8), ODD, test=test)
    result = learner.analyze(tmp_path / "out")
    assert "fewer than 5 test rows: beasts" in caplog.text
    assert (result["branches"]["inputs"], result["branches"]["rows"]) == (["fruit", ODD], [5, 7])
    assert [len(points) for points in result["branches"]["high"]["tsne"]] == [5, 7]
    assert [sum(row) for row in result["router_weights"]["shares"]] == pytest.approx([1, 1], abs=1e-4)
    assert {"router-weights.png", "tsne.png", "divergence.png"} <= {Path(item).name for item in result["files"]}

    files = [write_rows(tmp_path / f"{name}.jsonl", "fruit") for name in ("one", "same")]
    assert learner.analyze(inputs=files)["branches"]["low"]["jensen_shannon"] == [0]
    assert "two or more" in learner.analyze(inputs=files[:1])["skipped"]["branches"]


def test_an_ablated_sparta_has_what_is_left(tiny_model, tmp_path, cli):
    teach(tmp_path, tiny_model("llama"), "sparta", options={"router": "none", "low_rank": 0}, keep_test=True)
    status, out, _ = cli("analyze", tmp_path, "--device", "cpu")
    assert status == 0
    assert "H high" in out and "H low" not in out and "router=none" in out


def test_a_run_s_inputs_come_from_data_without_the_task_s_name(tiny_model, tmp_path, cli, monkeypatch):
    for folder, task in (("TC/agnews", "fruit"), ("SC/yelp", "beasts")):
        (task_folder := tmp_path / "data/CL_Benchmark" / folder).mkdir(parents=True)
        (task_folder / "labels.json").write_text(json.dumps(list(tiny.TASKS[task])))
        for seed, split in enumerate(("train", "test")):
            rows = [{"sentence": row["text"], "label": row["label"]} for row in tiny.rows(task, 8, seed)]
            (task_folder / f"{split}.json").write_text(json.dumps(rows))
    (tmp_path / "two.yaml").write_text("tasks:\n- benchmark: agnews\n- benchmark: yelp\n")
    data = ["--data", tmp_path / "data", "--device", "cpu"]
    made = ["--model", tiny_model("llama"), "--method", "sparta", "--test-size", 1, "--train-size", 4]
    assert cli("run", tmp_path / "two.yaml", "--out", tmp_path / "l", *made, *data)[0] == 0
    assert "with --data" in cli("analyze", tmp_path / "l", "--device", "cpu")[1]
    prompts, record = [], branches.record

    def spy(method, rows):
        prompts.extend(method.backbone.tokens.decode(row.prompt) for row in rows)
        return record(method, rows)

    monkeypatch.setattr(branches, "record", spy)
    monkeypatch.setattr(inputs, "MAX_ROWS", 6)
    analysis = json.loads(cli("analyze", tmp_path / "l", "--json", *data)[1])["branches"]
    assert (analysis["inputs"], analysis["rows"]) == (["agnews", "yelp"], [6, 6])
    assert all("Option:" in prompt and "Dataset:" not in prompt for prompt in prompts)


def test_bad_requests_are_refused_before_any_work(tiny_model, tmp_path, cli):
    path, few = tmp_path / "l", write_rows(tmp_path / "few.jsonl", "fruit", 2)
    good = write_rows(tmp_path / "good.jsonl", "fruit")
    teach(path, tiny_model("llama"), "sparta", ["fruit"])
    Learner.create(tmp_path / "new", tiny_model("llama"), **tiny.CPU)
    cases = {
        "no task yet": [tmp_path / "new"],
        "learner's own files": [path, "--out", path / "stages/009-figures"],
        "is a file": [path, "--out", few / "figures"],
        "Unknown format": [path, "--out", tmp_path / "out", "--format", "gif"],
        "add --out": [path, "--format", "pdf"],
        "not both": [path, "--data", tmp_path, "--inputs", good],
        "is for a run": [path, "--data", tmp_path],
        "at least 5": [path, "--inputs", few],
        "Two input files": [path, "--inputs", good, good],
    }
    for expected, arguments in cases.items():
        status, out, error = cli("analyze", *arguments)
        assert (status, out) == (2, "")
        assert expected in error and "Loading" not in error
    assert not (tmp_path / "out").exists()


def test_figures_may_go_in_the_learner_s_folder_but_not_in_its_own_subfolders(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("everlearn.lm.analysis.figures.write_figures", lambda *_: [])
    path = tmp_path / "learner"
    learner = teach(path, tiny_model("t5"), "seq-lora", ["fruit"])
    (tmp_path / "link").symlink_to(path / "private")
    before = set(path.rglob("*"))
    inside = [path / name for name in ("stages", "scores/figures", "private", "private/stages/figures", "logs/figures")]
    for out in (*inside, tmp_path / "link/figures"):
        with pytest.raises(InputError, match="own files") as refusal:
            learner.analyze(out=out)
        assert (refusal.value.argument, refusal.value.path) == ("out", str(out))
    assert set(path.rglob("*")) == before
    assert learner.analyze(out=path / "private-figures")["files"] == [str(path / "private-figures/analysis.json")]
