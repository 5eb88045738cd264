"""Every method on a pretend second device: no tensor is left on the CPU, and a step seldom waits for the device."""

from dataclasses import replace

import pretend
import pytest
import tiny
import torch

from everlearn import Learner, methods
from everlearn.config import Settings
from everlearn.learner.backends import method_names
from everlearn.lm.batched import make_engine
from everlearn.lm.loading import add_task
from everlearn.models.decoding import Decoding, LabelTree, SequenceState
from everlearn.training.loop import train

NAMES = [name for name in method_names() if name not in methods.PRESETS]
TEXTS = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 2, seed=2)]


def test_the_pretence_catches_what_a_gpu_would():
    with pretend.second_device() as state:
        there, here = torch.ones(3, device=pretend.DEVICE), torch.ones(3, requires_grad=True)
        for mistake in (lambda: there + here, lambda: torch.cat([there, here]), lambda: here[there.long()]):
            with pytest.raises(RuntimeError, match="one device"):
                mistake()
        with pytest.raises(TypeError, match="numpy"):
            (there * 2).numpy()
        (there[[0, 1, 2]] * here.to(there) * torch.tensor(2.0)).sum().backward()
        assert (here.grad.device.index, state.waits) == (None, [])
        assert (there.cpu() + here.grad).tolist() == [3, 3, 3] and float(there.sum()) == 3
        assert len(state.waits) == 2


@pytest.mark.parametrize(("kind", "name"), [*(("llama", name) for name in NAMES), ("t5", "routed"), ("t5", "sparta")])
def test_it_learns_reloads_and_answers_there_as_on_the_cpu(kind, name, tiny_model, tmp_path, monkeypatch):
    tiny.shorten_general_replies(monkeypatch, "rehearsal")
    model = tiny.model_for(name, tiny_model(kind))
    with pretend.second_device() as state:
        learner = Learner.create(tmp_path, model, name, options=tiny.quick(name), epochs=1, batch_size=4, **tiny.CPU)
        for task in ("fruit", "beasts"):
            learner.learn(tiny.rows(task, 8), task, test=tiny.rows(task, 2, seed=1))
        task = "fruit" if learner.status()["needs_task_id"] else None
        learner = Learner.open(tmp_path, **tiny.CPU)
        answers = learner.predict(TEXTS, task=task)
        assert all(map(state.holds, tiny.base_network(learner).parameters()))
    for answer, on_cpu in zip(answers, Learner.open(tmp_path, **tiny.CPU).predict(TEXTS, task=task), strict=True):
        assert answer == pytest.approx(on_cpu, abs=1e-3)


def pop_waits(state):
    """Return and clear the waits so far, except those inside Transformers, which reads a mask on each pass."""
    waits = [line for line in state.waits if "/transformers/" not in line]
    state.waits.clear()
    return waits


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("name", ["routed", "anchored", "sparta", "o-lora", "seq-ft"])
def test_a_step_of_training_or_of_decoding_waits_once(kind, name, tiny_model):
    with pretend.second_device() as state:
        method = tiny.method_on(tiny_model(kind), name)
        tiny.teach(method, "fruit", epochs=1)
        add_task(method, "beasts", 0)
        rows = tiny.encoded(method, "beasts", 6)
        train(method, [rows], Settings(lr=1e-3))  # which may gather what the penalty needs
        pop_waits(state)
        train(method, [rows[:3], rows[3:]], Settings(lr=1e-3))
        assert len(waits := pop_waits(state)) == 2, waits

        method.backbone.tokens.stop_ids = []
        labels = LabelTree.build(["aaaab", "aaaac"], method.backbone.tokens)
        settings = [{}, {"temperature": 1.0}, {"labels": labels}, {"logprobs": 2}, {"max_new_tokens": 2}]
        engine = make_engine(method)
        engine.add(
            [
                SequenceState(replace(rows[0], answer=()), Decoding(**{"max_new_tokens": 9} | extra))
                for extra in settings
            ]
        )
        pop_waits(state)
        for _ in range(3):
            engine.step()
        assert len(waits := pop_waits(state)) == 3, waits
