"""What a chat model is shown and trained on. The templates are model-written, each in the manner of some family."""

import json
import shutil
from dataclasses import replace

import pytest
import tiny
import torch

from everlearn import InputError, Learner
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, TaskSpec
from everlearn.lm.encoding import _encode_replies, encode
from everlearn.lm.preview import preview
from everlearn.models.tokens import merge_turns

TURN = "<turn>{{ m.role }}\n%s<end>"
ASK = "{%% if add_generation_prompt %%}<turn>assistant\n%s{%% endif %%}"
TEMPLATES = {
    "no system": "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    + TURN % "{{ m.content }}"
    + "{% endfor %}"
    + ASK % "",
    "tools": "{% if tools %}<turn>tools\n{{ tools[0].function | tojson }}<end>{% endif %}{% for m in messages %}"
    + TURN % "{{ m.content }}{% for c in m.tool_calls %}CALL{{ c.function | tojson }}{% endfor %}"
    + "{% endfor %}"
    + ASK % "",
    "reasons": "{% for m in messages %}"
    + TURN
    % "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    + "{% endfor %}"
    + ASK % "{% if not enable_thinking %}<think></think>{% endif %}",
    "channel": "{% for m in messages %}"
    + TURN % "{% if m.role == 'assistant' %}final:{% endif %}{{ m.content }}"
    + "{% endfor %}"
    + ASK % "",
    "open block": "{% for m in messages %}" + TURN % "{{ m.content }}" + "{% endfor %}" + ASK % "<think>\n",
}
CALL = {"name": "f", "arguments": {"a": "<end>"}}
WRITTEN = json.dumps(CALL)


def chat(*said, **more):
    messages = [
        one if isinstance(one, dict) else {"role": ("user", "assistant")[i % 2], "content": one}
        for i, one in enumerate(said)
    ]
    return {"messages": messages, **more}


@pytest.fixture
def with_template(tiny_model, tmp_path):
    def make(name):
        folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
        if name:
            (folder / "chat_template.jinja").write_text(TEMPLATES[name], encoding="utf-8")
        return str(folder)

    return make


def seen(model, record, max_length=512):
    passes = preview(read_examples([record, chat("other", "row")]), 0, model, max_length)
    return ["".join(f"[{part['text']}]" if part["trained"] else part["text"] for part in parts) for parts in passes]


TOOL_CHAT = chat(
    "a", {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "ok"}, "d", tools=[{"name": "f"}]
)
THOUGHT = {"role": "assistant", "content": "b", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (
            None,
            chat("a", "b", "c", "d"),
            ["<s><turn>user\na<end><turn>assistant\n[b<end>]<turn>user\nc<end><turn>assistant\n[d<end>]"],
        ),
        ("no system", chat("a", "b", system="s"), ["<turn>user\ns\n\na<end><turn>assistant\n[b<end>]"]),
        ("channel", chat("a", "b"), ["<turn>user\na<end><turn>assistant\nfinal:[b<end>]"]),
        ("open block", chat("a", "b"), ["<turn>user\na<end><turn>assistant\n<think>\n\n</think>\n\n[b<end>]"]),
        ("reasons", chat("a", "b"), ["<turn>user\na<end><turn>assistant\n<think></think>[b<end>]"]),
        (
            "reasons",
            chat("a", THOUGHT, "c", "d"),
            [
                "<turn>user\na<end><turn>assistant\n[<think>hm</think>b<end>]",
                "<turn>user\na<end><turn>assistant\nb<end><turn>user\nc<end><turn>assistant\n[<think></think>d<end>]",
            ],
        ),
        (
            "tools",
            TOOL_CHAT,
            [
                '<turn>tools\n{"name": "f"}<end><turn>user\na<end>'
                f"<turn>assistant\n[CALL{WRITTEN}<end>]<turn>tool\nok<end><turn>assistant\n[d<end>]"
            ],
        ),
    ],
    ids=range(7),
)
def test_a_row_is_as_the_template_writes_it(with_template, template, record, expected):
    assert seen(with_template(template), record) == expected


def test_a_template_without_tools_or_reasoning(with_template, caplog):
    model = with_template(None)
    whole = "".join(seen(model, TOOL_CHAT))
    assert '<turn>system\nYou can call these tools:\n{"name": "f"}' in whole
    assert f"[<tool_call>\n{WRITTEN}\n</tool_call><end>]" in whole and "user\n<tool_response>\nok\n" in whole
    assert seen(model, chat("a", THOUGHT)) == ["<s><turn>user\na<end><turn>assistant\n[b<end>]"]
    assert "1 replies of this file have reasoning that is not trained" in caplog.text


def test_a_call_that_spells_the_end_token_does_not_end_the_turn(with_template):
    tokens = tiny.method_on(with_template("tools"), "seq-lora").backbone.tokens
    assert tokens.encode_reply(read_examples([TOOL_CHAT]).examples[0]).count(tokens.end_id) == 1


def test_reasoning_is_not_part_of_the_answer(with_template):
    tokens = tiny.method_on(with_template("reasons"), "seq-lora").backbone.tokens
    row = replace(tokens.encode(Example("a"), 64), thinks=True)
    written = ["<think>hm</think>b", "<think>hm", "<thi", "b"]
    assert [tokens.decode_reply(row, tokens.encode_text(text)) for text in written] == ["b", "", "", "b"]


def test_a_long_chat_loses_its_oldest_exchanges_and_never_its_question(tiny_model):
    tokens = tiny.method_on(tiny_model("llama"), "seq-lora").backbone.tokens
    [example] = read_examples([chat("old " * 5, "b", "newer " * 5, "d", "the question", "f", system="brief")]).examples
    alone, kept = len(tokens.encode(Example(example.text), 999).prompt), set()
    for limit in range(alone, len(tokens.encode(example, 999).prompt) + 1):
        prompt = tokens.encode(example, limit).prompt
        assert "the question" in (text := tokens.decode(prompt)) and len(prompt) <= limit
        kept.add(tuple(word for word in ("brief", "old", "newer") if word in text))
    assert kept == {(), ("brief",), ("brief", "newer"), ("brief", "old", "newer")}


@pytest.mark.parametrize(
    ("kind", "name", "passes"), [("llama", "o-lora", 1), ("llama", "sparta", 3), ("t5", "o-lora", 3)]
)
def test_one_pass_has_the_loss_of_the_replies_apart(tiny_model, kind, name, passes):
    method = tiny.method_on(tiny_model(kind), name)
    tiny.teach(method, "fruit")
    chats = [
        chat("taste this " * 30, "sweet", word, "sour pickle", "lime", "sour") for word in ("lemon", "a melon or two")
    ]
    predictor, examples, spec = tiny.predictor_of(method), read_examples(chats).examples, TaskSpec(name="fruit")
    rows = encode(predictor, spec, examples, 512)
    apart = [row for example in examples for row in _encode_replies(predictor, spec, example.replies(), 512)]
    assert len(rows) == 2 * passes and len(merge_turns(apart[2::-1])) == 3
    with torch.no_grad():
        torch.testing.assert_close(method.loss(rows), sum(method.loss([row]) for row in apart), rtol=1e-4, atol=0)


def test_every_reply_is_learned_and_a_schema_holds(tiny_model, tmp_path):
    chats = [
        chat(f"taste this {word}", "mango", "and?", f"lime {word}") for word in ("peach", "melon", "honey", "pickle")
    ]
    learner = Learner.create(tmp_path / "desk", tiny_model("llama"), "seq-ft", epochs=40, lr=1e-2, **tiny.CPU)
    learner.learn(chats, "chat", test=[chat("taste this lemon", "mango")], keep_test=True)
    assert learner.predict("taste this peach")[0]["prediction"] == "mango"
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    for answer in learner.predict(["taste this peach", "wolf"], schema=schema, max_new_tokens=20):
        assert json.loads(answer["prediction"]) in ({"a": 1}, {"a": 2})
    with pytest.raises(InputError, match="schema cannot be used"):
        learner.predict("wolf", schema={"type": "nothing"})
