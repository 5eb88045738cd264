from dataclasses import replace
from statistics import stdev

import numpy as np
import pytest
from report.made_runs import TASKS, make_run

from everlearn.errors import UnknownNameError
from everlearn.report import prose, tables
from everlearn.report.bootstrap import paired_difference
from everlearn.report.groups import make_groups
from everlearn.report.runs import read_run
from everlearn.report.sources import find_runs
from everlearn.store.status import status


def groups_of(path, baseline=None):
    return make_groups(find_runs([path]), baseline)


def cells(table):
    return {row[0]: dict(zip(table.header, row, strict=True)) for row in table.rows}


def test_figures_are_those_of_status(tmp_path):
    folder = make_run(tmp_path, noise=3)
    expected = status(folder)
    assert read_run(folder).summary() == pytest.approx(
        {key: expected[key] for key in ("fp", "ap", "forget", "bwt", "fwt")}
    )


def test_orders_and_seeds_of_a_benchmark_are_averaged(tmp_path):
    make_run(tmp_path / "a", loss_a_stage=10)
    make_run(tmp_path / "b", stream="standard-3", tasks=TASKS[::-1], seed=1, loss_a_stage=2)
    [group] = groups_of(tmp_path)
    [method] = group.methods
    assert (method.mean("fp"), method.mean("ap"), method.mean("forget")) == (71, 80, 9)
    assert method.metrics["fp"].std == pytest.approx(stdev([65, 77]))
    assert tables.by_order(group).rows == [["seq-lora", "65.0", "77.0"]]
    assert cells(tables.by_task(group))["seq-lora"]["dbpedia"] == "65.0"  # 50 in one order and 80 in the other


@pytest.mark.parametrize(
    "other",
    [
        {"fingerprint": "another model"},
        {"four_bit": True},
        {"train_rows": 50},
        {"rows": 50},
        {"run": {"dev": True}},
        {"run": {"task_names": False}},
        {"stream": "long-4"},
        {"stream": None},
        {"stop_after": 2},
    ],
)
def test_unlike_runs_are_never_in_one_group(tmp_path, other):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", seed=1, **other)
    assert [len(group.runs) for group in groups_of(tmp_path)] == [1, 1]


def test_variants_of_a_method_are_named_by_what_differs(tmp_path):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", options={"rank": 2})
    make_run(tmp_path / "c", settings={"lr": 0.01})
    [group] = groups_of(tmp_path)
    assert {method.label for method in group.methods} == {
        "seq-lora (lr=0.001, rank=8)",
        "seq-lora (lr=0.001, rank=2)",
        "seq-lora (lr=0.01, rank=8)",
    }
    assert group.baseline is None
    assert tables.beside_published(group) is None


def test_the_verdict_says_what_the_winner_was_given(tmp_path):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", "mtl", learned=90)
    make_run(tmp_path / "c", "o-lora", learned=40, loss_a_stage=0)
    make_run(tmp_path / "d", "sparta", loss_a_stage=2)
    verdict = prose.verdict(groups_of(tmp_path)[0])
    assert verdict[:3] == [
        "mtl ends highest, at 90.0.",
        "It was given all tasks at once.",
        "Without such help, sparta ends highest, at 77.0: it learned to 80.0 and forgot 3.0.",
    ]
    assert verdict[3].startswith("sparta is 12.0 points above seq-lora")


def test_the_verdict_admits_a_tie(tmp_path):
    make_run(tmp_path / "a", noise=0.4)
    make_run(tmp_path / "b", "sparta", noise=0.4)
    assert "do not tell them apart" in prose.verdict(groups_of(tmp_path)[0])[1]


def test_equal_scores_are_not_called_a_lead(tmp_path):
    make_run(tmp_path / "a")
    make_run(tmp_path / "b", "sparta")
    first, second, *_ = prose.verdict(groups_of(tmp_path)[0])
    assert "ends equal highest" in first and " is level with " in second


def test_estimates_are_marked_and_have_no_interval(tmp_path):
    make_run(tmp_path / "a", stream=None)
    make_run(tmp_path / "b", "routed", stream=None, estimated=True, loss_a_stage=2)
    [group] = groups_of(tmp_path)
    row = cells(tables.scores(group))["routed"]
    assert (row["Final (FP)"], row["Learned (AP)"], row["Final vs seq-lora"]) == ("~77.0", "80.0", "–")
    assert tables.by_task(group).rows[0] == ["routed", "~74.0", "~76.0", "~78.0", "80.0"]
    assert "an estimated 77.0" in prose.verdict(group)[0]


def test_a_missing_score_gives_no_final_score(tmp_path):
    (make_run(tmp_path).scores_path(4) / "amazon.json").unlink()
    assert "no final score" in prose.verdict(groups_of(tmp_path)[0])[0]


def test_an_unknown_baseline_is_refused(tmp_path):
    make_run(tmp_path)
    with pytest.raises(UnknownNameError) as error:
        groups_of(tmp_path, "seqlora")
    assert (error.value.kind, error.value.suggestion) == ("baseline", "seq-lora")


def test_published_figures_follow_the_orders_that_were_run(tmp_path):
    make_run(tmp_path / "a", "o-lora", stream="standard-2")
    make_run(tmp_path / "b", "o-lora", stream="standard-3")
    row = cells(tables.beside_published(groups_of(tmp_path)[0]))["o-lora"]
    assert row["Here: google/flan-t5-small, 1,000 rows a task"] == "65.0"
    assert row["T5-large, SPARTA paper"] == "71.4"  # 72.4 and 70.4
    assert row["LLaMA2-7B, SPARTA paper"] == "76.4"


def test_general_ability_before_and_after(tmp_path):
    folder = make_run(tmp_path)
    folder.add_general(0, "mmlu", {"score": 40.0, "metric": "accuracy", "rows": 200})
    folder.add_general(4, "mmlu", {"score": 31.5, "metric": "accuracy", "rows": 200})
    assert tables.general_ability(groups_of(tmp_path)[0]).rows == [
        ["untrained model", "40.0"],
        ["seq-lora", "31.5 (-8.5)"],
    ]


def test_only_runs_with_the_same_order_seed_and_rows_are_paired(tmp_path):
    for seed in range(3):
        make_run(tmp_path / f"a{seed}", seed=seed)
    make_run(tmp_path / "b0", "sparta", seed=0, loss_a_stage=2)
    make_run(tmp_path / "b1", "sparta", seed=1, loss_a_stage=0, test_set="other")
    make_run(tmp_path / "b7", "sparta", seed=7, loss_a_stage=0)
    [group] = groups_of(tmp_path)
    [gap] = group.differences.values()
    assert (gap.pairs, gap.wins, gap.mean) == (1, 1, pytest.approx(12))
    assert sum("A difference uses only" in caution for caution in prose.cautions(group)) == 2


@pytest.mark.parametrize("pairs", [1, 4])
def test_the_interval_matches_a_literal_bootstrap(tmp_path, pairs):
    rng = np.random.default_rng(1)
    template = read_run(make_run(tmp_path, tasks=["a", "b"], rows=40))
    shared = rng.integers(0, 7000, size=(2, 40))  # how hard each row is, for every run
    scores = shared + rng.integers(0, 2000, size=(2, pairs, 2, 40)) + rng.integers(0, 500, size=(2, pairs, 1, 1))
    method_runs, baseline_runs = (
        [
            replace(
                template,
                seed=seed,
                tasks=[replace(task, row_scores=list(rows)) for task, rows in zip(template.tasks, run, strict=True)],
            )
            for seed, run in enumerate(side)
        ]
        for side in scores
    )
    literal = []
    for _ in range(4000):
        runs, rows = rng.integers(pairs, size=pairs), rng.integers(40, size=(2, 40))
        fp = [np.mean([side[runs, task][:, rows[task]].mean() for task in range(2)]) for side in scores]
        literal.append((fp[0] - fp[1]) / 100)
    low, high = np.percentile(literal, [2.5, 97.5])
    gap = paired_difference(method_runs, baseline_runs)
    assert gap.mean == pytest.approx((scores[0].mean() - scores[1].mean()) / 100)
    assert (gap.low, gap.high) == pytest.approx((low, high), abs=0.05 * (high - low))
