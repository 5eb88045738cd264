"""SPARTA's equations, each against a literal version."""

import math
from dataclasses import replace

import pytest
import tiny
import torch

from everlearn.lm.loading import add_task
from everlearn.models.decoding import Decoding, generate


@pytest.fixture
def trained(tiny_model):
    def make(kind="t5", **options):
        method = tiny.method_on(tiny_model(kind), "sparta", **options)
        tiny.teach(method, "fruit", epochs=1)
        tiny.teach(method, "beasts", epochs=1)
        return method

    return make


def literal_update(adapter, x, router, gate):
    """Eq. 1 to 3 for one token."""
    d_in, d_out = adapter.layer.d_in, adapter.layer.d_out
    update = torch.zeros(d_out)
    for branch in adapter.branches.values():
        weight = torch.ones(d_out)
        if router != "none":
            values = branch.values()
            alpha = torch.full((len(values),), 1 / len(values))
            if router == "attention":
                pairs = zip(adapter.filters(), adapter.keys(), strict=True)
                cosines = torch.stack([torch.cosine_similarity(x * a, k, dim=0) for a, k in pairs])
                alpha = torch.softmax(cosines / (1 / math.sqrt(d_in)), dim=0)
            weight = (gate == "centred") + math.sqrt(d_out) * sum(a * v for a, v in zip(alpha, values, strict=True))
        update = update + weight * (branch.B @ (branch.A @ x))
    return update


@pytest.mark.parametrize(
    "options",
    [
        {"router": "none", "low_rank": 0},
        {"router": "none", "high_rank": 0},
        {"router": "none"},
        {"router": "constant"},
        {},
        {"gate": "plain"},
        {"components": 9},
        {"components": 11},  # too many for the high branch's product over pairs
        {"components": 51},  # and for the low one's
    ],
)
def test_a_layers_output_and_gradient_are_those_of_equations_1_to_3(trained, options):
    method = trained(**options)
    adapter = method.adapters[0]
    x, base = torch.randn(2, 3, adapter.layer.d_in, requires_grad=True), torch.randn(2, 3, adapter.layer.d_out)
    updates = [literal_update(adapter, token, method.options.router, method.options.gate) for token in x.flatten(0, 1)]
    expected, actual = base + torch.stack(updates).view_as(base), adapter(x, base)
    assert (expected - base).abs().max() > 1e-3
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad((y * base).sum(), [x, *adapter.parameters()]) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_penalty_is_equation_4_averaged_over_routers(trained):
    method = trained(targets="all")
    total = 0.0
    for adapter in method.adapters:
        for bank in (adapter.keys, adapter.filters, adapter.branches.low.values, adapter.branches.high.values):
            P = bank().T
            total += torch.linalg.matrix_norm(P.T @ P - torch.eye(4)) ** 2
    assert total > 1e-3
    torch.testing.assert_close(method.penalty(), 10 * total / len(method.adapters))


def test_anchoring_is_the_relative_change_of_the_branches_output_on_old_inputs(tiny_model):
    def dense(adapter):
        return sum(branch.B @ branch.A for branch in adapter.branches.values())

    method = tiny.method_on(tiny_model("llama"), "sparta", anchoring=2.0, orthogonality=0, targets="all")
    tiny.teach(method, "fruit")
    old = tiny.layer_traffic(method, "fruit", method.adapters)
    before = {adapter: dense(adapter).detach() for adapter in method.adapters}
    tiny.teach(method, "beasts", end=False)
    expected = sum(
        (x @ (dense(adapter) - before[adapter]).T).square().sum() / y.square().sum() for adapter, (x, y) in old.items()
    )
    assert expected > 0
    torch.testing.assert_close(method.penalty(), 2 * expected, rtol=1e-3, atol=0)


def test_new_components_are_orthonormal_to_the_old_until_there_is_no_room(trained):
    method = trained(components=10)
    add_task(method, "tools", 0)
    keys, values = method.adapters[0].keys, method.adapters[0].branches.low.values
    torch.testing.assert_close(keys.newest @ keys().T, torch.eye(30)[20:], atol=1e-5, rtol=0)
    assert values().shape == (30, 24)
    torch.testing.assert_close(values.newest.norm(dim=1), torch.ones(10))


def test_earlier_components_freeze_and_the_branches_do_not(tiny_model):
    method = tiny.method_on(tiny_model("t5"), "sparta")
    tiny.teach(method, "fruit")
    adapter = method.adapters[0]
    keys, B = adapter.keys().detach().clone(), adapter.branches.low.B.detach().clone()
    tiny.teach(method, "beasts", weight_decay=0.5)
    assert torch.equal(adapter.keys()[:2], keys)
    assert not torch.equal(adapter.branches.low.B, B)


def test_restoration_returns_a_share_of_entries_to_the_tasks_start(trained):
    method = trained(restore=0.3)
    add_task(method, "tools", 0)
    start = torch.nn.utils.parameters_to_vector(method.parameters())
    for parameter in method.parameters():
        parameter.data += 1

    @torch.no_grad()
    def restored_after(step, steps):
        method.after_step(step, steps)
        now = torch.nn.utils.parameters_to_vector(method.parameters())
        assert ((now == start) | (now == start + 1)).all()
        return (now == start).float().mean()

    assert restored_after(199, 500) == 0
    assert restored_after(200, 200) == 0
    assert restored_after(200, 500) == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_the_router_is_causal_and_agrees_with_and_without_the_cache(trained, kind):
    method = trained(kind)
    row = tiny.encoded(method, "fruit", 1)[0]
    first, second = (tiny.logits(method, [replace(row, answer=(7, 8, late, 10))]) for late in (9, 99))
    assert torch.equal(first[:3], second[:3])
    assert not torch.equal(first[3], second[3])
    method.backbone.tokens.stop_ids = []
    cached = generate(method.backbone, [replace(row, answer=())], [Decoding(max_new_tokens=6)])[0].tokens
    assert tiny.logits(method, [replace(row, answer=tuple(cached))]).argmax(dim=1).tolist() == cached


# SPARTA forgets as much as seq-lora on the contract suite's streams. So each part is set against its own absence.


def test_restoration_keeps_the_answers_to_an_old_task_nearer(tiny_model):
    def drift(restore):
        method = tiny.method_on(tiny_model("llama"), "sparta", restore=0, restore_every=2)
        tiny.teach(method, "fruit", epochs=6)
        rows, method.options = tiny.encoded(method, "fruit", seed=1), replace(method.options, restore=restore)
        before = tiny.logits(method, rows)
        losses = [entry["loss"] for entry in tiny.teach(method, "beasts", epochs=10).log]
        assert sum(losses[-4:]) < sum(losses[:4])
        return (tiny.logits(method, rows) - before).norm()

    assert drift(0.5) < 0.7 * drift(0.0)


def test_the_penalty_keeps_new_components_orthogonal_to_the_old(tiny_model):
    def overlap(orthogonality):
        method = tiny.method_on(tiny_model("llama"), "sparta", orthogonality=orthogonality)
        for task in ("fruit", "beasts"):
            tiny.teach(method, task, epochs=8, schedule="linear")
        return sum((bank.earlier @ bank.newest.T).square().sum() for bank in method.banks)

    assert overlap(10.0) < 0.2 * overlap(0.0)


@pytest.mark.parametrize(
    ("router", "directions", "gated"), [("none", 1, False), ("constant", 1, True), ("attention", 4, True)]
)
def test_the_gate_turns_a_branchs_update_and_the_router_turns_it_for_each_token(trained, router, directions, gated):
    adapter = trained("llama", low_rank=1, high_rank=0, router=router).adapters[0]
    x = torch.randn(50, adapter.layer.d_in, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        updates = adapter(x, torch.zeros(50, adapter.layer.d_out))
    assert torch.linalg.matrix_rank(updates, rtol=1e-3) == directions
    along_B = torch.cosine_similarity(updates, adapter.branches.low.B.T).abs().mean()
    assert (along_B < 0.95) == gated
