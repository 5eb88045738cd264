"""CP-Rank's similarity, penalty and growth, against the paper's SVD forms."""

import pytest
import tiny
import torch

from everlearn.lm.loading import add_task
from everlearn.methods.cp_rank import basis, overlap, similarity


def top_vectors(B, A):
    return torch.linalg.svd(B @ A)[0][:, : len(A)]


@pytest.mark.parametrize("ranks", [(1, 8, 3), (5, 2, 5), (8, 8, 1)])
def test_the_svd_and_the_cheap_forms_agree_to_nine_digits(ranks):
    torch.manual_seed(0)
    new, *old = [(torch.randn(40, r).double(), torch.randn(r, 30).double()) for r in ranks]
    squares = [(top_vectors(*new).T @ top_vectors(*task)).square().sum() for task in old]
    padded = torch.nn.functional.pad(new[0], (0, 4))
    actual = overlap(padded, torch.cat([basis(B) for B, _ in old], dim=1))
    torch.testing.assert_close(actual, sum(squares), rtol=1e-9, atol=0)
    for (B, A), square in zip(old, squares, strict=True):
        torch.testing.assert_close(
            similarity(basis(padded), basis(B)), square / min(ranks[0], len(A)), rtol=1e-9, atol=0
        )


def test_the_penalty_and_its_gradient_are_zero_at_the_start():
    B = torch.zeros(20, 4, requires_grad=True)
    penalty = overlap(B, basis(torch.randn(20, 8)))
    penalty.backward()
    assert penalty == 0 and not B.grad.any()


def test_the_methods_penalty_is_equation_8(tiny_model):
    method, history = tiny.method_on(tiny_model("llama"), "cp-rank", rank=3, threshold=1.0, penalty=0.3), []
    for task in tiny.TASKS:
        tiny.teach(method, task)
        history.append([top_vectors(lora.update().B.double(), lora.update().A.double()) for lora in method.loras])
    expected = sum((U.T @ V).square().sum() for old in history[:2] for U, V in zip(history[2], old, strict=True))
    assert method.penalty().item() == pytest.approx(0.3 * expected.item(), rel=1e-3)


def test_a_larger_ridge_and_anchoring_are_as_written(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "cp-rank", threshold=1.0, penalty=0.3, ridge=0.01, anchoring=2.0)
    tiny.teach(method, "fruit")
    old = tiny.layer_traffic(method, "fruit")
    spans = {lora: top_vectors(lora.B.detach(), lora.A.detach()) for lora in method.loras}
    tiny.teach(method, "beasts", end=False)
    overlaps = moved = 0.0
    for lora, (x, y) in old.items():
        U, sizes, _ = torch.linalg.svd(lora.B, full_matrices=False)
        overlaps += ((spans[lora].T @ U).square() * sizes**2 / (sizes**2 + 0.01)).sum()
        moved += (x @ (4 * lora.B @ lora.A).T).square().sum() / y.square().sum()
    assert min(0.3 * overlaps, 2 * moved) > 0.01 * method.penalty()
    torch.testing.assert_close(method.penalty(), 0.3 * overlaps + 2 * moved, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("options", "ranks"),
    [
        ({"threshold": 1.0, "interval": 3}, [1, 2, 3, 4, 5]),
        ({"threshold": 1.0, "interval": 3, "growth": "double", "max_rank": 10}, [1, 2, 4, 8, 10]),
        ({"threshold": 0.0, "interval": 3}, [1, 1, 1, 1, 1]),
        ({"threshold": 1.0}, [1, 2, 3, 4, 5, 6, 7]),
    ],
)
def test_ranks_grow_by_the_rule_and_unused_ones_stay_zero(tiny_model, options, ranks):
    method = tiny.method_on(tiny_model("t5"), "cp-rank", rank=5, **options)
    tiny.teach(method, "fruit")
    assert set(method.ranks()) == {5}
    tiny.teach(method, "beasts", epochs=6, weight_decay=0.1)
    assert method.history[:, 1].tolist() == ranks
    assert method.history[:, 0].tolist() == list(range(0, 13, options.get("interval", 2)))
    for lora in method.loras:
        assert lora.B.any(dim=0).tolist() == [index < ranks[-1] for index in range(len(lora.A))]


@torch.no_grad()
def test_each_layer_grows_by_its_own_similarity(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "cp-rank-no-op", rank=2, interval=2)
    add_task(method, "fruit", 0)
    for lora in method.loras:
        lora.B[:2] = torch.eye(2)
    add_task(method, "beasts", 0)
    alike, unlike, half, _untrained = method.loras
    alike.B[0, 0] = unlike.B[5, 0] = 1.0
    half.B[0, 0], half.B[5, 0] = 0.9, 1.0  # φ = 0.81 / 1.81, just under 0.5
    method.after_step(1, 10)
    assert method.ranks() == [1, 2, 2, 1]
    assert method.penalty() is None


def test_the_penalty_keeps_a_new_task_out_of_the_old_ones_subspace(tiny_model):
    def alike(name):
        method, bases = tiny.method_on(tiny_model("llama"), name, threshold=1.0), []
        for task in ("fruit", "beasts"):
            tiny.teach(method, task, epochs=8, schedule="linear")
            bases.append([basis(lora.B) for lora in method.loras])
        return sum(map(similarity, *bases))

    assert alike("cp-rank") < 0.5 * alike("cp-rank-no-op")


@pytest.mark.parametrize("grows", [True, False])
def test_it_warns_just_when_a_given_interval_leaves_no_check(tiny_model, caplog, grows):
    steps = tiny.teach(tiny.method_on(tiny_model("t5"), "cp-rank"), list(tiny.TASKS)[0]).step
    method = tiny.method_on(tiny_model("t5"), "cp-rank", interval=steps if grows else steps + 1, threshold=1.0)
    for task in list(tiny.TASKS)[:2]:
        tiny.teach(method, task)
    assert (max(method.ranks()) > 1) is grows
    assert caplog.text.count("No rank will grow") == (not grows)
