"""routed-full: the compression against a literal one, and what a stage keeps."""

from dataclasses import replace

import pytest
import tiny
import torch

from everlearn import Learner
from everlearn.components.adapters import Factors
from everlearn.config import Settings
from everlearn.lm.loading import add_task
from everlearn.methods.routed_full import compress
from everlearn.training.loop import train


@pytest.mark.parametrize(("d_out", "d_in"), [(12, 20), (20, 12)])
def test_it_keeps_the_outputs_as_well_as_any_update_of_that_rank_can(d_out, d_in):
    torch.manual_seed(0)
    inputs, update = torch.randn(500, d_in) * torch.linspace(0.1, 3, d_in), torch.randn(d_out, d_in)
    A, B = compress(update, inputs.T @ inputs / len(inputs), 4)
    least = torch.linalg.svdvals(inputs @ update.T)[4:].norm()  # Eckart and Young
    assert (A.shape, B.shape) == ((4, d_in), (d_out, 4))
    assert (inputs @ (update - B @ A).T).norm() < 1.01 * least
    U, S, Vh = torch.linalg.svd(update)
    assert (inputs @ (update - U[:, :4] * S[:4] @ Vh[:4]).T).norm() > 1.05 * least


def test_an_update_within_the_rank_is_kept_whole_even_where_no_row_reached():
    torch.manual_seed(0)
    update, row = torch.randn(16, 3) @ torch.randn(3, 16), torch.randn(16, 1)
    A, B = compress(update, row @ row.T, 4)
    torch.testing.assert_close(B @ A, update, atol=1e-3, rtol=0)


def test_at_full_rank_a_stage_answers_as_its_dense_update_did(model):
    method = tiny.method_on(model, "routed-full", rank=48)
    tiny.teach(method, "fruit", end=False, lr=1e-2)
    assert {name.rpartition(".")[2] for name in method.state()} == {"dense"}
    rows = tiny.encoded(method, "fruit")
    dense = tiny.logits(method, rows)
    with torch.no_grad():
        method.end_task(rows)
    assert {name.rpartition(".")[2] for name in method.state()} == {"A", "B"}
    torch.testing.assert_close(tiny.logits(method, rows), dense, atol=1e-3, rtol=1e-3)
    with method.backbone.unadapted():
        assert (tiny.logits(method, rows) - dense).abs().max() > 0.1


def test_a_later_stage_of_a_task_goes_on_from_the_earlier_one(model):
    method = tiny.method_on(model, "routed-full", rank=2)
    tiny.teach(method, "fruit", lr=1e-2)
    before = tiny.logits(method, rows := tiny.encoded(method, "fruit"))
    add_task(method, "fruit", seed=0)
    with torch.no_grad():
        method.start_from(0)
        method.begin_task(rows)
    torch.testing.assert_close(tiny.logits(method, rows), before, atol=1e-4, rtol=1e-4)


def test_a_stage_stores_no_more_than_a_lora_of_its_rank(tiny_model, tmp_path):
    for name in ("routed", "routed-full"):
        learner = Learner.create(
            tmp_path / name, tiny_model("t5"), name, options={"targets": "all", "rank": 2}, **tiny.CPU
        )
        learner.learn(tiny.rows("fruit", 12), "fruit", epochs=1)
    assert len({path.stat().st_size for path in tmp_path.glob("*/stages/*/state.safetensors")}) == 1


def test_layers_that_an_adopted_lora_lacks_are_served_and_then_trained_at_the_full_rank(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "routed-full", rank=4)
    rows, (first, *others) = tiny.encoded(method, "fruit"), method.loras
    add_task(method, "fruit", seed=0)
    with torch.no_grad():
        method.adopt({first.layer.name: Factors(torch.randn(2, first.layer.d_in), torch.randn(first.layer.d_out, 2))})
        method.begin_task(rows)
        method.end_task(rows)
    alone = tiny.logits(method, rows[:1])
    add_task(method, "fruit", seed=0)
    mixed = tiny.logits(method, [replace(rows[0], version=0), replace(rows[1], task=None)])
    torch.testing.assert_close(mixed[: len(alone)], alone, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        method.start_from(0)
        method.begin_task(rows)
    train(method, [rows], Settings(lr=1e-2))
    with torch.no_grad():
        method.end_task(rows)
    assert {len(lora.update().A) for lora in (first, *others)} == {4}


def test_a_recipes_rate_for_loras_is_not_used_for_dense_updates(tiny_model, tmp_path):
    learner = Learner.create(tmp_path, tiny_model("llama"), "routed-full", recipe="cp-rank", **tiny.CPU)
    settings = learner.learn(tiny.rows("fruit", 12), "fruit")["stages"][0]["settings"]
    assert (settings["lr"], settings["batch_size"]) == (5e-5, 32)
