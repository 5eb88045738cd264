"""SAPT: the shared attention, the generators, and the reflection that keeps the attention in place."""

import math

import pytest
import tiny
import torch

from everlearn.errors import InputError
from everlearn.lm.loading import add_task


def literal_attention(method, row, keys):
    pooled = method.backbone.embedding.weight[list(row.query)].max(dim=0).values
    down, up, _, norm = method.query
    hidden = up.weight @ (down.weight @ pooled)
    query = norm(hidden * hidden.sigmoid())
    return torch.stack([key @ query / math.sqrt(len(query)) for key in keys]).softmax(dim=0)


def test_every_layer_mixes_the_frozen_loras_by_one_attention(model):
    method = tiny.method_on(model, "sapt", sample_tokens=8)
    keys, updates = [], []
    for task in tiny.TASKS:
        tiny.teach(method, task, weight_decay=0.1)
        keys.append(method.key.detach()[0].clone())
        updates.append({lora.layer.name: (4 * lora.B @ lora.A).detach() for lora in method.loras})
    rows, expected = [tiny.encoded(method, task, 1)[0] for task in tiny.TASKS], []
    for row in rows:
        merged = tiny.method_on(model, "seq-ft").backbone
        for weight, update in zip(literal_attention(method, row, keys), updates, strict=True):
            for name, delta in update.items():
                merged.model.get_submodule(name).weight.data += weight.item() * delta
        expected.append(merged.logits([row]))
    torch.testing.assert_close(tiny.logits(method, rows), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_the_penalty_is_the_divergence_from_each_tasks_stored_attention(model):
    method = tiny.method_on(model, "sapt", penalty=0.3, samples=0.3, sample_tokens=8)
    keys, stored = [], []
    for task in tiny.TASKS:
        tiny.teach(method, task)
        keys.append(method.key.detach()[0].clone())
        by_row = [literal_attention(method, row, keys) for row in tiny.encoded(method, task)]
        stored.append(torch.stack(by_row).mean(dim=0))
    expected = 0
    for stage in (0, 1):
        generated = method.generate_inputs(stage)
        assert len(generated) == 3
        for row in generated:
            now = literal_attention(method, row, keys)
            expected += 0.3 / 3 * sum(p * (p / now[index]).log() for index, p in enumerate(stored[stage]))
    torch.testing.assert_close(method.penalty(), expected, rtol=1e-4, atol=0)


def test_generated_inputs_keep_an_old_task_on_its_own_lora(tiny_model, monkeypatch):
    model = tiny_model("llama")
    # A tiny random head is never sure of a token, so its twenty likeliest are mostly noise.
    monkeypatch.setattr("everlearn.methods.sapt._TOP_K", 2)

    options = {"samples": 1, "sample_tokens": 12, "targets": "all"}
    first_task = tiny.method_on(model, "sapt", **options)
    tiny.teach(first_task, "fruit", epochs=20, lr=1e-2)  # the penalty plays no part yet, so both runs share this

    def after_two_tasks(penalty):
        method = tiny.method_on(model, "sapt", penalty=penalty, **options)
        add_task(method, "fruit", 0)
        method.restore(first_task.state())
        tiny.teach(method, "beasts", epochs=20, lr=1e-2)
        method.condition(tiny.encoded(method, "fruit", seed=5))
        return method, method.selection.weights[:, 0].mean()

    (method, reflected), (_, plain) = after_two_tasks(1.0), after_two_tasks(0.0)
    assert reflected > 0.8
    assert 1 - reflected < 0.5 * (1 - plain)
    add_task(method, "tools", 0)
    for stage, task in enumerate(["fruit", "beasts"]):
        text = " ".join(method.backbone.tokens.decode(row.query) for row in method.generate_inputs(stage))
        counts = {
            name: sum(map(text.count, " ".join([tiny.OPENINGS[name], *labels.values()]).split()))
            for name, labels in tiny.TASKS.items()
        }
        assert counts.pop(task) > 2 * max(counts.values())


def test_sapt_cannot_adopt_an_adapter(tiny_model):
    with pytest.raises(InputError, match="generator") as caught:
        tiny.method_on(tiny_model("t5"), "sapt").adopt({})
    assert caught.value.argument == "adopt"
