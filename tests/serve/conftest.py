import functools
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager

import openai
import pytest
import tiny

from everlearn import Learner
from everlearn.config import Hardware
from everlearn.serve import reloader
from everlearn.serve.config import ServerConfig
from everlearn.serve.server import Server


def pytest_configure(config):
    # The official client warns that /v1/completions is deprecated.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="module", autouse=True)
def _fast_and_local():
    with pytest.MonkeyPatch.context() as patch:
        tiny.shorten_general_replies(patch, "drift", "rehearsal")
        patch.setattr(reloader, "POLL_SECONDS", 0.02)
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="session")
def trained(tiny_model, tmp_path_factory):
    """Returns the folder of a learner called desk, with the tasks fruit and beasts. Tests must not change it.

    With `free_text`, a routed learner treats beasts as free text, so that out-of-scope input goes to the base model.
    """

    @functools.cache
    def train(kind, method, free_text):
        path, model = tmp_path_factory.mktemp("served") / "desk", tiny.model_for(method, tiny_model(kind))
        # With all its layers adapted, this random model never closes a string in a JSON schema.
        options = {"analytic": {"features": 256}, "routed": {"targets": "qv"}}.get(method, {})
        learner = Learner.create(path, model, method, options=options, epochs=1, **tiny.CPU)
        for task in ("fruit", "beasts"):
            rows = tiny.rows(task, 48 if method in ("routed", "analytic") else 8)
            answers = "text" if free_text and task == "beasts" else "labels"
            learner.learn(rows, task, test=tiny.rows(task, 2, seed=1), answers=answers)
        return path

    # The cache's key depends on how arguments are passed, so always pass them in the same way.
    return lambda kind="llama", method="routed", free_text=True: train(kind, method, free_text and method == "routed")


@pytest.fixture
def desk_copy(trained, tmp_path):
    """A copy of the default learner, which the test may change."""
    return shutil.copytree(trained(), tmp_path / "desk")


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 120  # only so that a fault cannot hang the suite
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait


@contextmanager
def running_server(path, api_key=None, hardware=tiny.CPU, **config):
    """Runs a real server on a free loopback port, in `.thread`, with an OpenAI client as `.client`."""
    server = Server(path, Hardware(**hardware), ServerConfig(**config), host="127.0.0.1", port=0, api_key=api_key)
    server.thread = threading.Thread(target=server.run, daemon=True)
    server.thread.start()
    try:
        with openai.OpenAI(base_url=server.url, api_key=api_key or "none", max_retries=0, timeout=120) as server.client:
            yield server
    finally:
        server.stop()
        server.thread.join()


@pytest.fixture(scope="module")
def server(trained):
    """The default learner's server, which a module's tests share. Change it only through `monkeypatch`."""
    with running_server(trained()) as shared:
        yield shared


@pytest.fixture
def serve(trained):
    """Starts a server for one test alone."""
    with ExitStack() as stack:
        yield lambda path=None, **keywords: stack.enter_context(running_server(path or trained(), **keywords))


@pytest.fixture
def pause_worker(wait_until):
    """Keeps a server's worker inside one request, so that those sent in the block wait and then form one batch."""

    @contextmanager
    def pause(server):
        predictor, entered, release = server.reloader.served.predictor, threading.Event(), threading.Event()

        def blocked(*arguments, **keywords):
            del predictor.requests  # uncovers the class's method
            entered.set()
            release.wait()
            return predictor.requests(*arguments, **keywords)

        predictor.requests = blocked
        request = {"model": "desk:fruit", "prompt": "first"}
        first = threading.Thread(target=server.client.completions.create, kwargs=request)
        first.start()
        try:
            wait_until(entered.is_set)
            yield
        finally:
            release.set()
            first.join()

    return pause
