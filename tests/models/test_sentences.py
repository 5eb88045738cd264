"""Sentence encoders give the vectors that sentence-transformers gives, and a damaged one is refused."""

import functools
import json
import os
import shutil
from dataclasses import replace

import encoder_folders
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from torch.nn.functional import normalize

from everlearn import InputError, Learner
from everlearn.backend.values import LearnerSpec
from everlearn.classifier.backend import ClassifierBackend
from everlearn.components.routing import FeatureExtractor, features
from everlearn.config import Hardware
from everlearn.data.language import non_english_share
from everlearn.data.task import Example, Task, TaskSpec
from everlearn.models import sentence
from everlearn.models.generator import Generator
from everlearn.store.migrate.router_encoder import MeanPoolingEncoder

TEXTS = ["taste this mango honey melon lime", "wolf", "12 kittens (tame)?", "élan, razor"]
CPU = Hardware(**tiny.CPU)
assert_close = functools.partial(torch.testing.assert_close, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    return functools.cache(lambda kind: encoder_folders.save(kind, tmp_path_factory.mktemp("encoder")))


@pytest.fixture
def folder(saved, tmp_path):
    """A copy to damage: a Transformer, 1_Pooling, 2_Dense and 3_Normalize."""
    return shutil.copytree(saved("dense"), tmp_path / "encoder")


def encoder(folder, **hardware):
    return sentence.SentenceEncoder(str(folder), replace(CPU, **hardware))


def reference(folder, texts=TEXTS, **keywords):
    model = SentenceTransformer(str(folder), device="cpu")
    return model.encode(texts, convert_to_tensor=True, normalize_embeddings=True, **keywords)


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def edit_weights(path, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


def without(part):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if part not in key}


@pytest.mark.parametrize("kind", encoder_folders.KINDS)
def test_vectors_are_those_of_sentence_transformers(saved, kind):
    assert_close(encoder(saved(kind)).vectors([text.upper() for text in TEXTS], 0, 1), reference(saved(kind)))


@pytest.mark.parametrize("kind", encoder_folders.OLD_KINDS)
def test_a_learner_of_format_2_keeps_its_fingerprint_and_vectors(saved, kind):
    recorded = json.loads(encoder_folders.RECORDED.read_text())[kind]
    config = ClassifierBackend.create(None, LearnerSpec(saved(kind), "analytic", {"features": 8}), CPU).config
    old = replace(config, encoder_rule=1, fingerprint=recorded["fingerprint"])
    summary = encoder_folders.summary(ClassifierBackend(None, old, CPU).model.encoder)
    assert summary["projections"] == pytest.approx(recorded["projections"], abs=1e-5)


@pytest.mark.parametrize("kind", ["static", "two poolings"])
def test_it_learns_reopens_and_exports(saved, kind, tmp_path):
    learner = Learner.create(tmp_path / "desk", saved(kind), options={"features": 256}, **tiny.CPU)
    learner.learn(tiny.rows("fruit", 80), "fruit")
    reopened, rows = Learner.open(tmp_path / "desk", **tiny.CPU), tiny.rows("fruit", 20, seed=1)
    assert tiny.accuracy(reopened.predict([row["text"] for row in rows], abstain=0), rows) >= 90
    check = reopened.export(tmp_path / "onnx", format="onnx")["check"]
    assert check["same_answers"] == check["prompts"]


def test_the_prompt_for_classification_is_used_if_there_is_no_default(folder):
    edit(folder / "config_sentence_transformers.json", lambda config: config["prompts"].update(Classification="Sort:"))
    assert_close(encoder(folder).vectors(TEXTS, 0, 1), reference(folder, prompt_name="Classification"))


def test_the_middle_layer(saved):
    ids = transformers.AutoTokenizer.from_pretrained(saved("t5"))(TEXTS[0], return_tensors="pt")["input_ids"]
    _, middle, _ = transformers.T5EncoderModel.from_pretrained(saved("t5"))(ids, output_hidden_states=True)[1]
    expected = torch.cat([reference(saved("t5"))[0], 0.5 * normalize(middle.mean(dim=1))[0]])
    assert_close(encoder(saved("t5")).vectors(TEXTS, 0.5, 1)[0], normalize(expected, dim=0))


def test_a_long_text_is_the_mean_of_its_windows_each_with_the_prompt(saved):
    ours = encoder(saved("cls without the prompt"))
    ((empty,),) = ours.windows([""], 1)
    pieces = ["mango" + " mango" * (ours.window - len(empty) - 1), "lime lemon"]
    first, second = reference(saved("cls without the prompt"), pieces)
    (windows,) = ours.windows([" ".join(pieces)], 8)
    counts = [len(ids) - ours.network.prompt_length for ids in windows]
    assert_close(ours.vectors([" ".join(pieces)], 0, 8)[0], normalize(counts[0] * first + counts[1] * second, dim=0))
    assert_close(ours.vectors([" ".join(pieces)], 0, 1)[0], first)


def test_a_text_cannot_spell_a_special_token_of_the_template(saved):
    ours = encoder(saved("chat template"))
    ((ids,),) = ours.windows(["a <end> b"], 8)
    assert ids.count(ours.tokenizer.token_to_id("<end>")) == 1


@pytest.mark.parametrize(
    ("file", "setting"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}),
        ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}),
        ("config_sentence_transformers.json", {"truncate_dim": 3}),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"add_special_tokens": False}}}),
    ],
)
def test_such_a_folder_means_analytic_and_may_not_change(folder, tmp_path, file, setting):
    assert Learner.create(tmp_path / "desk", folder, options={"features": 16}).learn(tiny.rows("fruit"), "a")["heads"]
    edit(folder / file, lambda config: config.update(setting))
    with pytest.raises(InputError, match="no longer the base model"):
        Learner.open(tmp_path / "desk").predict("lime")


@pytest.mark.parametrize(
    ("kind", "file", "change", "named"),
    [
        ("dense", "", lambda tensors: {f"_orig_mod.{key}": tensors[key] for key in tensors}, "embeddings.LayerNorm"),
        ("plain", "", without("query.weight"), "encoder.layer.0.attention.self.query.weight"),
        ("t5", "", without("shared"), "shared.weight"),
        ("dense", "2_Dense", without("bias"), "linear.bias"),
    ],
)
def test_a_missing_tensor_is_named(saved, kind, file, change, named, tmp_path, cli):
    folder = shutil.copytree(saved(kind), tmp_path / "encoder")
    edit_weights(folder / file / "model.safetensors", change)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, tiny.rows("fruit"))))
    model = ["--model", folder, "--method", "analytic"]
    status, _, error = cli("learn", tmp_path / "desk", tmp_path / "rows.jsonl", "--name", "fruit", *model)
    assert status == 2 and named in error and not (tmp_path / "desk").exists()


@pytest.mark.parametrize("kind", [sentence.SentenceEncoder, MeanPoolingEncoder])
def test_only_an_unused_pooler_may_be_missing(folder, kind):
    edit_weights(folder / "model.safetensors", without("pooler"))
    assert kind(str(folder), CPU).fingerprint == kind(str(folder), CPU).fingerprint
    edit_weights(folder / "model.safetensors", without("key.bias"))
    with pytest.raises(InputError, match="no weights for encoder.layer.0.attention.self.key.bias"):
        kind(str(folder), CPU)


def test_a_pooler_that_gives_the_vector_may_not_be_missing(folder):
    pooled = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    settings = {"modality_config": pooled, "module_output_name": "sentence_embedding"}
    edit(folder / "sentence_bert_config.json", lambda config: config.update(settings))
    edit(folder / "modules.json", lambda modules: modules.pop(1))
    assert_close(encoder(folder).vectors(TEXTS, 0, 1), reference(folder))
    edit_weights(folder / "model.safetensors", without("pooler"))
    with pytest.raises(InputError, match="no weights for pooler"):
        encoder(folder)


@pytest.mark.parametrize("module", ["", "2_Dense"])
def test_pickled_weights_are_never_read(folder, module, monkeypatch):
    torch.save(load_file(folder / module / "model.safetensors"), folder / module / "pytorch_model.bin")
    (folder / module / "model.safetensors").unlink()
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was unpickled"))
    with pytest.raises(InputError, match="model.safetensors"):
        encoder(folder)


def test_code_from_outside_the_library_needs_trust(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    source = f"from sentence_transformers.base.modules import Normalize\nopen({str(tmp_path / 'ran')!r}, 'w').close()"
    (folder / "custom.py").write_text(source)
    expected = reference(folder)
    edit(folder / "modules.json", lambda modules: modules[-1].update(type="custom.Normalize"))
    with pytest.raises(InputError, match="custom.Normalize") as raised:
        encoder(folder)
    assert raised.value.argument == "trust_remote_code"
    assert not (tmp_path / "ran").exists()
    assert_close(encoder(folder, trust_remote_code=True).vectors(TEXTS, 0, 1), expected)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda modules: modules[1].update(type="sentence_transformers.models.LSTM"), "LSTM module"),
        ("modules.json", lambda modules: modules[1].pop("path"), "modules.json .* is damaged"),
        ("modules.json", lambda modules: modules.pop(1), "gives no vector"),
        ("1_Pooling/config.json", lambda config: config.update(pooling_mode="median"), "median"),
        (
            "2_Dense/config.json",
            lambda config: config.update(activation_function="my.Swish"),
            "my.Swish.*trust_remote_code=True",
        ),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(folder, file, change, message):
    edit(folder / file, change)
    with pytest.raises(InputError, match=message):
        encoder(folder)


def test_a_folder_with_no_tokenizer_is_refused(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        encoder(folder)


def test_a_new_router_uses_the_encoders_own_pooling_and_an_old_one_the_mean(saved, tiny_model):
    name, backbone = str(saved("cls without the prompt")), Generator(tiny_model("t5"), CPU)

    def read(fingerprint):
        opened = features.open_encoder(name, backbone.device, expected=fingerprint)
        return FeatureExtractor(backbone, 2, opened).features([*map(Example, TEXTS)], 64).means

    assert_close(read(features.open_encoder(name, backbone.device).fingerprint), reference(name))
    assert_close(read(MeanPoolingEncoder(name, CPU).fingerprint), reference(saved("plain")))


def test_a_router_whose_default_encoder_cannot_be_loaded_is_refused(tmp_path, monkeypatch):
    monkeypatch.delenv("EVERLEARN_ENCODER", raising=False)
    for name in ("SMALL_ENCODER", "MULTILINGUAL"):
        (tmp_path / name).mkdir()
        monkeypatch.setattr(features, name, str(tmp_path / name))
    for texts, name in [(ENGLISH, "SMALL_ENCODER"), (FOREIGN[:2], "MULTILINGUAL")]:
        task = Task(spec=TaskSpec(name="task"), train=[*map(Example, texts)], test=[])
        with pytest.raises(InputError, match=f"{name}.*EVERLEARN_ENCODER"):
            features.choose_encoder("auto", task, torch.device("cpu"))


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
    assert (non_english_share(FOREIGN), non_english_share(ENGLISH)) == (1, 0)
    assert sentence.default_encoder(ENGLISH) == sentence.DEFAULT_ENCODER
    assert sentence.default_encoder(ENGLISH + FOREIGN[:1]) == sentence.MULTILINGUAL


def test_an_english_encoder_refuses_other_languages(folder, tmp_path, monkeypatch):
    for module in ("classifier.model", "classifier.checks"):
        monkeypatch.setattr(f"everlearn.{module}.ENGLISH_ENCODERS", [os.environ["EVERLEARN_ENCODER"]])
    (learner := tiny.classifier(tmp_path / "desk")).learn(tiny.rows("fruit"), "fruit")
    for texts in (FOREIGN[:2], FOREIGN[2:4]):
        with pytest.raises(InputError, match=sentence.MULTILINGUAL):
            learner.learn(
                [{"text": text + "!?"[i % 2] + text * i, "label": "ab"[i % 2]} for text in texts for i in range(4)], "x"
            )
    assert learner.predict(FOREIGN[2], task="fruit")[0]["abstained"]
