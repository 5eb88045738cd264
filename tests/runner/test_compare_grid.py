import re
from pathlib import Path

import pytest
import tiny

from everlearn.cli import main
from everlearn.report import write_report
from everlearn.report.sources import find_runs
from everlearn.runner import compare as comparing
from everlearn.runner.grid import make_grid
from everlearn.runner.grid_file import BUILT_IN_GRIDS, read_grid
from everlearn.runner.tuning import choose_trials, search_space

MANUAL = (Path(__file__).parents[2] / "docs" / "compare.md").read_text(encoding="utf-8")


@pytest.fixture
def grid_of(tmp_path, monkeypatch):
    """The grid that a command would run."""
    monkeypatch.chdir(tmp_path)

    def parse(words, text=""):
        grids = []
        monkeypatch.setattr(
            comparing, "compare", lambda grid, *_, **__: grids.append(grid) or comparing.GridStatus(0, 0, [])
        )
        Path("grid.yaml").write_text(text)
        assert main(["compare", *words.split(), "--out", "out"]) == 0
        return grids[0]

    return parse


def test_the_manuals_grid(grid_of):
    grid = grid_of("grid.yaml", re.search(r"```yaml\n(.*?)```", MANUAL, re.S)[1])
    assert [(order.name, order.seed) for order in grid.orders] == [(f"standard-{k + 1}", k) for k in range(3)]
    assert [variant.label for variant in grid.variants] == [
        "seq-lora",
        "o-lora rank=2",
        "o-lora rank=8",
        "sparta, no router",
    ]
    last = grid.variants[-1]
    assert (last.options, last.settings) == ({"router": "none"}, {"train_size": 1000, "test_size": 500, "epochs": 2})
    assert last.trials == [{"lr_scale": 1}, {"lr_scale": 0.3}, {"lr_scale": 3}]


def test_flags_override_a_grid_but_not_a_variant(grid_of):
    text = """
    {model: m, task_names: no, four_bit: yes, runs: [{stream: long-4, seed: 3}], settings: {epochs: 5},
     methods: [sparta, o-lora, {label: own, method: o-lora, options: {rank: 1}}, cp-rank]}"""
    grid = grid_of("grid.yaml trace --model other --epochs 2 --set rank=4 --methods sparta,o-lora,own", text)
    assert [(order.name, order.seed) for order in grid.orders] == [("trace", 3)]
    assert [grid.shared[key] for key in ("model", "task_names", "four_bit")] == ["other", False, True]
    assert [variant.options for variant in grid.variants] == [{}, {"rank": 4}, {"rank": 1}]
    assert all(variant.settings == {"epochs": 2} for variant in grid.variants)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("o-lora", ["o-lora rank=2", "o-lora rank=8"]),
        ("sparta", ["sparta"]),
        ("o-lora-migu,o-lora", ["o-lora-migu", "o-lora rank=2", "o-lora rank=8"]),
    ],
)
def test_a_name_picks_its_own_label_or_else_those_that_start_with_it(grid_of, names, labels):
    text = """
    {model: m, streams: [standard-1], methods: [{method: o-lora, options: {rank: [2, 8]}}, o-lora-migu,
     sparta, {label: sparta plain, method: sparta, options: {gate: plain}}]}"""
    assert [variant.label for variant in grid_of(f"grid.yaml --methods {names}", text).variants] == labels


def test_listed_values_multiply(grid_of):
    grid = grid_of("standard-1 --model m --methods o-lora,sparta --set rank=2,8 --epochs 1,2")
    assert [variant.label for variant in grid.variants] == [
        *(f"o-lora rank={rank} epochs={epochs}" for rank in (2, 8) for epochs in (1, 2)),
        *("sparta epochs=1", "sparta epochs=2"),
    ]


def test_an_anchor_goes_only_to_the_method_that_takes_it(grid_of):
    grid = grid_of("standard-1 --model m --methods anchored,sparta --anchor text.txt")
    assert [variant.anchor for variant in grid.variants] == [Path("text.txt"), None]


def test_paths_start_from_the_grids_folder(tmp_path):
    (tmp_path / "grid.yaml").write_text("{streams: [own.yaml, trace], data: rows}")
    assert read_grid(str(tmp_path / "grid.yaml")) == {
        "streams": [str(tmp_path / "own.yaml"), "trace"],
        "data": tmp_path / "rows",
    }


@pytest.mark.parametrize("name", BUILT_IN_GRIDS)
def test_a_built_in_grid_has_the_cells_that_the_manual_says(name):
    grid = make_grid(read_grid(name) | {"model": "m"})
    assert re.search(rf"\| `{name}` \|.*\| {len(grid.variants) * len(grid.orders)} \|", MANUAL)
    assert len({repr((variant.method, variant.options)) for variant in grid.variants}) == len(grid.variants)


def test_tuning_leaves_fixed_options_alone():
    assert "penalty" in search_space("cp-rank", {}, None, 3)
    assert list(search_space("cp-rank-no-op", {}, None, 3)) == ["lr_scale"]
    assert list(search_space("sparta", {"orthogonality": 0}, None, 3)) == ["lr_scale"]


def test_trials_start_at_the_defaults_and_try_every_value_before_repeating_one():
    tried = choose_trials({"a": [1, 2, 3], "b": [4, 5, 6]}, 9, "")
    assert tried[0] == {"a": 1, "b": 4}
    assert {value for trial in tried[:3] for value in trial.values()} == {1, 2, 3, 4, 5, 6}
    assert len({tuple(trial.values()) for trial in tried}) == 9


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        ("standard-1 --methods seq-lora,spatra", "", "Did you mean 'sparta'"),
        ("standard-1", "", "Add --methods"),
        ("sparta-ablaton", "", "Did you mean 'sparta-ablation'"),
        ("sparta-ablation cp-rank-growth", "", "Give one grid"),
        ("sparta-ablation --methods E9", "", "Unknown label"),
        ("standard-1 --methods sparta,sparta", "", "Two methods are called"),
        ("standard-1 --methods sparta --set rnak=2", "", "Unknown option of these methods"),
        ("standard-1 --methods o-lora --set rank=2,0", "", "at least 1"),
        ("standard-1 --methods sparta --seeds 0,x", "", "whole number"),
        ("standard-1 --methods sparta --seeds 0,0", "", "given twice"),
        ("standard-1 --methods sparta --part 3/2", "", "--part takes"),
        ("standard-1 --methods sparta --recipe spart", "", "Did you mean 'sparta'"),
        ("standard-1 --methods seq-lora --trials 99", "", "has only"),
        ("standard-1 --methods sparta --anchor grid.yaml", "", "Only the method anchored"),
        ("standard-1 --methods sparta --data nowhere", "", "nowhere does not exist"),
        ("grid.yaml", "methods: [sparta", "not valid YAML"),
        ("grid.yaml", "methods: [sparta]", "names no stream"),
        ("grid.yaml", "method: [sparta]", "Did you mean 'methods'"),
        ("grid.yaml", "trials: 1\ntrials: 2", "repeated"),
        ("grid.yaml", "model: [a, b]", "needs a value"),
        ("grid.yaml", "options: [rank]", "takes names and values"),
        ("grid.yaml", "methods: [{label: x}]", "has the key `method`"),
        ("grid.yaml", "runs: [{stream: trace}]", "both keys"),
        ("grid.yaml", "{runs: [{stream: trace, seed: 0}], seeds: [1]}", "either"),
        ("grid.yaml trace", "methods: [{method: sparta, settings: {seed: 1}}]", "same for every method"),
        ("grid.yaml trace", "methods: [{method: sparta, search: {lr: [1]}}]", "Add --trials"),
        ("grid.yaml trace --trials 2", "methods: [{method: sparta, search: {restore: [0, 7]}}]", "at most 1"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, monkeypatch, capsys, words, text, message):
    monkeypatch.chdir(tmp_path)
    Path("grid.yaml").write_text(text)
    assert main(["compare", *words.split(), "--model", "m", "--out", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("in_grid", "flag", "used"),
    [("false", "", False), ("false", "--task-names", True), ("true", "--no-task-names", False), ("true", "", True)],
)
def test_either_form_of_the_task_names_flag_replaces_the_grids(grid_of, in_grid, flag, used):
    grid = grid_of(f"grid.yaml standard-1 --model m {flag}", f"{{methods: [seq-lora], task_names: {in_grid}}}")
    assert grid.shared["task_names"] is used


def test_a_searched_rate_means_what_the_setting_means(grid_of):
    text = "methods: [{method: seq-lora, search: {lr: [0.01, 0.02]}}]"
    assert grid_of("grid.yaml standard-1 --model m --trials 2", text).variants[0].trials == [{"lr": 0.01}, {"lr": 0.02}]


EXPERIMENTS = sorted(Path(__file__).parents[2].glob("experiments/grids/*.yaml"))


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_the_projects_own_grids_are_valid_and_only_those_in_the_papers_setting_name_tasks(path, tmp_path, monkeypatch):
    tiny.install(path.parents[1] / "ideas", tmp_path, monkeypatch)
    grid = make_grid(read_grid(str(path)))
    assert grid.variants and grid.shared["task_names"] is (path.stem in ("task-names", "protocol"))


def test_a_method_can_have_a_recipe_of_its_own_and_the_cost_table_shows_grown_ranks(cli, tiny_model, tmp_path):
    (grid := tmp_path / "grid.yaml").write_text("""
    {recipe: sparta, streams: demo, settings: {train_size: 8, test_size: 2, epochs: 1}, score_when: end,
     methods: [cp-rank, {method: o-lora, recipe: o-lora}]}""")
    assert cli("compare", grid, "--model", tiny_model("t5"), "--out", tmp_path / "out")[0] == 0
    runs = {run.method: run for run in find_runs([tmp_path / "out"])}
    assert {name: (run.options["targets"], run.settings["lr"], run.cost.mean_rank) for name, run in runs.items()} == {
        "cp-rank": ("all", 1e-4, 1),
        "o-lora": ("qv", 1e-3, None),
    }
    assert "| Mean rank |" in write_report(tmp_path / "out", tmp_path / "report.md").read_text()
