"""A running server follows its learner's folder."""

import http.client
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import tiny

from everlearn import Learner
from everlearn.serve import follower

TEXT = "hand over knife razor needle"


def ask(server, model="desk"):
    return server.client.completions.create(model=model, prompt=TEXT, max_tokens=2)


def health(server, **headers):
    with closing(http.client.HTTPConnection(*server.socket.getsockname())) as connection:
        connection.request("GET", "/health", headers=headers)
        response = connection.getresponse()
        return {"http": response.status} | json.load(response)


def models(server):
    return [model.id for model in server.client.models.list()]


def test_metrics_drop_the_name_of_a_forgotten_task(own_desk, serve, wait_until):
    server = serve(own_desk)
    for task in ("fruit", "beasts"):
        ask(server, f"desk:{task}")
    url = server.url.replace("/v1", "/metrics")
    assert 'task="fruit"' in server.client.get(url, cast_to=str)
    Learner.open(own_desk, **tiny.CPU).forget("fruit")
    wait_until(lambda: "desk:fruit" not in models(server))
    text = server.client.get(url, cast_to=str)
    assert "fruit" not in text and 'task="beasts"' in text


def learn_tools(path, **settings):
    learner = Learner.open(path, **tiny.CPU)
    learner.learn(tiny.rows("tools", 48), "tools", test=tiny.rows("tools", 2, seed=1), **settings)
    return learner


def test_it_follows_learning_rollback_and_forgetting_without_dropping_a_request(own_desk, serve, wait_until):
    server, done, stages = serve(own_desk), threading.Event(), []
    first = weakref.ref(server.follower.served.predictor.backbone)

    def keep_asking():
        while not done.wait(0.02):
            stages.append(ask(server).everlearn["stage"])

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)

        def reaches(stage):
            wait_until(lambda: asking.done() or stages[-1:] == [stage])

        try:
            reaches(2)
            learner = learn_tools(own_desk)
            reaches(3)
            assert ask(server).everlearn["task"] == "tools"
            learner.rollback("beasts")
            reaches(2)
            assert models(server) == ["desk", "desk:fruit", "desk:beasts", "desk:base"]
            learner.forget("fruit")
            wait_until(lambda: models(server) == ["desk", "desk:beasts", "desk:base"])
        finally:
            done.set()
    asking.result()
    with pytest.raises(openai.NotFoundError):
        ask(server, "desk:fruit")
    wait_until(lambda: first() is None)  # the first model's memory is given back

    learner.forget("beasts")
    wait_until(lambda: health(server)["status"] == "empty")
    assert health(server)["http"] == 503
    with pytest.raises(openai.InternalServerError, match="holds no task"):
        ask(server)


def test_a_stage_learned_anew_after_a_rollback_is_noticed(own_desk, serve, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 3600)
    learner, server = learn_tools(own_desk), serve(own_desk)
    before = ask(server).everlearn
    learner.rollback("beasts")
    learn_tools(own_desk, seed=1)
    server.follower.check()
    after = ask(server).everlearn
    assert (before["stage"], after["stage"]) == (3, 4)
    assert after["confidence"] == pytest.approx(learner.predict(TEXT)[0]["confidence"], abs=1e-5)
    assert after["confidence"] != pytest.approx(before["confidence"], abs=1e-5)


def test_a_damaged_stage_leaves_the_old_one_serving_until_it_is_mended(own_desk, serve, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 3600)
    server = serve(own_desk, api_key="sesame")
    learn_tools(own_desk)
    (state,) = own_desk.glob("stages/003-*/state.safetensors")
    whole = state.read_bytes()
    state.write_bytes(whole[:100])
    server.follower.check()
    assert health(server) == {"http": 200, "status": "stale", "stage": 2, "waiting": 0, "problem": None}
    assert "state.safetensors is damaged" in health(server, Authorization="Bearer sesame")["problem"]
    assert ask(server).everlearn["stage"] == 2
    state.write_bytes(whole)
    server.follower.check()
    assert (health(server)["status"], ask(server).everlearn["stage"]) == ("ok", 3)


def test_a_load_that_ran_out_of_memory_is_tried_again_later(own_desk, serve, monkeypatch):
    monkeypatch.setattr(follower, "POLL_SECONDS", 3600)
    monkeypatch.setattr(follower, "RETRY_SECONDS", 3600)
    server = serve(own_desk)
    Learner.open(own_desk, **tiny.CPU).rollback("fruit")

    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "predictor", fail)
        server.follower.check()
    server.follower.check()
    assert (health(server)["problem"], health(server)["stage"]) == ("MemoryError", 2)
    monkeypatch.setattr(follower, "RETRY_SECONDS", -1)
    server.follower.check()
    assert (health(server)["problem"], health(server)["stage"]) == (None, 1)
