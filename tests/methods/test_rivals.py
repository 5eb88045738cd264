"""N-LoRA, ELLA, InfLoRA, GainLoRA and OSFT, against literal versions of their maths."""

import math

import numpy as np
import pytest
import tiny
import torch

from everlearn.components.moments import Basis
from everlearn.errors import InputError
from everlearn.lm.loading import add_task


def assert_same_with_gradient(method, expected):
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    actual = method.penalty()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradients, literal = (torch.autograd.grad(penalty, parameters) for penalty in (actual, expected))
    assert min(gradient.norm() for gradient in literal) > 0
    assert max((a - b).norm() / b.norm() for a, b in zip(gradients, literal, strict=True)) < 1e-3


@pytest.mark.parametrize(("kind", "form", "weight"), [("bart", "code", 0.4), ("llama", "paper", 0.4 / 4096)])
def test_n_loras_penalty_is_the_l1_norm_of_the_newest_product(tiny_model, kind, form, weight):
    method = tiny.method_on(tiny_model(kind), "n-lora", penalty=0.4)
    assert method.details() == {"form": form}
    assert tiny.teach(method, "fruit").log[-1]["penalty"] > 0
    tiny.teach(method, "beasts")
    pairs = [(lora.A, lora.B) if form == "code" else (lora.B, lora.A) for lora in method.loras]
    assert_same_with_gradient(method, weight * sum(abs(row @ right).sum() for left, right in pairs for row in left))


def test_n_loras_code_form_is_refused_on_a_layer_that_is_not_square(tiny_model):
    with pytest.raises(InputError, match='_proj is not.*"form": "paper"') as caught:
        tiny.method_on(tiny_model("llama"), "n-lora", form="code")
    assert caught.value.argument == "options"


def test_ellas_penalty_weighs_each_entry_by_the_sum_of_earlier_updates(model):
    method, updates = tiny.method_on(model, "ella", penalty=7.0), []
    for task in tiny.TASKS:
        log = tiny.teach(method, task).log
        assert (log[-1]["penalty"] > 0) == (task != "fruit")
        updates.append([4 * lora.B @ lora.A for lora in method.loras])
    terms = [((new * (first + second).detach()) ** 2).sum() for first, second, new in zip(*updates, strict=True)]
    assert_same_with_gradient(method, 7.0 * sum(terms) / len(terms))


def moment_of(x):
    x = np.asarray(x, np.float64)
    return x.T @ x / len(x)


def leading(M, C, count):
    return np.linalg.svd((np.eye(len(C)) - M @ M.T) @ C)[0][:, :count]


def grown(M, C, share):
    """One direction at a time, until the basis holds the share of the moment."""
    count = 0
    while np.sum((np.hstack([M, leading(M, C, count)]).T @ C) ** 2) < share * np.sum(C**2):
        count += 1
    return np.hstack([M, leading(M, C, count if M.size else max(1, count - 1))])


def assert_same_span(actual, expected):
    actual = np.asarray(actual.detach())
    assert actual.shape == expected.shape
    assert np.abs(actual @ actual.T - expected @ expected.T).max() < 2e-2


def test_inf_lora_reads_the_new_inputs_main_directions_outside_the_old_ones(model):
    method = tiny.method_on(model, "inf-lora", rank=2, energy=0.9, horizon=4)
    bases = {lora: np.zeros((lora.layer.d_in, 0)) for lora in method.loras}
    for number, task in enumerate(tiny.TASKS):
        before = tiny.layer_traffic(method, task)
        tiny.teach(method, task)
        after = tiny.layer_traffic(method, task)
        for lora in method.loras:
            assert_same_span(math.sqrt(3) * lora.A.T, leading(bases[lora], moment_of(before[lora][0]), 2))
            assert lora.B.any()
            bases[lora] = grown(bases[lora], moment_of(after[lora][0]), 0.9 + 0.1 * number / 4)
            assert_same_span(method.basis_of[lora.layer.input].M, bases[lora])


def test_inf_loras_random_start_is_outside_the_old_inputs_too(model):
    method = tiny.method_on(model, "inf-lora", start="random", energy=0.9)
    tiny.teach(method, "fruit")
    tiny.teach(method, "beasts", end=False)
    for lora in method.loras:
        assert (lora.A @ method.basis_of[lora.layer.input].M).abs().max() < 1e-5
        assert lora.A.norm(dim=1).tolist() == pytest.approx([3**-0.5] * 8)


def test_a_basis_gives_zeros_for_the_directions_that_are_not_left():
    torch.manual_seed(0)
    x = torch.randn(50, 5) @ torch.randn(5, 9)
    basis, moment = Basis(9), x.T @ x
    basis.grow(moment, 1.0)
    assert basis.M.shape == (9, 4)
    assert basis.top_free_directions(moment, 3).norm(dim=1).tolist() == pytest.approx([1, 0, 0])
    basis.grow(moment, 1.0)
    assert basis.M.shape == (9, 5) and not basis.top_free_directions(moment, 3).any()


def test_an_adopted_lora_is_kept_whole_by_inf_lora(tiny_model):
    source, method = (tiny.method_on(tiny_model("llama"), name) for name in ("seq-lora", "inf-lora"))
    tiny.teach(source, "fruit")
    rows = tiny.encoded(source, "fruit")
    add_task(method, "fruit", 0)
    with torch.no_grad():
        method.adopt({layer.name: factors for layer, factors in source.deltas().items()})
        method.begin_task(rows)
    torch.testing.assert_close(tiny.logits(method, rows), tiny.logits(source, rows), atol=1e-4, rtol=1e-4)


def literal_gate(gate, backbone, row):
    p0 = backbone.embedding(torch.tensor(row.query)).mean(dim=0)
    p1 = (z1 := gate.first.weight @ p0) * z1.sigmoid()
    p2 = (z2 := gate.second.weight @ p1) * z2.sigmoid()
    return abs(2 * torch.sigmoid(4 * (gate.key[0] @ p2) / (gate.key.norm() * p2.norm())) - 1).item()


def test_gain_lora_equals_the_weights_plus_each_update_times_its_gate(model):
    method, gates, updates = tiny.method_on(model, "gain-lora", energy=0.9), [], []
    row = tiny.encoded(method, "beasts", 1, seed=3)[0]
    for task in tiny.TASKS:
        tiny.teach(method, task)
        gates.append(literal_gate(method.gate, method.backbone, row))
        updates.append([4 * lora.B.detach() @ lora.A for lora in method.loras])
    plain = tiny.method_on(model, "seq-lora")
    for lora, *layer_updates in zip(plain.loras, *updates, strict=True):
        lora.layer.module.weight += sum(gate * update for gate, update in zip(gates, layer_updates, strict=True))
    assert len(set(gates)) == 3
    torch.testing.assert_close(tiny.logits(method, [row]), tiny.logits(plain, [row]), atol=1e-4, rtol=1e-4)


def test_gain_lora_projects_its_gates_step_and_keeps_each_rows_length(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "gain-lora")
    tiny.teach(method, "fruit")
    tiny.teach(method, "beasts", end=False)
    with torch.no_grad():
        method.before_step()
        expected = []
        for weight, basis in zip(method.gate.matrices(), method.gate_bases, strict=True):
            step = 0.1 * torch.randn_like(weight)
            projected = weight + step @ (torch.eye(len(basis.M)) - basis.M @ basis.M.T)
            weight += step
            expected.append(
                torch.stack([new * old.norm() / new.norm() for new, old in zip(projected, weight, strict=True)])
            )
        method.after_step(1, 1)
    torch.testing.assert_close([weight.detach() for weight in method.gate.matrices()], expected)


def test_gain_loras_new_gate_opens_for_its_task_and_stays_shut_for_the_old_one(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "gain-lora", energy=0.9999)
    for task in ("fruit", "beasts"):
        tiny.teach(method, task)
    old, new = (
        [literal_gate(method.gate, method.backbone, row) for row in tiny.encoded(method, task)]
        for task in ("fruit", "beasts")
    )
    assert max(old) < 0.2 < min(new)


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
@pytest.mark.parametrize(("first", "rise", "second"), [(0.25, 0.25, 0.5), (0.5, 0.5, 0.8), (0.9, 0.1, 0.9)])
def test_osft_changes_each_weight_only_outside_its_leading_singular_vectors(tiny_model, kind, first, rise, second):
    method = tiny.method_on(tiny_model(kind), "osft", frozen=first, rise=rise)
    weights = {layer.name + ".weight" for layer in method.backbone.all_layers}
    for share, task in ((first, "fruit"), (second, "beasts")):
        before = {name: weight.detach().clone() for name, weight in method.backbone.model.named_parameters()}
        rows = tiny.encoded(method, task)
        tiny.teach(method, task, lr=1e-2, end=False)
        factored = tiny.logits(method, rows)
        assert method.trainable_count() == sum(parameter.numel() for parameter in method.parameters())
        with torch.no_grad():
            method.end_task(rows)
        torch.testing.assert_close(tiny.logits(method, rows), factored, atol=1e-4, rtol=1e-4)
        for name, weight in method.backbone.model.named_parameters():
            change = weight - before[name]
            assert change.any() == (name in weights)
            if name in weights:
                U, _, Vh = torch.linalg.svd(before[name].double())
                count = int(share * min(weight.shape))
                inside = (U[:, :count].T @ change.double()).norm() + (change.double() @ Vh[:count].T).norm()
                assert inside < 1e-3 * change.norm()
                assert (U[:, count] @ change.double()).norm() > 1e-3 * change.norm()
