"""A stage's cost in FLOPs, against the products that torch counts."""

import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode


@pytest.mark.parametrize(
    ("name", "options"),
    [("seq-ft", {}), ("lwf", {}), ("seq-lora", {"rank": 1}), ("lfpt5", {"length": 8})],
)
def test_flops_count_every_pass_of_the_loss(tiny_model, name, options):
    method = tiny.method_on(tiny_model("llama"), name, **options)
    tiny.teach(method, "fruit", epochs=1)
    tiny.teach(method, "beasts", epochs=1, end=False)
    rows = tiny.encoded(method, "beasts", 1)
    with FlopCounterMode(display=False) as counter:
        method.loss(rows).backward()
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    # The formula counts a backward pass into the first block that a LoRA does not need.
    assert method.flops(rows) == pytest.approx(counted, rel=0.08)


def flops_and_count(tiny_model, name, **options):
    method = tiny.method_on(tiny_model("llama"), name, **options)
    for task in ("fruit", "tools", "beasts"):
        tiny.teach(method, task, epochs=1, end=task != "beasts")
    rows = tiny.encoded(method, "beasts", 1)
    with FlopCounterMode(display=False) as counter:
        method.loss(rows).backward()
    counts = counter.get_flop_counts()["Global"]
    return method.flops(rows), sum(counts.get(op, 0) for op in (torch.ops.aten.mm, torch.ops.aten.addmm))


@pytest.mark.parametrize("name", ["seq-lora", "o-lora", "routed"])
def test_flops_grow_with_the_rank_as_the_products_do(tiny_model, name):
    (flops, counted), (more_flops, more_counted) = (
        flops_and_count(tiny_model, name, rank=rank, targets="all") for rank in (1, 5)
    )
    assert more_flops - flops == pytest.approx(more_counted - counted, rel=0.08)


def test_spartas_flops_count_its_branches_and_its_frozen_and_new_components(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "sparta", components=3)
    for task in ("fruit", "beasts"):
        tiny.teach(method, task, epochs=1)
    for layer, flops in method.adapter_flops().items():
        size = layer.d_in + layer.d_out  # a component has a key, a filter and a value for each branch
        assert flops == 6 * (2 + 8) * size + (6 + 4) * 3 * 2 * size


@pytest.mark.parametrize(("name", "cost_of_A"), [("inf-lora", 4), ("sapt", 6), ("cp-rank", 6)])
def test_a_frozen_factor_costs_less_and_an_unused_rank_nothing(tiny_model, name, cost_of_A):
    method = tiny.method_on(tiny_model("llama"), name, rank=2)
    for task in ("fruit", "beasts"):
        tiny.teach(method, task, epochs=1)
    method.flops(tiny.encoded(method, "beasts", 1))
    ranks = method.ranks() if name == "cp-rank" else [2] * len(method.loras)
    for rank, (layer, flops) in zip(ranks, method.adapter_flops().items(), strict=True):
        assert flops == rank * (cost_of_A * layer.d_in + 6 * layer.d_out) + 4 * 2 * (layer.d_in + layer.d_out)
