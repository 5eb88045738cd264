"""What could identify a row is in private/, serving never needs it, and what is erased leaves no trace."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from faults import interrupt
from safetensors.torch import load, load_file

from everlearn import ForgettingError, InputError, Learner
from everlearn.data.task import Example, digest
from everlearn.store import files, private
from everlearn.store.folder import Folder
from everlearn.store.records import KEYS_FILE, PRIVATE_FILES
from everlearn.store.writer import FolderWriter

TEXTS = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 3, seed=5)] + ["12 + 30 = ?"]
STORED = Path(__file__).parents[1] / "fixtures"


def create(path, method, tiny_model):
    model = tiny_model("llama")
    if method == "analytic":
        return tiny.classifier(path)
    return Learner.create(path, model, method, epochs=1, **tiny.CPU)


def notes():
    return [
        {"question": row["text"], "answer": f"note {n}: {row['label']} it is."}
        for n, row in enumerate(tiny.rows("tools"))
    ]


@pytest.fixture(scope="module", params=["analytic", "routed"])
def taught(request, tiny_model, tmp_path_factory):
    learner = create(path := tmp_path_factory.mktemp("taught") / "desk", request.param, tiny_model)
    for task in ("fruit", "beasts"):
        learner.learn(tiny.rows(task), task, keep_test=True, save_predictions=True, max_forget=100)
    learner.learn(tiny.rows("tools") if request.param == "analytic" else notes(), "tools", max_forget=100)
    return path


@pytest.fixture
def desk(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "desk")


def stored(path, *, with_private=True):
    """Every name and byte in the folder."""
    paths = [file.relative_to(path) for file in sorted(path.rglob("*")) if file.is_file()]
    return b"".join(bytes(p) + (path / p).read_bytes() for p in paths if with_private or p.parts[0] != "private")


def answers(path):
    return Learner.open(path, **tiny.CPU).predict(TEXTS, max_new_tokens=3)


def assert_nothing_public_identifies_a_row(source, path):
    folder, public = Folder(source), stored(path, with_private=False)
    for stage in folder.stages():
        hashes = re.findall(rb"[0-9a-f]{16}", folder.read(stage, KEYS_FILE)) if KEYS_FILE in stage.files else []
        whole = [stage.identity, stage.tasks[0].train_sha256, stage.tasks[0].test_sha256]
        assert not any(value in public for value in [*hashes, *(text.encode() for text in whole if text)])
    assert not {file.name for file in path.glob("stages/*/*")} & PRIVATE_FILES.keys()
    assert not any("scatter" in name for file in path.glob("stages/*/*.safetensors") for name in load_file(file))
    assert b"taste this" not in public


def test_nothing_outside_private_identifies_a_row(desk):
    assert_nothing_public_identifies_a_row(desk, desk)
    assert len(Folder(desk).stages()[0].tasks[0].train_sha256) == 64


def test_a_stage_of_one_row_cannot_be_guessed_from_a_hash(tiny_model, tmp_path):
    learner = create(tmp_path, "analytic", tiny_model)
    learner.learn(tiny.rows("fruit"), "fruit")
    learner.learn([{"text": "my PIN is 4821", "label": "sour"}], "fruit")
    guesses = [digest([Example("my PIN is 4821", "sour")])]
    guesses += [hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("private/stages/002/*")]
    assert len(guesses) == 4 and not any(guess.encode() in stored(tmp_path, with_private=False) for guess in guesses)


@pytest.mark.parametrize("how", ["export", "delete"])
def test_a_copy_without_private_answers_and_refuses_to_change(desk, tmp_path, cli, how):
    copy, expected = tmp_path / "copy", Learner.open(desk).status()
    if how == "export":
        assert cli("export", desk, copy, "--format", "learner")[0] == 0
    else:
        shutil.copytree(desk, copy, ignore=shutil.ignore_patterns("private"))
    learner = Learner.open(copy, **tiny.CPU)
    assert answers(copy) == answers(desk) and cli("status", copy)[0] == 0
    status = learner.status()
    assert [status[key] for key in ("matrix", "scores")] == [expected[key] for key in ("matrix", "scores")]
    assert (status["private"], status["keeps_examples"], expected["keeps_examples"]) == ("absent", False, True)
    assert learner.evaluate(tiny.rows("fruit", 6, seed=3))["rows"] == 6
    assert cli("report", copy, "--out", tmp_path / "page.html")[0] == 0
    for change in (lambda: learner.learn(tiny.rows("fruit", 9, 1), "more"), lambda: learner.forget("fruit")):
        with pytest.raises(InputError, match="no private/ folder"):
            change()
    assert learner.rollback("beasts")["tasks"] == ["fruit", "beasts"] and not (copy / "private").exists()


def test_another_learners_private_folder_is_refused(desk, tmp_path, tiny_model):
    create(tmp_path / "other", "analytic", tiny_model)
    shutil.rmtree(desk / "private")
    shutil.copytree(tmp_path / "other/private", desk / "private")
    with pytest.raises(InputError, match="another learner"):
        Learner.open(desk, **tiny.CPU).forget("fruit")


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_a_key_encrypts_private_and_serving_needs_none(method, tiny_model, tmp_path, monkeypatch, cli):
    monkeypatch.setenv("EVERLEARN_KEY", "correct horse")
    monkeypatch.setattr(private, "_CHUNK_BYTES", 4096)
    learner = create(desk := tmp_path / "desk", method, tiny_model)
    assert learner.learn(tiny.rows("fruit"), "fruit", keep_test=True)["private"] == "encrypted"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FolderWriter, "add_stage", interrupt)
        learner.learn(tiny.rows("beasts"), "beasts")
    assert not re.search(rb"sweet|taste this|dtype|beasts", stored(desk / "private"))
    expected = answers(desk)
    for key, words in (("", "Set EVERLEARN_KEY"), ("wrong", "not the key")):
        monkeypatch.setenv("EVERLEARN_KEY", key)
        assert answers(desk) == expected and cli("status", desk)[0] == 0
        with pytest.raises(InputError, match=words):
            Learner.open(desk, **tiny.CPU).learn(tiny.rows("beasts"), "beasts")
    monkeypatch.setenv("EVERLEARN_KEY", "correct horse")
    assert Learner.open(desk, **tiny.CPU).learn(tiny.rows("beasts"), "beasts")["tasks"] == ["fruit", "beasts"]
    assert learner.forget("fruit")["tasks"] == ["beasts"]


def test_an_empty_key_is_refused(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("EVERLEARN_KEY", "")
    with pytest.raises(InputError, match="EVERLEARN_KEY is empty"):
        create(tmp_path / "desk", "analytic", tiny_model)


def test_a_damaged_private_file_is_named_and_does_not_stop_serving(desk, cli):
    expected = answers(desk)
    next(desk.glob("private/stages/001/*-rows.json")).write_text("{}")
    status, _, error = cli("status", desk)
    assert status == 2 and "rows.json is damaged" in error and answers(desk) == expected


@pytest.mark.parametrize("name", ["format_1/routed", "format_2/routed", "format_2/analytic", "format_2/lwf"])
def test_an_old_folder_is_exported_and_upgraded_without_changing_an_answer(name, tmp_path, monkeypatch):
    monkeypatch.chdir((STORED / name).parent)
    learner = Learner.open(desk := shutil.copytree(STORED / name, tmp_path / "desk"), **tiny.CPU)
    expected, before = answers(desk), learner.status()
    learner.export(tmp_path / "copy", format="learner")
    assert before["private"] == "not separated" and stored(desk) == stored(STORED / name)
    after = learner.rollback(2)
    assert after["private"] == "unencrypted" and json.loads((desk / "learner.json").read_text())["format"] == 3
    assert [after[key] for key in ("matrix", "undone")] == [before[key] for key in ("matrix", "undone")]
    for path in (desk, tmp_path / "copy"):
        assert answers(path) == expected
        assert_nothing_public_identifies_a_row(STORED / name, path)
    if "lwf" not in name:
        assert learner.forget("fruit")["tasks"] == ["beasts"] and b"sweet" not in stored(desk)


def test_a_forgotten_task_leaves_no_trace_and_stays_forgotten(desk):
    learner = Learner.open(desk, **tiny.CPU)
    (desk / "logs/001-fruit").mkdir(parents=True)
    (desk / "logs/001-fruit/events").touch()
    learner.rollback("beasts")
    status = learner.forget("fruit")
    assert status == learner.forget("fruit") and status["undone"] == [{"number": 3, "tasks": ["tools"]}]
    traces = [b"fruit", b"sweet", hashlib.sha256(b"fruit").hexdigest()[:8].encode()]
    assert not any(trace in stored(desk) for trace in traces) and not (desk / "private/stages/001").exists()
    assert learner.rollback(3)["tasks"] == ["beasts", "tools"] and answers(desk)[3]["task"] in ("beasts", None)
    call = {"keep_test": True, "save_predictions": True, "max_forget": 100}
    with pytest.raises(InputError, match="relearn=True"):
        learner.learn(tiny.rows("fruit"), "fruit", **call)
    assert learner.learn(tiny.rows("fruit"), "fruit", relearn=True, **call)["tasks"][-1] == "fruit"


def test_a_label_that_only_erased_rows_had_is_not_named_by_a_later_stage(tiny_model, tmp_path):
    learner = create(tmp_path, "analytic", tiny_model)
    secret = [row | {"label": "embargo"} for row in tiny.rows("beasts", 8)]
    learner.learn(tiny.rows("fruit") + secret, "all")
    learner.learn(tiny.rows("fruit") + [row | {"label": "wild"} for row in secret], "all", max_forget=100)
    assert b"embargo" in (tmp_path / "stages/002-all/stage.json").read_bytes()
    learner.forget(rows=[row["text"] for row in secret])
    assert b"embargo" not in stored(tmp_path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ForgettingError])
def test_a_stage_that_was_never_committed_is_listed_and_can_be_forgotten(failure, tiny_model, tmp_path, monkeypatch):
    learner = create(tmp_path, "routed", tiny_model)
    learner.learn(tiny.rows("fruit", 60), "fruit", epochs=4, lr=0.01)
    before = stored(tmp_path / "private")
    rival = [row | {"label": "tart"} for row in tiny.rows("fruit", 60, 3) if row["label"] == "sour"]
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(FolderWriter, "add_stage", interrupt)
        learner.learn(rival + tiny.rows("tools"), "rival", max_forget=100 * (failure is KeyboardInterrupt))
    [listed] = learner.status()["interrupted" if failure is KeyboardInterrupt else "refused"]
    assert listed["tasks"] == ["rival"] and list(tmp_path.glob("private/unfinished/*/checkpoint.safetensors"))
    status = learner.forget("rival")
    assert status["interrupted"] == status["refused"] == [] and stored(tmp_path / "private") == before


def test_rollback_erases_nothing_if_its_target_is_damaged(desk):
    (desk / "stages/001-fruit/state.safetensors").write_bytes(b"cut short")
    before = stored(desk)
    with pytest.raises(InputError, match="is damaged"):
        Learner.open(desk).rollback("beasts", erase=True)
    assert stored(desk) == before


def test_status_never_reports_damage_while_forget_moves_files(desk, tmp_path, monkeypatch):
    """The erasure is run to its end between any two of the reads that `status` makes."""
    from everlearn.store.status import status

    before, read_json, outcomes = status(Folder(desk)), files.read_json, []
    after = Learner.open(erased := shutil.copytree(desk, tmp_path / "erased"), **tiny.CPU).forget("fruit")
    for moment in range(1, 40, 3):
        copy, reads = shutil.copytree(desk, tmp_path / f"copy-{moment}"), []

        def racing(path, copy=copy, reads=reads, moment=moment):
            reads.append(path)
            if len(reads) == moment:
                shutil.rmtree(copy)
                shutil.copytree(erased, copy)
            return read_json(path)

        monkeypatch.setattr(files, "read_json", racing)
        outcomes.append([before, after].index(status(Folder(copy), verify=True)))
    assert outcomes.count(1) > 5


def test_an_exported_router_holds_no_statistics_of_rows(tiny_model, tmp_path):
    pytest.importorskip("peft")
    learner = create(tmp_path / "desk", "routed", tiny_model)
    learner.learn(notes(), "notes")
    learner.export(tmp_path / "out")
    tensors = load((tmp_path / "out/router.safetensors").read_bytes())
    assert not any("scatter" in name or "vectors" in name for name in tensors)
    assert torch.allclose(tensors["0.held_out"], tensors["0.held_out"].round(decimals=3), atol=1e-6)
