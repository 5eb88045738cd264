import functools
from pathlib import Path

import pytest
from tiny import unflushed  # noqa: F401

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keep the results that everlearn caches apart from the developer's, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVERLEARN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the benchmark samples are not beside this checkout")
    return SHARED_DATA


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny random model: t5, llama, gpt2, llava or another type. Routers read a tiny encoder."""
    import tiny
    import torch

    from everlearn.lm import drift

    torch.set_num_threads(1)  # more only slow down tensors this small
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVERLEARN_ENCODER", tiny.save_encoder(tmp_path_factory.mktemp("encoder")))
        patch.setattr(drift, "prompts", tiny.few_prompts)
        yield functools.cache(lambda kind: tiny.save_model(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def small_encoder():
    """A real sentence encoder, for tests that depend on what words mean."""
    import transformers

    from everlearn.models.sentence import SMALL_ENCODER

    try:
        transformers.utils.cached_file(SMALL_ENCODER, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{SMALL_ENCODER} cannot be downloaded: {type(error).__name__}")
    return SMALL_ENCODER


@pytest.fixture
def small_heads(monkeypatch):
    """Give new classifiers 512 random features by default. Solving for 3,072 takes seconds a stage."""
    from everlearn.classifier import backend

    build_options = backend._options
    monkeypatch.setattr(backend, "_options", lambda values: build_options({"features": 512, **values}))


@pytest.fixture(params=["t5", "llama"])
def model(request, tiny_model):
    """An encoder-decoder, and a decoder with a chat template."""
    return tiny_model(request.param)


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and gives its exit status, output and errors."""
    from everlearn.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def pytest_itemcollected(item):
    if any(mark.kwargs.get("reason") == "there is no CUDA device" for mark in item.iter_markers("skipif")):
        item.add_marker("cuda")


@pytest.fixture(scope="session")
def pretrained(tiny_model, tmp_path_factory):
    """Gives the folder of a briefly pretrained t5 or llama. Its users share the xdist group `pretrained`."""
    import tiny

    return functools.cache(lambda kind: tiny.save_pretrained(tiny_model(kind), tmp_path_factory.mktemp(kind)))
