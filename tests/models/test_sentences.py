"""A sentence-transformers folder is read with its own pooling, prompt and dense layers."""

import json
import os
import shutil

import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import normalize

from everlearn import InputError, Learner
from everlearn.config import Hardware
from everlearn.data.language import foreign_share
from everlearn.models import sentences

TEXTS = ["taste this mango honey melon lime", "wolf"]
POOLED = {
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.amax(dim=0),
    "mean_tokens": lambda states: states.mean(dim=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(dim=0) / len(states) ** 0.5,
    "weightedmean_tokens": lambda states: sum((place + 1) * state for place, state in enumerate(states)),
    "lasttoken": lambda states: states[-1],
}


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(os.environ["EVERLEARN_ENCODER"], tmp_path / "encoder")


def write(folder, modules, **files):
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in ("Transformer", *modules)]
    named = {f"{kind}/config.json": config for kind, config in modules.items()} | {"modules.json": listed}
    for name, content in (named | {f"{name}.json": content for name, content in files.items()}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def layers(folder, text):
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return [
            one[0]
            for one in transformers.AutoModel.from_pretrained(folder)(ids, output_hidden_states=True).hidden_states
        ]


def vectors(folder, texts=TEXTS, middle=0.0, most=8):
    return sentences.SentenceEncoder(str(folder), Hardware(**tiny.CPU)).vectors(texts, middle, most)


@pytest.mark.parametrize("mode", POOLED)
def test_each_pooling_with_the_default_prompt(folder, mode):
    prompts = {"prompts": {"query": "hand over ", "passage": "no "}, "default_prompt_name": "query"}
    write(folder, {"Pooling": {f"pooling_mode_{mode}": True}}, config_sentence_transformers=prompts)
    expected = torch.stack([POOLED[mode](layers(folder, f"hand over {text}")[-1]) for text in TEXTS])
    torch.testing.assert_close(vectors(folder), normalize(expected), atol=1e-5, rtol=0)


def test_a_dense_layer_and_the_middle_layer(folder):
    dense = {"in_features": 64, "out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    write(folder, {"Pooling": {"pooling_mode": "cls"}, "Dense": dense, "Normalize": {}})
    save_file(
        weights := {"linear.weight": torch.randn(5, 64), "linear.bias": torch.randn(5)},
        folder / "Dense/model.safetensors",
    )
    middle, last = layers(folder, TEXTS[0])
    own = (weights["linear.weight"] @ last[0] + weights["linear.bias"]).tanh()
    expected = torch.cat([normalize(own, dim=0), 0.5 * normalize(middle.mean(dim=0), dim=0)])
    torch.testing.assert_close(vectors(folder, middle=0.5)[0], normalize(expected, dim=0), atol=1e-5, rtol=0)


def test_a_long_text_is_the_mean_of_its_windows(folder):
    write(folder, {}, sentence_bert_config={"max_seq_length": 4})
    parts = vectors(folder, ["taste this mango honey", " melon lime"])
    torch.testing.assert_close(vectors(folder)[0], normalize(4 * parts[0] + 2 * parts[1], dim=0), atol=1e-5, rtol=0)
    torch.testing.assert_close(vectors(folder, most=1)[0], parts[0], atol=1e-5, rtol=0)


def test_such_a_folder_means_analytic_and_may_not_change(folder, tmp_path):
    write(folder, {"Pooling": {"pooling_mode": "mean"}})
    assert Learner.create(tmp_path / "desk", folder, options={"features": 16}).learn(tiny.rows("fruit"), "fruit")[
        "heads"
    ]
    write(folder, {"Pooling": {"pooling_mode": "max"}})
    with pytest.raises(InputError, match="no longer the base model"):
        Learner.open(tmp_path / "desk").predict("lime")
    write(folder, {"LSTM": {}})
    with pytest.raises(InputError, match="LSTM module"):
        vectors(folder)


# These are model-written.
FOREIGN = [
    "donde esta mi paquete",
    "Ich kann mich nicht anmelden",
    "我的包裹在哪里",
    "где моя посылка",
    "Zwrot płatności",
]
ENGLISH = ["where is my parcel", "refund", "José can’t log in to the café’s page", "USB-C cable 2m, black"]


def test_the_default_encoder_follows_the_language(monkeypatch):
    monkeypatch.delenv("EVERLEARN_ENCODER", raising=False)
    assert (foreign_share(FOREIGN), foreign_share(ENGLISH)) == (1, 0)
    assert sentences.default_encoder(ENGLISH) == sentences.DEFAULT_ENCODER
    assert sentences.default_encoder(ENGLISH + FOREIGN[:1]) == sentences.MULTILINGUAL


def test_an_english_encoder_refuses_other_languages(folder, tmp_path, monkeypatch):
    for module in ("inference.classifier", "learner.heads.checks"):
        monkeypatch.setattr(f"everlearn.{module}.ENGLISH_ENCODERS", [os.environ["EVERLEARN_ENCODER"]])
    (learner := tiny.classifier(tmp_path / "desk")).learn(tiny.rows("fruit"), "fruit")
    for texts in (FOREIGN[:2], FOREIGN[2:4]):
        with pytest.raises(InputError, match=sentences.MULTILINGUAL):
            learner.learn(
                [{"text": text + "!?"[i % 2] + text * i, "label": "ab"[i % 2]} for text in texts for i in range(4)], "x"
            )
    assert learner.predict(FOREIGN[2], task="fruit")[0]["abstained"]
