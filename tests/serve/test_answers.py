"""What the official client gets from a real server."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn import Learner, methods
from everlearn.learner.backends import method_names
from everlearn.models.decoding import engine
from everlearn.serve.job import before_stop, settled

TEXTS = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 3, seed=2)]
STRANGER = "QZX 0192 ~~ {[#]} WVJ 7788 %% KQY"  # goes to the base model, which writes free text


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
        said = "?" if expected["abstained"] else expected["prediction"]
        assert (content(response), response.everlearn["task"]) == (said, expected["task"])
        assert response.everlearn["confidence"] == pytest.approx(expected["confidence"], abs=1e-4)


@pytest.mark.parametrize("name", [name for name in method_names() if name not in methods.PRESETS])
def test_every_method_answers_as_predict_does(name, taught, serve):
    path = taught("llama", name)
    learner, server = Learner.open(path, **tiny.CPU), serve(path)
    for task in ["fruit", "beasts"] if learner.status()["needs_task_id"] else [None, "fruit"]:
        model = f"desk:{task}" if task else "desk"
        responses = [chat(server, text, model) for text in TEXTS[2:4]]
        assert_as_predicted(responses, learner.predict(TEXTS[2:4], task=task))


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
def test_one_batch_holds_every_route_and_limit(kind, taught, serve, held, wait_until, monkeypatch):
    server, learner = serve(taught(kind)), Learner.open(taught(kind), **tiny.CPU)
    asks = [(text, None, None) for text in TEXTS] + [(STRANGER, None, 3), (STRANGER, None, 9)]
    asks.append((TEXTS[0], "beasts", None))
    passes, choose = [], engine.choose_tokens
    monkeypatch.setattr(
        engine,
        "choose_tokens",
        lambda rows, logits: passes.append({one.row.task for one in rows}) or choose(rows, logits),
    )
    with ThreadPoolExecutor(len(asks)) as pool, held(server):
        futures = [
            pool.submit(chat, server, text, f"desk:{task}" if task else "desk", max_tokens=most)
            for text, task, most in asks
        ]
        wait_until(lambda: len(server.worker.waiting) == len(asks))
    expected = [learner.predict(text, task=task, max_new_tokens=most)[0] for text, task, most in asks]
    assert {one["task"] for one in expected} == {"fruit", "beasts", None}
    assert_as_predicted([future.result() for future in futures], expected)
    assert {"beasts", None} in passes


def test_a_learner_of_labels_abstains_whole_or_streamed_unless_told_not_to(taught, serve):
    path = taught(free_text=False)
    server, [expected] = serve(path), Learner.open(path, **tiny.CPU).predict(STRANGER)
    response = chat(server, STRANGER)
    assert content(response) == "".join(streamed(server, STRANGER)[0]) == "?"
    assert (response.everlearn["abstained"], response.everlearn["prediction"]) == (True, expected["prediction"])
    assert content(chat(serve(path, abstain=0), STRANGER)) == expected["prediction"]


def test_tasks_that_take_the_same_inputs_each_answer(own_desk, serve):
    learner = Learner.open(own_desk, **tiny.CPU)
    learner.learn([row | {"label": "ab"[len(row["text"]) % 2]} for row in tiny.rows("fruit", 48)], "other")
    [expected], response = learner.predict(TEXTS[0], abstain=0), chat(serve(own_desk, abstain=0), TEXTS[0])
    assert response.everlearn["answers"] == expected["answers"] and content(response) == expected["answers"]["fruit"]


def test_a_chat_has_its_history_and_one_start_token(taught, serve):
    server, turns = (serve(), [("system", "be brief"), ("user", "hi"), ("assistant", "yes"), ("user", TEXTS[0])])
    messages = [{"role": role, "content": text} for role, text in turns]
    response = chat(server, messages, "desk:beasts")
    assert_as_predicted([response], Learner.open(taught(), **tiny.CPU).predict([messages], task="beasts"))
    tokenizer = tiny.tokenizer("llama")
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(rendered, add_special_tokens=False)
    assert ids.count(2) == 1
    assert response.usage.prompt_tokens == len(ids)


def test_both_routes_stream_what_they_answer_whole(serve):
    server = serve()
    whole = chat(server, STRANGER, max_completion_tokens=24)
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 24)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 24
    assert whole.everlearn == {"task": None, "confidence": None, "stage": 2, "shortened": False, "abstained": False}
    pieces, chunks = streamed(server, STRANGER, max_tokens=24, stream_options={"include_usage": True})
    assert "".join(pieces) == content(whole)
    assert len(pieces) > 4
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert (chunks[-2].choices[0].finish_reason, chunks[-2].everlearn) == ("length", whole.everlearn)
    assert chunks[-1].usage == whole.usage
    ask = {"model": "desk", "prompt": STRANGER, "max_tokens": 24}
    assert server.client.completions.create(**ask).choices[0].text == content(whole)
    texts = [chunk.choices[0].text for chunk in server.client.completions.create(**ask, stream=True)]
    assert "".join(texts) == content(whole)
    label = chat(server, TEXTS[0])
    assert label.choices[0].finish_reason == "stop"
    assert "".join(streamed(server, TEXTS[0])[0]) == content(label)


def test_a_stop_string_ends_the_answer_before_it(serve):
    server = serve()
    whole = content(chat(server, STRANGER, max_tokens=40))
    middle = len(whole) // 2
    stop = next(part for at in range(middle, len(whole)) if "\ufffd" not in (part := whole[at : at + 3]))
    expected = whole[: whole.index(stop)].rstrip()
    stopped = chat(server, STRANGER, max_tokens=40, stop=stop)
    assert (content(stopped), stopped.choices[0].finish_reason) == (expected, "stop")
    assert stopped.usage.completion_tokens < 40
    assert "".join(streamed(server, STRANGER, max_tokens=40, stop=["never said", stop])[0]) == expected


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("ab \né", max_size=10), st.lists(st.text("ab\né", min_size=1, max_size=3), max_size=3))
def test_nothing_streamed_is_ever_taken_back(text, stops):
    sent, data = [], text.encode()
    for count in range(len(data) + 1):  # a byte a token
        so_far = data[:count].decode(errors="replace")
        if (final := before_stop(so_far, stops)) is not None:
            break
        sent.append(settled(so_far, stops))
    else:
        final = text
    assert all(final.rstrip().startswith(piece) for piece in sent)


def test_sampling_follows_its_seed_and_top_p(serve):
    server = serve()

    def said(**parameters):
        return content(chat(server, STRANGER, max_tokens=12, **parameters))

    greedy = said()
    assert said(temperature=1, seed=1) == said(temperature=1, seed=1) != greedy
    assert said(temperature=1, seed=1) != said(temperature=1, seed=2)
    assert said(temperature=2) != said(temperature=2)
    assert said(temperature=1, top_p=0) == said(temperature=0, seed=5) == greedy


def test_limits_of_the_server_and_the_model_cut_an_answer(taught, serve):
    server = serve(max_new_tokens=5)
    for asked in (None, 4096):
        response = chat(server, STRANGER, max_tokens=asked)
        assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (5, "length")
    server = serve(taught("gpt2"))
    server.follower.served.predictor.backbone.max_positions = 48
    response = chat(server, STRANGER * 3, max_tokens=100)
    assert response.everlearn["shortened"]
    assert (response.usage.total_tokens, response.choices[0].finish_reason) == (48, "length")


def test_the_model_list_offers_the_learner_and_its_tasks(taught, serve):
    client = serve().client
    assert [model.id for model in client.models.list()] == ["desk", "desk:fruit", "desk:beasts", "desk:base"]
    assert client.models.retrieve("desk:fruit").id == "desk:fruit"
    with pytest.raises(openai.NotFoundError, match="Did you mean .*desk:fruit"):
        client.models.retrieve("fruit")
    told = serve(taught("llama", "per-task"))
    assert [model.id for model in told.client.models.list()] == ["desk:fruit", "desk:beasts"]
    with pytest.raises(openai.BadRequestError, match="desk:fruit, desk:beasts"):
        chat(told, "hello", stream=True)


@tiny.needs_cuda
@pytest.mark.parametrize("kind", ["t5", "llama"])
def test_a_gpu_serves_the_cpus_answers(serve, taught, kind):
    servers = [serve(taught(kind), hardware=hardware) for hardware in (tiny.CPU, tiny.CUDA)]
    for text in [*TEXTS, STRANGER]:
        for sampling in ({"temperature": 0}, {"temperature": 1, "seed": 3}):
            on_cpu, on_gpu = (content(chat(server, text, max_tokens=6, **sampling)) for server in servers)
            assert on_gpu == on_cpu


def classify(server, **body):
    return server.client.post("/classify", body=body, cast_to=object)


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_classify_gives_what_predict_does(method, taught, serve):
    path, top = taught(method=method, free_text=False), 3 if method == "analytic" else None
    server, expected = serve(path), Learner.open(path, **tiny.CPU).predict([*TEXTS, STRANGER], top=top)
    found = classify(server, model="desk", input=[*TEXTS, STRANGER], top=top)["data"]
    assert expected[-1]["abstained"] and len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert [one["label"] for one in ours.pop("labels", ())] == [one["label"] for one in theirs.pop("labels", ())]
        assert ours == pytest.approx(theirs, abs=1e-4)
    assert classify(server, input=TEXTS[0])["data"][0]["prediction"] == expected[0]["prediction"]
    assert "".join(streamed(server, TEXTS[0])[0]) == expected[0]["prediction"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "Invalid input"),
        ({"input": ["a", 1]}, "Invalid input"),
        ({"input": ["a"] * 257}, "1 to 256"),
        ({"input": "a", "top": 0}, "Invalid top"),
        ({"input": "a", "stream": True}, "cannot honour stream"),
        ({"input": "a"}, "free text"),
        ({"input": "a", "model": "desk:fruit", "top": 2}, "Only the method analytic"),
    ],
)
def test_classify_refuses_by_name(body, words, serve):
    with pytest.raises(openai.BadRequestError, match=words):
        classify(serve(), **body)
