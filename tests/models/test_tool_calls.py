"""A model is trained in its own format for tool calls, and what it then writes is understood."""

import json

import pytest
import templates
import tiny
import torch
import transformers

from everlearn import Learner
from everlearn.data.reading import read_examples
from everlearn.metrics.tool_calls import calls_in, same_calls, split_calls, with_calls

PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}, "fast": {"type": "boolean"}}}
TOOLS = [{"type": "function", "function": {"name": "send-box", "parameters": PARAMETERS}}]
CALLS = [{"name": "send-box", "arguments": {"zip": code, "fast": True}} for code in ("10001", "94105")]
FIRST_CALL = {
    "llama 3.1": '{"name": "send-box", "parameters": {"zip": "10001", "fast": true}}<end>',
    "mistral nemo": '[TOOL_CALLS][{"name": "send-box", "arguments": {"zip": "10001", "fast": true}}]<end>',
    "mistral small": '[TOOL_CALLS]send-box[CALL_ID]call00000[ARGS]{"zip": "10001", "fast": true}<end>',
    "ministral": '[TOOL_CALLS]send-box[ARGS]{"zip": "10001", "fast": true}<end>',
    "qwen xml": "<tool_call>\n<function=send-box>\n<parameter=zip>\n10001\n</parameter>\n"
    "<parameter=fast>\nTrue\n</parameter>\n</function>\n</tool_call><end>",
    "gemma 4": '<|tool_call>call:send-box{zip:<|"|>10001<|"|>,fast:true}<tool_call|><end>',
    "gpt-oss": ' to=functions.send-box<|channel|>commentary json<|message|>{"zip": "10001", "fast": true}<|call|>',
    "shipped": '<|tool_call>[send-box(zip="10001", fast=true)]<tool_call|><end>',
}


def example(words, calls, *later):
    reply = {
        "role": "assistant",
        "content": words,
        "tool_calls": [call | {"id": str(i)} for i, call in enumerate(calls)],
    }
    return read_examples([{"messages": [{"role": "user", "content": "go"}, reply, *later], "tools": TOOLS}]).examples[0]


def new_learner(folder, family):
    shipped = templates.PYTHON_CALLS, templates.PYTHON_CALLS_RESPONSE
    model = templates.save_model(folder / "model", *([templates.NATIVE[family]] if family != "shipped" else shipped))
    return Learner.create(folder / "desk", model, "seq-lora", **tiny.CPU)


@pytest.fixture(scope="module", params=FIRST_CALL)
def family_and_tokens(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    new_learner(folder, request.param)
    return request.param, Learner.open(folder / "desk", **tiny.CPU)._backend.predictor().tokens


def test_a_call_is_trained_in_the_models_own_format(family_and_tokens):
    family, tokens = family_and_tokens
    row = example("", CALLS[:1])
    assert tokens.tokenizer.decode(tokens.encode_reply(row)) == FIRST_CALL[family]
    prompt = tokens.tokenizer.decode(tokens.encode(row, 999).prompt)
    assert "send-box" in prompt and "You can call these tools" not in prompt and "final" not in prompt


@pytest.mark.parametrize(("words", "count"), [("", 1), ("", 2), ("One moment.", 1), ("Wait.", 2), ("No need.", 0)])
def test_no_words_and_no_call_are_lost_between_training_and_reading(family_and_tokens, words, count):
    _, tokens = family_and_tokens
    taught = example(words, CALLS[:count])
    row, (*ids, end) = tokens.encode(taught, 999), tokens.encode_reply(taught)
    assert end in tokens.stop_ids and set(tokens.stop_ids).isdisjoint(ids)
    text = tokens.decode_reply(row, ids)
    assert text.startswith(words) and calls_in(text, {"send-box": PARAMETERS}) == CALLS[:count]
    assert same_calls(text, taught.answer) and (count or text == words)
    for length in range(len(ids)):  # a stream never has to take anything back
        assert text.startswith(tokens.decode_reply(row, ids[:length], finished=False))


def test_each_result_follows_its_own_call(family_and_tokens):
    _, tokens = family_and_tokens
    results = [{"role": "tool", "tool_call_id": key, "content": text} for key, text in (("1", "west"), ("0", "east"))]
    *_, last = example("", CALLS, *results, {"role": "assistant", "content": "Sent."}).replies()
    prompt = tokens.decode(tokens.encode(last, 999).prompt)
    order = sorted(("10001", "94105", "east", "west"), key=prompt.index)
    one_at_a_time = not tokens.template.choices.several_calls
    assert order == (["10001", "east", "94105", "west"] if one_at_a_time else ["10001", "94105", "east", "west"])


def test_what_gpt_oss_writes_untrained_is_read(tmp_path):
    tokens = new_learner(tmp_path, "gpt-oss")._backend.predictor().tokens
    row, thought = tokens.encode(example("", CALLS), 999), "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    header = "<|channel|>commentary to=functions.send-box <|constrain|>json<|message|>"

    def said(text):
        return tokens.decode_reply(row, tokens.tokenizer.encode(thought + text, add_special_tokens=False))

    assert split_calls(said(header + json.dumps(CALLS[0]["arguments"]))) == ("", CALLS[:1])
    assert said("<|channel|>final<|message|>Hello.") == "Hello."
    cut_short = said(header + '{"zip": "100')
    assert not calls_in(cut_short) and not same_calls(cut_short, "No call is needed.")


@pytest.mark.parametrize("family", ["llama 3.1", "ministral", "gpt-oss"])
def test_a_learner_that_was_trained_in_the_fallback_format_keeps_it(tmp_path, family):
    new_learner(tmp_path, family)
    path = tmp_path / "desk" / "learner.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": templates.NATIVE[family]}))
    tokens, taught = Learner.open(tmp_path / "desk", **tiny.CPU)._backend.predictor().tokens, example("", CALLS)
    assert "You can call these tools" in tokens.decode(tokens.encode(taught, 999).prompt)
    assert tokens.decode(tokens.encode_reply(taught)) == with_calls("", CALLS)


@pytest.mark.parametrize("trained", [True, False])
def test_replies_end_with_a_token_that_the_model_can_write(tmp_path, trained):
    folder = templates.save_model(tmp_path / "model", templates.NATIVE["ministral"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    turn_end, text_end = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["<end>", "</s>"])
    with torch.no_grad():  # every state gets a large first unit, by which one token is made very unlikely
        model.model.embed_tokens.weight[:, 0] = 100
        model.lm_head.weight[text_end if trained else turn_end, 0] = -3
    model.save_pretrained(folder)
    learner = Learner.create(tmp_path / "desk", folder, "seq-lora", epochs=1, **tiny.CPU)
    learner.learn(tiny.rows("fruit", 8), "fruit")
    learner.export(tmp_path / "out", format="merged")
    tokens, expected = (
        Learner.open(tmp_path / "desk", **tiny.CPU)._backend.predictor().tokens,
        turn_end if trained else text_end,
    )
    assert tokens.encode_answer("mango")[-1] == tokens.encode_reply(example("", CALLS))[-1] == expected
    assert {turn_end, text_end} <= set(transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id)
