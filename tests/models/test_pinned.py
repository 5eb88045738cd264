"""The default encoders load without Transformers, and give what sentence-transformers gives."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from huggingface_hub import constants

from everlearn import InputError, Learner
from everlearn.config import Hardware
from everlearn.models import devices, hub, sentence
from everlearn.models.sentence import onednn
from everlearn.models.sentence.pinned import SUPPORTED_COMMITS
from everlearn.store import cache

CPU = Hardware(**tiny.CPU)
TEXTS = ["", "Where's my REFUND?", "élan 東京 \N{SNOWMAN} ᚠᚢᚦ", "a [SEP] </s> <pad> <mask> b", "one two, 3! " * 90]


@pytest.mark.parametrize(("name", "commit"), sorted(SUPPORTED_COMMITS))
def test_tokens_vectors_and_fingerprints_are_those_of_the_library(small_encoder, name, commit, monkeypatch):
    pinned = sentence.SentenceEncoder(name, CPU)
    monkeypatch.setattr(sentence.encoder, "SUPPORTED_COMMITS", ())
    library = sentence.SentenceEncoder(name, CPU)
    assert type(pinned.network.steps[0]) is not type(library.network.steps[0])

    def facts(encoder):
        tokens = encoder.tokens
        of_texts = [(tokens.encode_text(text), tokens.cannot_read(text)) for text in TEXTS]
        hashes = encoder.fingerprint, tokens.fingerprint(), encoder.revision
        return encoder.windows(TEXTS, 3), of_texts, hashes, tokens.pad_id, tokens.end_id, encoder.parameter_count

    assert facts(pinned) == facts(library) and pinned.revision == commit
    torch.testing.assert_close(pinned.vectors(TEXTS, 1, 3), library.vectors(TEXTS, 1, 3), atol=1e-6, rtol=0)


def test_predicting_imports_neither_library(small_encoder, small_heads, tmp_path):
    Learner.create(tmp_path / "desk", small_encoder, **tiny.CPU).learn(tiny.rows("fruit"), "fruit")
    code = (
        f"import sys; from everlearn.cli import main; assert not main(['predict', '{tmp_path}/desk', 'lime']); "
        "assert not {'transformers', 'sentence_transformers', 'chardet'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("content", [None, "{"])
def test_a_missing_or_damaged_file_gets_a_message(small_encoder, file, content, tmp_path, monkeypatch):
    commit = sentence.SentenceEncoder(small_encoder, CPU).revision
    snapshot = Path(hub.cached_path(small_encoder, file, commit)).parent
    (copy := tmp_path.joinpath(*snapshot.parts[-3:])).mkdir(parents=True)
    for path in snapshot.iterdir():
        if path.name != file:
            (copy / path.name).symlink_to(path)
        elif content:
            (copy / file).write_text(content)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"damaged|not valid JSON" if content else "only a part"):
        sentence.SentenceEncoder(small_encoder, CPU)


def test_the_cache_ignores_a_damaged_file_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("EVERLEARN_CACHE", str(tmp_path))
    cache.write(["key"], b"content")
    assert (cache.read(["key"]), cache.read(["other"])) == (b"content", None)
    [path] = (tmp_path / "computed").iterdir()
    path.write_bytes(path.read_bytes().replace(b"tent", b"test"))
    assert cache.read(["key"]) is None
    monkeypatch.setenv("EVERLEARN_CACHE", str(path))
    cache.write(["key"], b"content")
    assert cache.read(["key"]) is None


def test_it_exports_to_onnx(small_encoder, small_heads, tmp_path):
    (learner := Learner.create(tmp_path / "desk", small_encoder, **tiny.CPU)).learn(tiny.rows("fruit"), "fruit")
    check = learner.export(tmp_path / "out")["check"]
    assert check["same_answers"] == check["prompts"] and check["confidence_difference"] < 1e-4


@pytest.mark.parametrize(("name", "commit"), sorted(SUPPORTED_COMMITS))
def test_a_vector_for_predicting_is_nearly_exact_and_does_not_depend_on_its_batch(small_encoder, name, commit):
    encoder, texts = sentence.SentenceEncoder(name, Hardware(device="cpu")), [*TEXTS, *["a b c", "to be sure"] * 20]
    first_alone = encoder.vectors(texts[1:2], 1, 3, exact=False)
    together, exact = encoder.vectors(texts, 1, 3, exact=False), encoder.vectors(texts, 1, 3)
    alone = torch.cat([encoder.vectors([text], 1, 3, exact=False) for text in texts[:7]])
    torch.testing.assert_close(alone, together[:7], atol=1e-6, rtol=0)
    torch.testing.assert_close(first_alone, together[1:2], atol=1e-6, rtol=0)
    assert (together - exact).norm(dim=1).max() < 0.02
    has_bf16 = onednn.is_faster(encoder.device) and devices.cpu_is_faster_in_bf16()
    assert torch.equal(together, exact) != has_bf16


def test_rows_are_learned_erased_and_exported_in_fp32_on_every_processor(small_encoder, small_heads, tmp_path):
    rows, confidences = tiny.rows("fruit"), []
    for precision in ("auto", "fp32"):
        learner = Learner.create(tmp_path / precision, small_encoder, device="cpu", precision=precision)
        learner.learn(rows, "fruit")
        learner.forget(rows=rows[:1])
        confidences.append(Learner.open(tmp_path / precision, **tiny.CPU).predict("a lime")[0]["confidence"])
    assert confidences[0] == confidences[1]
    export = Learner.open(tmp_path / "auto", device="cpu").export(tmp_path / "onnx", format="onnx")
    assert export["check"]["confidence_difference"] < 1e-4
