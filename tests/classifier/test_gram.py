"""A Gram matrix behaves like the plain sum of outer products, whichever form it is kept and stored in."""

import itertools
import random

import pytest
import tiny
import torch
from safetensors.torch import load
from torch.nn.functional import normalize

from everlearn import Learner
from everlearn.classifier.gram import Block, Gram
from everlearn.store.records import SUMS_FILE

SIZE = 40


def rows(count, weight=1.0):
    features = normalize(torch.randn(count, SIZE) + 1)
    gram = Gram.from_rows(features, torch.full((count,), weight, dtype=torch.double))
    return gram, weight * features.double().T @ features.double()


@pytest.mark.parametrize("seed", range(20))
def test_any_sum_is_solved_and_stored_as_the_plain_matrix_is(seed):
    torch.manual_seed(seed)
    chance, (gram, plain), parts = random.Random(seed), rows(0), []
    for _ in range(6):
        if parts and chance.random() < 0.4:
            part, plain_part = parts.pop(chance.randrange(len(parts)))
            copy = Gram(SIZE, {Block.from_tensors(part.to_block().to_tensors()): 1.0})  # so that no block cancels
            gram, plain = gram + -1 * chance.choice([part, copy]), plain - plain_part
        else:
            parts.append(rows(chance.choice([1, 3, 6, 6, 25]), chance.choice([1, 0.25])))
            gram, plain = gram + parts[-1][0], plain + parts[-1][1]
        stored = Gram(SIZE, {Block.from_tensors(gram.to_block().to_tensors()): 1.0})
        regularised, vectors = plain + 0.3 * torch.eye(SIZE), normalize(torch.randn(3, SIZE)).double()
        solution = torch.linalg.solve(regularised, vectors.T).T
        expected = plain, plain.trace(), solution, (solution * vectors).sum(dim=1), (regularised / 0.3).logdet()
        for form in (gram, stored):
            solver = form.regularised(0.3)
            found = (
                form.dense(),
                form.trace,
                solver.solve(vectors),
                solver.quadratic_form(vectors),
                solver.log_determinant,
            )
            for value, right in zip(found, expected, strict=True):
                torch.testing.assert_close(torch.as_tensor(value).double(), right, atol=2e-4, rtol=0)


def test_stored_factors_show_neither_a_row_nor_one_that_was_subtracted():
    torch.manual_seed(0)
    features, ones = normalize(torch.randn(8, SIZE) + 1), torch.ones(8, dtype=torch.double)
    block = (Gram.from_rows(features, ones) + Gram.from_rows(features[:2].clone(), -ones[:2])).to_block()
    assert len(block.matrix) == 6 and (block.matrix @ features.T).abs().max() < 0.95


def test_a_small_stage_stores_only_its_own_rows_before_and_after_a_rewrite(tiny_model, tmp_path):
    learner = Learner.create(tmp_path, options={"features": 60}, **tiny.CPU)
    words = " ".join(words for labels in tiny.TASKS.values() for words in labels.values()).split()
    pairs = random.Random(0).sample(list(itertools.combinations(words, 2)), 60)
    distinct = [{"text": " ".join(pair), "label": ("sweet", "sour")[index % 2]} for index, pair in enumerate(pairs)]
    months = [distinct[start : start + 12] for start in range(0, 60, 12)]
    for number, month in enumerate(months):
        learner.learn(month, f"m{number}", max_forget=100)

    def ranks():
        stored = [load(learner._folder.read(stage, SUMS_FILE)) for stage in learner._folder.stages()]
        return [len(tensors["factors"]) if "factors" in tensors else "whole" for tensors in stored]

    assert ranks() == [12, 12, "whole", 12, 12]
    learner.forget(rows=[months[0][0], months[3][0]])
    learner.relabel("sweet", "sugary")
    assert ranks() == [11, 12, "whole", 11, 12]
    learner.forget("m3")
    assert ranks() == [11, 12, "whole", 12]
    learner.forget("m2")
    assert ranks() == [11, 12, "whole"]
    learner.learn(months[2], "m5", max_forget=100)
    learner.learn(months[3][:6], "m6", max_forget=100)
    learner.forget("m4")
    assert ranks() == [11, 12, "whole", 6]


def test_subtracting_most_rows_leaves_only_the_factors_of_the_others():
    torch.manual_seed(0)
    features, ones = normalize(0.3 * torch.randn(760, 3072) + 1), torch.ones(760, dtype=torch.double)
    block = (Gram.from_rows(features, ones) + Gram.from_rows(features[10:].clone(), -ones[10:])).to_block()
    assert len(block.matrix) == 10
