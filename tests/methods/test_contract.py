"""What every method must do. A method inherits all of this by being in the table."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import load_file

from everlearn import Learner, methods
from everlearn.models.generation import Decoding, generate
from everlearn.training import loop
from everlearn.training.gradient import compute_gradient

pytestmark = pytest.mark.parametrize("name", methods.names())


def quick(name):
    """Options that make a method's rare events happen within a few steps."""
    return {
        "sparta": {"restore_every": 2, "restore": 0.2},
        "cp-rank": {"threshold": 1.0},
        "lfpt5": {"length": 8},
        "sapt": {"samples": 0.3, "sample_tokens": 12},
    }.get(name, {})


def create(path, model, name, **settings):
    return Learner.create(path, model, name, options=quick(name), **tiny.CPU, **settings)


def learn(learner, task, count=10, **settings):
    return learner.learn(tiny.rows(task, count), task, test=tiny.rows(task, 4, seed=1), **settings)


def final_state(folder):
    return load_file(sorted(folder.glob("stages/*/state.safetensors"))[-1])


def assert_identical(left, right):
    assert left.keys() == right.keys()
    assert [key for key in left if not torch.equal(left[key], right[key])] == []


def in_second_task(model, name, hardware=None):
    """A method in the middle of task 2, where its penalty and its frozen parts are at work."""
    torch.manual_seed(0)
    method = tiny.method_on(model, name, hardware, **quick(name))
    tiny.teach(method, "fruit")
    tiny.teach(method, "beasts", end=False)
    return method


def gradient(method, rows):
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    method.backbone.set_training(True)
    torch.manual_seed(0)
    compute_gradient(method, parameters, rows)
    return torch.cat([parameter.grad.flatten() for parameter in parameters])


def assert_same_gradient(found, expected):
    assert expected.norm() > 0
    assert (found - expected).norm() <= 1e-4 * expected.norm()


def test_it_learns_each_of_two_tasks(model, name):
    method = tiny.method_on(model, name)
    for task in ("fruit", "beasts"):
        losses = [entry["loss"] for entry in tiny.teach(method, task, epochs=10).log]
        assert sum(losses[-4:]) < 0.97 * sum(losses[:4])


def test_a_reloaded_learner_answers_and_goes_on_learning_identically(model, name, tmp_path):
    texts = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 3, seed=2)]
    kept = create(tmp_path / "kept", model, name, epochs=2, batch_size=4, weight_decay=0.1)
    reopened = create(tmp_path / "reopened", model, name, epochs=2, batch_size=4, weight_decay=0.1)
    for task in tiny.TASKS:
        learn(kept, task)
        learn(reopened, task)
        reopened = Learner.open(tmp_path / "reopened", **tiny.CPU)
    assert_identical(final_state(tmp_path / "kept"), final_state(tmp_path / "reopened"))
    task = "fruit" if kept.status()["needs_task_id"] else None
    assert reopened.predict(texts, task=task) == kept.predict(texts, task=task)


def test_resuming_in_the_second_epoch_of_task_two_gives_the_same_weights(model, name, tmp_path, monkeypatch):
    settings = {"epochs": 3, "batch_size": 4, "model_dropout": True}
    unbroken, broken = (create(tmp_path / folder, model, name, **settings) for folder in ("unbroken", "broken"))
    learn(unbroken, "fruit")
    learn(broken, "fruit")
    steps = learn(unbroken, "beasts")["stages"][1]["cost"]["steps"]
    calls = []

    def interrupted_once(*arguments):
        calls.append(arguments)
        if len(calls) == steps // 2 + 1:
            raise KeyboardInterrupt
        return compute_gradient(*arguments)

    monkeypatch.setenv("EVERLEARN_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(loop, "compute_gradient", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        learn(broken, "beasts")
    assert broken.status()["tasks"] == ["fruit"]
    learn(Learner.open(tmp_path / "broken", **tiny.CPU), "beasts")
    assert len(calls) == steps + 1
    assert_identical(final_state(tmp_path / "unbroken"), final_state(tmp_path / "broken"))


def test_a_row_is_treated_the_same_alone_and_beside_a_long_one(model, name):
    method = in_second_task(model, name)
    short, long = tiny.encoded(method, "beasts", 2)
    long = replace(long, prompt=long.prompt * 12, query=long.query * 12, answer=long.answer * 3)
    alone, beside = tiny.logits(method, [short]), tiny.logits(method, [short, long])
    torch.testing.assert_close(beside[: len(alone)], alone, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        written = [
            generate(method.backbone, method.condition(rows), [Decoding(max_new_tokens=4)] * len(rows))[0].tokens
            for rows in ([replace(short, answer=())], [replace(short, answer=()), replace(long, answer=())])
        ]
    assert written[0] == written[1]


def test_the_gradient_ignores_micro_batches_and_checkpointing(model, name):
    method = in_second_task(model, name)
    rows = tiny.encoded(method, "beasts", 7)
    rows[0] = replace(rows[0], answer=rows[0].answer[:1])
    rows[1] = replace(rows[1], answer=rows[1].answer * 25)
    whole = gradient(method, rows)
    method.backbone.micro_tokens = 1
    assert_same_gradient(gradient(method, rows), whole)
    recomputing = in_second_task(model, name, {"checkpointing": True})
    recomputing.restore(method.state())
    assert_same_gradient(gradient(recomputing, rows), whole)


def test_only_methods_that_say_so_change_the_base_model_or_keep_text(model, name, tmp_path):
    learner = create(tmp_path, model, name, epochs=1, weight_decay=0.1)
    method = learner.predictor().method
    before = {key: tensor.clone() for key, tensor in method.backbone.model.state_dict().items()}
    learn(learner, "fruit")
    status = learn(learner, "beasts")
    after = method.backbone.model.state_dict()
    assert after.keys() == before.keys()
    assert any(not torch.equal(before[key], after[key]) for key in before) == (method.traits.trains == "weights")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (tiny.OPENINGS["fruit"].encode() in stored) == status["keeps_examples"]
    assert any(kept.startswith("TEXT") for kept in status["keeps"]) == status["keeps_examples"]
    assert str(tmp_path).encode() not in stored
    json.dumps(status, allow_nan=False)
