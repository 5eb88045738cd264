"""What the official client gets from a real server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn import Learner, methods
from everlearn.caller import command_line
from everlearn.learner.backends import method_names
from everlearn.models.decoding import engine
from everlearn.serve.stop_strings import stable_prefix, text_before_stop

TEXTS = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 3, seed=2)]
OUT_OF_SCOPE = "QZX 0192 ~~ {[#]} WVJ 7788 %% KQY"  # goes to the base model, which writes free text


def chat(server, text, model="desk", **parameters):
    messages = text if isinstance(text, list) else [{"role": "user", "content": text}]
    return server.client.chat.completions.create(model=model, messages=messages, **parameters)


def content(response):
    return response.choices[0].message.content


def streamed(server, text, **parameters):
    chunks = list(chat(server, text, stream=True, **parameters))
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices], chunks


def assert_as_predicted(responses, predicted):
    for response, expected in zip(responses, predicted, strict=True):
        text = "?" if expected["abstained"] else expected["prediction"]
        assert (content(response), response.everlearn["task"]) == (text, expected["task"])
        assert response.everlearn["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)


@pytest.mark.parametrize("name", [name for name in method_names() if name not in methods.PRESETS])
def test_every_method_answers_as_predict_does(name, trained, serve):
    path = trained("llama", name)
    learner, server = Learner.open(path, **tiny.CPU), serve(path)
    for task in ["fruit", "beasts"] if learner.status()["needs_task_id"] else [None, "fruit"]:
        model = f"desk:{task}" if task else "desk"
        responses = [chat(server, text, model) for text in TEXTS[2:4]]
        assert_as_predicted(responses, learner.predict(TEXTS[2:4], task=task))


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
def test_one_batch_holds_every_route_and_limit(kind, trained, serve, pause_worker, wait_until, monkeypatch):
    server, learner = serve(trained(kind)), Learner.open(trained(kind), **tiny.CPU)
    requests = [(text, None, None) for text in TEXTS] + [(OUT_OF_SCOPE, None, 3), (OUT_OF_SCOPE, None, 9)]
    requests.append((TEXTS[0], "beasts", None))
    passes, choose = [], engine.choose_tokens

    def recording(sequences, logits):
        passes.append({sequence.row.task for sequence in sequences})
        return choose(sequences, logits)

    monkeypatch.setattr(engine, "choose_tokens", recording)
    with ThreadPoolExecutor(len(requests)) as pool, pause_worker(server):
        futures = [
            pool.submit(chat, server, text, f"desk:{task}" if task else "desk", max_tokens=max_tokens)
            for text, task, max_tokens in requests
        ]
        wait_until(lambda: len(server.worker.waiting) == len(requests))
    expected = [learner.predict(text, task=task, max_new_tokens=max_tokens)[0] for text, task, max_tokens in requests]
    assert {prediction["task"] for prediction in expected} == {"fruit", "beasts", None}
    assert_as_predicted([future.result() for future in futures], expected)
    assert {"beasts", None} in passes


def test_a_learner_of_labels_abstains_whole_or_streamed_unless_told_not_to(trained, serve):
    path = trained(free_text=False)
    server, [expected] = serve(path), Learner.open(path, **tiny.CPU).predict(OUT_OF_SCOPE)
    response = chat(server, OUT_OF_SCOPE)
    assert content(response) == "".join(streamed(server, OUT_OF_SCOPE)[0]) == "?"
    assert (response.everlearn["abstained"], response.everlearn["prediction"]) == (True, expected["prediction"])
    assert content(chat(serve(path, abstain=0), OUT_OF_SCOPE)) == expected["prediction"]


def test_tasks_that_take_the_same_inputs_each_answer(desk_copy, serve):
    learner = Learner.open(desk_copy, **tiny.CPU)
    learner.learn([row | {"label": "ab"[len(row["text"]) % 2]} for row in tiny.rows("fruit", 48)], "other")
    [expected], response = learner.predict(TEXTS[0], abstain=0), chat(serve(desk_copy, abstain=0), TEXTS[0])
    assert response.everlearn["answers"] == expected["answers"] and content(response) == expected["answers"]["fruit"]


def test_a_chat_has_its_history_and_one_start_token(trained, server):
    turns = [("system", "be brief"), ("user", "hi"), ("assistant", "yes"), ("user", TEXTS[0])]
    messages = [{"role": role, "content": text} for role, text in turns]
    response = chat(server, messages, "desk:beasts")
    assert_as_predicted([response], Learner.open(trained(), **tiny.CPU).predict([messages], task="beasts"))
    tokenizer = tiny.tokenizer("llama")
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(rendered, add_special_tokens=False)
    assert ids.count(2) == 1
    assert response.usage.prompt_tokens == len(ids)


def test_both_routes_stream_what_they_answer_whole(server):
    whole = chat(server, OUT_OF_SCOPE, max_completion_tokens=24)
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 24)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 24
    assert whole.everlearn == {"task": None, "confidence": None, "stage": 2, "shortened": False, "abstained": False}
    pieces, chunks = streamed(server, OUT_OF_SCOPE, max_tokens=24, stream_options={"include_usage": True})
    assert "".join(pieces) == content(whole)
    assert len(pieces) > 4
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert (chunks[-2].choices[0].finish_reason, chunks[-2].everlearn) == ("length", whole.everlearn)
    assert chunks[-1].usage == whole.usage
    request = {"model": "desk", "prompt": OUT_OF_SCOPE, "max_tokens": 24}
    assert server.client.completions.create(**request).choices[0].text == content(whole)
    texts = [chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True)]
    assert "".join(texts) == content(whole)
    label = chat(server, TEXTS[0])
    assert label.choices[0].finish_reason == "stop"
    assert "".join(streamed(server, TEXTS[0])[0]) == content(label)


def test_a_stop_string_ends_the_answer_before_it(server):
    whole = content(chat(server, OUT_OF_SCOPE, max_tokens=40))
    middle = len(whole) // 2
    stop = next(part for at in range(middle, len(whole)) if "\ufffd" not in (part := whole[at : at + 3]))
    expected = whole[: whole.index(stop)].rstrip()
    stopped = chat(server, OUT_OF_SCOPE, max_tokens=40, stop=stop)
    assert (content(stopped), stopped.choices[0].finish_reason) == (expected, "stop")
    assert stopped.usage.completion_tokens < 40
    assert "".join(streamed(server, OUT_OF_SCOPE, max_tokens=40, stop=["never said", stop])[0]) == expected


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("ab \né", max_size=10), st.lists(st.text("ab\né", min_size=1, max_size=3), max_size=3))
def test_nothing_streamed_is_ever_taken_back(text, stops):
    sent, data = [], text.encode()
    for count in range(len(data) + 1):  # a byte a token
        so_far = data[:count].decode(errors="replace")
        if (final := text_before_stop(so_far, stops)) is not None:
            break
        sent.append(stable_prefix(so_far, stops))
    else:
        final = text
    assert all(final.rstrip().startswith(piece) for piece in sent)


def test_sampling_follows_its_seed_and_top_p(server):

    def sample(**parameters):
        return content(chat(server, OUT_OF_SCOPE, max_tokens=12, **parameters))

    greedy = sample()
    assert sample(temperature=1, seed=1) == sample(temperature=1, seed=1) != greedy
    assert sample(temperature=1, seed=1) != sample(temperature=1, seed=2)
    assert sample(temperature=2) != sample(temperature=2)
    assert sample(temperature=1, top_p=0) == sample(temperature=0, seed=5) == greedy


def test_limits_of_the_server_and_the_model_cut_an_answer(trained, serve):
    server = serve(max_new_tokens=5)
    for max_tokens in (None, 4096):
        response = chat(server, OUT_OF_SCOPE, max_tokens=max_tokens)
        assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (5, "length")
    server = serve(trained("gpt2"))
    server.reloader.served.predictor.backbone.max_positions = 48
    response = chat(server, OUT_OF_SCOPE * 3, max_tokens=100)
    assert response.everlearn["shortened"]
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (48, "length")


def test_the_model_list_offers_the_learner_and_its_tasks(trained, server, serve):
    client = server.client
    assert [model.id for model in client.models.list()] == ["desk", "desk:fruit", "desk:beasts", "desk:base"]
    assert client.models.retrieve("desk:fruit").id == "desk:fruit"
    with pytest.raises(openai.NotFoundError, match="Did you mean .*desk:fruit"):
        client.models.retrieve("fruit")
    per_task = serve(trained("llama", "per-task"))
    assert [model.id for model in per_task.client.models.list()] == ["desk:fruit", "desk:beasts"]
    with pytest.raises(openai.BadRequestError, match="desk:fruit, desk:beasts"):
        chat(per_task, "hello", stream=True)


@tiny.needs_cuda
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_gpu_serves_the_cpus_answers(serve, trained, kind):
    servers = [serve(trained(kind), hardware=hardware) for hardware in (tiny.CPU, tiny.CUDA)]
    for text in [*TEXTS, OUT_OF_SCOPE]:
        for sampling in ({"temperature": 0}, {"temperature": 1, "seed": 3}):
            on_cpu, on_gpu = (content(chat(server, text, max_tokens=6, **sampling)) for server in servers)
            assert on_gpu == on_cpu


def classify(server, **body):
    return server.client.post("/classify", body=body, cast_to=object)


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_classify_gives_what_predict_does(method, trained, serve):
    path, top = trained(method=method, free_text=False), 3 if method == "analytic" else None
    server, expected = serve(path), Learner.open(path, **tiny.CPU).predict([*TEXTS, OUT_OF_SCOPE], top=top)
    served = classify(server, model="desk", input=[*TEXTS, OUT_OF_SCOPE], top=top)["data"]
    assert expected[-1]["abstained"] and len(served) == len(expected)
    for actual, wanted in zip(served, expected, strict=True):
        assert [top["label"] for top in actual.pop("labels", ())] == [top["label"] for top in wanted.pop("labels", ())]
        assert actual == pytest.approx(wanted, abs=1e-4)
    assert classify(server, input=TEXTS[0])["data"][0]["prediction"] == expected[0]["prediction"]
    assert "".join(streamed(server, TEXTS[0])[0]) == expected[0]["prediction"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "Invalid input"),
        ({"input": ["a", 1]}, "Invalid input"),
        ({"input": ["a"] * 257}, "1 to 256"),
        ({"input": "a", "top": 0}, "Invalid top"),
        ({"input": "a", "stream": True}, "does not support stream"),
        ({"input": "a"}, "free text"),
    ],
)
def test_classify_refuses_by_name(body, words, server):
    with pytest.raises(openai.BadRequestError, match=words):
        classify(server, **body)


def test_errors_advise_a_field_of_the_request_and_never_a_flag(server, monkeypatch):
    monkeypatch.setattr(server.reloader.served.predictor.backbone, "max_positions", 64)
    tools = [{"type": "function", "function": {"name": "send", "description": "a long description " * 20}}]
    with command_line():  # as in `everlearn serve`
        with pytest.raises(openai.BadRequestError) as top_error:
            classify(server, input="a", model="desk:fruit", top=2)
        with pytest.raises(openai.BadRequestError) as tools_error:
            chat(server, "a", "desk:base", tools=tools)
    for error, problem, advice in (
        (top_error.value, "Only the method analytic", ". Leave out top."),
        (tools_error.value, "tokens", ". Send fewer or shorter tools."),
    ):
        message = error.body["message"]
        assert error.code == "invalid_input"
        assert problem in message and message.endswith(advice) and "--" not in message
