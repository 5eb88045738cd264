import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from everlearn.cli import main
from everlearn.data.splits import held_out_count
from everlearn.errors import InputError, UnknownNameError
from everlearn.streams import BUILT_IN_STREAMS, load_stream, load_tasks

ROOT = Path(__file__).parents[2]


def tickets(count, word="ticket", labels=("open", "shut")):
    return [{"text": f"{word} number {n}", "label": labels[n % len(labels)]} for n in range(count)]


@pytest.fixture
def stream_file(tmp_path):
    def write(text):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "mine.yaml"

    return write


def names(stream):
    return [entry.name for entry in load_stream(stream).entries]


def test_every_shipped_stream_is_listed_and_orders_hold_the_same_tasks():
    assert {path.stem for path in (ROOT / "src/everlearn/streams/built_in").iterdir()} == set(BUILT_IN_STREAMS)
    published = {
        "standard-1": "dbpedia amazon yahoo agnews",
        "standard-2": "dbpedia amazon agnews yahoo",
        "standard-3": "yahoo amazon agnews dbpedia",
        "long-4": "mnli cb wic copa qqp boolqa rte imdb yelp amazon sst-2 dbpedia agnews multirc yahoo",
        "long-5": "multirc boolqa wic mnli cb copa qqp rte imdb sst-2 dbpedia agnews yelp amazon yahoo",
        "long-6": "yelp amazon mnli cb copa qqp rte imdb sst-2 dbpedia agnews yahoo multirc boolqa wic",
        "trace": "c-stance fomc meetingbank py150 scienceqa numglue-cm numglue-ds 20minuten",
        "math-1": "gsm8k-a math-a gsm8k-b math-b",
        "math-2": "math-a gsm8k-a math-b gsm8k-b",
    }
    assert {name: " ".join(names(name)) for name in published} == published
    for family, size in [("standard", 4), ("long", 15), ("math", 4)]:
        orders = [tuple(names(name)) for name in BUILT_IN_STREAMS if name.startswith(family)]
        assert len(set(orders)) == len(orders) > 1
        assert {len(order) for order in orders} == {len(set().union(*orders))} == {size}


def test_the_demo_is_balanced_and_its_tasks_share_no_label_or_message(caplog):
    tasks = load_tasks(load_stream("demo"))
    assert [task.name for task in tasks] == ["billing", "shipping", "account"]
    assert len({label for task in tasks for label in task.spec.labels}) == 12
    assert len({row.text.lower() for task in tasks for row in [*task.train, *task.test]}) == 480
    for task in tasks:
        assert Counter(row.answer for row in task.train) == dict.fromkeys(task.spec.labels, 30)
        assert Counter(row.answer for row in task.test) == dict.fromkeys(task.spec.labels, 10)
    assert not caplog.text


def test_own_files_lie_beside_the_stream_and_take_its_options(stream_file, tmp_path):
    for name, count in [("may", 40), ("june", 6)]:
        lines = "".join(f"{name} note {n},{'xy'[n % 2]}\n" for n in range(count))
        (tmp_path / f"{name}.csv").write_text(f"body,team\n{lines}")
    columns = "text_column: body, answer_column: team"
    stream = load_stream(
        stream_file(
            f"tasks:\n- {{train: may.csv, {columns}}}\n"
            f"- {{name: 2024.10, train: may.csv, test: june.csv, {columns}, instruction: no, "
            "metric: exact_match, epochs: 3, max_new_tokens: 4}"
        )
    )
    plain, full = load_tasks(stream, train_size=30)
    assert (stream.name, plain.name, plain.spec.metric, plain.settings) == ("mine", "may", "accuracy", {})
    assert (len(plain.train), len(plain.test), set(plain.spec.labels)) == (30, 4, {"x", "y"})
    assert (full.name, full.spec.instruction, full.spec.metric) == ("2024.10", "no", "exact_match")
    assert (full.settings, full.spec.max_new_tokens) == ({"epochs": 3}, 4)
    assert full.test[0].text == "june note 0"


def test_a_hub_name_is_not_taken_for_a_file(stream_file):
    (entry,) = load_stream(stream_file("tasks:\n- train: hf:owner/tickets")).entries
    assert (entry.name, entry.train) == ("tickets", "hf:owner/tickets")


def test_an_entry_overrides_its_benchmark(stream_file, tmp_path):
    (tmp_path / "TRACE/Py150").mkdir(parents=True)
    (tmp_path / "TRACE/Py150/train.json").write_text(json.dumps([{"prompt": p, "answer": p} for p in "abc"]))
    stream = load_stream(stream_file("tasks: [{benchmark: py150, name: code, epochs: 2, metric: accuracy}]"))
    (task,) = load_tasks(stream, data=tmp_path, dev=True)
    assert (task.name, task.spec.metric, task.settings) == ("code", "accuracy", {"epochs": 2, "max_length": 1024})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "list under `tasks`"),
        ("tasks: []", "list under `tasks`"),
        ("- benchmark: cb", "list under `tasks`"),
        ("task: [benchmark: cb]", "Did you mean 'tasks'"),
        ("tasks:\n- a: [", "not valid YAML at line 2"),
        (b"\x80\x00", "not a text file"),
        ("tasks: [cb]", "task 1: Write `- benchmark: NAME`"),
        ("tasks: [benchmark: cb, benchmark: dbpdia]", "task 2: .*Did you mean 'dbpedia'"),
        ("tasks: [{benchmark: cb, epoch: 2}]", "Did you mean 'epochs'"),
        ("tasks: [{benchmark: cb, epochs: 0}]", "at least 1"),
        ("tasks: [{benchmark: cb, epochs: two}]", "whole number"),
        ("tasks: [{benchmark: cb, metric: rouge}]", "Did you mean 'rouge_l'"),
        ("tasks: [{benchmark: cb, train: a.csv}]", "Remove `train`"),
        ("tasks: [benchmark: cb, benchmark: cb]", "Two tasks are called 'cb'"),
        ("tasks:\n- train: a.csv\n  train: b.csv", "'train' is repeated"),
        ("tasks: [name: a]", "either `benchmark: NAME` or `train: FILE`"),
        ("tasks:\n- train:", "train has no value"),
        ("tasks: [train: [a.csv, b.csv]]", "train takes one value"),
        ('tasks: [{train: a.csv, name: "a\\eb"}]', "printable"),
    ],
)
def test_a_mistake_in_a_stream_is_named(stream_file, text, message):
    with pytest.raises(InputError, match=f"mine.yaml.*{message}") as raised:
        load_stream(path := stream_file(text))
    assert raised.value.path == str(path)


@pytest.mark.parametrize("text", ["tasks:\n- a: [", "tasks:\n- train: a.csv\n  train: b.csv"])
def test_a_yaml_error_carries_its_line(stream_file, text):
    with pytest.raises(InputError) as raised:
        load_stream(stream_file(text))
    assert raised.value.line == 2


def test_a_wrong_stream_or_data_file_is_named(stream_file):
    with pytest.raises(UnknownNameError) as raised:
        load_stream("long4")
    assert raised.value.suggestion == "long-4"
    with pytest.raises(InputError, match="no stream file absent.yaml"):
        load_stream("absent.yaml")
    with pytest.raises(InputError, match="absent.csv"):
        load_tasks(load_stream(stream_file("tasks: [train: absent.csv]")))


def test_a_missing_extra_is_found_before_any_file_is_read(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(InputError, match="sari needs the sacrebleu"):
        load_tasks(load_stream("trace"), data=tmp_path)


def test_how_many_rows_are_held_out():
    assert [held_out_count(rows) for rows in (2, 100, 3000, 100_000)] == [1, 15, 450, 500]


def test_development_rows_are_neither_test_rows_nor_training_rows(stream_file, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(tickets(100)))
    stream = load_stream(stream_file("tasks: [train: t.json]"))
    [ordinary], [development] = load_tasks(stream), load_tasks(stream, dev=True)
    assert Counter([*development.train, *development.test]) == Counter(ordinary.train)
    stream = load_stream(stream_file("tasks: [{train: t.json, test: never-opened.csv}]"))
    assert len(load_tasks(stream, dev=True)[0].test) == 15


def test_the_command_lists_streams_and_licences(capsys):
    assert main(["streams", "--json"]) == 0
    assert tuple(stream["name"] for stream in json.loads(capsys.readouterr().out)) == BUILT_IN_STREAMS
    assert main(["streams", "trace"]) == 0
    assert capsys.readouterr().out.splitlines()[2].split()[:6] == ["fomc", "accuracy", "3", "CC", "BY-NC", "4.0"]
    assert main(["streams", "trac"]) == 2


def test_streams_load_without_torch():
    code = "import sys, everlearn.streams as s; s.load_tasks(s.load_stream('demo')); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_manuals_example_is_a_stream(stream_file):
    page = (ROOT / "docs/streams.md").read_text(encoding="utf-8")
    assert names(stream_file(page.split("```yaml")[1].split("```")[0])) == ["billing", "replies", "agnews"]
