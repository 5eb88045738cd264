"""An adopted adapter means what it means to PEFT, or is refused."""

import dataclasses
import json
import shutil

import peft
import pytest
import tiny
import torch
import transformers

from everlearn import InputError, Learner
from everlearn.lm.adopt import read_peft
from everlearn.lm.loading import add_task

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def trained(base, folder, **fields):
    """Save a LoRA with perturbed weights to `folder`, and its initial state to `folder / "start"`."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **fields)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder / "start")
    edit(folder / "start", init_lora_weights=True)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model.eval()


def edit(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_adopted(base, folder, peft_model):
    method = tiny.method_on(base, "seq-lora")
    add_task(method, "fruit", seed=0)
    method.adopt(read_peft(folder))
    row = tiny.encoded(method, "fruit", 1)[0]
    expected = peft_model(torch.tensor([row.prompt + row.answer[:-1]])).logits[0, -len(row.answer) :]
    torch.testing.assert_close(tiny.logits(method, [row]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        *({"init_lora_weights": start} for start in ("gaussian", "orthogonal", "eva", "mica", "nora")),
        {"use_rslora": True, "lora_alpha": 3, "lora_dropout": 0.5},
        {"layers_to_transform": [1], "exclude_modules": ["v_proj"]},
    ],
    ids=str,
)
def test_a_field_that_keeps_a_lora_plain_is_honoured(tiny_model, tmp_path, fields):
    assert_adopted(tiny_model("llama"), tmp_path, trained(tiny_model("llama"), tmp_path, **fields))


def test_an_adapter_of_another_base_is_refused_unless_the_weights_are_the_same(tiny_model, tmp_path):
    base, adapter = tiny_model("llama"), tmp_path / "adapter"
    trained(base, adapter)

    def adopt(model, name):
        learner = Learner.create(tmp_path / name, model, "seq-lora", **tiny.CPU)
        return learner.learn(tiny.rows("fruit", 8), "fruit", adopt=adapter)["tasks"]

    other = tiny.save_model("llama", tmp_path / "other", seed=1)
    with pytest.raises(InputError, match="weights differ") as refusal:
        adopt(other, "refused")
    assert base in str(refusal.value) and other in str(refusal.value)
    assert (refusal.value.argument, refusal.value.path) == ("model", str(adapter))
    assert adopt(shutil.copytree(base, tmp_path / "copy"), "moved") == ["fruit"]
    for absent in (str(tmp_path / "gone"), "someone/uncached"):
        edit(adapter, base_model_name_or_path=absent)
        with pytest.raises(InputError, match="not on this machine.*set base_model_name_or_path to null"):
            adopt(base, absent.rpartition("/")[2] + "-learner")
    edit(adapter, base_model_name_or_path=None)
    assert adopt(other, "insisted") == ["fruit"]


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_4", "olora"])
def test_an_adapter_of_changed_base_weights_is_refused_until_it_is_converted(tiny_model, tmp_path, start):
    peft_model = trained(tiny_model("llama"), tmp_path, init_lora_weights=start)
    with pytest.raises(InputError, match=f"{start}.*path_initial_model_for_weight_conversion"):
        read_peft(tmp_path)
    peft_model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    assert_adopted(tiny_model("llama"), tmp_path / "plain", peft_model)


def test_every_other_field_is_refused_by_name_unless_it_is_neutral(tiny_model, tmp_path):
    trained(tiny_model("llama"), tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    known = {"alora_invocation_tokens": [5], "layer_replication": [[0, 2], [1, 2]], "use_dora": True, "bias": "all"}
    known |= {"use_qalora": True, "kasa_config": {"beta": 1}, "target_parameters": ["down_proj"], "lora_bias": True}
    assert known.keys() <= {field.name for field in dataclasses.fields(peft.LoraConfig)}
    starts = [("init_lora_weights", start) for start in ("corda", "astra", "loftq", "lora_ga", "of_next_year")]
    for field, value in [*known.items(), *starts, ("of_next_year", 0.5), ("peft_type", "IA3"), ("lora_alpha", "8")]:
        edit(tmp_path, **{field: value})
        with pytest.raises(InputError, match=field) as refusal:
            read_peft(tmp_path)
        assert refusal.value.argument == "adopt"
        edit(tmp_path, **{field: saved.get(field)})
    for neutral in (None, False, [], {}):
        edit(tmp_path, of_next_year=neutral)
        assert len(read_peft(tmp_path)) == 4


@pytest.mark.parametrize("auto", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_is_adopted_whether_or_not_it_was_made_beside_the_vision_tower(tiny_model, tmp_path, auto):
    config = peft.LoraConfig(target_modules=["q_proj", "in_proj_qkv"], init_lora_weights=False)
    peft_model = peft.get_peft_model(getattr(transformers, auto).from_pretrained(tiny_model("qwen3_5")), config)
    peft_model.save_pretrained(tmp_path)
    assert_adopted(tiny_model("qwen3_5"), tmp_path, peft_model)
