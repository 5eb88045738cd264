"""SAPT: the shared attention, and the reflection that keeps the attention in place."""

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
    method = tiny.method_on(model, "sapt")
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
    method = tiny.method_on(model, "sapt", penalty=0.3, samples=0.3)
    keys, stored = [], []
    for task in tiny.TASKS:
        tiny.teach(method, task)
        keys.append(method.key.detach()[0].clone())
        by_row = [literal_attention(method, row, keys) for row in tiny.encoded(method, task)]
        stored.append(torch.stack(by_row).mean(dim=0))
    expected, generated = 0, {0: tiny.encoded(method, "fruit", 3, seed=7), 1: tiny.encoded(method, "beasts", 3, seed=7)}
    assert method.inputs_to_generate() == 3 and method.rehearse(generated) == []
    for stage, rows in generated.items():
        for row in rows:
            now = literal_attention(method, row, keys)
            expected += 0.3 / 3 * sum(p * (p / now[index]).log() for index, p in enumerate(stored[stage]))
    torch.testing.assert_close(method.penalty(), expected, rtol=1e-4, atol=0)


def test_generated_inputs_keep_an_old_task_on_its_own_lora(tiny_model):
    model = tiny_model("llama")
    first_task = tiny.method_on(model, "sapt", targets="all")
    tiny.teach(first_task, "fruit", epochs=20, lr=1e-2)  # the penalty plays no part yet, so both runs share this

    def weight_of_own_lora(penalty):
        method = tiny.method_on(model, "sapt", penalty=penalty, targets="all")
        add_task(method, "fruit", 0)
        method.restore(first_task.state())
        tiny.teach(method, "beasts", epochs=20, lr=1e-2)
        method.condition(tiny.encoded(method, "fruit", seed=5))
        return method.selection.weights[:, 0].mean()

    reflected, plain = weight_of_own_lora(1.0), weight_of_own_lora(0.0)
    assert reflected > 0.8
    assert 1 - reflected < 0.5 * (1 - plain)


def test_sapt_cannot_adopt_an_adapter(tiny_model):
    with pytest.raises(InputError, match="generator") as caught:
        tiny.method_on(tiny_model("t5"), "sapt").adopt({})
    assert caught.value.argument == "adopt"
