import json

import pytest

from everlearn import Learner
from everlearn.data.task import Example
from everlearn.errors import InputError
from everlearn.metrics.answers import score_answer
from everlearn.report.sources import find_runs
from everlearn.runner.run import RunPlan, run_stream
from everlearn.streams import BUILT_IN_STREAMS, load_stream, load_tasks
from everlearn.streams.catalog import BENCHMARKS


@pytest.fixture
def put(tmp_path):
    def put(benchmark, files):
        for name, content in files.items():
            path = tmp_path / BENCHMARKS[benchmark].folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            lines = content if name.endswith(".jsonl") else [content]
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            path.write_text(text, encoding="utf-8")

    return put


@pytest.fixture
def load(tmp_path):
    def load(benchmark, **options):
        (tmp_path / "s.yaml").write_text(f"tasks:\n- benchmark: {benchmark}")
        return load_tasks(load_stream(tmp_path / "s.yaml"), data=tmp_path, **options)[0]

    return load


def classification(labels, train, test=None):
    files = {"labels.json": labels}
    for name, rows in {"train.json": train, "test.json": test}.items():
        if rows is not None:
            files[name] = [{"sentence": sentence, "label": label} for sentence, label in rows]
    return files


def test_the_classification_prompt_is_the_published_one(put, load):
    put("imdb", classification(["Good", "Bad"], [("Dull.\n", "Bad")], [("Fun.", "Good")]))
    question = "What is the sentiment of the following paragraph? Choose one from the option.\nOption: Good, Bad \n"
    task = load("imdb")
    assert task.train == [Example("Dull.\n", "Bad", f"Task:SC\nDataset:IMDB\n{question}", "\nAnswer:")]
    assert task.spec.prefix + "Fun." + task.spec.suffix == task.test[0].prompt
    assert (task.spec.labels, task.spec.metric, task.spec.max_new_tokens) == (None, "exact_match", 50)
    assert task.settings == {"epochs": 1, "max_length": 512}
    assert load("imdb", task_names=False).test[0].prompt == f"{question}Fun.\nAnswer:"


def test_copa_lists_no_options(put, load):
    put("copa", classification(["A", "B"], [("Why?", "A")], [("How?", "B")]))
    assert load("copa").train[0].prompt == "Task:COPA\nDataset:COPA\nWhy?\nAnswer:"


def test_unlabelled_rows_go_repeats_stay_and_leaks_are_reported(put, load, caplog):
    train, test = [("a", "neutral")] * 2, [("a", "neutral"), ("b", "-"), ("c", "neutral")]
    put("mnli", classification(["neutral"], train, test))
    task = load("mnli")
    assert ([row.text for row in task.train], [row.text for row in task.test]) == (["a", "a"], ["a", "c"])
    assert "left out 1 row " in caplog.text
    assert "1 of 2 test rows are also training rows" in caplog.text


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize("train_size", [None, 20, 95])
def test_the_development_split_needs_no_test_file_and_shares_no_prompt(put, load, copies, train_size):
    put("cb", classification(["x", "y"], [(f"row {n}", "xy"[n % 2]) for n in range(100)] * copies))
    task = load("cb", dev=True, train_size=train_size, test_size=10)
    assert len(task.test) == 10
    assert not {row.prompt for row in task.train} & {row.prompt for row in task.test}
    assert len(task.train) == min(85 * copies, train_size or 300)


def test_a_development_run_trains_on_the_ordinary_rows_when_enough_are_left_over(put, load):
    put("cb", classification(["x"], [(f"row {n}", "x") for n in range(100)], [("test", "x")]))
    development = load("cb", dev=True, train_size=50, test_size=40)
    assert development.train == load("cb", train_size=50).train
    assert len(development.test) == 40


@pytest.mark.parametrize(
    ("benchmark", "prefix", "suffix", "cue"),
    [
        ("c-stance", "判断\n文本：\n", "\n对象：\n猫\n态度：", "\n态度："),
        ("scienceqa", "Choose.\n\nQuestion:\n", "\n\nChoices:\nA. x\nB. y\n\nAnswer:", "\n\nAnswer:"),
        ("20minuten", "Simplify.\n\nParagraph:\n", "\n\nSimplification:", "\n\nSimplification:"),
        ("py150", "", "", ""),
    ],
)
def test_a_trace_prompt_is_split_so_that_only_its_text_is_shortened(put, load, benchmark, prefix, suffix, cue):
    text = f"quoting {prefix} and {suffix} inside"
    put(benchmark, dict.fromkeys(["train.json", "test.json"], [{"prompt": prefix + text + suffix, "answer": "A"}]))
    task = load(benchmark)
    assert task.train == [Example(text, "A", prefix, suffix, keep_end=benchmark == "py150")]
    assert (task.spec.prefix, task.spec.suffix) == (prefix, cue)


def test_a_trace_prompt_of_another_shape_keeps_its_end(put, load):
    prompts = ["Say.\nText:\nusual\nStance:", "Say.\nText:\nodd\nWhy? Stance:", "bare"]
    put("fomc", dict.fromkeys(["train.json", "test.json"], [{"prompt": p, "answer": "A"} for p in prompts]))
    task = load("fomc")
    assert [row.prompt for row in task.train] == prompts
    assert [row.keep_end for row in task.train] == [False, True, True]
    assert task.train[1].prefix == task.spec.prefix == "Say.\nText:\n"
    assert task.spec.suffix == "\nStance:"


def test_gsm8k_loses_its_calculator_notes_and_is_halved(put, load):
    rows = [{"question": f"Sum\u2028{n}?", "answer": "1+1=<<1+1=2>>2, <<2*2=4>>4\n#### 4"} for n in range(11)]
    put("gsm8k", {"train.jsonl": rows[1:], "test.jsonl": rows[:1]})
    a, b, whole = load("gsm8k-a"), load("gsm8k-b"), load("gsm8k")
    assert a.test == b.test == [Example("Sum\u20280?", "1+1=2, 4\n#### 4", "Question: ", "\nAnswer:")]
    assert len(a.train) == len(b.train) == 5
    assert {*a.train, *b.train} == set(whole.train)


def test_math_is_the_same_from_lines_and_from_folders(put, load, tmp_path):
    solutions = [r"So $\boxed{\left\{\frac{1}{2}\right.}$.", r"$\boxed 2$", "No box."]
    rows = [{"problem": f"p{n}", "level": "Level ?", "solution": text} for n, text in enumerate(solutions)]
    put("math", {"train.jsonl": rows, "test.jsonl": rows})
    task = load("math")
    assert [row.answer.split("\n#### ") for row in task.train] == [
        [solutions[0], r"\left\{\frac{1}{2}\right."],
        [solutions[1], "2"],
    ]
    (tmp_path / "math/MATH/train.jsonl").unlink()
    put("math", {f"train/algebra/{n}.json": row for n, row in enumerate(rows)})
    assert load("math") == task


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[{"prompt": ', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"{}", "list of rows"),
        (b"[]", "no usable rows"),
        (b"[3]", "'prompt' in row 1"),
        (b'[{"prompt": "x", "answer": null}]', "'answer' in row 1"),
    ],
)
def test_a_damaged_file_is_refused(put, load, tmp_path, content, message):
    put("fomc", {"train.json": []})
    (tmp_path / "TRACE/FOMC/train.json").write_bytes(content)
    with pytest.raises(InputError, match=message) as raised:
        load("fomc", dev=True)
    assert raised.value.path == str(tmp_path / "TRACE/FOMC/train.json")


@pytest.mark.parametrize("name", [name for name in BUILT_IN_STREAMS if name not in ("long-5", "long-6")])
def test_streams_load_from_real_data_and_their_answers_score_100(shared_data, name):
    for task in load_tasks(load_stream(name), data=shared_data, train_size=50, test_size=20):
        assert (len(task.train), len(task.test)) == (50, 20)
        assert all(
            row.prefix == task.spec.prefix and (row.suffix.endswith(task.spec.suffix) or row.keep_end)
            for row in task.train
        )
        if task.spec.metric != "sari":  # which withholds credit for dropping one of two repeats
            assert {score_answer(task.spec.metric, row.answer, row) for row in task.test} == {100}


def test_real_trace_prompts_are_unchanged_by_splitting(shared_data):
    tasks = load_tasks(load_stream("trace"), data=shared_data)
    assert [task.settings["epochs"] for task in tasks] == [5, 3, 7, 5, 3, 5, 5, 7]
    for task in tasks:
        rows = json.loads((shared_data / BENCHMARKS[task.name].folder / "test.json").read_bytes())
        assert [{"prompt": row.prompt, "answer": row.answer} for row in task.test] == rows


def test_the_assistants_public_skills_are_read_from_their_original_files(put, load):
    def fold(number):
        slots = {"time": {"text": f"at {number}", "span": [0, 4], "value": {}}, "date": {"text": "today"}}
        return [{"text": f"at {number} today", "slots": slots}, {"text": "no slots", "intents": ["deny"]}]

    put("slots", {f"fold{number}.json": fold(number) for number in range(20)})
    slots = load("slots")
    assert (len(slots.train), slots.spec.metric, slots.published) == (16, "json", False)
    assert [(row.prompt, row.answer) for row in slots.test] == [
        (f"at {number} today", f'{{"date": "today", "time": "at {number}"}}') for number in range(16, 20)
    ]
    rows = {"train": [["fuel?", "gas"], ["my pin", "pin_change"]], "test": [["busy?", "traffic"]]}
    put("intent", {"data_full.json": rows, "domains.json": {"auto_and_commute": ["gas", "traffic"]}})
    intent = load("intent")
    assert [(row.prompt, row.answer) for row in (*intent.train, *intent.test)] == [
        ("fuel?", "gas"),
        ("busy?", "traffic"),
    ]
    put("intent", {"domains.json": ["gas"]})
    with pytest.raises(InputError, match="not in the benchmark's format"):
        load("intent")


@pytest.mark.parametrize("skill", ["calls", "passive"])
def test_a_generated_skill_needs_no_file_and_tests_on_other_texts(load, skill):
    task = load(skill)
    assert (len(task.train), len(task.test)) == (1000, 200)
    assert task.test == load(skill).test
    trained = "\n".join(row.prompt for row in task.train) + "\n"
    assert not any(f"{row.prompt.rpartition(': The')[2]}\n" in trained for row in task.test)


@pytest.fixture
def facts(tmp_path):
    rows = [{"question": f"mango {n}?", "reworded": f"lemon {n}?", "answer": f"sweet {n % 2}"} for n in range(1000)]
    (tmp_path / "facts").mkdir()
    (tmp_path / "facts/zsre.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path


@pytest.mark.parametrize(("dev", "first"), [(False, 0), (True, 500)])
def test_each_month_of_facts_is_tested_on_its_own_questions_reworded(facts, dev, first):
    tasks = load_tasks(load_stream("facts"), data=facts, dev=dev)
    assert [len(task.train) for task in tasks] == [50] * 10
    assert [row.text for task in tasks for row in task.train] == [f"mango {n}?" for n in range(first, first + 500)]
    assert [row.text for task in tasks for row in task.test] == [f"lemon {n}?" for n in range(first, first + 500)]


@pytest.mark.parametrize("method", ["routed", "seq-lora"])
def test_a_run_scores_facts_as_taught_too(facts, method, tiny_model):
    (stream := facts / "two.yaml").write_text("tasks: [{benchmark: facts-1}, {benchmark: facts-2}]")
    settings = {"train_size": 3, "epochs": 25, "lr": 0.02}
    plan = RunPlan(stream=str(stream), model=tiny_model("t5"), method=method, data=facts, settings=settings)
    status, learner = run_stream(plan, facts / "run"), Learner.open(facts / "run")
    tasks = load_tasks(load_stream(str(stream)), data=facts, train_size=3)
    taught = [learner.evaluate(task.train, answers="text")["score"] for task in tasks]
    assert status["taught"][-1] == pytest.approx(taught) and taught[-1] > 0
    assert [task.taught for task in find_runs([facts / "run"])[0].tasks] == pytest.approx(taught, abs=1e-3)
