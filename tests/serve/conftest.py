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
from everlearn.serve import follower
from everlearn.serve.limits import Limits
from everlearn.serve.server import Server


def pytest_configure(config):
    # What the official client says of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.fixture(scope="session")
def taught(tiny_model, tmp_path_factory):
    """Gives the folder of a learner called desk that knows fruit and beasts. Tests must not change it."""

    @functools.cache
    def teach(kind="llama", method="routed", free_text=True):
        path = tmp_path_factory.mktemp("served") / "desk"
        learner = Learner.create(path, tiny.model_for(method, tiny_model(kind)), method, epochs=1, **tiny.CPU)
        for task in ("fruit", "beasts"):
            rows = tiny.rows(task, 48 if method in ("routed", "analytic") else 8)
            free = free_text and method == "routed" and task == "beasts"  # so that strangers reach the base model
            learner.learn(rows, task, test=tiny.rows(task, 2, seed=1), answers="text" if free else "labels")
        return path

    return teach


@pytest.fixture
def own_desk(taught, tmp_path):
    return shutil.copytree(taught(), tmp_path / "desk")


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 120  # only so that a fault cannot hang the suite
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.005)

    return wait


@pytest.fixture
def serve(taught, monkeypatch):
    """Starts a real server on a free loopback port, and gives it with an OpenAI client as `.client`."""
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.02)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:

        def start(path=None, api_key=None, hardware=tiny.CPU, **limits):
            server = Server(
                path or taught(), Hardware(**hardware), Limits(**limits), host="127.0.0.1", port=0, api_key=api_key
            )
            thread = threading.Thread(target=server.run, daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.stop)
            client = openai.OpenAI(base_url=server.url, api_key=api_key or "none", max_retries=0, timeout=120)
            server.client = stack.enter_context(client)
            return server

        yield start


@pytest.fixture
def held(wait_until):
    """Keeps a server's worker inside one request, so that those sent in the block wait and form one batch."""

    @contextmanager
    def hold(server):
        method, entered, release = server.follower.served.predictor.method, threading.Event(), threading.Event()
        answer = method.answer

        def blocked(*arguments):
            method.answer = answer
            entered.set()
            release.wait()
            return answer(*arguments)

        method.answer = blocked
        ask = {"model": "desk:fruit", "prompt": "first"}
        first = threading.Thread(target=server.client.completions.create, kwargs=ask)
        first.start()
        try:
            wait_until(entered.is_set)
            yield
        finally:
            release.set()
            first.join()

    return hold
