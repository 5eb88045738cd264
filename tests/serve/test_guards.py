"""Rejected requests, limits, failures and clients that disconnect."""

import http.client
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import tiny

from everlearn import Learner
from everlearn.errors import InputError
from everlearn.models.decoding import engine
from everlearn.serve import app
from everlearn.serve import server as server_module

USER = [{"role": "user", "content": "taste this lemon"}]
OUT_OF_SCOPE = "QZX 0192 ~~ {[#]} WVJ 7788 %% KQY"


def connect(server):
    return closing(http.client.HTTPConnection(*server.socket.getsockname(), timeout=120))


def send(server, body=None, path="/v1/chat/completions", method="POST", **headers):
    with connect(server) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def test_what_cannot_be_honoured_is_refused_by_name(serve):
    server = serve(max_new_tokens=50)
    refused = {
        "n": [17, 0],
        "logprobs": [0],
        "top_logprobs": [21, 2],
        "frequency_penalty": [2.5],
        "logit_bias": [{"5": 1}],
        "modalities": [["audio"]],
        "tools": ["all"],
        "tool_choice": ["required", "any", {"type": "function", "function": {"name": "absent"}}],
        "response_format": [
            {"type": "json_schema"},
            {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nonsense"}}},
            {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "integer"}}},
        ],
        "top_k": [5],
        "temperature": [-1, 3, "1", float("nan")],
        "top_p": [1.5],
        "max_tokens": [0, 1.5, True],
        "seed": [2**63],
        "stream": ["yes"],
        "stop": [list("abcde"), 5],
        "messages": [None, [], "hi", USER * 129, [*USER, {"role": "assistant", "content": "so"}]],
    }
    for name, values in refused.items():
        for value in values:
            status, body = send(server, {"messages": USER, name: value})
            assert (status, body["error"]["param"]) == (400, name), value
            assert body["error"].keys() == {"message", "type", "param", "code"}
    for messages in ([USER[0] | {"weight": 1}], [{"role": "tool", "content": "1"}], [5], [{"role": "user"}]):
        assert send(server, {"messages": messages})[0] == 400
    assert send(server, {"messages": USER, "max_tokens": 2, "max_completion_tokens": 3})[0] == 400
    for prompt in (["a", "b"], [1, 2], None, "a\0"):
        assert send(server, {"prompt": prompt}, "/v1/completions")[0] == 400
    for body in (b"", b"[]", b"{", b"\xff", b"[" * 5000, rb'{"model": "\ud800"}'):
        assert send(server, body)[1]["error"]["code"] == "invalid_json"
    assert send(server, {"messages": USER, "model": "gpt"})[0] == 404
    for path, status in (("/v1/embeddings", 404), ("/v1/completions", 405)):
        actual_status, body = send(server, None, path, "GET")
        assert (actual_status, body["error"]["code"]) == (status, "unknown_route")
    neutral = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "tools": [], "stop": None, "user": "u"}
    assert send(server, {"messages": USER, "max_tokens": 50, **neutral})[0] == 200


def test_a_body_is_limited_whether_or_not_it_is_chunked(serve):
    server, body = serve(max_body_bytes=200), json.dumps({"messages": USER}).encode()
    for size, status in ((200, 200), (201, 413)):
        padded = body.ljust(size)
        assert send(server, padded)[0] == status
        assert send(server, iter([padded[:150], padded[150:]]))[0] == status


def start_upload(server, length, more_headers=""):
    """A connection that has sent a request's headers and one byte of its body, which the server is waiting on."""
    client = socket.create_connection(server.socket.getsockname(), timeout=120)
    client.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n{more_headers}\r\n{{".encode()
    )
    return client


def test_a_huge_body_is_refused_before_it_is_sent_and_a_stalled_one_times_out(server, monkeypatch):
    monkeypatch.setattr(app, "UPLOAD_SECONDS", 0.2)
    for length, status in ((10**12, b"413"), (100, b"408")):
        with start_upload(server, length) as client:
            assert client.recv(4096).split()[1] == status


def test_a_stalled_upload_does_not_block_shutdown_and_accepted_requests_are_answered(
    serve, pause_worker, wait_until, monkeypatch
):
    monkeypatch.setattr(server_module, "_GRACE_SECONDS", 0.5)
    monkeypatch.setattr(app, "UPLOAD_SECONDS", 1000)
    server = serve()
    with start_upload(server, 100, "Expect: 100-continue\r\n") as stalled, ThreadPoolExecutor(1) as pool:
        assert stalled.recv(4096).split()[1] == b"100"
        with pause_worker(server):
            accepted = pool.submit(send, server, {"messages": USER})
            wait_until(lambda: server.worker.waiting)
            server.stop()
            wait_until(lambda: server.socket.fileno() == -1)  # the shutdown has begun
            time.sleep(0.6)  # longer than the grace period, which must not begin while there is work
        assert accepted.result()[0] == 200
        wait_until(lambda: not server.thread.is_alive())


@pytest.mark.parametrize("leaves", [True, False])
def test_a_long_classify_request_lets_others_by_and_stops_when_its_client_leaves(leaves, trained, serve, wait_until):
    server, slices = serve(trained(method="analytic")), []
    predictor, texts = server.reloader.served.predictor, [row["text"] for row in tiny.rows("fruit", 256, seed=3)]
    predict = predictor.predict

    def pausing(examples, *arguments, **keywords):
        slices.append([example.text for example in examples])
        if len(slices) == 1:
            [job] = server.worker.running
            wait_until(lambda: server.worker.waiting and job.finished == leaves)
        return predict(examples, *arguments, **keywords)

    predictor.predict = pausing
    with connect(server) as first, ThreadPoolExecutor(1) as pool:
        first.request("POST", "/v1/classify", json.dumps({"input": texts}))
        wait_until(lambda: slices)
        other = pool.submit(send, server, {"input": "look there wolf"}, "/v1/classify")
        if leaves:
            first.close()
        else:
            labels = [answer["prediction"] for answer in json.load(first.getresponse())["data"]]
            assert labels == [
                answer["prediction"] for answer in Learner.open(trained(method="analytic")).predict(texts)
            ]
        assert other.result()[0] == 200
    wait_until(lambda: not server.worker.busy)
    assert slices.index(["look there wolf"]) <= 2
    assert sum(map(len, slices)) == 1 + (32 if leaves else 256)


def test_the_key_guards_all_but_health(serve):
    server = serve(api_key="sesame")
    assert send(server, {"messages": USER}, Authorization="Bearer sesame")[0] == 200
    for wrong in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "Bearer sésame"):
        assert send(server, {"messages": USER}, Authorization=wrong)[0] == 401
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="other").models.list()
    assert send(server, None, "/metrics", "GET")[0] == 401
    assert send(server, None, "/health", "GET") == (200, {"status": "ok", "stage": 2, "waiting": 0, "problem": None})


def test_a_full_queue_answers_503_and_a_client_that_leaves_frees_its_place(serve, pause_worker, wait_until):
    server = serve(max_queue=1)
    with pause_worker(server):
        with connect(server) as leaver:
            leaver.request("POST", "/v1/chat/completions", json.dumps({"messages": USER}))
            wait_until(lambda: server.worker.waiting)
            with pytest.raises(openai.InternalServerError, match="queue is full") as full:
                server.client.chat.completions.create(model="desk", messages=USER)
            assert (full.value.status_code, full.value.response.headers["retry-after"]) == (503, "1")
        wait_until(lambda: not server.worker.waiting)
    assert send(server, {"messages": USER})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_row(stream, server, wait_until, monkeypatch):
    lengths, choose = [], engine.choose_tokens

    def pausing(sequences, logits):
        lengths.append(len(sequences[0].result.tokens) + 1)
        if len(lengths) == 10:
            wait_until(lambda: server.worker.running[0].finished)
        return choose(sequences, logits)

    monkeypatch.setattr(engine, "choose_tokens", pausing)
    with connect(server) as leaver:
        leaver.request(
            "POST", "/v1/completions", json.dumps({"prompt": OUT_OF_SCOPE, "max_tokens": 99, "stream": stream})
        )
        if stream:
            with leaver.getresponse() as response:
                assert response.readline().startswith(b"data: ")
        wait_until(lambda: len(lengths) == 10)
    wait_until(lambda: not server.worker.running)
    assert lengths == list(range(1, 11))


def test_a_request_at_fault_fails_alone_and_no_text_is_logged(trained, serve, pause_worker, wait_until, caplog):
    caplog.set_level(logging.DEBUG, "everlearn")
    caplog.set_level(logging.DEBUG, "uvicorn")
    server = serve()
    predictor = server.reloader.served.predictor
    encode, condition = predictor.tokens.encode, predictor.method.condition

    def picky(example, *arguments):
        if "unreadable" in example.text:
            raise InputError(f"Cannot read {example.text}")
        return encode(example, *arguments)

    def fragile(rows):
        if broken := [text for row in rows if "crash" in (text := predictor.tokens.decode(row.prompt))]:
            raise RuntimeError(broken[0])
        return condition(rows)

    predictor.tokens.encode, predictor.method.condition = picky, fragile
    texts = ["SECRET lemon", "SECRET unreadable", "SECRET crash", "SECRET mango peach"]
    with ThreadPoolExecutor(4) as pool, pause_worker(server):
        requests = [{"model": "desk:fruit", "prompt": text} for text in texts]
        futures = [pool.submit(send, server, request, "/v1/completions?q=SECRET") for request in requests]
        wait_until(lambda: len(server.worker.waiting) == 4)
    results = [future.result() for future in futures]
    assert [status for status, _ in results] == [200, 400, 500, 200]
    expected = Learner.open(trained(), **tiny.CPU).predict(texts[::3], task="fruit")
    confidences = [body["everlearn"]["confidence"] for _, body in results[::3]]
    assert confidences == pytest.approx([answer["confidence"] for answer in expected], abs=1e-4)
    assert "RuntimeError" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_fault_in_mid_stream_reaches_the_client(server, monkeypatch):
    tokens = server.reloader.served.predictor.tokens
    decode = tokens.decode
    monkeypatch.setattr(tokens, "decode", lambda ids: decode(ids) if len(ids) < 12 else 1 / 0)
    pieces = []
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        for chunk in server.client.completions.create(model="desk", prompt=OUT_OF_SCOPE, stream=True):
            pieces.append(chunk.choices[0].text)
    monkeypatch.undo()
    whole = server.client.completions.create(model="desk", prompt=OUT_OF_SCOPE, max_tokens=20).choices[0].text
    assert pieces and whole.startswith("".join(pieces))  # the second try repeated nothing


def test_the_command_refuses_before_it_loads_a_model(trained, tiny_model, cli, tmp_path):
    Learner.create(tmp_path / "new", tiny_model("llama"), **tiny.CPU)
    with socket.create_server(("127.0.0.1", 0)) as other:
        cases = {
            "is taken": [trained(), "--port", other.getsockname()[1]],
            "0 to 65535": [trained(), "--port", 70000],
            "key is empty": [trained(), "--port", 0, "--api-key", ""],
            "at least 1": [trained(), "--max-queue", 0],
            "not a learner": [tmp_path / "nothing"],
            "no task yet": [tmp_path / "new", "--port", 0],
        }
        for expected, arguments in cases.items():
            status, out, error = cli("serve", *arguments)
            assert (status, out) == (2, "")
            assert expected in error and "Loading" not in error


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_the_command_serves_on_loopback_until_interrupted(trained, monkeypatch):
    monkeypatch.setenv("EVERLEARN_API_KEY", "sesame")
    path = trained(method="seq-lora")  # it has no router, so the new process loads no sentence encoder
    command = [sys.executable, "-m", "everlearn", "serve", path, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=url, api_key="sesame", max_retries=0) as client:
                response = client.chat.completions.create(model="desk:fruit", messages=USER)
                assert response.choices[0].message.content in tiny.TASKS["fruit"]
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
        finally:
            process.send_signal(signal.SIGINT)
        errors = process.stderr.read()
    assert process.returncode == 0
    assert "lemon" not in errors and "Traceback" not in errors
