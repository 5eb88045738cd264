"""The scheduling of cells, with a stand-in for training that writes made-up scores."""

import gc
import shutil
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from report.made_runs import make_run

from everlearn.cli import main
from everlearn.errors import EverlearnError
from everlearn.report.sources import find_runs
from everlearn.runner import compare as comparing
from everlearn.runner.comparison_folder import ComparisonFolder
from everlearn.store.status import status

TWO = "standard-1 --model m --methods seq-lora,o-lora"


class FakeTraining:
    """A rate of 0.3 is best on development rows, and 3 on test rows."""

    def __init__(self):
        self.plans, self.before = [], lambda plan: None

    def __call__(self, plan, out, hardware, *, track, base_scores):
        self.plans.append(plan)
        self.before(plan)
        shutil.rmtree(out, ignore_errors=True)
        best = plan.settings.get("lr_scale") == (0.3 if plan.dev else 3)
        made = {"stream": plan.stream, "seed": plan.settings["seed"], "options": plan.options, "run": {"dev": plan.dev}}
        return status(make_run(out, plan.method, tasks=["a", "b"], rows=10, learned=90 if best else 60, **made))

    def cells(self):
        return [(plan.method, plan.stream, plan.settings["seed"]) for plan in self.plans]


@pytest.fixture
def training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("everlearn.store.files._sync", lambda path: None)
    monkeypatch.setattr(comparing, "run_stream", fake := FakeTraining())
    monkeypatch.setattr(comparing, "check_plan", lambda plan: None)
    monkeypatch.setattr(comparing, "_POLL_SECONDS", 0.01)
    gc.freeze()  # so that the collection after each cell need not walk all of torch
    yield fake
    gc.unfreeze()


def compare(words, out="out"):
    return main(["compare", *words.split(), "--out", out])


def failing(method, error):
    def before(plan):
        if plan.method == method:
            raise error

    return before


def test_every_cell_runs_once_and_additions_join(training, capsys):
    assert compare(f"{TWO} --seeds 0,1") == 0
    assert len(set(training.cells())) == len(training.plans) == 4
    assert "| o-lora " in capsys.readouterr().out
    training.plans.clear()
    assert compare("standard-1 --model m --methods o-lora,sparta --seeds 1,2") == 0
    assert set(training.cells()) == {
        ("sparta", "standard-1", 1),
        ("o-lora", "standard-1", 2),
        ("sparta", "standard-1", 2),
    }
    assert len(find_runs(["out"])) == 7


def test_runs_scored_only_at_the_end_join_the_others(training):
    assert compare(TWO) == compare(f"{TWO} --seeds 1 --score-when end") == 0
    assert [plan.score_when for plan in training.plans] == [None, None, "end", "end"]


def test_a_failed_cell_spares_the_others_and_is_tried_again(training, capsys):
    training.before = failing("seq-lora", RuntimeError("out of memory"))
    assert compare(TWO) == 1
    printed = capsys.readouterr()
    assert "seq-lora on standard-1, seed 0: RuntimeError: out of memory" in printed.err.split("error:")[-1]
    assert "| o-lora " in printed.out
    assert "Traceback" in next(Path("out/failures").iterdir()).read_text()
    assert compare(TWO) == 1
    training.before = lambda plan: None
    assert compare(TWO) == 0
    assert Counter(plan.method for plan in training.plans) == {"seq-lora": 3, "o-lora": 1}
    assert not any(Path("out/failures").iterdir())


def test_an_interrupted_cell_is_left_out_of_reports_and_resumed(training):
    def interrupt(plan):
        if plan.method == "o-lora":
            make_run("out/runs/o-lora/standard-1-seed-0", "o-lora", stop_after=1)
            raise KeyboardInterrupt

    training.before = interrupt
    assert compare(TWO) == 130
    assert [run.method for run in find_runs(["out"])] == ["seq-lora"]
    training.before = lambda plan: None
    assert compare(TWO) == 0
    assert [plan.method for plan in training.plans] == ["seq-lora", "o-lora", "o-lora"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("--model other", 'model is "m" there and "other" here'),
        ("--train-size 5", "seq-lora's settings"),
        ("--set rank=2", "seq-lora's options"),
        ("--trials 2", "trials is 0 there"),
        ("--no-task-names", "task_names is true there"),
    ],
)
def test_a_different_grid_is_refused(training, capsys, change, named):
    compare(f"{TWO} --lr 1e-3")
    record = Path("out/compare.json").read_text()
    assert compare(f"{TWO} --lr 0.001") == 0
    grid = TWO.replace("--model m", "") if change.startswith("--model") else TWO
    assert compare(f"{grid} --lr 0.001 {change}") == 2
    assert named in capsys.readouterr().err
    assert len(training.plans) == 2 and Path("out/compare.json").read_text() == record


def test_a_grid_that_never_ran_may_be_corrected(training):
    training.before = failing("seq-lora", EverlearnError("no such model"))
    assert compare("standard-1 --model typo --methods seq-lora") == 1
    training.before = lambda plan: None
    assert compare("standard-1 --model m --methods seq-lora") == 0


def test_a_folder_of_other_files_is_refused(training, capsys):
    make_run("out")
    assert compare(TWO) == 2
    assert "holds other files" in capsys.readouterr().err


def test_tuning_is_equal_and_chooses_on_development_rows(training, capsys):
    assert compare(f"standard-2 {TWO} --seeds 4,5 --trials 4 --forward-transfer") == 0
    trials, finals = training.plans[:8], training.plans[8:]
    assert Counter((p.method, p.stream, p.settings["seed"], p.dev, p.forward_transfer) for p in trials) == {
        ("seq-lora", "standard-2", 4, True, False): 4,
        ("o-lora", "standard-2", 4, True, False): 4,
    }
    assert [(plan.dev, plan.settings["lr_scale"]) for plan in finals] == [(False, 0.3)] * 8
    assert {(run.trials, run.tuned["lr_scale"], run.dev) for run in find_runs(["out"])} == {(4, 0.3, False)}
    assert "4 trials" in capsys.readouterr().out
    assert compare("standard-3 --model m --methods o-lora --trials 4 --forward-transfer") == 0
    assert training.cells()[16:] == [("o-lora", "standard-3", 0)]


def test_a_failed_trial_holds_back_only_its_own_method(training, capsys):
    training.before = failing("o-lora", OSError("disk"))
    assert compare(f"{TWO} --trials 2") == 1
    assert [plan.method for plan in training.plans if not plan.dev] == ["seq-lora"]
    assert "one of its trials failed" in capsys.readouterr().err


@pytest.mark.parametrize("more", ["", "--trials 2"])
def test_parts_cover_the_grid_once_without_sharing_a_folder(training, more):
    for part in (1, 2, 3):
        assert compare(f"{TWO},sparta,cp-rank --seeds 0,1 {more} --part {part}/3", f"all/{part}") == 0
    assert len(training.plans) == len({repr(plan) for plan in training.plans}) == (16 if more else 8)
    assert len(find_runs(["all"])) == 8


def test_a_claimed_cell_is_left_alone(training, capsys):
    Path("out/.locks").mkdir(parents=True)
    with ComparisonFolder(Path("out")).claim(Path("out/runs/seq-lora/standard-1-seed-0")):
        assert compare(TWO) == 0
    assert training.cells() == [("o-lora", "standard-1", 0)]
    assert "left to other processes or parts: 1" in capsys.readouterr().err


def test_workers_share_the_cells_and_do_not_repeat_a_failure(training):
    together = threading.Barrier(3, timeout=60)

    def before(plan):
        if not hasattr(threading.current_thread(), "has_a_cell"):
            threading.current_thread().has_a_cell = together.wait()
        if plan.method == "o-lora" and plan.settings["seed"] == 1:
            raise RuntimeError("broken")

    training.before = before
    with ThreadPoolExecutor(3) as pool:
        statuses = list(pool.map(compare, [f"{TWO} --seeds 0,1,2 --trials 2"] * 3))
    assert set(statuses) <= {0, 1} and 1 in statuses
    assert len(training.plans) == len({repr(plan) for plan in training.plans}) == 10
    assert [run.tuned["lr_scale"] for run in find_runs(["out"])] == [0.3] * 5


def test_a_cells_memory_is_freed_even_if_it_fails(training):
    models, alive = [], []

    def before(plan):
        alive.append([reference() for reference in models])
        model = FakeTraining()
        model.hook = model
        models.append(weakref.ref(model))
        raise RuntimeError(model)

    training.before = before
    compare(TWO)
    assert alive == [[], [None]]
