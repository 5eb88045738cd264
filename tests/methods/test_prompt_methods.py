"""Soft prompts, and L2P, Progressive Prompts and LFPT5."""

from dataclasses import replace

import pytest
import tiny
import torch

from everlearn import methods
from everlearn.errors import InputError
from everlearn.lm.loading import add_task
from everlearn.methods.lfpt5 import PseudoRow
from everlearn.methods.pseudo import as_target
from everlearn.models.decoding import Decoding, Generated, generate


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


def test_lfpt5s_loss_has_its_three_terms(model):
    method = tiny.method_on(model, "lfpt5", length=4, generation=0.4, penalty=0.3)
    tokens = method.backbone.tokens
    tiny.teach(method, "fruit")
    previous = method.prompt.detach().clone()
    tiny.teach(method, "beasts", end=False)
    old, new = tiny.encoded(method, "fruit", 1)[0], tiny.encoded(method, "beasts", 1)[0]
    rows = [new, PseudoRow(old.prompt, old.answer, old.query, "beasts", stage=0)]
    closing, expected = (tokens.end_id,) * method.backbone.encoder_decoder, 0
    for row, task, stage in zip(rows, ("beasts", "fruit"), (1, 0), strict=True):
        logits = literal_logits(method, method.prompt, row.prompt, row.answer)
        target = tokens.encode_text(tiny.rows(task, 1)[0]["text"] + " ||") + row.answer
        cued = torch.cat([method.prompt, method.cues[[stage]]])
        writing = summed_loss(literal_logits(method, cued, closing, target), target) / len(target)
        expected += 0.7 * (summed_loss(logits, row.answer) + 0.4 * len(row.answer) * writing)
    p, q = literal_logits(method, previous, old.prompt, old.answer).softmax(1), logits.softmax(1)
    divergence = (p * (p / q).log()).sum()
    assert divergence > 1e-3 * expected
    torch.testing.assert_close(method.loss(rows), expected + 0.3 * divergence, rtol=1e-5, atol=0)


def test_lfpt5_rehearses_rows_that_it_writes_itself(model):
    method = tiny.method_on(model, "lfpt5", length=4, generation=1.0, attempts=16)
    # A prompt cannot make a random model write, so in the first task the model learns along with it.
    method.pretraining = method.backbone.model.requires_grad_(True)
    tiny.teach(method, "fruit", epochs=50, lr=1e-2)
    method.pretraining.requires_grad_(False)
    add_task(method, "beasts", 0)
    rows, tokens = tiny.encoded(method, "beasts"), method.backbone.tokens
    torch.manual_seed(0)
    with torch.no_grad():
        generated = method.examples(rows)[len(rows) :]
    assert sorted(tokens.decode(row.answer) for row in generated) == ["sour", "sour", "sweet", "sweet"]
    assert all("taste" in tokens.decode(row.query) for row in generated)
    (counts,) = method.details()["pseudo_samples"]
    assert (counts["task"], counts["drawn"], counts["used"]) == ("fruit", 64, 4)
    assert 4 < counts["parsed"] <= 64


def test_lfpt5_drops_malformed_samples_and_says_when_none_is_left(tiny_model, caplog):
    method = tiny.method_on(tiny_model("llama"), "lfpt5", length=4)
    tiny.teach(method, "fruit", epochs=1)
    tiny.teach(method, "beasts", epochs=1)
    assert method.details()["pseudo_samples"] == [{"task": "fruit", "drawn": 16, "parsed": 0, "used": 0}]
    assert "fruit parsed" in caplog.text

    def parse(text, ended=True):
        return method._parse(Generated(list(method.backbone.tokens.encode_text(text)), ended), 0)

    real = tiny.encoded(method, "fruit", 1)[0]
    row = parse(tiny.rows("fruit", 1)[0]["text"] + " || sweet")
    assert (row.prompt, row.answer, row.query) == (real.prompt, real.answer, real.query)
    assert not parse("mango || sweet", ended=False)
    assert not any(map(parse, ["mango sweet", "|| sweet", "mango ||", "mango || wild"]))


def test_a_long_input_to_write_loses_its_middle(tiny_model):
    backbone = tiny.method_on(tiny_model("t5"), "l2p").backbone
    ids = backbone.tokens.encode_answer("taste this" + " mango" * 40 + " lemon lime")
    assert backbone.tokens.decode(as_target(backbone, ids, 16)) == "taste this" + " mango" * 12 + " lemon lime"
