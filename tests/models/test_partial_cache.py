"""Offline, a file that is not cached is never taken for one that the model does not have."""

import json
import shutil

import encoder_folders
import pytest
import tiny
from huggingface_hub import constants

from everlearn import InputError, Learner
from everlearn.config import Hardware
from everlearn.models import hub, sentence

NAME, COMMIT = "maker/encoder", "a" * 40
NEEDED = [
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tokenizer_config.json",
    "1_Pooling/config.json",
]


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    folder = encoder_folders.save("cls", tmp_path_factory.mktemp("encoder"))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 24}))
    return folder


@pytest.fixture
def repository(saved, tmp_path, monkeypatch):
    """The model's folder in a hub cache, with the hub switched off."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--maker--encoder"
    shutil.copytree(saved, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    return repository


def create(folder):
    return Learner.create(folder, NAME, options={"features": 16}, **tiny.CPU)


@pytest.mark.parametrize("file", NEEDED)
def test_a_partly_cached_encoder_is_refused(repository, file, tmp_path):
    create(tmp_path / "old").learn(tiny.rows("fruit"), "fruit")
    (repository / "snapshots" / COMMIT / file).unlink()
    with pytest.raises(InputError, match=f"only a part of {NAME} is cached.*{file}"):
        create(tmp_path / "new")
    with pytest.raises(InputError, match=f"only a part of {NAME} is cached.*{file}"):
        Learner.open(tmp_path / "old", **tiny.CPU).predict("lime")


def test_a_file_that_the_model_does_not_have_is_not_needed(repository, tmp_path):
    (repository / "snapshots" / COMMIT / "sentence_bert_config.json").unlink()
    (absent := repository / ".no_exist" / COMMIT).mkdir(parents=True)
    (absent / "sentence_bert_config.json").touch()
    create(tmp_path / "desk").learn(tiny.rows("fruit"), "fruit")
    shutil.rmtree(absent)  # the stored fingerprint now shows that the file was not there
    assert Learner.open(tmp_path / "desk", **tiny.CPU)._backend.model.encoder.window == 32


@pytest.mark.parametrize("missing", [None, "model.safetensors", "tokenizer.json", "sentence_bert_config.json"])
def test_reopening_asks_the_hub_only_if_the_cache_is_incomplete(saved, repository, missing, monkeypatch):
    hardware, snapshot, probes = Hardware(**tiny.CPU), repository / "snapshots" / COMMIT, []
    expected = sentence.SentenceEncoder(NAME, hardware).fingerprint
    if missing:
        (snapshot / missing).unlink()

    def probe(name, revision):
        """Stands in for a download. It reports the hub as unreachable, so that no real request follows."""
        probes.append(name)
        shutil.copytree(saved, snapshot, dirs_exist_ok=True)
        return False

    monkeypatch.setattr(hub, "_is_reachable", probe)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert sentence.SentenceEncoder(NAME, hardware, revision=COMMIT, expected=expected).fingerprint == expected
    assert bool(probes) == bool(missing) and not constants.HF_HUB_OFFLINE


def test_a_pinned_encoder_does_not_follow_the_main_branch(repository, tmp_path, monkeypatch):
    (repository / "refs/main").write_text("b" * 40)
    monkeypatch.setitem(sentence.PINNED_REVISIONS, NAME, COMMIT)
    learner = create(tmp_path / "desk")
    assert (learner._backend.config.revision, learner._backend.model.encoder.window) == (COMMIT, 24)
