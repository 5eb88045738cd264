"""Soft prompts, and L2P, Progressive Prompts and LFPT5."""

from dataclasses import replace

import pytest
import tiny
import torch

from everlearn import methods
from everlearn.errors import InputError
from everlearn.lm.loading import add_task
from everlearn.lm.replay.soft_targets import with_soft_targets
from everlearn.models.decoding import Decoding, generate


def embed(method, ids):
    return method.backbone.embedding(torch.tensor(ids, dtype=torch.long))


def literal_logits(method, vectors, prompt, answer):
    """Of one row's answer tokens, with the vectors given to the model as embeddings."""
    model = method.backbone.model
    if model.config.is_encoder_decoder:
        embedded = torch.cat([vectors, embed(method, prompt)])
        return model(inputs_embeds=embedded[None], labels=torch.tensor([answer])).logits[0]
    embedded = torch.cat([vectors, embed(method, prompt + answer)])
    return model(inputs_embeds=embedded[None]).logits[0, -len(answer) - 1 : -1]


def summed_loss(logits, answer):
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2", "gemma3_text", "qwen3", "llava"])
def test_virtual_tokens_equal_embeddings_put_before_the_input(tiny_model, kind):
    method = tiny.method_on(tiny_model(kind), "prog-prompt", length=30)
    tiny.teach(method, "fruit", epochs=1)
    rows = tiny.encoded(method, "fruit", 4)
    expected = torch.cat([literal_logits(method, method.prompt, row.prompt, row.answer) for row in rows])
    actual = method.backbone.logits(method.condition(rows))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(logits[:, 7].sum(), method.prompt)[0] for logits in (actual, expected)]
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[1].norm()

    written = generate(method.backbone, method.condition(rows), [Decoding(max_new_tokens=3)] * 4)
    for row, sample in zip(rows, written, strict=True):
        if sample.tokens:
            likeliest = literal_logits(method, method.prompt, row.prompt, tuple(sample.tokens)).argmax(dim=1)
            assert likeliest.tolist() == sample.tokens
    untouched = tiny.method_on(tiny_model(kind), "seq-lora").backbone
    assert torch.equal(method.backbone.logits(rows), untouched.logits(rows))


def test_a_prompt_that_leaves_the_text_no_room_is_refused(tiny_model):
    with pytest.raises(InputError, match="512 positions"):
        tiny.method_on(tiny_model("gpt2"), "lfpt5", length=500)
    with pytest.raises(InputError, match="Lower top"):
        methods.resolve("l2p", {"pool": 2})


@pytest.mark.parametrize("mlp", [0, 16])
def test_progressive_prompts_forget_nothing_and_build_on_the_earlier_ones(model, mlp):
    method = tiny.method_on(model, "prog-prompt", length=3, mlp=mlp)
    fruit, beasts = tiny.encoded(method, "fruit", 1), tiny.encoded(method, "beasts", 1)
    prompts, answered = [], []
    for task in ("fruit", "beasts", "tools", "beasts"):
        tiny.teach(method, task, weight_decay=0.1)
        prompts.insert(0, method.vectors()[:3].detach())
        answered.append(tiny.logits(method, fruit))
        assert torch.equal(prompts[0], method.prompt) == (not mlp)
    assert all(torch.equal(logits, answered[0]) for logits in answered)
    row = beasts[0]
    for task, used in {"fruit": prompts[3:], "tools": prompts[1:], "beasts": prompts, None: prompts}.items():
        expected = literal_logits(method, torch.cat(used), row.prompt, row.answer)
        actual = tiny.logits(method, [replace(row, task=task)])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_l2p_prepends_the_nearest_prompts_and_pulls_only_their_keys(model):
    method = tiny.method_on(model, "l2p", pool=12, top=2, pull=0.3)
    tiny.teach(method, "fruit")
    rows = [tiny.encoded(method, task, 1)[0] for task in tiny.TASKS]
    expected, chosen = 0, []
    for row in rows:
        query = embed(method, row.query).mean(dim=0)
        cosines = [key @ query / (key.norm() * query.norm()) for key in method.keys]
        nearest = sorted(range(12), key=lambda index: -cosines[index].item())[:2]
        vectors = torch.cat([method.pool[index] for index in nearest])
        expected += summed_loss(literal_logits(method, vectors, row.prompt, row.answer), row.answer)
        expected += 0.3 * len(row.answer) * sum(1 - cosines[index] for index in nearest)
        chosen.append(tuple(nearest))
    loss = method.loss(rows)
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    loss.backward()
    assert len(set(chosen)) > 1
    for trained in (method.keys, method.pool):
        assert {index for index in range(12) if trained.grad[index].any()} == set(sum(chosen, ()))


def test_lfpt5s_gradient_on_a_generated_row_mixes_its_answer_with_the_earlier_prompts_distribution(model, monkeypatch):
    monkeypatch.setattr("everlearn.lm.replay.soft_targets._TEACHER_TOKENS", 10**6)
    method = tiny.method_on(model, "lfpt5", length=4, penalty=0.3)
    tiny.teach(method, "fruit")
    earlier, [old] = method.prompt.detach().clone(), with_soft_targets(method, tiny.encoded(method, "fruit", 1))
    tiny.teach(method, "beasts", end=False)
    logits = literal_logits(method, method.prompt, old.prompt, old.answer)
    p, q = literal_logits(method, earlier, old.prompt, old.answer).softmax(1), logits.softmax(1)
    losses = (
        method.loss(method.rehearse({0: [old]})),
        0.7 * summed_loss(logits, old.answer) + 0.3 * (p * (p / q).log()).sum(),
    )
    actual, expected = (torch.autograd.grad(loss, method.prompt)[0] for loss in losses)
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def test_lfpt5_rehearses_a_quota_of_each_label_and_no_other_answer(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "lfpt5", length=4, per_label=2, attempts=3)
    tiny.teach(method, "fruit", epochs=1)
    assert method.inputs_to_generate() == 12
    generated = with_soft_targets(method, tiny.encoded(method, "beasts", 2) + tiny.encoded(method, "fruit", 9))
    add_task(method, "beasts", 0)
    answers = [method.backbone.tokens.decode(row.answer) for row in method.rehearse({0: generated})]
    assert answers == ["sweet", "sour", "sweet", "sour"]
    assert method.details()["pseudo_samples"] == [{"task": "fruit", "used": 4}]
