"""The commands as a user types them."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from everlearn import InputError, methods
from everlearn.cli import COMMANDS
from everlearn.config import build
from everlearn.data.options import ReadOptions
from everlearn.learner.backends import method_names
from everlearn.lm import fitting

STATUS_KEYS = {"model", "method", "tasks", "matrix", "fp", "ap", "forget", "bwt"}


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """Change to a folder that has a file for each toy task, and a stream of those tasks."""
    monkeypatch.chdir(tmp_path)
    for task in tiny.TASKS:
        (tmp_path / f"{task}.json").write_text(json.dumps(tiny.rows(task, 30)))
    (tmp_path / "toys.yaml").write_text("tasks:\n" + "".join(f"  - train: {task}.json\n" for task in tiny.TASKS))
    return tmp_path


@pytest.fixture
def run(cli, workdir, tiny_model):
    """Run the toy stream through the command line. The flags override the defaults."""

    def run(*flags):
        defaults = {"--model": tiny_model("t5"), "--out": "out", "--epochs": 1}
        return cli(
            "run", "toys.yaml", *(word for pair in defaults.items() if pair[0] not in flags for word in pair), *flags
        )

    return run


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_learn_predict_evaluate_and_status(cli, workdir, tiny_model, monkeypatch):
    quick = ["--lr", "0.01", "--epochs", "5", "--json"]
    first = ["--model", tiny_model("llama"), "--set", "targets=all"]
    code, _, notes = cli("learn", "desk", "fruit.json", "--name", "fruit", *first, *quick)
    assert code == 0 and "held out" in notes, notes
    status = json.loads(cli("learn", "desk", "beasts.json", "--name", "beasts", *quick)[1])
    assert status.keys() >= STATUS_KEYS and (status["method"], status["tasks"]) == ("routed", ["fruit", "beasts"])
    assert status["matrix"][0][1] is None and status == json.loads(cli("status", "desk", "--json")[1])

    assert cli("predict", "desk", "taste this lemon lime pickle")[:2] == (0, "sour\n")
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"look there wolf tiger\r\n\r\ntaste this mango melon\n"))
    )
    piped = [json.loads(line) for line in cli("predict", "desk", "--json", "--abstain", 0)[1].splitlines()]
    assert len(piped) == 3 and [piped[0]["task"], piped[2]["task"]] == ["beasts", "fruit"]
    answers = cli("predict", "desk", "--input", "fruit.json", "--task", "fruit")[1].split()
    n_correct = sum(answer == row["label"] for answer, row in zip(answers, tiny.rows("fruit", 30), strict=True))
    scored = json.loads(cli("evaluate", "desk", "fruit.json", "--task", "fruit", "--json")[1])
    assert (scored["score"], scored["metric"], scored["rows"]) == (pytest.approx(100 * n_correct / 30), "accuracy", 30)

    (workdir / "fruit.json").unlink()
    table = cli("learn", "desk", "tools.json", "--name", "tools", "--epochs", 1)[1]
    assert "~ estimated" in table and "FP" not in table
    assert json.loads(cli("forget", "desk", "beasts", "--json")[1])["tasks"] == ["fruit", "tools"]
    assert json.loads(cli("rollback", "desk", "--to", "fruit", "--json")[1])["tasks"] == ["fruit"]


def test_a_run_picks_up_after_its_last_finished_stage(run, workdir, monkeypatch):
    train, trained = fitting.train, []

    def interrupted_in_task_two(method, *args):
        trained.append(method.tasks[-1])
        if len(trained) == 2:
            raise KeyboardInterrupt
        return train(method, *args)

    monkeypatch.setattr(fitting, "train", interrupted_in_task_two)
    assert run("--method", "sparta")[0] == 130
    (workdir / "out/scores/001/fruit.json").unlink()
    status = json.loads(run("--method", "sparta", "--json")[1])
    assert [[score is not None for score in row] for row in status["matrix"]] == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert json.loads(run("--method", "sparta", "--json")[1]) == status
    assert trained == ["fruit", "beasts", "beasts", "tools"]


def test_a_finished_run_is_not_taught_again_when_a_default_has_changed(run, workdir, monkeypatch):
    before = run("--method", "seq-lora", "--json")[1], snapshot(workdir / "out")
    monkeypatch.setattr("everlearn.lm.planning.default_epochs", lambda _: 7)
    assert (run("--method", "seq-lora", "--json")[1], snapshot(workdir / "out")) == before


def test_a_run_whose_option_differs_names_the_flag_that_resumes_it(run):
    assert run("--set", "tolerance=none")[0] == 0
    code, _, error = run()
    assert code == 2
    assert run("--set", re.search(r"Give --set (\S+),", error)[1])[0] == 0


@pytest.mark.parametrize("method", ["seq-lora", "routed", "prog-prompt"])
def test_scoring_at_the_end_gives_the_same_figures_and_its_gaps_can_be_filled(run, method):
    def status(*flags):
        return json.loads(run("--method", method, "--lr", 0.01, "--json", *flags)[1])

    whole, ends = status("--out", "whole"), status("--score-when", "end")
    assert ends["matrix"] == [whole["matrix"][0], [None, *whole["matrix"][1][1:]], whole["matrix"][2]]
    assert all(ends[key] == whole[key] is not None for key in ("fp", "ap", "forget", "bwt"))
    assert status("--score-when", "end") == ends
    assert status()["matrix"] == whole["matrix"]


@pytest.mark.parametrize("method", ["seq-lora", "routed", "prog-prompt"])
def test_forward_transfer_scores_each_task_before_it_is_learned(run, method):
    status = json.loads(run("--method", method, "--forward-transfer", "--json")[1])
    matrix, base = status["matrix"], status["base"]
    assert status["fwt"] == pytest.approx((matrix[0][1] - base[1] + matrix[1][2] - base[2]) / 2)


def test_joint_training_is_one_stage_with_a_final_score_only(run):
    status = json.loads(run("--method", "mtl", "--json")[1])
    assert len(status["matrix"]) == 1 and len(status["tasks"]) == 3
    assert status["fp"] is not None and status["ap"] is status["forget"] is None


def test_joint_training_shuffles_the_tasks_together_each_for_its_own_epochs(cli, workdir, tiny_model, monkeypatch):
    (workdir / "two.yaml").write_text(
        "tasks:\n  - {train: fruit.json, epochs: 1}\n  - {train: beasts.json, epochs: 3}\n"
    )
    train, seen = fitting.train, []

    def recording_train(method, steps, *args):
        seen.extend(row.task for step in steps for row in step)
        return train(method, steps, *args)

    monkeypatch.setattr(fitting, "train", recording_train)
    assert (
        cli("run", "two.yaml", "--model", tiny_model("t5"), "--method", "mtl", "--train-size", 16, "--out", "o")[0] == 0
    )
    assert (seen.count("fruit"), seen.count("beasts")) == (16, 48)
    assert set(seen[:16]) == set(seen[-16:]) == {"fruit", "beasts"}


@pytest.mark.parametrize(("recipe", "batch"), [("o-lora", 64), ("cp-rank", 32)])
def test_the_recipes_on_q_and_v(run, recipe, batch):
    status = json.loads(run("--recipe", recipe, "--json")[1])
    assert status["method"] == recipe and status["options"].get("interval") == {"cp-rank": 50}.get(recipe)
    settings, options = status["stages"][0]["settings"], status["options"]
    assert (settings["lr"], settings["batch_size"], settings["schedule"]) == (1e-3, batch, "constant")
    assert (options["targets"], options["scale"], options["dropout"]) == ("qv", 4, 0.1)


@pytest.mark.parametrize("method", ["prog-prompt", "seq-ft"])
def test_prompts_and_full_weights_keep_their_own_rate_under_a_recipe(run, tiny_model, method):
    settings = json.loads(run("--method", method, "--recipe", "o-lora", "--json")[1])["stages"][0]["settings"]
    assert settings["lr"] == tiny.method_on(tiny_model("t5"), method).learning_rate() != 1e-3
    assert settings["batch_size"] == 64


def test_predict_under_torchrun_refuses_standard_input(run, cli, monkeypatch):
    run()
    monkeypatch.setenv("WORLD_SIZE", "2")
    code, _, message = cli("predict", "out")
    assert code == 2 and "--input FILE" in message


def test_a_recipe_sets_the_defaults_and_flags_override_it(run):
    status = json.loads(run("--method", "o-lora", "--recipe", "sparta", "--batch-size", 5, "--json")[1])
    settings = status["stages"][0]["settings"]
    assert (settings["lr"], settings["batch_size"], settings["model_dropout"]) == (1e-4, 5, True)
    assert (status["options"]["targets"], status["options"]["scale"]) == ("all", 2.0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "spartan"], "Did you mean 'sparta'?"),
        (["--method", "cp-rank", "--set", "treshold=1"], "Did you mean 'threshold'?"),
        (["--set", "rank=0"], "at least 1"),
        (["--set", "rank=many"], "whole number"),
        (["--set", "rank"], "KEY=VALUE"),
        (["--set", "targets=al"], "Did you mean 'all'?"),
        (["--set", "replay=0.1"], "only store text"),
        (["--method", "sparta", "--set", "low_rank=0", "--set", "high_rank=0"], "needs a branch"),
        (["--lr", "nan"], "must be a number"),
        (["--recipe", "olora"], "Did you mean 'o-lora'?"),
        (["--track", "tensorbord"], "Did you mean 'tensorboard'?"),
        (["--epoch", "2"], "Did you mean '--epochs'?"),
        (["--model", "."], "not a text model's folder"),
        (["--model", "google-t5/t5-smal"], "Did you mean 'google-t5/t5-small'?"),
        (["--anchor", "fruit.json"], "Only the method anchored"),
        (["--out", "fruit.json"], "is a file"),
        (["--out", "."], "holds other files"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(run, workdir, monkeypatch, flags, message):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    before = snapshot(workdir)
    code, out, error = run(*flags)
    assert (code, out) == (2, "") and error.count("error:") == 1 and message in error
    assert snapshot(workdir) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lern"], "Did you mean 'learn'?"),
        (["run", "standrd-1", "--model", "x", "--out", "out"], "Did you mean 'standard-1'?"),
        (["learn", "desk", "fruit.json", "--name", "fruit", "--method", "routed"], "Give --model"),
        (["learn", "desk", "absent.csv", "--name", "fruit", "--model", "x"], "absent.csv"),
        (["status", "nowhere"], "not a learner"),
        (["predict", ".", "text"], "not a learner"),
    ],
)
def test_a_wrong_command_stream_or_folder(cli, workdir, arguments, message):
    before = snapshot(workdir)
    code, _, error = cli(*arguments)
    assert code == 2 and message in error and snapshot(workdir) == before


def test_a_folder_with_another_run_or_other_options_is_left_alone(run, cli, workdir):
    run("--method", "seq-lora")
    before = snapshot(workdir)
    for flags, message in [
        (["--method", "o-lora"], "its method is seq-lora"),
        (["--method", "seq-lora", "--seed", 1], "its seed is 0"),
        (["--method", "seq-lora", "--set", "rank=2"], "its rank is 8"),
    ]:
        code, _, error = run(*flags)
        assert code == 2 and message in error
    code, _, error = cli("learn", "out", "fruit.json", "--name", "more", "--set", "rank=2")
    assert code == 2 and "rank 8" in error
    assert "Did you mean 'fruit'?" in cli("predict", "out", "mango", "--task", "friut")[2]
    assert snapshot(workdir) == before
    (workdir / "tools.json").write_text(json.dumps(tiny.rows("tools", 20)))
    assert "its rows differ" in run("--method", "seq-lora")[2]


def test_a_first_task_that_diverges_leaves_room_for_the_advised_flags(run, workdir):
    code, _, error = run("--lr", "1e19", "--weight-decay", "1e19", "--batch-size", 2)
    assert code == 1 and "lower --lr" in error and not (workdir / "out").exists()
    assert run("--lr", "1e-3")[0] == 0


def test_a_models_own_code_runs_only_on_request(cli, workdir):
    (workdir / "model").mkdir()
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (workdir / "model/config.json").write_text(json.dumps(config))
    (workdir / "model/code.py").write_text("open('ran', 'w')")
    code, _, error = cli("learn", "desk", "fruit.json", "--name", "fruit", "--model", "model")
    assert code == 2 and "--trust-remote-code" in error and not (workdir / "ran").exists()


def test_answers_that_a_model_cannot_write_are_warned_of_before_training(cli, workdir, tiny_model):
    folder = tiny.save_model("t5", workdir / "model")
    tokenizer = json.loads((workdir / "model/tokenizer.json").read_text(encoding="utf-8"))
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"Regex": "[{}\\n]"}, "content": " "}  # as T5's does
    (workdir / "model/tokenizer.json").write_text(json.dumps(tokenizer))
    rows = [{"prompt": f"{n}", "completion": text} for n, text in enumerate(['{"a": 1}', "two\nlines", "fine"])]
    (workdir / "odd.json").write_text(json.dumps(rows))
    (workdir / "test.json").write_text(json.dumps([{"prompt": "other", "completion": "It is fine."}]))
    notes = cli(
        "learn",
        "desk",
        "odd.json",
        "--test",
        "test.json",
        "--answers",
        "text",
        "--name",
        "odd",
        "--model",
        folder,
        "--epochs",
        1,
    )[2]
    assert notes.index("cannot write 2 of the 3 answers") < notes.index("Learning odd")


def test_check_says_that_a_sentence_encoder_needs_no_preview(cli, workdir):
    (workdir / "encoder").mkdir()
    (workdir / "encoder/modules.json").write_text("[]")  # it has no weights, so the error must come before any loading
    code, out, error = cli("check", "fruit.json", "--model", "encoder")
    assert (code, out) == (2, "") and "is a sentence encoder" in error and "leave out --model" in error


def test_check_reports_a_missing_model_without_advising_a_flag_that_it_lacks(cli, workdir, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, _, error = cli("check", "fruit.json", "--model", "google-t5/t5-smal")
    assert code == 2 and "Did you mean 'google-t5/t5-small'?" in error and "--method" not in error


def test_training_metrics_reach_tensorboard(run, workdir):
    status = json.loads(run("--method", "o-lora", "--track", "tensorboard", "--json")[1])
    events = EventAccumulator(str(workdir / "out/logs/002-beasts")).Reload()
    recorded = json.loads((workdir / "out/stages/002-beasts/stage.json").read_text())["losses"]
    assert len(recorded) == status["stages"][1]["cost"]["steps"]
    for name in ("loss", "penalty"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx([p[name] for p in recorded], rel=1e-3)


def test_methods_lists_what_each_needs_and_keeps(cli):
    listed = {method["name"]: method for method in json.loads(cli("methods", "--json")[1])}
    assert list(listed) == method_names()
    assert {name for name, method in listed.items() if method["needs_task_id"]} == {"prog-prompt", "per-task"}
    assert {name for name, method in listed.items() if method["keeps_examples"]} == {
        "replay",
        "lora-replay",
        "sparta-replay",
    }
    main_methods = cli("methods")[1].split("\n\n")[1].splitlines()[1:]
    assert [line.split()[0] for line in main_methods] == ["analytic", "routed", "generative-replay"]
    assert "restore_every" in cli("methods", "sparta")[1]
    assert json.loads(cli("methods", "routed", "--json")[1]) == listed["routed"]
    assert "replay" in listed["sparta"]["options"] and "replay" not in listed["routed"]["options"]


def test_none_is_a_word_like_any_other_where_an_option_is_text():
    assert build(ReadOptions, {"text_column": "none", "sheet": None}) == ReadOptions(text_column="none")
    assert methods.resolve("routed", {"tolerance": "none"})[1].tolerance is None
    with pytest.raises(InputError, match="tolerance"):
        methods.resolve("routed", {"tolerance": "auto"})


def test_the_demo_runs_its_methods_and_writes_the_page(cli, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr("everlearn.cli.demo._SETTINGS", {"epochs": 1, "train_size": 16, "test_size": 4})
    code, out, _ = cli("demo", "--out", tmp_path, "--model", tiny_model("t5"))
    assert code == 0 and out.count("Average score") == 3 and "model-written" in out
    assert "anchored" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_demo_leads_with_labels_and_can_be_run_again(cli, tmp_path, small_encoder, monkeypatch):
    monkeypatch.setenv("EVERLEARN_ENCODER", small_encoder)  # on a random one, the gate rightly rejects the second month
    first, again = (cli("demo", "--out", tmp_path) for _ in range(2))
    assert first[:2] == again[:2] and first[0] == 0 and "demo --forgetting" in first[1]
    assert "The weakest labels" in (tmp_path / "desk.html").read_text(encoding="utf-8")


def run_python(code, **environment):
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_help_and_the_commands_without_a_model_never_import_torch(run):
    run()
    commands = [[name, "--help"] for name in COMMANDS]
    commands += [["--help"], ["status", "out"], ["check", "fruit.json"], ["report", "out"], ["streams"]]
    printed = run_python(
        "import sys, contextlib\nfrom everlearn.cli import main\n"
        f"for command in {commands!r}:\n"
        "    with contextlib.suppress(SystemExit):\n        assert main(command) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    assert printed.count("usage:") == len(COMMANDS) + 1


def test_a_shell_completes_commands_and_flags(cli, tmp_path):
    assert "complete" in cli("completion", "bash")[1]
    for line, expected in [("everlearn pre", "predict"), ("everlearn learn d f --max-f", "--max-forget")]:
        environment = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
        run_python(
            "from everlearn.cli import main; main([])",
            **environment,
            _ARGCOMPLETE_STDOUT_FILENAME=str(tmp_path / "out"),
        )
        assert (tmp_path / "out").read_text().strip() == expected


def test_the_example_files_replace_none_of_the_users(cli, tmp_path):
    assert cli("demo", "--files", tmp_path)[0] == cli("demo", "--files", tmp_path)[0] == 0
    (tmp_path / "account.csv").unlink()
    (tmp_path / "shipping.csv").write_text("mine")
    status, _, error = cli("demo", "--files", tmp_path)
    assert status == 2 and "shipping.csv is already there" in error
    assert (tmp_path / "shipping.csv").read_text() == "mine" and not (tmp_path / "account.csv").exists()
