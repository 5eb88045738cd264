"""What follows training, for a learner that was taught on a GPU."""

import pytest
import tiny

from everlearn import Learner

pytestmark = tiny.needs_cuda
TEXTS = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 3, seed=2)]


def taught(path, model, name, **hardware):
    learner = Learner.create(path / "learner", model, name, **tiny.CUDA | hardware, epochs=2, lr_scale=3)
    for task in ("fruit", "beasts"):
        learner.learn(tiny.rows(task, 16), task, test=tiny.rows(task, 2, seed=1))
    return learner


def answers(learner):
    return [one["prediction"] for one in learner.predict(TEXTS)]


@pytest.mark.parametrize("name", ["routed", "anchored", "sparta", "cp-rank", "seq-ft"])
def test_a_cpu_gives_its_answers_and_teaches_it_further(model, name, tmp_path):
    on_gpu = taught(tmp_path, model, name)
    on_cpu = Learner.open(tmp_path / "learner", **tiny.CPU)
    assert answers(on_cpu) == answers(on_gpu)
    on_cpu.learn(tiny.rows("tools", 8), "tools", test=tiny.rows("tools", 2, seed=1))
    assert answers(Learner.open(tmp_path / "learner", **tiny.CUDA)) == answers(on_cpu)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("name", "format"), [("routed", "peft"), ("anchored", "merged")])
def test_its_export_gives_its_answers(model, name, format, precision, tmp_path):
    pytest.importorskip("peft")
    check = taught(tmp_path, model, name, precision=precision).export(tmp_path / "out", format=format)["check"]
    assert all(score["export"] == score["learner"] for score in check["scores"].values())
    assert precision == "bf16" or check["same_answers"] == check["prompts"]


@pytest.mark.parametrize("name", ["routed", "anchored", "sparta", "cp-rank"])
def test_it_has_the_analyses_that_it_has_on_a_cpu(model, name, tmp_path):
    on_gpu = taught(tmp_path, model, name).analyze()
    on_cpu = Learner.open(tmp_path / "learner", **tiny.CPU).analyze()
    assert (on_gpu.keys(), on_gpu["skipped"]) == (on_cpu.keys(), on_cpu["skipped"])


@pytest.mark.parametrize("name", ["routed", "sparta"])
def test_as_a_transformers_model_it_writes_what_it_writes_on_a_cpu(model, name, tmp_path):
    written = []
    for learner in (taught(tmp_path, model, name), Learner.open(tmp_path / "learner", **tiny.CPU)):
        live = learner.model()
        batch = learner.tokenizer(TEXTS, padding=True, return_tensors="pt").to(live.device)
        written.append(live.generate(**batch, max_new_tokens=4, do_sample=False).tolist())
    assert written[0] == written[1]
