"""Nothing is lost to a kill, a full disk, a NaN or a second writer, and damage is named."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
from contextlib import nullcontext
from multiprocessing import forkserver
from pathlib import Path

import pytest
import tiny
from faults import fail_at_write, forget_first, forget_rows, interrupt, killed_at_write, second_task
from safetensors.torch import load_file, save_file

from everlearn import InputError, Learner
from everlearn.backend.values import LearnerSpec
from everlearn.config import Hardware
from everlearn.errors import EverlearnError
from everlearn.learner.backends import create_backend
from everlearn.methods.base import Method
from everlearn.store import files
from everlearn.store.writer import FolderWriter


@pytest.fixture
def desk(tiny_model, tmp_path):
    learner = Learner.create(tmp_path / "desk", tiny_model("t5"), **tiny.CPU)
    learner.learn(tiny.rows("fruit"), "fruit", epochs=1, keep_test=True)
    return tmp_path / "desk"


def weights_and_scores(folder):
    states = [path.read_bytes() for path in sorted(folder.glob("stages/*/*.safetensors"))]
    names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
    return states, names, Learner.open(folder).status()["matrix"]


def killed(desk, command):
    """Copies of the learner, in which the command was killed at its first write, its second, and so on."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["faults"])
    with pytest.MonkeyPatch.context() as patch:  # the fork server does not inherit sys.path
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
        forkserver.ensure_running()
    for count in range(1, 100):
        folder = shutil.copytree(desk, desk.with_name(f"killed-{count}"))
        process = context.Process(target=killed_at_write, args=(folder, count, command))
        process.start()
        process.join()
        if process.exitcode == 0:
            return
        assert process.exitcode == -signal.SIGKILL
        yield count, folder


def test_forget_killed_at_any_write_has_happened_whole_or_not_at_all(desk, tmp_path):
    tart = [row | {"label": "tart"} for row in tiny.rows("fruit", 24, 3) if row["label"] == "sour"]
    Learner.open(desk, **tiny.CPU).learn(tart + tiny.rows("tools"), "tools", epochs=1, max_forget=100, keep_test=True)
    before, after = second_task(desk), forget_first(shutil.copytree(desk, tmp_path / "unbroken"))
    found = []
    for count, folder in killed(desk, forget_first):
        found.append([before, after].index(Learner.open(folder).status()))
        assert forget_first(folder) == after
        assert weights_and_scores(folder) == weights_and_scores(tmp_path / "unbroken"), count
    assert set(found) == {0, 1} and found == sorted(found)


def test_an_erasure_killed_at_any_write_has_reached_every_stage_or_none(tiny_model, tmp_path):
    desk = tmp_path / "desk"
    tiny.classifier(desk, features=16).learn(tiny.rows("fruit"), "fruit")
    before, after = second_task(desk), forget_rows(shutil.copytree(desk, tmp_path / "unbroken"))
    found = []
    for count, folder in killed(desk, forget_rows):
        learner = Learner.open(folder, **tiny.CPU)
        found.append([before, after].index(learner.status()))
        assert learner.predict("look there wolf shark")[0]["prediction"] == "wild"
        with pytest.raises(InputError, match="already forgotten") if found[-1] else nullcontext():
            forget_rows(folder)
        assert weights_and_scores(folder) == weights_and_scores(tmp_path / "unbroken"), count
    assert set(found) == {0, 1} and found == sorted(found)


def test_a_real_kill_at_any_write_resumes_to_identical_weights(desk, tmp_path):
    second_task(shutil.copytree(desk, tmp_path / "unbroken"))
    for count, folder in killed(desk, second_task):
        assert Learner.open(folder, **tiny.CPU).predict("taste this mango", task="fruit")[0]["task"] == "fruit"
        second_task(folder)
        assert weights_and_scores(folder) == weights_and_scores(tmp_path / "unbroken"), count
    assert 20 < count < 99


@pytest.mark.parametrize("count", [1, 4, 7, 9])
def test_a_full_disk_leaves_the_last_stage_usable(desk, tmp_path, monkeypatch, count):
    second_task(shutil.copytree(desk, tmp_path / "unbroken"))

    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="space"):
        patch.setattr(files, "_sync", fail_at_write(count, full))
        second_task(desk)
    assert not list(desk.rglob(".tmp*"))
    assert Learner.open(desk, **tiny.CPU).predict("mango", task="fruit")[0]["task"] == "fruit"
    second_task(desk)
    assert weights_and_scores(desk) == weights_and_scores(tmp_path / "unbroken")


def test_a_nan_at_step_three_fails_and_keeps_the_last_good_state(desk, monkeypatch):
    learner, loss, calls = Learner.open(desk, **tiny.CPU), Method.loss, []
    before = learner.status(), learner.predict("mango")

    def poisoned(method, rows):
        calls.append(None)
        return loss(method, rows) * (float("nan") if len(calls) == 3 else 1)

    monkeypatch.setattr(Method, "loss", poisoned)
    with pytest.raises(EverlearnError, match="not finite at step 3"):
        learner.learn(tiny.rows("beasts"), "beasts", batch_size=2)
    assert (learner.status(), learner.predict("mango")) == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_a_first_task_that_fails_before_any_checkpoint_leaves_no_folder(error, tiny_model, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(Method, "begin_task", fail)
    learner = Learner(create_backend(tmp_path / "new", LearnerSpec(tiny_model("t5"), "seq-lora"), Hardware(**tiny.CPU)))
    with pytest.raises(error):
        learner.learn(tiny.rows("fruit"), "fruit")
    assert not (tmp_path / "new").exists()


def test_a_second_writer_is_refused_and_readers_do_not_wait(desk):
    with FolderWriter(desk).locked():
        with pytest.raises(InputError, match="Another process is writing"):
            second_task(desk)
        assert Learner.open(desk, **tiny.CPU).predict("mango", task="fruit")[0]["task"] == "fruit"
    assert second_task(desk)["tasks"] == ["fruit", "beasts"]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def drop_a_tensor(path):
    save_file(dict(list(load_file(path).items())[1:]), path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("state.safetensors", flip_a_byte),
        ("state.safetensors", drop_a_tensor),
        ("state.safetensors", Path.unlink),
        ("stage.json", lambda path: path.write_text("{")),
        ("stage.json", lambda path: path.write_text("[]")),
        ("stage.json", Path.unlink),
    ],
)
def test_damage_is_named_and_can_be_rolled_back(desk, cli, name, damage):
    second_task(desk)
    damage(desk / "stages" / "002-beasts" / name)
    for command in (["predict", desk, "mango"], ["status", desk]):
        status, out, error = cli(*command)
        assert (status, out) == (2, "") and f"{Path('002-beasts', name)} is damaged" in error
    assert cli("rollback", desk, "--to", "fruit")[0] == 0
    assert cli("predict", desk, "mango")[0] == 0


def test_a_missing_stage_and_a_damaged_checkpoint_are_named(desk, caplog, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(FolderWriter, "add_stage", interrupt)
        second_task(desk)
    next(desk.glob("private/unfinished/*/checkpoint.safetensors")).write_bytes(b"junk")
    second_task(desk)
    assert "checkpoint.safetensors is damaged" in caplog.text
    shutil.rmtree(desk / "stages" / "001-fruit")
    with pytest.raises(InputError, match="stage 001 is missing"):
        Learner.open(desk).status()


@pytest.mark.parametrize("scores_too", [False, True])
def test_a_missing_last_stage_never_passes_for_a_shorter_history(desk, cli, scores_too):
    second_task(desk)
    for part in ["stages/002-beasts", "scores/002"][: 1 + scores_too]:
        shutil.rmtree(desk / part)
    for command in (["predict", desk, "mango"], ["status", desk], ["rollback", desk, "--to", 2]):
        status, _, error = cli(*command)
        assert status == 2 and "stage 002 is missing" in error
    assert cli("rollback", desk, "--to", "fruit")[0] == 0 and second_task(desk)["tasks"] == ["fruit", "beasts"]


@pytest.mark.skipif(os.name != "posix", reason="there is no umask")
@pytest.mark.parametrize("mask", [0o022, 0o007])
def test_only_what_is_private_is_less_readable_than_the_umask_says(tiny_model, tmp_path, mask):
    before = os.umask(mask)
    try:
        learner = Learner.create(tmp_path / "desk", tiny_model("t5"), **tiny.CPU)
        learner.learn(tiny.rows("fruit"), "fruit", epochs=1)
        learner.export(tmp_path / "adapters")
        learner.export(tmp_path / "merged", format="merged", task="fruit")
    finally:
        os.umask(before)
    paths = [path for path in tmp_path.rglob("*") if path.name != ".lock"]
    public, private = (
        {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths if ("private" in path.parts) == side}
        for side in (False, True)
    )
    assert public == {(True, 0o777 & ~mask), (False, 0o666 & ~mask)} and private == {(True, 0o700), (False, 0o600)}


def edit_header(desk, **changes):
    header = json.loads((desk / "learner.json").read_text())
    (desk / "learner.json").write_text(json.dumps(header | changes))


def test_another_base_model_never_answers_in_the_learners_place(desk, tmp_path):
    edit_header(desk, model=tiny.save_model("t5", tmp_path / "other", seed=1))
    with pytest.raises(InputError, match="no longer the base model"):
        Learner.open(desk, **tiny.CPU).predict("mango")


def test_a_learner_with_no_task_does_not_answer(tiny_model, tmp_path):
    with pytest.raises(InputError, match="no task yet"):
        Learner.create(tmp_path, tiny_model("t5"), **tiny.CPU).predict("mango")


def test_a_later_format_asks_for_an_upgrade(desk):
    edit_header(desk, format=99, added_later=True)
    with pytest.raises(InputError, match="Upgrade"):
        Learner.open(desk)
