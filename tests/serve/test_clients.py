"""What real clients ask for beyond a plain answer, through the `openai` package and LangChain."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
import templates
import tiny
import torch
from langchain_openai import ChatOpenAI
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from everlearn import InputError, Learner
from everlearn.data.task import Chat, Example
from everlearn.metrics.tool_calls import with_calls
from everlearn.models.decoding import engine

FRUIT = [{"role": "user", "content": tiny.rows("fruit", 1, seed=2)[0]["text"]}]
STRANGER = [{"role": "user", "content": "QZX 0192 ~~ {[#]} WVJ 7788 %% KQY"}]
CALL = 'Let me look.\n<tool_call>\n{"name": "Shelf", "arguments": {"full": true, "item": "tap"}}\n</tool_call>'


class Topic(BaseModel):
    topic: Literal[tuple(tiny.TASKS["fruit"])]
    confidence: float


class Shelf(BaseModel):
    """Look at a shelf."""

    item: Literal["tap", "pipe"]
    full: bool


TOOLS = [openai.pydantic_function_tool(Shelf)]


def ask(server, messages=FRUIT, model="desk", **parameters):
    return server.client.chat.completions.create(model=model, messages=messages, **parameters)


def said(response):
    return [choice.message.content for choice in response.choices]


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model write a given text, or an example's reply, which a tiny one cannot be taught."""

    def script(server, text):
        tokens, choose = server.follower.served.predictor.tokens, engine.choose_tokens
        ids = tokens.encode_answer(text) if isinstance(text, str) else tokens.encode_reply(text)

        def steered(writers, logits):
            wanted = torch.tensor([ids[len(writer.result.tokens)] for writer in writers])
            return choose(writers, logits + 1000 * torch.nn.functional.one_hot(wanted, logits.shape[1]))

        monkeypatch.setattr(engine, "choose_tokens", steered)

    return script


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_a_label_comes_in_whatever_shape_is_asked_for(method, taught, serve):
    server = serve(taught(method=method, free_text=False))
    bare = ask(server)
    [label], confidence = said(bare), bare.everlearn["confidence"]
    for more in ({"metadata": {"a": "b"}}, {"max_tokens": 4096}, {"frequency_penalty": 0.3}, {"tools": TOOLS}):
        assert said(ask(server, **more)) == [label]
    assert said(ask(server, [FRUIT[0] | {"name": "kiosk"}], n=2)) == [label, label]
    assert json.loads(*said(ask(server, response_format={"type": "json_object"}))) == {"label": label}

    tokens = ask(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert "".join(one.token for one in tokens) == label
    assert math.exp(sum(one.logprob for one in tokens)) == pytest.approx(confidence)
    assert [one.logprob for one in tokens[0].top_logprobs][0] == tokens[0].logprob and len(tokens[0].top_logprobs) == 2

    parse, expected = server.client.chat.completions.parse, Topic(topic=label, confidence=round(confidence, 4))
    assert parse(model="desk", messages=FRUIT, response_format=Topic).choices[0].message.parsed == expected
    abstained = parse(model="desk", messages=STRANGER, response_format=Topic).choices[0].message
    assert abstained.parsed is None and "unlike every task" in abstained.refusal
    assert said(ask(server, [*STRANGER, abstained, *FRUIT], stop=[label[1]])) == [label]
    with pytest.raises(openai.BadRequestError, match="does not fit the schema"):
        parse(model="desk", messages=FRUIT, response_format=Shelf)
    model = ChatOpenAI(base_url=server.url, api_key="none", model="desk")
    for way in ("json_schema", "function_calling"):
        assert model.with_structured_output(Topic, method=way).invoke(FRUIT) == expected


def test_free_text_is_held_to_a_schema_or_a_call(serve):
    server = serve()
    chat, more = server.client.chat.completions, {"model": "desk:base", "messages": STRANGER}
    assert isinstance(chat.parse(**more, response_format=Shelf).choices[0].message.parsed, Shelf)
    assert said(chat.create(**more, response_format={"type": "json_object"}, max_tokens=5))[0].startswith("{")
    whole = chat.parse(**more, tools=TOOLS, tool_choice="required").choices[0]
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    [call] = whole.message.tool_calls
    with chat.stream(**more, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Shelf"}}) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
    assert isinstance(call.function.parsed_arguments, Shelf)


def test_a_schema_is_not_cut_at_the_length_of_a_tasks_own_answers(taught, serve):
    parsed = serve().client.chat.completions.parse(model="desk:beasts", messages=STRANGER, response_format=Shelf)
    [alone] = Learner.open(taught(), **tiny.CPU).predict([STRANGER], task="beasts", schema=Shelf.model_json_schema())
    assert parsed.choices[0].message.parsed == Shelf.model_validate_json(alone["prediction"])


def test_a_schema_that_no_answer_can_finish_is_refused(taught, serve):
    schema = {"type": "object", "properties": {"tag": {"enum": ["<s>"]}}, "required": ["tag"]}
    shape = {"type": "json_schema", "json_schema": {"name": "tag", "schema": schema}}
    with pytest.raises(openai.BadRequestError, match="No answer could finish"):
        ask(serve(), model="desk:base", response_format=shape)
    with pytest.raises(InputError, match="No answer could finish"):
        Learner.open(taught(), **tiny.CPU).predict([FRUIT], base=True, schema=schema)


def test_the_logprobs_of_a_label_that_begins_another_add_up(tiny_model, tmp_path, serve):
    learner = Learner.create(tmp_path / "desk", tiny_model("llama"), "seq-lora", epochs=2, lr=0.01, **tiny.CPU)
    rows = [row | {"label": row["label"].replace("sour", "sweet sour")} for row in tiny.rows("fruit", 24)]
    learner.learn(rows, "fruit", answers="labels")
    server = serve(tmp_path / "desk")
    replies = [ask(server, [{"role": "user", "content": row["text"]}], logprobs=True) for row in rows[:6]]
    assert any(said(reply) == ["sweet"] and reply.everlearn["confidence"] < 0.99 for reply in replies)
    for reply in replies:
        total = sum(one.logprob for one in reply.choices[0].logprobs.content)
        assert math.exp(total) == pytest.approx(reply.everlearn["confidence"])


def test_a_long_prompt_among_short_ones_stays_within_the_cache(serve, held, wait_until, monkeypatch):
    server, choose, slots = serve(), engine.choose_tokens, []
    server.follower.served.predictor.backbone.cache_tokens = budget = 400

    def counting(writers, logits):
        running = {*writers, *(one for lane in server.worker._lanes for one in lane.engine.sequences)}
        slots.append(max(len(writers) * max(one.max_length for one in writers), sum(w.max_length for w in running)))
        return choose(writers, logits)

    monkeypatch.setattr(engine, "choose_tokens", counting)
    chats = [STRANGER] * 12 + [[{"role": "user", "content": STRANGER[0]["content"] * 4}]]
    with ThreadPoolExecutor(len(chats)) as pool, held(server):
        futures = [pool.submit(ask, server, chat, "desk:base", max_tokens=12) for chat in chats]
        wait_until(lambda: len(server.worker.waiting) == len(chats))
    assert len({said(future.result())[0] for future in futures[:-1]}) == 1 and said(futures[-1].result())
    assert budget / 2 < max(slots) <= budget


def test_a_call_is_found_in_an_answer_and_its_result_goes_back(serve, scripted):
    server = serve()
    scripted(server, CALL)
    model = ChatOpenAI(base_url=server.url, api_key="none", model="desk:base").bind_tools([Shelf])
    first, *rest = model.stream(STRANGER)
    for reply in (model.invoke(STRANGER), sum(rest, first)):
        assert reply.content == "Let me look."
        assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("Shelf", {"item": "tap", "full": True})]
    asked = ask(server, STRANGER, "desk:base", tools=TOOLS)
    message = asked.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "seven"}
    again = ask(server, [*STRANGER, message, result], "desk:base", tools=TOOLS)
    assert again.usage.prompt_tokens > asked.usage.prompt_tokens + len("seven")
    unoffered = ask(server, STRANGER, "desk:base", tools=TOOLS, tool_choice="none")
    assert said(unoffered) == [CALL] and unoffered.usage.prompt_tokens < asked.usage.prompt_tokens


@pytest.mark.parametrize("family", ["llama 3.1", "qwen xml", "mistral small", "gemma 4", "gpt-oss"])
def test_a_models_own_calls_reach_the_client_with_their_types(family, serve, scripted, tiny_model, tmp_path):
    model = templates.save_model(tmp_path / "model", templates.NATIVE[family])
    Learner.create(tmp_path / "desk", model, "seq-lora", epochs=1, **tiny.CPU).learn(tiny.rows("fruit", 8), "fruit")
    server, arguments = serve(tmp_path / "desk"), {"zip": "10001", "fast": True}
    parameters = {"type": "object", "properties": {"zip": {"type": "string"}, "fast": {"type": "boolean"}}}
    tools = [{"type": "function", "function": {"name": "send", "parameters": parameters}}]
    answer = with_calls("One moment.", [{"name": "send", "arguments": arguments}])
    scripted(server, Example("?", answer, chat=Chat(tools=json.dumps(tools))))
    whole = ask(server, STRANGER, "desk:base", tools=tools).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in ask(server, STRANGER, "desk:base", tools=tools, stream=True)]
    assert whole.content == "".join(delta.content or "" for delta in deltas) == "One moment."
    for [call] in (whole.tool_calls, [call for delta in deltas for call in delta.tool_calls or ()]):
        assert (call.function.name, call.function.arguments) == ("send", json.dumps(arguments))


@pytest.mark.parametrize("text", [CALL.replace("Shelf", "Other"), CALL.replace("tap", "sink"), "a {b} <c>"])
def test_what_is_no_valid_call_stays_text(text, serve, scripted):
    server = serve()
    scripted(server, text)
    assert said(ask(server, STRANGER, "desk:base", tools=TOOLS)) == [text]
    chunks = ask(server, STRANGER, "desk:base", tools=TOOLS, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_choices_are_sampled_apart_and_stream_apart(serve):
    server, more = serve(), {"n": 3, "temperature": 1, "seed": 4, "max_tokens": 10, "logprobs": True}
    whole, streamed = ask(server, STRANGER, **more), ["", "", ""]
    for chunk in ask(server, STRANGER, **more, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == said(whole) and len(set(streamed)) == 3
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)
    chat = ask(server, STRANGER, max_tokens=4, logprobs=True).choices[0].logprobs.content
    plain = server.client.completions.create(model="desk", prompt=STRANGER[0]["content"], max_tokens=4, logprobs=0)
    assert plain.choices[0].logprobs.token_logprobs == [one.logprob for one in chat]


@pytest.mark.parametrize("method", ["routed", "anchored", "l2p", "sapt", "gain-lora", "sparta"])
def test_the_base_model_answers_beside_the_learner(method, taught, serve, held, wait_until):
    path = taught(method=method)
    server, learner = serve(path), Learner.open(path, **tiny.CPU)
    with ThreadPoolExecutor(2) as pool, held(server):
        futures = [pool.submit(ask, server, model=model, max_tokens=12) for model in ("desk:base", "desk:fruit")]
        wait_until(lambda: len(server.worker.waiting) == 2)
    expected = [learner.predict([FRUIT], max_new_tokens=12, **how)[0] for how in ({"base": True}, {"task": "fruit"})]
    assert [said(future.result())[0] for future in futures] == [one["prediction"] for one in expected]
    assert expected[0]["prediction"] != expected[1]["prediction"]


def test_a_short_request_overtakes_a_long_one(serve, monkeypatch, wait_until):
    server, choose, beside = serve(), engine.choose_tokens, []

    def pausing(writers, logits):
        if len(writers[0].result.tokens) == 5 and not beside:
            beside.append(pool.submit(ask, server, STRANGER, max_tokens=3))
            wait_until(lambda: server.worker.waiting)
        if len(writers[0].result.tokens) == 10:
            beside[0].result(timeout=120)
        return choose(writers, logits)

    monkeypatch.setattr(engine, "choose_tokens", pausing)
    with ThreadPoolExecutor(1) as pool:
        assert ask(server, STRANGER, max_tokens=20).usage.completion_tokens == 20
    assert beside[0].result().usage.completion_tokens == 3


def test_metrics_count_routes_abstentions_and_errors(taught, serve):
    server = serve(taught(free_text=False))
    ask(server)
    server.client.post("/classify", body={"input": [FRUIT[0]["content"], STRANGER[0]["content"]]}, cast_to=object)
    with pytest.raises(openai.NotFoundError):
        ask(server, model="other")
    text = server.client.get(server.url.replace("/v1", "/metrics"), cast_to=str)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {(one.name.removeprefix("everlearn_"), *one.labels.values()): one.value for one in samples}
    expected = {
        ("answers_total", "answered", "fruit"): 2,
        ("answers_total", "abstained", ""): 1,
        ("requests_total", "200"): 2,
        ("requests_total", "404"): 1,
        ("request_seconds_count",): 2,
        ("stage",): 2,
        ("waiting",): 0,
    }
    assert {key: found[key] for key in expected} == expected
