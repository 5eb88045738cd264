"""Drift from the base model, its gate, and self-rehearsal."""

import pytest
import tiny
import torch
import transformers

from everlearn import ForgettingError, InputError, Learner
from everlearn.data.general_prompts import prompts
from everlearn.lm import drift as lm_drift
from everlearn.models import files

ROWS = [{"text": row["text"], "output": f"lime {row['text']}"} for row in tiny.rows("fruit", 16)]


def taught(folder, model, method, limit=None, **options):
    learner = Learner.create(folder, model, method, options=options, epochs=6, lr=3e-3, **tiny.CPU)
    learner.learn(ROWS, "echo", max_drift=limit)
    return learner


def test_drift_is_the_share_of_the_base_replies_tokens_that_change(tiny_model, tmp_path, cli):
    learner = taught(tmp_path, tiny_model("llama"), "seq-ft")
    base, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama")), learner.tokenizer
    changed = []
    for prompt in lm_drift.prompts("drift"):
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt.text}], add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        whole = base.generate(
            ids, max_new_tokens=32, do_sample=False, eos_token_id=learner._backend.predictor().tokens.stop_ids
        )
        with torch.no_grad():
            preferred = (
                learner._backend.predictor().backbone.model(whole).logits[0, ids.shape[1] - 1 : -1].argmax(dim=1)
            )
        changed += (preferred != whole[0, ids.shape[1] :]).tolist()
    [drift] = learner.status()["drift"]
    assert 10 < drift == pytest.approx(100 * sum(changed) / len(changed))
    assert f"{drift:.1f}" in cli("status", tmp_path)[1]


def test_the_gate_refuses_on_it_and_routed_has_none(tiny_model, tmp_path):
    with pytest.raises(ForgettingError, match="max_drift") as raised:
        taught(tmp_path / "shared", tiny_model("llama"), "seq-lora", limit=1)
    assert raised.value.drift > 1 and not raised.value.regressions
    assert Learner.open(tmp_path / "shared", **tiny.CPU).learn(ROWS, "echo", max_drift=100)["drift"][0] > 1
    assert taught(tmp_path / "routed", tiny_model("llama"), "routed", limit=0).status()["drift"] == [0]
    with pytest.raises(InputError, match="chat model"):
        taught(tmp_path / "t5", tiny_model("t5"), "seq-lora", limit=5)


def test_rehearsal_keeps_the_replies_that_it_rehearses(tiny_model, tmp_path, monkeypatch):
    few = lm_drift.prompts("drift")
    monkeypatch.setattr(lm_drift, "prompts", lambda purpose: few)  # a random model generalises to no others
    plain, rehearsing = (
        taught(tmp_path / str(share), tiny_model("llama"), "seq-ft", rehearsal=share) for share in (0, 1)
    )
    assert rehearsing.status()["drift"][0] < plain.status()["drift"][0] - 20
    assert not rehearsing.status()["keeps_examples"]
    with pytest.raises(InputError, match="nothing to rehearse"):
        taught(tmp_path / "routed", tiny_model("llama"), "routed", rehearsal=1)


@pytest.mark.parametrize(
    ("kind", "method", "options", "steps"),
    [
        ("llama", "anchored", {}, 3),
        ("llama", "anchored", {"rehearsal": 0}, 2),
        ("gpt2", "anchored", {}, 2),
        ("llama", "o-lora", {}, 2),
    ],
)
def test_only_anchored_rehearses_by_default_and_only_on_a_chat_model(
    kind, method, options, steps, tiny_model, tmp_path
):
    learner = Learner.create(tmp_path, tiny_model(kind), method, options=options, epochs=1, **tiny.CPU)
    assert learner.learn(ROWS, "echo", test=[{"text": "a", "output": "b"}])["stages"][0]["cost"]["steps"] == steps


def test_no_prompt_that_is_rehearsed_measures_drift():
    lists = {purpose: [one.text for one in prompts(purpose)] for purpose in ("drift", "rehearsal")}
    assert all(isinstance(one, str) for some in lists.values() for one in some)
    assert set(lists["drift"]).isdisjoint(lists["rehearsal"])


def test_the_replies_of_a_hub_model_are_generated_once(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "loaded_revision", lambda name, revision: tmp_path.name)
    first = taught(tmp_path / "first", tiny_model("llama"), "seq-lora").status()["drift"]
    monkeypatch.setattr(lm_drift, "generate", lambda *_: pytest.fail("generated again"))
    assert taught(tmp_path / "second", tiny_model("llama"), "seq-lora").status()["drift"] == first
    monkeypatch.setattr(files, "loaded_revision", lambda name, revision: "another commit")
    with pytest.raises(pytest.fail.Exception):
        taught(tmp_path / "third", tiny_model("llama"), "seq-lora")


def test_replies_are_not_shared_with_weights_of_another_type(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "loaded_revision", lambda name, revision: tmp_path.name)

    def learn(method):
        learner = Learner.create(
            tmp_path / method, tiny_model("llama"), method, epochs=1, device="cpu", precision="bf16"
        )
        learner.learn(ROWS, "echo")

    learn("seq-lora")
    monkeypatch.setattr(lm_drift, "generate", lambda *_: pytest.fail("generated again"))
    learn("inc-lora")
    with pytest.raises(pytest.fail.Exception):
        learn("seq-ft")  # which keeps its weights in float32, and so rounds differently
