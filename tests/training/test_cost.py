"""A stage's cost in FLOPs, against the products that torch counts."""

import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode


@pytest.mark.parametrize(
    ("name", "options"),
    [("seq-ft", {}), ("lwf", {}), ("seq-lora", {"rank": 1}), ("sapt", {"rank": 1}), ("lfpt5", {"length": 8})],
)
def test_flops_count_every_pass_of_the_loss(tiny_model, name, options):
    method = tiny.method_on(tiny_model("llama"), name, **options)
    tiny.teach(method, "fruit", epochs=1)
    tiny.teach(method, "beasts", epochs=1, end=False)
    rows = tiny.encoded(method, "beasts", 1)
    with FlopCounterMode(display=False) as counter:
        method.loss(rows).backward()
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    # The formula leaves out the adapters, and counts a backward pass into the first block that a LoRA does not need.
    assert method.flops(rows) == pytest.approx(counted, rel=0.08)
