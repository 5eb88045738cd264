"""The indent of an answer's first line is trained, shown, predicted and served."""

from dataclasses import replace

import pytest
import tiny

from everlearn import Learner
from everlearn.data.reading import read_examples
from everlearn.data.task import Example
from everlearn.lm.preview import preview
from everlearn.lm.requests import Request

PROMPT, BODY = "def mango(a):\n", "    a = 1\n    return a"
ROWS = [{"prompt": PROMPT.replace("mango", name), "completion": BODY + "\n"} for name in ("mango", "lime", "wolf")]


def as_chat(row):
    return {
        "messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
    }


@pytest.fixture(scope="module")
def coder(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("coder") / "desk"
    learner = Learner.create(path, tiny_model("llama"), "seq-ft", epochs=60, lr=1e-2, **tiny.CPU)
    learner.learn(ROWS, "code", test=ROWS[:1], answers="text")
    return path


@pytest.mark.parametrize("rows", [ROWS, [*map(as_chat, ROWS)]], ids=["pairs", "chats"])
def test_it_is_trained(rows, tiny_model):
    [[prompt, answer]] = preview(read_examples(rows), 0, tiny_model("llama"))
    assert f"{PROMPT}<end>" in prompt["text"] and answer["text"] == f"{BODY}<end>"


def test_a_label_in_a_chat_is_trimmed():
    chats = [as_chat({"prompt": row["text"], "completion": " " * 4 + row["label"]}) for row in tiny.rows("fruit")]
    assert [*read_examples(chats).labels] == ["sour", "sweet"]


def test_it_is_predicted_and_served(coder, serve):
    assert Learner.open(coder, **tiny.CPU).predict(PROMPT)[0]["prediction"] == BODY
    client, messages = serve(coder).client, as_chat(ROWS[0])["messages"][:1]
    assert client.completions.create(model="desk", prompt=PROMPT).choices[0].text == BODY
    chunks = client.chat.completions.create(model="desk", messages=messages, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == BODY


@pytest.mark.parametrize(
    ("generated", "expected"), [(" yes", "yes"), ("\n\nyes", "yes"), ("\ty", "\ty"), (" \n\n  y", "\n  y"), ("   ", "")]
)
def test_other_white_space_is_not_an_indent(generated, expected):
    assert Request(None, None, keeps_indent=True).strip_leading(generated) == expected


def test_a_stage_of_an_older_format_reads_and_writes_trimmed_text(coder):
    predictor = Learner.open(coder, **tiny.CPU)._backend.predictor()
    [request] = predictor.requests([Example(PROMPT)])
    predictor.specs["code"] = replace(predictor.specs["code"], text_rule=1)
    [old] = predictor.requests([Example(PROMPT)])
    assert PROMPT.strip() + "<end>" in predictor.tokens.tokenizer.decode(old.row.prompt)
    assert predictor.answer([replace(old, row=request.row)])[0].text == BODY.strip()
