"""The LoRA baselines and anchored, against PEFT and against literal versions of their penalties."""

import peft
import pytest
import tiny
import torch
import transformers

from everlearn import Learner
from everlearn.components import moments
from everlearn.methods import anchoring


def test_the_first_task_of_the_lora_methods_is_one_algorithm(model):
    results = []
    for name in ("seq-lora", "inc-lora", "o-lora", "anchored", "routed"):
        method = tiny.method_on(model, name, targets="qv")
        tiny.teach(method, "fruit", lr=5e-3)
        results.append(tiny.logits(method, tiny.encoded(method, "fruit")))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_stacked_adapters_equal_the_sum_of_their_updates_in_the_weights(tiny_model, kind):
    method, plain = (tiny.method_on(tiny_model(kind), "inc-lora", targets="all") for _ in range(2))
    for task in tiny.TASKS:
        tiny.teach(method, task, weight_decay=0.1)
        for lora, other in zip(method.loras, plain.loras, strict=True):
            update = 4 * lora.B.detach() @ lora.A.detach()
            other.layer.module.weight += update.T if kind == "gpt2" else update
    rows = tiny.encoded(method, "fruit")
    torch.testing.assert_close(tiny.logits(method, rows), tiny.logits(plain, rows), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(("form", "power"), [("absolute", 1), ("squared", 2)])
def test_o_loras_penalty_on_non_square_weights(model, form, power):
    method, history = tiny.method_on(model, "o-lora", form=form, norm_penalty=0.1), []
    for task in tiny.TASKS:
        log = tiny.teach(method, task).log
        history.append([lora.A.detach().clone() for lora in method.loras])
    expected = sum(
        0.5 * abs(torch.dot(old_row, new_row)) ** power
        for earlier in history[:2]
        for old, new in zip(earlier, history[2], strict=True)
        for old_row in old
        for new_row in new
    ) + sum(0.1 * (lora.A.norm() + lora.B.norm()) for lora in method.loras)
    torch.testing.assert_close(method.penalty(), expected, rtol=1e-4, atol=0)
    assert log[-1]["penalty"] > 0 and log[-1]["penalty_grad_norm"] > 0


def test_o_loras_penalty_keeps_the_new_inputs_orthogonal_to_the_old(tiny_model):
    def overlap(name):
        method = tiny.method_on(tiny_model("llama"), name)
        for task in ("fruit", "beasts"):
            tiny.teach(method, task, epochs=8, schedule="linear", lr=1e-2)
        return sum((lora.earlier.A @ lora.A.T).abs().sum() for lora in method.loras)

    assert overlap("o-lora") < 0.2 * overlap("inc-lora")


@pytest.mark.parametrize("max_entries", [2**28, 1])
def test_anchoreds_penalty_is_the_relative_change_of_outputs_on_old_inputs(model, max_entries, monkeypatch):
    monkeypatch.setattr(moments, "_MAX_ENTRIES", max_entries)
    method, old = tiny.method_on(model, "anchored", targets="all", strength=2.0), []
    for task in ("fruit", "beasts"):
        tiny.teach(method, task)
        old.append(tiny.layer_traffic(method, task))
    tiny.teach(method, "tools", end=False)
    expected = 0.0
    for lora in method.loras:
        moved = sum((task[lora][0] @ (4 * lora.B @ lora.A).T).square().sum(dim=1).mean() for task in old)
        size = sum(task[lora][1].square().sum(dim=1).mean() for task in old) / 2
        expected += 2.0 * moved / size
    torch.testing.assert_close(method.penalty(), expected, rtol=1e-3, atol=0)


def test_a_bounded_moment_keeps_its_top_directions_and_its_trace():
    torch.manual_seed(0)
    x = torch.randn(200, 12) * torch.arange(1, 13)
    second, moment = x.T @ x / 200, anchoring.Moment(12, directions=3)
    moment.add(second)
    kept = moment.F @ moment.F.T + moment.rest * torch.eye(12)
    top = torch.linalg.eigh(second)[1][:, -3:]
    assert moment.F.shape == (12, 3)
    torch.testing.assert_close(kept @ top, second @ top, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(kept.trace(), second.trace())


def test_anchoring_on_general_text_holds_the_model_to_it(model, tmp_path):
    general = [{"text": row["text"]} for row in tiny.rows("tools")]
    drifts = []
    for folder, anchor in (("free", None), ("held", general)):
        learner = Learner.create(tmp_path / folder, model, "anchored", options={"strength": 100}, **tiny.CPU)
        learner.learn(tiny.rows("fruit"), "fruit", anchor=anchor, epochs=6)
        method = learner._backend.predictor().method
        rows = tiny.encoded(method, "tools")
        with method.backbone.unadapted():
            base = tiny.logits(method, rows)
        drifts.append((tiny.logits(method, rows) - base).norm())
    assert drifts[1] < 0.5 * drifts[0]


@pytest.mark.parametrize("name", ["routed", "routed-full", "anchored", "seq-lora", "o-lora", "cp-rank"])
def test_a_peft_lora_is_adopted_with_equal_logits_and_can_be_built_on(tiny_model, name, tmp_path):
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"layers.1.self_attn.q_proj": 3}, "alpha_pattern": {"q_proj": 7}}
    config = peft.LoraConfig(r=5, target_modules=["q_proj", "up_proj"], init_lora_weights=False, **patterns)
    peft_model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama")), config)
    peft_model.save_pretrained(tmp_path / "lora")
    learner = Learner.create(tmp_path / "learner", tiny_model("llama"), name, options={"targets": "all"}, **tiny.CPU)
    assert learner.learn(tiny.rows("fruit"), "fruit", adopt=tmp_path / "lora")["stages"][0]["cost"]["steps"] == 0
    learner = Learner.open(tmp_path / "learner", **tiny.CPU)
    method = learner._backend.predictor().method
    row = tiny.encoded(method, "fruit", 1)[0]
    expected = peft_model(torch.tensor([row.prompt + row.answer[:-1]])).logits[0, -len(row.answer) :]
    torch.testing.assert_close(tiny.logits(method, [row]), expected, atol=1e-4, rtol=1e-4)
    assert learner.learn(tiny.rows("beasts"), "beasts", epochs=1)["tasks"] == ["fruit", "beasts"]
