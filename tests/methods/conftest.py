import functools

import pytest
import tiny


@pytest.fixture(scope="module", autouse=True)
def short_drift_replies():
    with pytest.MonkeyPatch.context() as patch:
        tiny.shorten_general_replies(patch, "drift")
        yield


@pytest.fixture(scope="session")
def pretrained(tiny_model, tmp_path_factory):
    """Gives the folder of a briefly pretrained t5 or llama. Its users share the xdist group `pretrained`."""
    return functools.cache(lambda kind: tiny.save_pretrained(tiny_model(kind), tmp_path_factory.mktemp(kind)))
