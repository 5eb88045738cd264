"""Chat files are read as they say: every good reply, with its system prompt, history, tools and reasoning."""

import json
import random

import pandas as pd
import pytest

from everlearn import InputError
from everlearn.data.inputs import as_examples
from everlearn.data.reading import read_examples
from everlearn.data.splits import split_task
from everlearn.data.task import digest
from everlearn.data.user_task import read_task

LAMP = {"name": "lamp", "parameters": {"type": "object"}}
CALL = {"name": "lamp", "arguments": {"on": True}}
WRITTEN = '<tool_call>\n{"name": "lamp", "arguments": {"on": true}}\n</tool_call>'


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def replies(*records):
    data = read_examples(list(records))
    found = [reply for row in data.examples for reply in row.replies()]
    assert data.replies == len(found) and data.labels is None
    return [(len(reply.turns), reply.answer) for reply in found], data.skipped


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("a"), bot("b"), user("c"), bot("d")], [(2, "b"), (4, "d")]),
        ([bot("welcome"), user("a"), bot("b")], [(3, "b")]),
        ([user("a"), bot("bad", weight=0), user("c"), bot("d", weight=1)], [(4, "d")]),
        ([user("a"), bot("b"), user("c"), bot("bad", weight=0.0)], [(2, "b")]),
        ([user("a"), bot("b"), user("thanks")], [(2, "b")]),
        ([user("a"), bot("b"), bot("c")], [(2, "b\n\nc")]),
        (
            [user("a"), bot(None, tool_calls=[CALL]), {"role": "tool", "content": "ok"}, bot("d")],
            [(2, WRITTEN), (4, "d")],
        ),
        ([user("a"), bot(None, tool_calls=[CALL], weight=0), {"role": "tool", "content": "ok"}, bot("d")], [(4, "d")]),
    ],
)
def test_each_good_reply_is_trained_after_the_turns_before_it(messages, expected):
    assert replies({"messages": messages}) == (expected, 0)


def test_an_odd_chat_is_skipped_and_named():
    odd = [[bot("a")], [user("a")], [user("a"), bot("b", weight=0)], [{"role": "narrator", "content": "a"}]]
    data = read_examples([{"messages": one} for one in [[user("a"), bot("b")], *odd]])
    assert (len(data.examples), data.skipped) == (1, 4) and "'narrator'" in " ".join(data.notes)


def test_a_false_label_is_a_bad_answer():
    chats = [{"messages": [user("a"), bot(said)], "label": said == "b"} for said in "bc"]
    pairs = [{"prompt": "a", "completion": said, "label": said == "b"} for said in "bc"]
    lists = [
        {"prompt": [user("x"), bot("y"), user("a")], "completion": [bot(said)], "label": said == "b"} for said in "bc"
    ]
    assert [replies(*one) for one in (chats, pairs, lists)] == [([(2, "b")], 1), ([(2, "b")], 1), ([(4, "b")], 1)]


def test_every_spelling_of_one_chat_reads_alike(tmp_path):
    text, system = json.dumps(CALL["arguments"]), {"role": "system", "content": "s"}
    call = {"id": "1", "type": "function", "function": {"name": "lamp", "arguments": text}}
    result, tools = {"role": "tool", "content": "ok"}, [{"type": "function", "function": LAMP}]
    said = {"human": "a", "function_call": json.dumps(CALL), "observation": "ok", "gpt": "d"}
    records = [
        {"messages": [system, user("a"), bot(None, tool_calls=[call]), result, bot("d")], "tools": tools},
        {
            "messages": [user("a"), bot("", function_call=call["function"]), result, bot("d")],
            "functions": [LAMP],
            "system": "s",
        },
        {
            "conversations": [{"from": k, "value": v} for k, v in said.items()],
            "tools": json.dumps([LAMP]),
            "system": "s",
        },
    ]
    pd.DataFrame(records[:1]).to_csv(tmp_path / "chats.csv", index=False)
    found = [read_examples(source).examples for source in [*([one] for one in records), tmp_path / "chats.csv"]]
    assert len({digest(rows) for rows in found}) == 1 and found[0][0].history == (("system", "s"),)


def test_alpacas_system_and_history_but_not_a_ticket_tables():
    record = {"instruction": "c", "input": "", "output": "d", "system": "s", "history": [["a", "b"]]}
    assert replies(record) == ([(3, "b"), (5, "d")], 0)
    assert read_examples([{"question": "a", "label": "x", "system": "payroll"}]).examples[0].history == ()


def test_images_are_refused_by_name():
    with pytest.raises(InputError, match="images"):
        read_examples([{"messages": [user("<image>a"), bot("b")], "images": ["a.jpg"]}])
    assert read_examples([{"messages": [user("a"), bot("b")], "images": []}]).replies == 1


def test_a_chat_that_opens_a_longer_one_is_never_held_out():
    words = [" ".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=30)) for seed in range(60)]
    short = [[user(word), bot(f"You said {word}.")] for word in words]
    chats = [{"messages": one} for chat in short for one in (chat, [*chat, user("and?"), bot(chat[0]["content"])])]
    task = split_task(read_task("chat", chats))
    trained = {reply.turns[:-1] for row in task.train for reply in row.replies()}
    assert task.test and trained.isdisjoint(row.turns[:-1] for row in task.test)


@pytest.mark.parametrize(
    ("answers", "metric"),
    [
        ([{"day": n} for n in range(9)], "json"),
        ([WRITTEN.replace("true", str(n)) for n in range(3)] + ["No, I cannot."], "tool_call"),
        ([f"It is {{{n}}} past." for n in range(9)], "text_overlap"),
    ],
)
def test_the_metric_follows_the_answers(answers, metric):
    assert read_task("x", [{"text": f"row {n}", "output": one} for n, one in enumerate(answers)]).spec.metric == metric


def test_a_program_offers_tools_beside_the_messages():
    plain, offered = as_examples([[user("a")], {"messages": [user("a")], "tools": [LAMP]}])
    assert (plain.text, offered.text) == ("a", "a")
    assert not plain.chat.tools and json.loads(offered.chat.tools) == [{"type": "function", "function": LAMP}]
    with pytest.raises(InputError, match='a dict with "messages"'):
        as_examples([{"text": "a"}])


def results_read(ids, *results):
    """The results as a model is shown them, after calls of the tools lamp, fan and lamp."""
    calls = [
        {"id": key, "function": CALL | {"name": name}} for key, name in zip(ids, ("lamp", "fan", "lamp"), strict=True)
    ]
    messages = [user("go"), bot("", tool_calls=calls), *({"role": "tool"} | result for result in results)]
    [served] = as_examples([messages])
    [trained] = read_examples([{"messages": [*messages, bot("done")]}]).examples
    assert served.chat.steps[1:] == trained.chat.later[:-1]
    return [content for _, content in served.chat.steps[1:]]


def test_results_are_paired_with_their_calls_by_id_then_by_name_then_by_position():
    by_id = [{"tool_call_id": key, "content": key.upper()} for key in "cab"]
    assert results_read("abc", *by_id) == ["A", "B", "C"]
    assert results_read("abc", by_id[0]) == ["", "", "C"]
    assert results_read("aaa", *({"tool_call_id": "a", "content": text} for text in "123")) == ["1", "2", "3"]
    no_ids = [None] * 3
    assert results_read(no_ids, *by_id) == ["C", "A", "B"]
    by_name = [{"name": name, "content": text} for name, text in (("fan", "F"), ("lamp", "1"), ("lamp", "2"))]
    assert results_read(no_ids, *by_name) == ["1", "F", "2"]
    with pytest.raises(InputError, match="tool_call_id that no call"):
        results_read("abd", *by_id)
