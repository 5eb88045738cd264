import json
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import tiny

from everlearn import Learner
from everlearn.config import Hardware
from everlearn.errors import EverlearnError
from everlearn.lm.analysis.figures import FIGURES
from everlearn.lm.suites.suite import Suite
from everlearn.papers import reproduce as reproducing
from everlearn.papers.charts import CHARTS
from everlearn.papers.estimate import estimate_seconds
from everlearn.papers.items import Cell, all_items, find_items
from everlearn.papers.jobs import Plan
from everlearn.papers.measures import MEASURES, Results
from everlearn.papers.output import write_item
from everlearn.runner import compare as comparing
from everlearn.streams import load_stream

ITEMS = all_items()
RECORDED = Path(__file__).parents[2] / "experiments" / "papers"


def published(name, part, row):
    block = ITEMS[name].parts[part]
    return dict(zip(block.columns, (cell.published for cell in block.cells[block.rows.index(row)]), strict=True))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for entry, task in zip(load_stream("standard-1").entries, ["fruit", "beasts", "tools", "fruit"], strict=True):
        (folder := root / entry.benchmark.folder).mkdir(parents=True)
        for seed, split in enumerate(("train", "test")):
            rows = [{"sentence": row["text"], "label": row["label"]} for row in tiny.rows(task, seed=seed)]
            (folder / f"{split}.json").write_text(json.dumps(rows))
        (folder / "labels.json").write_text(json.dumps(sorted({row["label"] for row in rows})))
    return root


@pytest.fixture
def reproduce(cli, data, tiny_model, tmp_path):
    sizes = ["--train-size", 8, "--test-size", 6]
    common = ["--out", tmp_path / "out", "--data", data, "--model", tiny_model("t5"), *sizes]
    return lambda *words: cli("reproduce", *words, *common)


@pytest.fixture
def plan(data, tiny_model, tmp_path):
    return Plan(out=tmp_path / "out", model=str(tiny_model("t5")), data=data, sizes={"train_size": 8, "test_size": 6})


@pytest.mark.parametrize("scale", ["small", "paper"])
def test_every_item_makes_valid_runs_and_no_two_runs_share_a_folder(scale):
    plan, by_path = Plan(out=Path("out"), scale=scale), {}
    for item in ITEMS.values():
        assert item.chart in CHARTS | FIGURES and set(item.plotted) <= set(item.parts[0].columns)
        for cell in item.cells:
            assert cell.measure in {*MEASURES, "analysis", "suite"}
            for job in plan.jobs_of(cell):
                assert by_path.setdefault(plan.run_path(job), vars(job)) == vars(job)
    for _, grid in plan.grids(plan.jobs(ITEMS.values())):
        comparing.check_grid(grid)


def test_paper_scale_has_all_rows_and_orders_and_small_scale_the_first():
    cell = ITEMS["cp-rank/table-4"].cells[0]
    paper, small = (Plan(out=Path("out"), scale=scale).jobs_of(cell) for scale in ("paper", "small"))
    assert [job.stream for job in paper] == ["standard-1", "standard-2", "standard-3"]
    assert (paper[0].model, paper[0].recipe, paper[0].settings) == ("google-t5/t5-large", "cp-rank", {})
    assert [(job.model, job.stream) for job in small] == [("google-t5/t5-small", "standard-1")]


def test_a_sweep_shares_its_default_with_the_main_table():
    plan = Plan(out=Path("out"), scale="paper")
    main = set(plan.jobs([ITEMS["cp-rank/table-1"]]))
    assert [job.options for job in plan.jobs([ITEMS["cp-rank/table-4"]]) if job in main] == [{"threshold": 0.001}] * 3
    for sweep in ("cp-rank/figure-3", "cp-rank/table-5"):
        assert {job.method for job in plan.jobs([ITEMS[sweep]]) if job in main} == {"cp-rank", "cp-rank-no-op"}


@pytest.mark.parametrize(
    ("scale", "n_streams", "thresholds"),
    [("small", 2, {0.001, 0.01, 0.5}), ("paper", 6, {0.001, 0.005, 0.01, 0.05, 0.1, 0.5})],
)
def test_small_scale_leaves_out_later_orders_and_the_finer_steps_of_a_sweep(scale, n_streams, thresholds):
    plan = Plan(out=Path("out"), scale=scale)
    assert len({job.stream for job in plan.jobs([ITEMS["cp-rank/table-1"]])}) == n_streams
    assert {job.options["threshold"] for job in plan.jobs([ITEMS["cp-rank/table-5"]])} == thresholds


def test_the_rate_for_the_small_t5_is_not_given_to_another_model():
    cell = Cell(model="T5-large", method="sparta", recipe="sparta", streams="standard-1")
    plans = [Plan(out=Path("out"), model=model) for model in (None, "google-t5/t5-small", "maker/own")]
    settings = [plan.jobs_of(cell)[0].settings for plan in plans]
    assert [(of.get("lr_scale"), of.get("schedule")) for of in settings] == [
        (20, "linear"),
        (20, "linear"),
        (None, None),
    ]


def test_suites_are_scored_on_runs_that_another_item_finished(plan, tmp_path, monkeypatch):
    for split in ("test", "dev"):
        (folder := tmp_path / "suites/unseen/mmlu" / split).mkdir(parents=True)
        (folder / f"anatomy_{split}.csv").write_text(
            "".join(f"{i}?,lime,wolf,saw,pony,{'ABCD'[i % 4]}\n" for i in range(6))
        )
    plan, table = replace(plan, suite_data=tmp_path / "suites"), ITEMS["sparta/table-2"]
    [part] = table.parts

    def narrowed(column):
        cells = [[row[column]] for row in part.cells[:2]]
        return replace(table, parts=[replace(part, rows=part.rows[:2], columns=[part.columns[column]], cells=cells)])

    final_scores, mmlu = narrowed(-1), narrowed(0)
    assert len(list(reproducing.reproduce([final_scores], plan, Hardware()))) == 1
    monkeypatch.setattr(comparing, "run_stream", lambda *_, **__: pytest.fail("A finished run was started again."))

    # Each sample gets its own scores, although the run keeps those of the earlier one too.
    def score(suite, predictor, label):
        rows = sum(map(len, suite.samples.values()))
        result = scored(suite, predictor, label)
        return result | {"score": rows + (0.5 if label == "base model" else 0.0)}

    scored = Suite.score
    monkeypatch.setattr(Suite, "score", score)
    for size in (2, 5):
        monkeypatch.setattr(Plan, "suite_size", size)
        [markdown] = reproducing.reproduce([mmlu], plan, Hardware())
        assert (
            f"{size}.5 (65.7)" in markdown and f"{size}.0 (63.6)" in markdown and f"sample of {size} rows" in markdown
        )
    with pytest.raises(EverlearnError, match="does not hold bbh"):
        reproducing.describe_work([table], plan, Hardware())


def test_a_main_table_runs_only_what_its_paper_reports():
    jobs = Plan(out=Path("out"), scale="paper").jobs([ITEMS["sparta/table-1"]])
    assert {job.method for job in jobs if job.stream == "trace" and "t5" in job.model} == {
        "seq-lora",
        "lora-replay",
        "sparta",
        "sparta-replay",
        "mtl",
    }
    assert "SAPT-LoRA" not in ITEMS["sparta/table-1"].parts[0].rows


def test_the_published_figures_are_the_papers():
    sparta = published("sparta/table-1", 0, "SPARTA")
    assert [round(sparta[f"Standard {name}"], 1) for name in ("FP", "AP", "Forget")] == [72.7, 74.8, 2.1]
    by_order = published("sparta/table-10", 1, "SPARTA")
    assert (by_order["Order 1"], by_order["Standard"]) == (None, 79.8)
    cp_rank = published("cp-rank/table-1", 0, "CP-Rank")
    assert (cp_rank["Order 1"], round(cp_rank["Standard"], 1), round(cp_rank["Long"], 1)) == (77.3, 76.8, 70.2)
    assert published("cp-rank/table-6", 0, "O-LoRA")["Order 1"] == 72.9


def test_items_are_listed_and_found_by_name_or_by_paper(cli):
    status, out, _ = cli("reproduce", "--list", "--json")
    assert status == 0 and {"sparta/table-1", "cp-rank/figure-3"} <= {item["name"] for item in json.loads(out)}
    assert [item.name for item in find_items(["SPARTA/Table-1"])] == ["sparta/table-1"]
    assert {item.paper for item in find_items(["cp-rank"])} == {"CP-Rank"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sparta/table4 --out out", "Did you mean 'sparta/table-4'"),
        ("sparta/table-4", "Give --out"),
        ("sparta/table-4 --out out --seeds a", "whole number"),
        ("sparta/table-4 --out out --data nowhere", "nowhere does not exist"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(cli, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    status, _, error = cli("reproduce", *words.split())
    assert status == 2 and message in error and not Path("out").exists()


def test_a_dry_run_estimates_and_writes_nothing(reproduce, plan, monkeypatch):
    status, out, _ = reproduce("sparta/table-4", "--dry-run")
    assert status == 0 and out.startswith("To do: 8 of 8 runs") and not plan.out.exists()
    monkeypatch.setattr("everlearn.papers.estimate._flops_per_second", lambda _: 1e9)
    jobs = plan.jobs([ITEMS["sparta/table-4"]])
    assert estimate_seconds(plan, jobs, Hardware()) == pytest.approx(8 * estimate_seconds(plan, jobs[:1], Hardware()))


def test_items_share_runs_and_show_the_learners_own_numbers(reproduce, plan):
    status, out, error = reproduce("sparta/figure-5a")
    assert status == 0 and "To do: 1 of 1 run" in error, error
    status, out, error = reproduce("sparta/table-9")
    assert status == 0 and "To do: 1 of 2 runs" in error, error
    assert out.strip() == (plan.out / "sparta-table-9.md").read_text().strip()
    assert {path.suffix for path in plan.out.glob("sparta-table-9.*")} == {".md", ".tex", ".png", ".pdf", ".json"}
    assert "a batch has 2 rows" in out and "learning rate" not in out
    assert "(97.8)" in out and "(97.8)" in (plan.out / "sparta-table-9.tex").read_text()
    assert reproduce("sparta/table-9", "--dry-run")[1] == "Every run is finished.\n"

    cell = Cell(model="LLaMA2-7B", method="sparta", recipe="sparta", streams="standard-1")
    results, [job] = Results(plan, Hardware()), plan.jobs_of(cell)
    run = results.run(job)
    matrix = [[90, None, None, None], [70, 60, None, None], [50, 40, 80, None], [10, 20, 30, 44]]
    assert [[score is None for score in stage.scores] for stage in run.stages] == [
        [x is None for x in row] for row in matrix
    ]
    assert results.value(cell) == pytest.approx(Learner.open(plan.run_path(job)).status()["fp"], abs=1e-3)
    run = replace(run, stages=[replace(stage, scores=row) for stage, row in zip(run.stages, matrix, strict=True)])

    def value(measure, **keys):
        return MEASURES[measure](run, replace(cell, measure=measure, **keys))

    assert (value("fp"), value("fp", stage=2), value("forget", stage=3)) == (26, 65, pytest.approx(fmean([40, 20, 0])))
    assert (value("task", of="amazon", stage=3), value("task", of="agnews", stage=3)) == (40, None)
    assert value("task", of={"dbpedia": 3, "yahoo": 1}) == 15
    analysis = json.loads((plan.run_path(job) / "analysis/analysis.json").read_text())
    assert results.value(ITEMS["sparta/figure-5a"].cells[4]) == analysis["branches"]["high"]["jensen_shannon"][1]


def test_results_files_replace_runs_unless_an_item_reads_their_weights(reproduce, plan, monkeypatch):
    status, table, error = reproduce("sparta/table-9")
    assert status == 0, error
    shutil.rmtree(plan.out / "small")

    def failing(*_, **__):
        raise EverlearnError("Out of memory.")

    monkeypatch.setattr(comparing, "run_stream", failing)
    status, out, error = reproduce("sparta/table-9")
    assert (status, out) == (0, table) and "Every run is finished." in error
    status, out, error = reproduce("sparta/figure-5a")
    assert (status, out) == (1, "") and "To do: 1 of 1 run" in error and "that run has not finished" in error
    larger = replace(plan, sizes=plan.sizes | {"train_size": 9})
    assert reproducing.describe_work([ITEMS["sparta/table-9"]], larger, Hardware()).startswith("To do: 2 of 2 runs")


def test_the_recorded_runs_still_give_the_recorded_tables(tmp_path):
    plan = Plan(out=tmp_path)
    shutil.copytree(RECORDED / "results", tmp_path / "results")
    assert set(tmp_path.glob("results/*/*")) <= {plan.result_path(job) for job in plan.jobs(ITEMS.values())}
    names = [name for name, item in ITEMS.items() if not reproducing.reads_weights(item)]
    tables = {name: RECORDED / f"{name.replace('/', '-')}.md" for name in names}
    recorded = {name: path.read_text(encoding="utf-8") for name, path in tables.items() if path.is_file()}
    assert recorded
    assert {name: write_item(ITEMS[name], Results(plan, Hardware()))[0] for name in recorded} == recorded


def test_a_table_says_when_its_runs_had_different_hardware(tmp_path):
    plan, item = Plan(out=tmp_path), ITEMS["cp-rank/table-4"]
    shutil.copytree(RECORDED / "results", tmp_path / "results")
    assert "hardware" not in write_item(item, Results(plan, Hardware()))[0]
    path = plan.result_path(plan.jobs([item])[0])
    path.write_text(path.read_text().replace("cpu in bf16", "cuda in bf16"))
    assert "(3 runs on cpu in bf16; 1 run on cuda in bf16)" in write_item(item, Results(plan, Hardware()))[0]


def test_different_runs_never_share_a_results_file():
    plans = [Plan(out=Path("out"), scale=scale, seeds=(0, 1)) for scale in ("small", "paper")]
    jobs = [(plan, job) for plan in plans for job in plan.jobs(ITEMS.values())]
    assert len({plan.result_path(job) for plan, job in jobs}) == len(jobs)


def test_a_failed_run_leaves_a_gap_and_is_tried_again(reproduce, plan, monkeypatch):
    run_stream = comparing.run_stream

    def failing(run_plan, *args, **kwargs):
        if run_plan.options.get("rank") == 2:
            raise EverlearnError("Out of memory.")
        return run_stream(run_plan, *args, **kwargs)

    monkeypatch.setattr(comparing, "run_stream", failing)
    status, out, error = reproduce("cp-rank/figure-1")
    assert status == 1 and "Out of memory." in error and out.count("–") == 3
    monkeypatch.setattr(comparing, "run_stream", run_stream)
    status, out, error = reproduce("cp-rank/figure-1")
    assert status == 0 and "To do: 1 of 4 runs" in error and "–" not in out


def test_a_failed_analysis_does_not_stop_the_later_items(reproduce, plan, monkeypatch):
    def failing(*_, **__):
        raise EverlearnError("Out of memory.")

    monkeypatch.setattr(Learner, "analyze", failing)
    status, _, error = reproduce("sparta/figure-5a", "sparta/table-9")
    assert status == 1 and "sparta/figure-5a was not written: Out of memory." in error
    assert [path.name for path in plan.out.glob("*.md")] == ["sparta-table-9.md"]


@pytest.mark.parametrize("scale", ["small", "paper"])
@pytest.mark.parametrize("model", [None, "maker/own", "google-t5/t5-small"])
def test_runs_in_one_folder_have_the_same_settings(scale, model, tmp_path):
    plan, by_path = Plan(out=tmp_path, scale=scale, model=model), {}
    for job in (job for item in all_items().values() for cell in item.cells for job in plan.jobs_of(cell)):
        assert by_path.setdefault(plan.run_path(job), (job.settings, job.options)) == (job.settings, job.options)
