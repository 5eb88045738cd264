"""A running server reloads when its learner's folder changes."""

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
from everlearn.serve import reloader

TEXT = "hand over knife razor needle"


def complete(server, model="desk"):
    return server.client.completions.create(model=model, prompt=TEXT, max_tokens=2)


def health(server, **headers):
    with closing(http.client.HTTPConnection(*server.socket.getsockname())) as connection:
        connection.request("GET", "/health", headers=headers)
        response = connection.getresponse()
        return {"http": response.status} | json.load(response)


def models(server):
    return [model.id for model in server.client.models.list()]


def test_metrics_drop_the_name_of_a_forgotten_task(desk_copy, serve, wait_until):
    server = serve(desk_copy)
    for task in ("fruit", "beasts"):
        complete(server, f"desk:{task}")
    url = server.url.replace("/v1", "/metrics")
    assert 'task="fruit"' in server.client.get(url, cast_to=str)
    Learner.open(desk_copy, **tiny.CPU).forget("fruit")
    wait_until(lambda: "desk:fruit" not in models(server))
    text = server.client.get(url, cast_to=str)
    assert "fruit" not in text and 'task="beasts"' in text


def learn_tools(path, **settings):
    learner = Learner.open(path, **tiny.CPU)
    learner.learn(tiny.rows("tools", 48), "tools", test=tiny.rows("tools", 2, seed=1), **settings)
    return learner


def test_it_follows_learning_rollback_and_forgetting_without_dropping_a_request(desk_copy, serve, wait_until):
    server, done, stages = serve(desk_copy), threading.Event(), []
    first = weakref.ref(server.reloader.served.predictor.backbone)

    def keep_asking():
        while not done.wait(0.02):
            stages.append(complete(server).everlearn["stage"])

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)

        def reaches(stage):
            wait_until(lambda: asking.done() or stages[-1:] == [stage])

        try:
            reaches(2)
            learner = learn_tools(desk_copy)
            reaches(3)
            assert complete(server).everlearn["task"] == "tools"
            learner.rollback("beasts")
            reaches(2)
            assert models(server) == ["desk", "desk:fruit", "desk:beasts", "desk:base"]
            learner.forget("fruit")
            wait_until(lambda: models(server) == ["desk", "desk:beasts", "desk:base"])
        finally:
            done.set()
    asking.result()
    with pytest.raises(openai.NotFoundError):
        complete(server, "desk:fruit")
    wait_until(lambda: first() is None)  # the first model's memory is given back

    learner.forget("beasts")
    wait_until(lambda: health(server)["status"] == "empty")
    assert health(server)["http"] == 503
    with pytest.raises(openai.InternalServerError, match="holds no task"):
        complete(server)


def test_a_stage_learned_anew_after_a_rollback_is_noticed(desk_copy, serve, monkeypatch):
    monkeypatch.setattr(reloader, "POLL_SECONDS", 3600)
    learner, server = learn_tools(desk_copy), serve(desk_copy)
    before = complete(server).everlearn
    learner.rollback("beasts")
    learn_tools(desk_copy, seed=1)
    server.reloader.poll()
    after = complete(server).everlearn
    assert (before["stage"], after["stage"]) == (3, 4)
    assert after["confidence"] == pytest.approx(learner.predict(TEXT)[0]["confidence"], abs=1e-5)
    assert after["confidence"] != pytest.approx(before["confidence"], abs=1e-5)


def test_a_damaged_stage_leaves_the_old_one_serving_until_it_is_mended(desk_copy, serve, monkeypatch):
    monkeypatch.setattr(reloader, "POLL_SECONDS", 3600)
    server = serve(desk_copy, api_key="sesame")
    learn_tools(desk_copy)
    (state,) = desk_copy.glob("stages/003-*/state.safetensors")
    whole = state.read_bytes()
    state.write_bytes(whole[:100])
    server.reloader.poll()
    assert health(server) == {"http": 200, "status": "stale", "stage": 2, "waiting": 0, "problem": None}
    assert "state.safetensors is damaged" in health(server, Authorization="Bearer sesame")["problem"]
    assert complete(server).everlearn["stage"] == 2
    state.write_bytes(whole)
    server.reloader.poll()
    assert (health(server)["status"], complete(server).everlearn["stage"]) == ("ok", 3)


def test_a_load_that_ran_out_of_memory_is_tried_again_later(desk_copy, serve, monkeypatch):
    monkeypatch.setattr(reloader, "POLL_SECONDS", 3600)
    monkeypatch.setattr(reloader, "RETRY_SECONDS", 3600)
    server = serve(desk_copy)
    Learner.open(desk_copy, **tiny.CPU).rollback("fruit")

    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(reloader, "ServedModel", fail)
        server.reloader.poll()
    server.reloader.poll()
    assert (health(server)["problem"], health(server)["stage"]) == ("MemoryError", 2)
    monkeypatch.setattr(reloader, "RETRY_SECONDS", -1)
    server.reloader.poll()
    assert (health(server)["problem"], health(server)["stage"]) == (None, 1)
