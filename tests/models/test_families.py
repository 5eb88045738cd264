"""What sets a family of models apart, on a tiny random model of it. docs/models.md lists them."""

import json
import re
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from everlearn import InputError, Learner
from everlearn.components.adapters import SelectedLora, Selection
from everlearn.config import Hardware
from everlearn.models import layers
from everlearn.models.generator import Generator
from everlearn.models.loading import has_dropout
from everlearn.training.gradient import compute_gradient

WITH_EXPERTS = ["gpt_oss", "deepseek_v3"]
FAMILIES = ["bart", "t5gemma", "qwen3_5", "qwen3_vl", "gemma4", *WITH_EXPERTS]


def taught(folder, base, method="seq-lora", **keywords):
    learner = Learner.create(folder, base, method, **tiny.CPU, **keywords)
    learner.learn(tiny.rows("fruit", 4), "fruit", test=tiny.rows("fruit", 1, seed=1), epochs=1, lr_scale=5)
    assert learner.predict("mango")[0]["prediction"] in tiny.TASKS["fruit"]
    return learner


@pytest.fixture(autouse=True)
def short_check(monkeypatch):
    monkeypatch.setattr("everlearn.lm.export.check.PROBES", ("Hello",))
    monkeypatch.setattr("everlearn.lm.export.check._MAX_TOKENS", 2)


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_export_loads_whole_into_the_class_that_the_model_is_published_as(tiny_model, kind, tmp_path):
    learner = taught(tmp_path / "learner", tiny_model(kind), options={"targets": "all"})
    learner.export(tmp_path / "out")
    auto = re.search(r"AutoModelFor\w+", (tmp_path / "out/README.md").read_text())[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*adapter keys")
        base = getattr(transformers, auto).from_pretrained(tiny_model(kind))
        theirs = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    ids = torch.tensor([[2, 290, 300, 310]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if base.config.is_encoder_decoder else {})
    torch.testing.assert_close(theirs(**inputs).logits, learner.model()(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert [type(base).__name__] == transformers.AutoConfig.from_pretrained(tiny_model(kind)).architectures


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_four_bit_learner_is_merged_exactly_and_warns_of_experts(tiny_model, kind, tmp_path, caplog):
    learner = taught(tmp_path / "learner", tiny_model(kind), four_bit=True)
    assert learner.export(tmp_path / "out", format="merged")["check"]["logit_difference"] < 1e-3
    model = learner._backend.predictor().backbone.model
    whole = [weight for name, weight in model.named_parameters() if ".experts." in name and "bias" not in name]
    assert all(weight.dtype == torch.float32 for weight in whole)
    assert ("does not shrink experts" in caplog.text) == bool(whole) == (kind in WITH_EXPERTS)


def test_checkpointing_recomputes_a_block_and_leaves_its_own_dropout_off(tiny_model):
    gradients, calls = [], []
    for checkpointing in (False, True):
        method = tiny.method_on(tiny_model("bart"), "seq-lora", {"checkpointing": checkpointing})
        tiny.teach(method, "fruit", epochs=1)
        backbone, rows = method.backbone, tiny.encoded(method, "fruit", 2)
        backbone.stacks[0].blocks[1].fc1.register_forward_pre_hook(lambda *_, on=checkpointing: calls.append(on))
        backbone.set_training(True)
        gradients.append(torch.autograd.grad(backbone.cross_entropy(rows), list(method.parameters())))
    torch.testing.assert_close(*gradients)
    assert calls == [False, True, True]
    backbone.set_training(True, dropout=True)
    assert not torch.equal(backbone.logits(rows), backbone.logits(rows))


@pytest.mark.parametrize(("kind", "query"), [("deepseek_v2", "q_proj"), ("deepseek_v3", "q_b_proj")])
def test_latent_attention_has_its_queries_and_values_adapted(tiny_model, kind, query):
    backbone = Generator(tiny_model(kind), Hardware(**tiny.CPU))
    assert {layer.kind for layer in backbone.layers("qv")} == {query, "kv_b_proj"}


@pytest.mark.parametrize("shape", [(2, 3), (2, 1, 3), (6,), (4, 3)], ids=["plain", "latent", "flattened", "beams"])
def test_each_row_gets_its_own_share_of_an_adapter_however_its_tokens_are_laid_out(shape):
    layer = layers.Layer("block.q", None, 4, 5, 0, False, False, "block")
    lora = SelectedLora(layer, 1.0, 0.0, Selection(["task"], torch.tensor([[0.0], [1.0]])))
    lora.assign(torch.ones(2, 4), torch.ones(5, 2))
    first, second = lora(torch.ones(*shape, 4), torch.zeros(*shape, 5)).chunk(2)
    assert (first == 0).all() and (second == 8).all()


def test_a_router_of_experts_is_not_adapted():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config("phimoe", 64))
    assert any(isinstance(module, torch.nn.Linear) and "router" in name for name, module in model.named_modules())
    found = layers.find_layers(model, layers.find_stacks(model))
    assert {layer.kind for layer in found} == {"q_proj", "k_proj", "v_proj", "o_proj"}


def test_a_soft_prompt_is_padding_in_gemma_4s_second_table(tiny_model):
    method = tiny.method_on(tiny_model("gemma4"), "l2p")
    tiny.teach(method, "fruit", epochs=1)
    (row,) = method.condition(tiny.encoded(method, "fruit", 1))
    ids, model = torch.tensor([row.prompt + row.answer[:-1]]), method.backbone.model
    text = ids.where(ids < method.soft_prompts.first_virtual_id, method.backbone.tokens.pad_id)
    second = model.get_decoder().get_per_layer_inputs(text, None)
    states = model.get_decoder()(inputs_embeds=method.backbone.embedding(ids), per_layer_inputs=second)[0]
    expected = model.lm_head(states)[0, -len(row.answer) :]
    torch.testing.assert_close(method.backbone.logits([row]), expected, atol=1e-4, rtol=1e-4)


def test_experts_stored_in_mxfp4_are_unpacked_so_that_gradients_pass(tiny_model, tmp_path, monkeypatch):
    base = Path(shutil.copytree(tiny_model("gpt_oss"), tmp_path / "base"))
    weights, config = load_file(base / "model.safetensors"), json.loads((base / "config.json").read_text())
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, d_in, d_out = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.randint(256, (experts, d_out, d_in // 32, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, d_out, d_in // 32), 122, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    # With Triton, as beside a GPU, Transformers would keep them packed.
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)
    method = tiny.method_on(str(base), "seq-lora")
    assert type(method.backbone.stacks[0].blocks[0].mlp.experts).__name__ == "GptOssExperts"
    tiny.teach(method, "fruit", epochs=1)
    compute_gradient(method, parameters := list(method.parameters()), tiny.encoded(method, "fruit"))
    assert all(parameter.grad.any() for parameter in parameters)
    with pytest.raises(InputError, match="stored in mxfp4") as raised:
        Generator(str(base), Hardware(**tiny.CPU), four_bit=True)
    assert raised.value.argument == "four_bit"


def test_a_learner_keeps_the_rule_that_chose_its_layers(tiny_model, tmp_path):
    Learner.create(tmp_path, tiny_model("deepseek_v3"), "seq-lora", options={"targets": "qv"}, **tiny.CPU)
    assert Learner.open(tmp_path, **tiny.CPU)._backend.predictor().method.loras
    record = json.loads((tmp_path / "learner.json").read_text())
    del record["layer_rule"]  # as in format 1, which knew none of this model's projections
    (tmp_path / "learner.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="no layers named as query or value"):
        Learner.open(tmp_path, **tiny.CPU)._backend.predictor()


@pytest.mark.parametrize("attention_dropout", [0.0, 0.5])
def test_asking_for_dropout_stops_prefix_sharing_only_if_the_model_has_some(tiny_model, tmp_path, attention_dropout):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_dropout": attention_dropout}))
    method = tiny.method_on(str(folder), "seq-lora")
    tiny.teach(method, "fruit", epochs=1)
    backbone, rows, shapes = method.backbone, tiny.encoded(method, "fruit", 4), []
    backbone.embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    backbone.set_training(True, dropout=True)
    assert torch.equal(backbone.logits(rows), backbone.logits(rows)) == (not attention_dropout)
    assert shapes[0][0] == (len(rows) if attention_dropout else 1)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_dropout_is_found_in_a_nested_configuration(rate):
    model = torch.nn.Module()
    model.config = transformers.DbrxConfig(attn_config={"attn_pdrop": rate})
    assert has_dropout(model) == bool(rate)
