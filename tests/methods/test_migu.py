"""MIGU's mask against one worked out row by row, where there is no padding."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch

from everlearn import methods
from everlearn.errors import InputError
from everlearn.training.gradient import compute_gradient


def gradients(method, rows, migu):
    method.options = replace(method.options, migu=migu)
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    compute_gradient(method, parameters, rows)
    return {parameter: parameter.grad.clone() for parameter in parameters}


def literal_totals(method, rows):
    """For each trained matrix, the sum of |output| of each of its rows."""
    totals, method.backbone._stock = defaultdict(float), True  # Transformers' own pass calls every layer

    def hook(trained):
        def add(_, inputs, output):
            totals[trained.up] += output[0].abs().sum(dim=0)
            if trained.down is not None:
                totals[trained.down] += sum((trained.down @ token).abs() for token in inputs[0][0])

        return add

    handles = [trained.layer.module.register_forward_hook(hook(trained)) for trained in method.trained_maps()]
    with torch.no_grad():
        for row in rows:
            method.backbone.logits([row])
    for handle in handles:
        handle.remove()
    return totals


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
@pytest.mark.parametrize("name", ["o-lora", "seq-ft"])
@pytest.mark.parametrize("micro_tokens", [1, 4096])
def test_only_the_rows_with_the_largest_outputs_get_a_gradient(tiny_model, kind, name, micro_tokens):
    method = tiny.method_on(tiny_model(kind), name, {"micro_tokens": micro_tokens})
    tiny.teach(method, "fruit", epochs=1)
    tiny.teach(method, "beasts", epochs=1, end=False)
    rows = tiny.encoded(method, "beasts", 4)
    rows[0] = replace(rows[0], prompt=rows[0].prompt * 3, answer=rows[0].answer * 4)
    assert len(method.backbone.batches(rows, training=True)) == (4 if micro_tokens == 1 else 1)
    method.backbone._runs_prefix_trees = lambda: False  # as under MIGU: another pass rounds other gradients to 0
    expected, actual = gradients(method, rows, 0.0), gradients(method, rows, 0.7)
    totals = literal_totals(method, rows)
    assert len(totals) == (2 * len(method.loras) if name == "o-lora" else len(method.backbone.all_layers))
    for weight, magnitudes in totals.items():
        by_output = expected[weight].T if (kind, name) == ("gpt2", "seq-ft") else expected[weight]
        masked = magnitudes < float(np.quantile(magnitudes.numpy(), 0.7))
        assert 0.6 < masked.float().mean() < 0.8 and by_output[masked].any()
        by_output[masked] = 0
    for weight in expected:  # embeddings, norms and biases are not masked
        assert torch.equal(actual[weight] == 0, expected[weight] == 0)
        torch.testing.assert_close(actual[weight], expected[weight], atol=1e-5, rtol=1e-3)


def test_the_preset_leaves_rows_untouched_that_o_lora_moves(tiny_model):
    def untouched(name):
        method = tiny.method_on(tiny_model("llama"), name)
        for task in ("fruit", "beasts"):
            tiny.teach(method, task)
        return torch.cat([~lora.B.any(dim=1) for lora in method.loras]).float().mean()

    assert untouched("o-lora") == 0 and untouched("o-lora-migu") > 0.3


def test_the_first_task_is_not_masked(model):
    method = tiny.method_on(model, "o-lora")
    tiny.teach(method, "fruit", end=False)
    rows = tiny.encoded(method, "fruit")
    assert all(map(torch.equal, gradients(method, rows, 0.7).values(), gradients(method, rows, 0.0).values()))


def test_a_method_without_linear_maps_refuses_it():
    with pytest.raises(InputError, match="no linear map"):
        methods.resolve("l2p", {"migu": 0.7})


def test_a_routed_task_is_trained_the_same_whatever_came_before(model):
    alone, second = (tiny.method_on(model, "routed", migu=0.7) for _ in range(2))
    tiny.teach(second, "fruit")
    for method in (alone, second):
        tiny.teach(method, "beasts")
    assert all(torch.equal(tensor, second.state()[name]) for name, tensor in alone.state().items())
