"""seq-ft, EWC, LwF and the two bounds."""

import copy

import pytest
import tiny
import torch

from everlearn import Learner
from everlearn.errors import InputError
from everlearn.lm.loading import add_task


def weights_of(method):
    return {name: weight.detach().clone() for name, weight in method.backbone.model.named_parameters()}


def literal_logits(model, row):
    """Of one row's answer tokens, by the model's own forward pass."""
    if model.config.is_encoder_decoder:
        return model(input_ids=torch.tensor([row.prompt]), labels=torch.tensor([row.answer])).logits[0]
    return model(input_ids=torch.tensor([row.prompt + row.answer])).logits[0, len(row.prompt) - 1 : -1]


def literal_fisher(model, rows):
    fisher = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for row in rows:
        model.zero_grad()
        torch.nn.functional.cross_entropy(literal_logits(model, row), torch.tensor(row.answer)).backward()
        for name, weight in model.named_parameters():
            fisher[name] += weight.grad**2 / len(rows)
    return fisher


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_every_weight_trains_and_a_tied_one_counts_once(tiny_model, kind):
    method = tiny.method_on(tiny_model(kind), "seq-ft")
    model, before = method.backbone.model, weights_of(method)
    tiny.teach(method, "fruit")
    assert [name for name, weight in weights_of(method).items() if torch.equal(weight, before[name])] == []
    assert method.trainable_count() == sum(map(torch.numel, method.state().values())) == model.num_parameters()
    method.restore({name: tensor + 1 for name, tensor in method.state().items()})
    assert torch.equal(model.get_output_embeddings().weight, model.get_input_embeddings().weight)


def test_a_vision_tower_is_neither_trained_nor_saved(tiny_model):
    method = tiny.method_on(tiny_model("llava"), "seq-ft")
    before = weights_of(method)
    tiny.teach(method, "fruit", weight_decay=0.5)
    changed = {name for name, weight in weights_of(method).items() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "language_model" in name or "lm_head" in name} != set(before)
    assert not any("vision" in name for name in method.state())


def test_ewc_penalises_by_the_summed_fisher_of_single_rows(model):
    method = tiny.method_on(model, "ewc", penalty=7.0)
    fishers = []
    for task in ("fruit", "beasts"):
        tiny.teach(method, task)
        fishers.append(literal_fisher(copy.deepcopy(method.backbone.model), tiny.encoded(method, task)))
    anchor = weights_of(method)
    tiny.teach(method, "tools", end=False)
    expected = sum(
        7.0 / 2 * ((fishers[0][name] + fishers[1][name]) * (weight - anchor[name]) ** 2).sum()
        for name, weight in weights_of(method).items()
    )
    torch.testing.assert_close(method.penalty(), expected, rtol=1e-3, atol=0)


def test_lwf_adds_the_divergence_from_the_model_as_the_task_found_it(model):
    method = tiny.method_on(model, "lwf", penalty=0.5, temperature=3.0)
    tiny.teach(method, "fruit")
    tiny.teach(method, "beasts")
    teacher = copy.deepcopy(method.backbone.model)
    tiny.teach(method, "tools", end=False, lr=1e-2, model_dropout=True)
    rows, expected = tiny.encoded(method, "tools", 3), 0
    for row in rows:
        old, new = literal_logits(teacher, row), literal_logits(method.backbone.model, row)
        for position, token in enumerate(row.answer):
            p, q = (old[position] / 3).softmax(0), (new[position] / 3).softmax(0)
            expected += -new[position].log_softmax(0)[token] + 0.5 * 9 * (p * (p / q).log()).sum()
    torch.testing.assert_close(method.loss(rows), expected, rtol=1e-4, atol=0)
    assert method.loss(rows) > 1.01 * method.backbone.cross_entropy(rows)


@pytest.mark.parametrize("name", ["ewc", "lwf"])
def test_the_copy_of_the_model_is_held_only_while_training(tiny_model, name):
    method = tiny.method_on(tiny_model("t5"), name)
    tiny.teach(method, "fruit")
    tiny.teach(method, "beasts")
    add_task(method, "tools", 0)  # as loading does
    assert not getattr(method, {"ewc": "old_weights", "lwf": "teacher"}[name])


@pytest.mark.parametrize("weights", ["full", "lora"])
def test_per_task_gives_each_task_the_model_that_it_would_get_alone(model, weights):
    def taught(*tasks):
        method = tiny.method_on(model, "per-task", weights=weights)
        for task in tasks:
            tiny.teach(method, task)
            tiny.logits(method, tiny.encoded(method, tasks[0]))  # scoring leaves an older task's weights in
        return method

    together = taught("fruit", "beasts", "fruit", "tools")
    for alone in (taught("beasts"), taught("tools"), taught("fruit", "fruit")):
        rows = tiny.encoded(alone, alone.tasks[0])
        assert torch.equal(tiny.logits(together, rows), tiny.logits(alone, rows))
    assert all(map(torch.equal, together.state().values(), taught("tools").state().values()))


@pytest.mark.parametrize("name", ["per-task", "mtl"])
def test_a_bound_with_lora_leaves_the_weights_alone_and_reopens(tiny_model, name, tmp_path):
    learner = Learner.create(tmp_path, tiny_model("t5"), name, options={"weights": "lora"}, **tiny.CPU)
    method = learner._backend.predictor().method
    before = weights_of(method)
    learner.learn(tiny.rows("fruit", 8), "fruit", test=tiny.rows("fruit", 4, seed=1), epochs=1)
    assert all(torch.equal(weight, before[key]) for key, weight in weights_of(method).items())
    assert all(factors.B.any() for factors in method.deltas("fruit").values())
    declared = type(tiny.method_on(tiny_model("t5"), name))
    assert (method.needs_task_id, method.mergeable) == (declared.needs_task_id, declared.mergeable)
    assert method.traits.tasks == declared.traits.tasks
    reopened = Learner.open(tmp_path, **tiny.CPU)
    assert reopened.predict(["taste this lime"], task="fruit") == learner.predict(["taste this lime"], task="fruit")


@pytest.mark.parametrize("name", ["seq-ft", "per-task", "l2p", "sapt"])
def test_a_method_with_no_low_rank_form_says_why(tiny_model, name):
    with pytest.raises(InputError, match="no low-rank|no fixed update"):
        tiny.method_on(tiny_model("t5"), name).deltas("fruit")


@pytest.mark.parametrize("name", ["seq-ft", "ewc", "osft"])
def test_keep_weights_bounds_the_folder_and_changes_no_answer(tiny_model, name, tmp_path):
    whole, bounded = (Learner.create(tmp_path / key, tiny_model("llama"), name, epochs=1, **tiny.CPU) for key in "ab")
    for task in tiny.TASKS:
        whole.learn(tiny.rows(task, 12), task)
        status = bounded.learn(tiny.rows(task, 12), task, keep_weights=2)
    assert [len(list(tmp_path.glob(f"{key}/stages/*/state.safetensors"))) for key in "ab"] == [3, 2]
    assert status["matrix"] == whole.status()["matrix"]
    again = Learner.open(tmp_path / "b", **tiny.CPU)
    for refused in (lambda: again.rollback("fruit", erase=True), again.analyze):
        with pytest.raises(InputError, match="stage 1, which .*keep.weights.* deleted"):
            refused()
    assert again.predict("mango") == whole.predict("mango")
    for learner in (again, whole):
        learner.rollback("beasts")
    assert again.predict("mango") == whole.predict("mango")


@pytest.mark.parametrize(("name", "count"), [("anchored", 1), ("per-task", 1), ("seq-ft", 0)])
def test_keep_weights_never_deletes_what_a_learner_needs(tiny_model, name, count, tmp_path):
    learner = Learner.create(tmp_path, tiny_model("llama"), name, **tiny.CPU)
    with pytest.raises(InputError, match="keep.weights"):
        learner.learn(tiny.rows("fruit"), "fruit", keep_weights=count)
    assert learner._backend.stages() == []


def test_keep_weights_deletes_nothing_if_the_newest_model_is_damaged(tiny_model, tmp_path):
    learner = Learner.create(tmp_path, tiny_model("llama"), "seq-ft", epochs=1, **tiny.CPU)
    for task in ("fruit", "beasts"):
        learner.learn(tiny.rows(task, 12), task)
    (tmp_path / "stages/002-beasts/state.safetensors").write_bytes(b"cut short")
    learner.rollback(1)
    with pytest.raises(InputError, match="not what was written"):
        learner.learn(tiny.rows("beasts", 12), "beasts", keep_weights=1)
    learner.rollback(1)
    assert Learner.open(tmp_path, **tiny.CPU).predict("mango")[0]["prediction"] in ("sweet", "sour")
