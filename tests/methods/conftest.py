import pytest
import tiny


@pytest.fixture(scope="module", autouse=True)
def short_drift_replies():
    with pytest.MonkeyPatch.context() as patch:
        tiny.shorten_general_replies(patch, "drift")
        yield
