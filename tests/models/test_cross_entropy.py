import pytest
import torch

from everlearn.models import cross_entropy
from everlearn.models.tokens import Row, SoftTargets

SOFT = SoftTargets(torch.tensor([[4, 0, 4], [2, 9, 1]]), torch.tensor([[0.5, 0.25, 0.25], [0.5, 0.5, 0]]))
ROWS = [Row((1,), (3, 3, 7)), Row((1,), (4, 2), weight=2.5, soft_targets=SOFT), Row((1,), (0,), weight=0.5)]


def literal_loss(logits):
    log_probabilities, loss = iter(logits.double().log_softmax(dim=1)), 0
    for row in ROWS:
        for position, token in enumerate(row.answer):
            pairs = (
                zip(*(part[position] for part in row.soft_targets), strict=True) if row.soft_targets else [(token, 1)]
            )
            at_position = next(log_probabilities)
            loss -= row.weight * sum(probability * at_position[index] for index, probability in pairs)
    return loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [1, 60])
@pytest.mark.parametrize("chunk", [1, 40, 2**18])
def test_the_loss_and_its_gradient_are_those_of_the_definition(dtype, spread, chunk, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CPU_CHUNK", chunk)
    logits = spread * torch.randn(6, 10, generator=torch.Generator().manual_seed(0))
    logits = logits.to(dtype).requires_grad_()
    before = logits.detach().clone()
    loss, expected = cross_entropy.summed_cross_entropy(logits, ROWS), literal_loss(logits)
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(*(torch.autograd.grad(value / 6, logits)[0] for value in (loss, expected)))
    assert torch.equal(logits, before)


def test_a_nearly_right_answer_keeps_its_small_gradient_in_bf16():
    logits = torch.tensor([[0.0, 8.0]], dtype=torch.bfloat16, requires_grad=True)
    cross_entropy.summed_cross_entropy(logits, [Row((1,), (1,))]).backward()
    assert logits.grad[0].tolist() == pytest.approx([3.35e-4, -3.35e-4], rel=0.01)
