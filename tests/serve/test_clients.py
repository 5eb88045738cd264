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
from everlearn.config import Hardware
from everlearn.data.task import Chat, Example
from everlearn.metrics.tool_calls import with_calls
from everlearn.models.decoding import engine
from everlearn.serve.reloader import ModelReloader

FRUIT = [{"role": "user", "content": tiny.rows("fruit", 1, seed=2)[0]["text"]}]
OUT_OF_SCOPE = [{"role": "user", "content": "QZX 0192 ~~ {[#]} WVJ 7788 %% KQY"}]
CALL = 'Let me look.\n<tool_call>\n{"name": "Shelf", "arguments": {"full": true, "item": "tap"}}\n</tool_call>'


class Topic(BaseModel):
    topic: Literal[tuple(tiny.TASKS["fruit"])]
    confidence: float


class Shelf(BaseModel):
    """Look at a shelf."""

    item: Literal["tap", "pipe"]
    full: bool


TOOLS = [openai.pydantic_function_tool(Shelf)]


def chat(server, messages=FRUIT, model="desk", **parameters):
    return server.client.chat.completions.create(model=model, messages=messages, **parameters)


def contents(response):
    return [choice.message.content for choice in response.choices]


@pytest.fixture
def scripted(monkeypatch):
    """Makes the model write a given text, or an example's reply, which a tiny one cannot be taught."""

    def script(server, text):
        tokens, choose = server.reloader.served.predictor.tokens, engine.choose_tokens
        ids = tokens.encode_answer(text) if isinstance(text, str) else tokens.encode_reply(text)

        def steered(sequences, logits):
            wanted = torch.tensor([ids[len(sequence.result.tokens)] for sequence in sequences])
            return choose(sequences, logits + 1000 * torch.nn.functional.one_hot(wanted, logits.shape[1]))

        monkeypatch.setattr(engine, "choose_tokens", steered)

    return script


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_a_label_comes_in_whatever_shape_is_asked_for(method, trained, serve):
    server = serve(trained(method=method, free_text=False))
    bare = chat(server)
    [label], confidence = contents(bare), bare.everlearn["confidence"]
    for parameters in ({"metadata": {"a": "b"}}, {"max_tokens": 4096}, {"frequency_penalty": 0.3}, {"tools": TOOLS}):
        assert contents(chat(server, **parameters)) == [label]
    assert contents(chat(server, [FRUIT[0] | {"name": "kiosk"}], n=2)) == [label, label]
    assert json.loads(*contents(chat(server, response_format={"type": "json_object"}))) == {"label": label}

    tokens = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert "".join(token.token for token in tokens) == label
    assert math.exp(sum(token.logprob for token in tokens)) == pytest.approx(confidence)
    assert tokens[0].top_logprobs[0].logprob == tokens[0].logprob and len(tokens[0].top_logprobs) == 2

    parse, expected = server.client.chat.completions.parse, Topic(topic=label, confidence=round(confidence, 4))
    assert parse(model="desk", messages=FRUIT, response_format=Topic).choices[0].message.parsed == expected
    abstained = parse(model="desk", messages=OUT_OF_SCOPE, response_format=Topic).choices[0].message
    assert abstained.parsed is None and "unlike every task" in abstained.refusal
    assert contents(chat(server, [*OUT_OF_SCOPE, abstained, *FRUIT], stop=[label[1]])) == [label]
    with pytest.raises(openai.BadRequestError, match="does not fit the schema"):
        parse(model="desk", messages=FRUIT, response_format=Shelf)
    model = ChatOpenAI(base_url=server.url, api_key="none", model="desk")
    for way in ("json_schema", "function_calling"):
        assert model.with_structured_output(Topic, method=way).invoke(FRUIT) == expected


def test_free_text_is_held_to_a_schema_or_a_call(server):
    completions, parameters = server.client.chat.completions, {"model": "desk:base", "messages": OUT_OF_SCOPE}
    assert isinstance(completions.parse(**parameters, response_format=Shelf).choices[0].message.parsed, Shelf)
    assert contents(completions.create(**parameters, response_format={"type": "json_object"}, max_tokens=5))[
        0
    ].startswith("{")
    whole = completions.parse(**parameters, tools=TOOLS, tool_choice="required").choices[0]
    assert (whole.finish_reason, whole.message.content) == ("tool_calls", None)
    [call] = whole.message.tool_calls
    with completions.stream(
        **parameters, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "Shelf"}}
    ) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.parsed_arguments == call.function.parsed_arguments
    assert isinstance(call.function.parsed_arguments, Shelf)


def test_a_schema_is_not_cut_at_the_length_of_a_tasks_own_answers(trained, server):
    parsed = server.client.chat.completions.parse(model="desk:beasts", messages=OUT_OF_SCOPE, response_format=Shelf)
    [alone] = Learner.open(trained(), **tiny.CPU).predict(
        [OUT_OF_SCOPE], task="beasts", schema=Shelf.model_json_schema()
    )
    assert parsed.choices[0].message.parsed == Shelf.model_validate_json(alone["prediction"])


def test_a_schema_that_no_answer_can_finish_is_refused(trained, server):
    schema = {"type": "object", "properties": {"tag": {"enum": ["<s>"]}}, "required": ["tag"]}
    shape = {"type": "json_schema", "json_schema": {"name": "tag", "schema": schema}}
    with pytest.raises(openai.BadRequestError, match="No answer could finish"):
        chat(server, model="desk:base", response_format=shape)
    with pytest.raises(InputError, match="No answer could finish"):
        Learner.open(trained(), **tiny.CPU).predict([FRUIT], base=True, schema=schema)


def test_the_logprobs_of_a_label_that_begins_another_add_up(tiny_model, tmp_path, serve):
    learner = Learner.create(tmp_path / "desk", tiny_model("llama"), "seq-lora", epochs=2, lr=0.01, **tiny.CPU)
    rows = [row | {"label": row["label"].replace("sour", "sweet sour")} for row in tiny.rows("fruit", 24)]
    learner.learn(rows, "fruit", answers="labels")
    server = serve(tmp_path / "desk")
    replies = [chat(server, [{"role": "user", "content": row["text"]}], logprobs=True) for row in rows[:6]]
    assert any(contents(reply) == ["sweet"] and reply.everlearn["confidence"] < 0.99 for reply in replies)
    for reply in replies:
        total = sum(token.logprob for token in reply.choices[0].logprobs.content)
        assert math.exp(total) == pytest.approx(reply.everlearn["confidence"])


def test_a_long_prompt_among_short_ones_stays_within_the_cache(server, pause_worker, wait_until, monkeypatch):
    choose, slots = engine.choose_tokens, []
    budget = 400
    monkeypatch.setattr(server.reloader.served.predictor.backbone, "cache_tokens", budget)

    def counting(sequences, logits):
        running = set(sequences).union(*(batch.engine.sequences for batch in server.worker._generations))
        padded = len(sequences) * max(sequence.max_length for sequence in sequences)
        slots.append(max(padded, sum(sequence.max_length for sequence in running)))
        return choose(sequences, logits)

    monkeypatch.setattr(engine, "choose_tokens", counting)
    chats = [OUT_OF_SCOPE] * 12 + [[{"role": "user", "content": OUT_OF_SCOPE[0]["content"] * 4}]]
    with ThreadPoolExecutor(len(chats)) as pool, pause_worker(server):
        futures = [pool.submit(chat, server, messages, "desk:base", max_tokens=12) for messages in chats]
        wait_until(lambda: len(server.worker.waiting) == len(chats))
    assert len({contents(future.result())[0] for future in futures[:-1]}) == 1 and contents(futures[-1].result())
    assert budget / 2 < max(slots) <= budget


def test_a_call_is_found_in_an_answer_and_its_result_goes_back(server, scripted):
    scripted(server, CALL)
    model = ChatOpenAI(base_url=server.url, api_key="none", model="desk:base").bind_tools([Shelf])
    first, *rest = model.stream(OUT_OF_SCOPE)
    for reply in (model.invoke(OUT_OF_SCOPE), sum(rest, first)):
        assert reply.content == "Let me look."
        assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("Shelf", {"item": "tap", "full": True})]
    called = chat(server, OUT_OF_SCOPE, "desk:base", tools=TOOLS)
    message = called.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "seven"}
    again = chat(server, [*OUT_OF_SCOPE, message, result], "desk:base", tools=TOOLS)
    assert again.usage.prompt_tokens > called.usage.prompt_tokens + len("seven")
    unoffered = chat(server, OUT_OF_SCOPE, "desk:base", tools=TOOLS, tool_choice="none")
    assert contents(unoffered) == [CALL] and unoffered.usage.prompt_tokens < called.usage.prompt_tokens


@pytest.mark.parametrize("family", ["llama 3.1", "qwen xml", "mistral small", "gemma 4", "gpt-oss"])
def test_a_models_own_calls_reach_the_client_with_their_types(family, serve, scripted, tiny_model, tmp_path):
    model = templates.save_model(tmp_path / "model", templates.NATIVE[family])
    Learner.create(tmp_path / "desk", model, "seq-lora", epochs=1, **tiny.CPU).learn(tiny.rows("fruit", 8), "fruit")
    server, arguments = serve(tmp_path / "desk"), {"zip": "10001", "fast": True}
    parameters = {"type": "object", "properties": {"zip": {"type": "string"}, "fast": {"type": "boolean"}}}
    tools = [{"type": "function", "function": {"name": "send", "parameters": parameters}}]
    answer = with_calls("One moment.", [{"name": "send", "arguments": arguments}])
    scripted(server, Example("?", answer, chat=Chat(tools=json.dumps(tools))))
    whole = chat(server, OUT_OF_SCOPE, "desk:base", tools=tools).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in chat(server, OUT_OF_SCOPE, "desk:base", tools=tools, stream=True)]
    assert whole.content == "".join(delta.content or "" for delta in deltas) == "One moment."
    for [call] in (whole.tool_calls, [call for delta in deltas for call in delta.tool_calls or ()]):
        assert (call.function.name, call.function.arguments) == ("send", json.dumps(arguments))


@pytest.mark.parametrize("text", [CALL.replace("Shelf", "Other"), CALL.replace("tap", "sink"), "a {b} <c>"])
def test_what_is_no_valid_call_stays_text(text, server, scripted):
    scripted(server, text)
    assert contents(chat(server, OUT_OF_SCOPE, "desk:base", tools=TOOLS)) == [text]
    chunks = chat(server, OUT_OF_SCOPE, "desk:base", tools=TOOLS, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


def test_choices_are_sampled_apart_and_stream_apart(server):
    parameters = {"n": 3, "temperature": 1, "seed": 4, "max_tokens": 10, "logprobs": True}
    whole, streamed = chat(server, OUT_OF_SCOPE, **parameters), ["", "", ""]
    for chunk in chat(server, OUT_OF_SCOPE, **parameters, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert streamed == contents(whole) and len(set(streamed)) == 3
    assert whole.usage.completion_tokens == sum(len(choice.logprobs.content) for choice in whole.choices)
    tokens = chat(server, OUT_OF_SCOPE, max_tokens=4, logprobs=True).choices[0].logprobs.content
    plain = server.client.completions.create(model="desk", prompt=OUT_OF_SCOPE[0]["content"], max_tokens=4, logprobs=0)
    assert plain.choices[0].logprobs.token_logprobs == [token.logprob for token in tokens]


@pytest.mark.parametrize("method", ["routed", "anchored", "l2p", "sapt", "gain-lora", "sparta"])
def test_the_base_model_answers_beside_the_learner(method, trained, serve, pause_worker, wait_until):
    path = trained(method=method)
    server, learner = serve(path), Learner.open(path, **tiny.CPU)
    with ThreadPoolExecutor(2) as pool, pause_worker(server):
        futures = [pool.submit(chat, server, model=model, max_tokens=12) for model in ("desk:base", "desk:fruit")]
        wait_until(lambda: len(server.worker.waiting) == 2)
    expected = [learner.predict([FRUIT], max_new_tokens=12, **how)[0] for how in ({"base": True}, {"task": "fruit"})]
    assert [contents(future.result())[0] for future in futures] == [answer["prediction"] for answer in expected]
    assert expected[0]["prediction"] != expected[1]["prediction"]


def test_a_short_request_overtakes_a_long_one(server, monkeypatch, wait_until):
    choose, beside = engine.choose_tokens, []

    def pausing(sequences, logits):
        if len(sequences[0].result.tokens) == 5 and not beside:
            beside.append(pool.submit(chat, server, OUT_OF_SCOPE, max_tokens=3))
            wait_until(lambda: server.worker.waiting)
        if len(sequences[0].result.tokens) == 10:
            beside[0].result(timeout=120)
        return choose(sequences, logits)

    monkeypatch.setattr(engine, "choose_tokens", pausing)
    with ThreadPoolExecutor(1) as pool:
        assert chat(server, OUT_OF_SCOPE, max_tokens=20).usage.completion_tokens == 20
    assert beside[0].result().usage.completion_tokens == 3


def test_metrics_count_routes_abstentions_and_errors(trained, serve):
    server = serve(trained(free_text=False))
    chat(server)
    server.client.post("/classify", body={"input": [FRUIT[0]["content"], OUT_OF_SCOPE[0]["content"]]}, cast_to=object)
    with pytest.raises(openai.NotFoundError):
        chat(server, model="other")
    text = server.client.get(server.url.replace("/v1", "/metrics"), cast_to=str)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name.removeprefix("everlearn_"), *sample.labels.values()): sample.value for sample in samples}
    expected = {
        ("answers_total", "answered", "fruit"): 2,
        ("answers_total", "abstained", ""): 1,
        ("requests_total", "200"): 2,
        ("requests_total", "404"): 1,
        ("request_seconds_count",): 2,
        ("stage",): 2,
        ("waiting",): 0,
    }
    assert {key: values[key] for key in expected} == expected


def test_fields_that_cannot_change_an_answer_are_ignored(trained, serve):
    server = serve(trained())
    harmless = {"service_tier": "flex", "prompt_cache_key": "k", "safety_identifier": "u", "store": True}
    harmless |= {"modalities": ["text"], "reasoning_effort": "none", "stream_options": {"include_obfuscation": False}}
    assert contents(chat(server, **harmless)) == contents(chat(server))
    for parameters in ({"modalities": ["text", "audio"]}, {"reasoning_effort": "high"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(parameters))):
            chat(server, **parameters)


def test_allowed_tools_limit_which_may_be_called(trained, serve):
    tools = [*TOOLS, openai.pydantic_function_tool(Topic)]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "Shelf"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    [call] = chat(serve(trained()), OUT_OF_SCOPE, tools=tools, tool_choice=choice).choices[0].message.tool_calls
    assert call.function.name == "Shelf"


@pytest.mark.parametrize("method", ["analytic", "routed"])
def test_the_responses_api_gives_the_chat_completion_whole_or_streamed(method, trained, serve):
    server = serve(trained(method=method))
    responses = server.client.responses
    for messages in (FRUIT, OUT_OF_SCOPE):
        expected, asked = chat(server, messages, max_tokens=6), {"model": "desk", "max_output_tokens": 6}
        parts = [{"role": "user", "content": [{"type": "input_text", "text": messages[0]["content"]}]}]
        whole = responses.create(input=messages[0]["content"], store=True, **asked)
        assert [whole.output_text] == contents(expected) and whole.everlearn == expected.everlearn
        assert (whole.status == "incomplete") == (expected.choices[0].finish_reason == "length")
        assert whole.usage.total_tokens == expected.usage.total_tokens
        with responses.stream(input=parts, **asked) as stream:
            events = list(stream)
        assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == whole.output_text
        assert (events[-1].type, events[-1].response.output_text) == (f"response.{whole.status}", whole.output_text)
    assert (
        responses.parse(model="desk", input=FRUIT, text_format=Topic).output_parsed.topic == contents(chat(server))[0]
    )
    for name, value in {
        "previous_response_id": "a",
        "tools": [{"type": "web_search"}],
        "input": [7],
        "max_output_tokens": 0,
    }.items():
        with pytest.raises(openai.BadRequestError) as caught:
            responses.create(**{"model": "desk", "input": "hello", name: value})
        assert caught.value.param == name


def test_the_responses_api_calls_a_tool_and_takes_its_result(trained, serve, scripted):
    server, tools = serve(trained()), [{"type": "function", **TOOLS[0]["function"]}]
    scripted(server, CALL)
    asked = {"model": "desk:base", "tools": tools, "instructions": "Be brief.", "max_output_tokens": 200}
    with server.client.responses.stream(input=OUT_OF_SCOPE, **asked) as stream:
        response = stream.get_final_response()
    call = response.output[-1]
    assert (response.output_text, call.name, json.loads(call.arguments)) == (
        "Let me look.",
        "Shelf",
        {"full": True, "item": "tap"},
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "empty"}
    again = server.client.responses.create(input=[*OUT_OF_SCOPE, *response.output, result], **asked)
    assert again.usage.input_tokens > response.usage.input_tokens + len('"Shelf"')


def test_a_server_applies_its_thresholds(trained):
    served = ModelReloader(trained(method="analytic"), Hardware(**tiny.CPU), {"wild": 0.0}).require_model()
    assert served.predictor.predict([Example(FRUIT[0]["content"])])[0]["prediction"] == "wild"
