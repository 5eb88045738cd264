"""The packed T5 pass against Transformers' own, under every kind of method."""

import json
import random
import shutil
from dataclasses import replace
from unittest.mock import patch

import pytest
import tiny
import torch

from everlearn import Learner
from everlearn.errors import EverlearnError
from everlearn.models import batching, packed_t5, sparse
from everlearn.models.decoding import Decoding, generate
from everlearn.models.dropout import drop

METHODS = [
    ("inc-lora", {}),
    ("inc-lora", {"targets": "all"}),
    ("sparta", {}),
    ("routed", {}),
    ("prog-prompt", {}),
    ("seq-ft", {}),
]


@pytest.fixture(params=METHODS, ids=str)
def taught(request):
    def teach(model, precision="fp32"):
        name, options = request.param
        method = tiny.method_on(model, name, {"precision": precision}, **options)
        tiny.teach(method, "fruit", epochs=1)
        tiny.teach(method, "beasts", epochs=1)
        return method

    return teach


def both_ways(backbone, work):
    assert backbone.packed
    packed = work()
    with patch.object(backbone, "_packed", None):
        return packed, work()


@pytest.mark.parametrize("kind", ["t5", "t5-relu"])
def test_logits_and_gradients_are_the_models_own(tiny_model, taught, kind):
    method = taught(tiny_model(kind))
    check_logits_and_gradients(method, repeats=0)  # short answers, so cross-attention projects its queries
    check_logits_and_gradients(method, repeats=9)  # long ones, so it computes keys and values


def check_logits_and_gradients(method, repeats):
    rows = [
        replace(row, prompt=row.prompt * (1 + 9 * (index % 3)), answer=row.answer + row.answer * (repeats * index))
        for index, row in enumerate(tiny.encoded(method, "beasts", 5))
    ]
    rows.insert(2, replace(rows[3], prompt=rows[0].prompt))  # two rows that share an encoding
    assert (2 * sum(len(row.answer) for row in rows) / len(rows) > method.backbone.packed.head_size) == bool(repeats)
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]

    def work():
        return tiny.logits(method, rows), torch.autograd.grad(method.loss(rows), trained, materialize_grads=True)

    torch.testing.assert_close(*both_ways(method.backbone, work), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["t5", "t5-relu"])
@pytest.mark.parametrize("repeats", [1, 9], ids=["projected queries", "projected prompts"])
def test_dropout_falls_where_the_models_own_does(tiny_model, monkeypatch, kind, repeats):
    def bend(x, p, training=True, inplace=False):
        """No two layouts draw the same mask. This shows each place too, and keeps 0 at 0."""
        return x + p * (3 * x).sin() if training else x

    for module, name in ((torch.nn.functional, "dropout"), (packed_t5, "drop"), (sparse, "drop")):
        monkeypatch.setattr(module, name, bend)
    method = tiny.method_on(tiny_model(kind), "inc-lora")
    tiny.teach(method, "fruit")
    backbone, rows = (
        method.backbone,
        [replace(row, answer=row.answer * repeats) for row in tiny.encoded(method, "fruit")],
    )
    for module in backbone.model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = "eager"  # the fused kernel has its dropout inside
    plain = backbone.logits(rows)
    backbone.set_training(True, dropout=True)
    packed, padded = both_ways(backbone, lambda: backbone.logits(rows))
    torch.testing.assert_close(packed, padded, atol=2e-4, rtol=1e-3)
    assert (packed - plain).abs().max() > 0.1


@pytest.mark.parametrize("share", [0.0, 0.1, 0.5, 0.9, 1.0])
def test_each_entry_is_dropped_on_its_own_and_the_rest_are_scaled_up(share):
    torch.manual_seed(0)
    x = 1 + torch.rand(50001, 3)
    actual = drop(x, share)
    torch.testing.assert_close(actual[actual != 0] * (1 - share), x[actual != 0])
    dropped = (actual == 0).float().flatten()
    assert [dropped[at::4].mean().item() for at in range(4)] == pytest.approx([share] * 4, abs=0.01)
    assert (dropped[1:] * dropped[:-1]).mean().item() == pytest.approx(share**2, abs=0.01)


@pytest.mark.parametrize("kind", ["t5", "t5-relu"])
def test_in_bf16_it_differs_from_the_models_own_by_rounding_alone(tiny_model, taught, kind):
    method = taught(tiny_model(kind), "bf16")
    if method.traits.trains == "weights":
        assert not method.backbone.packed  # its weights stay in fp32, which takes autocast
        return
    rows = tiny.encoded(method, "beasts", 5)
    trained = [parameter for parameter in method.parameters() if parameter.requires_grad]

    def work():
        gradients = torch.autograd.grad(method.loss(rows), trained, materialize_grads=True)
        return tiny.logits(method, rows), torch.cat([gradient.flatten() for gradient in gradients])

    for actual, expected in zip(*both_ways(method.backbone, work), strict=True):
        assert actual.dtype == torch.float32 and (actual - expected).norm() < 0.1 * expected.norm()


def test_in_bf16_decoding_step_by_step_agrees_with_a_whole_pass(tiny_model):
    method = tiny.method_on(tiny_model("t5-relu"), "seq-lora", {"precision": "bf16"})
    packed, prompts = method.backbone.packed, [row.prompt for row in tiny.encoded(method, "fruit", 2)]
    decoder = packed.start_decoding(prompts)
    stepped = torch.stack([packed.step(decoder, [token] * len(prompts)) for token in (0, 5, 7)], dim=1).flatten(0, 1)
    whole = packed.logits(prompts, [(0, 5, 7)] * len(prompts))
    assert (stepped - whole).norm() < 0.03 * whole.norm()


def test_sampled_text_is_the_models_own(tiny_model, taught):
    method = taught(tiny_model("t5-relu"))
    method.backbone.tokens.stop_ids = []
    rows = method.condition(tiny.encoded(method, "beasts", 5))
    decodings = [Decoding(max_new_tokens=limit, temperature=2.0, seed=limit) for limit in (3, 40, 1, 12, 2)]
    packed, padded = both_ways(method.backbone, lambda: generate(method.backbone, rows, decodings))
    assert packed == padded and len(set(packed[1].tokens)) > 3


def test_features_and_watched_layers_are_the_models_own(tiny_model):
    method = tiny.method_on(tiny_model("t5-relu"), "inc-lora")
    tiny.teach(method, "fruit")
    backbone, rows = method.backbone, 2 * tiny.encoded(method, "fruit")  # a repeated prompt counts each time

    def work():
        seen = {}
        with backbone.watching(backbone.all_layers, lambda layer, *tensors: seen.update({layer.name: tensors})):
            tiny.logits(method, rows)
        assert len(seen) == len(backbone.all_layers)
        return seen, backbone.features(rows, 1)

    torch.testing.assert_close(*both_ways(backbone, work), atol=1e-4, rtol=1e-4)


def test_a_config_that_overrides_the_activation_is_followed(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("t5-relu"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"dense_act_fn": "gelu_new"}
    (folder / "config.json").write_text(json.dumps(config))
    method = tiny.method_on(str(folder), "seq-lora")
    torch.testing.assert_close(*both_ways(method.backbone, lambda: tiny.logits(method, tiny.encoded(method, "fruit"))))


def test_an_export_is_checked_against_the_models_own_pass(tiny_model, tmp_path, monkeypatch):
    learner = Learner.create(tmp_path / "desk", tiny_model("t5-relu"), "seq-lora", **tiny.CPU)
    learner.learn(tiny.rows("fruit"), "fruit", epochs=1)
    learner.export(tmp_path / "sound", format="merged")
    monkeypatch.setattr(sparse, "relu_feed_forward", lambda x, *_: 0 * x)
    with pytest.raises(EverlearnError, match="differ"):
        learner.export(tmp_path / "faulty", format="merged")


@pytest.mark.parametrize(("dtype", "trained"), [(torch.double, 1), (torch.double, 3), (torch.bfloat16, 1)], ids=str)
def test_the_sparse_feed_forward_is_the_dense_one(dtype, trained):
    torch.manual_seed(0)
    draw = torch.randn if dtype == torch.double else lambda *shape, dtype: torch.randint(-1, 2, shape, dtype=dtype)
    x, up, down, weights = (draw(rows, 8, dtype=dtype) for rows in (2500, 24, 24, 2500))  # bf16 is exact on these
    x[[0, 1024, -1]] = 0  # tokens with no active unit
    up[[0, 7, -1]] = 0  # units that are never active
    inputs = [tensor.requires_grad_() for tensor in (x, up, down)[:trained]]
    actual, expected = sparse.relu_feed_forward(x, up, down.T), (x @ up.T).relu() @ down
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad((y * weights).sum(), inputs) for y in (actual, expected)))


@pytest.mark.parametrize("seed", range(30))
def test_filled_batches_hold_every_row_once_and_fit(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, rng.choice([2, 60, 900])) for _ in range(rng.choice([0, 1, 9, 700]))]
    batches = batching.packed_batches(lengths, 800)
    assert sorted(sum(batches, [])) == list(range(len(lengths)))
    assert all(len(batch) == 1 or sum(lengths[index] for index in batch) <= 800 for batch in batches)
    assert all(1 <= len(batch) <= 256 for batch in batches) and len(batches) <= 2 * sum(lengths) / 800 + 3
