"""Generative replay. The contract suite shows that it learns, forgets less, resumes and runs on several processes."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from everlearn import InputError, Learner
from everlearn.data.task import Chat, Example, Task, TaskSpec
from everlearn.lm.replay import mixing, sampling, soft_targets, transcript
from everlearn.lm.replay.generator import InputGenerator
from everlearn.methods.base import Method
from everlearn.metrics.tool_calls import split_calls, with_calls
from everlearn.models.tokens import Row
from everlearn.store.records import GENERATOR_FILE

SPEC = TaskSpec(name="task")
TOOLS = [json.dumps([{"type": "function", "function": {"name": name}}]) for name in ("ring", "lock")]


def test_the_loss_with_soft_targets_and_weights_equals_a_literal_one(model):
    teacher, student = tiny.method_on(model, "seq-lora"), tiny.method_on(model, "seq-lora")
    tiny.teach(teacher, "fruit", epochs=1)
    rows = tiny.encoded(teacher, "fruit", 4)
    rows[0] = replace(rows[0], answer=rows[0].answer * 5)
    rows = mixing.weigh_rows([*soft_targets.with_soft_targets(teacher, rows[:2]), *rows[2:]])
    row_means = []
    for index, row in enumerate(rows):
        log_q = student.backbone.logits([row]).log_softmax(dim=1)
        p = torch.nn.functional.one_hot(torch.tensor(row.answer), log_q.shape[1]).float()
        if index < 2:
            p = tiny.logits(teacher, [row]).softmax(dim=1)
            p[p < p.topk(64).values[:, -1:]] = 0
            p /= p.sum(dim=1, keepdim=True)
        row_means.append((2 if index < 2 else 1) * -(p * log_q).sum(dim=1).mean())
    loss = student.backbone.cross_entropy(rows) / sum(len(row.answer) for row in rows)
    torch.testing.assert_close(loss, torch.stack(row_means).mean(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "prompts",
    [
        [Example("a [user] b"), Example("c")],
        [Example(text, history=(("system", "Be brief."),), chat=Chat(tools=TOOLS[0])) for text in "ab"],
        [Example("a", history=(("system", "For Ann."),)), Example("b", history=(("system", "For Bo."),)), Example("c")],
        [Example("a", chat=Chat(tools=TOOLS[0])), Example("b", chat=Chat(tools=TOOLS[1]))],
        [
            Example("c", history=(("user", "a"), ("assistant", "b"))),
            Example("d", chat=Chat(steps=(("assistant", "e"), ("tool", "f")))),
        ],
    ],
    ids=["plain", "shared context", "varied system prompts", "varied tools", "several turns"],
)
def test_a_prompt_is_read_back_as_it_was_written(prompts):
    assert list(map(round_trip, prompts)) == prompts


def round_trip(prompt, spec=SPEC):
    short = transcript.shortened(prompt, spec, lambda text, limit: text[:limit], 128)  # a token for each character
    markers = transcript.needs_markers(short)
    return transcript.read(transcript.write(short, markers), markers, spec)


def test_a_rows_instruction_is_generated_and_a_benchmarks_wording_is_not():
    row = Example("mango", prefix="Repeat it.\n\n")
    assert round_trip(row) == Example(row.prompt)
    assert round_trip(row, replace(SPEC, prefix=row.prefix)) == row


def test_a_long_chat_stays_a_valid_one_with_the_tool_that_it_calls():
    tools = json.dumps([{"type": "function", "function": {"name": f"tool_{n}_"}} for n in range(30)])
    history = (("system", "s" * 900), *[("user", "u" * 900), ("assistant", "a" * 900)] * 9)
    prompt = round_trip(Example("m" * 900, "tool_29_", history=history, chat=Chat(tools=tools)))
    assert [role for role, _ in prompt.history] == ["system", "user", "assistant", "user", "assistant"]
    assert "tool_29_" in prompt.chat.tools and len(transcript.write(prompt, True)) < 3.5 * transcript.MAX_TOKENS


def test_earlier_tool_calls_stay_valid_and_their_tools_stay_listed():
    functions = [{"name": f"tool_{n}_", "description": "d" * 900} for n in range(30)]
    tools = json.dumps([{"type": "function", "function": function} for function in functions])
    call = with_calls("", [{"name": "tool_29_", "arguments": {"city": "Paris", "note": "n" * 900}}])
    prompt = round_trip(Example("go", "Done.", chat=Chat(tools=tools, steps=(("assistant", call), ("tool", "ok")))))
    assert split_calls(prompt.chat.steps[0][1])[1] == [
        {"name": "tool_29_", "arguments": {"city": "Paris", "note": "n" * 32}}
    ]
    assert "tool_29_" in prompt.chat.tools and len(prompt.chat.tools) <= transcript.MAX_TOKENS


def test_a_message_that_ends_many_chats_does_not_make_a_new_chat_a_copy(tiny_model, monkeypatch):
    backbone = tiny.method_on(tiny_model("llama"), "seq-lora").backbone
    rows = [Example("yes", "ok", history=(("user", text), ("assistant", "sure?"))) for text in ("mango", "lime")]
    generator = InputGenerator.fit(backbone, Task(spec=SPEC, train=rows, test=[]), seed=0, max_tokens=128)
    texts = [f"[user] {text} [assistant] sure? [user] Yes!" for text in ("Mango", "peach")]
    monkeypatch.setattr(InputGenerator, "_sample_texts", lambda *_: texts)
    assert [prompt.history[0][1] for prompt in generator.sample(backbone, SPEC, [0])] == ["peach"]


def test_a_label_task_is_trained_on_the_prompt_that_an_export_will_get(tiny_model, tmp_path, monkeypatch):
    trained, system = [], {"role": "system", "content": "look there wolf"}
    monkeypatch.setattr(Method, "begin_task", lambda _, rows: trained.extend(row.prompt for row in rows))
    prompts = [[system, {"role": "user", "content": row["text"].upper()}] for row in tiny.rows("fruit", 8)]
    chats = [{"messages": [*prompt, {"role": "assistant", "content": "ab"[n % 2]}]} for n, prompt in enumerate(prompts)]
    options = {"rehearsal": 0}
    learner = Learner.create(tmp_path, tiny_model("llama"), "generative-replay", options=options, epochs=1, **tiny.CPU)
    learner.learn(chats, "fruit", answers="labels")
    as_sent = learner.tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    assert trained and set(trained) <= set(map(tuple, as_sent))


@pytest.fixture(scope="module")
def teacher(tiny_model):
    method = tiny.method_on(tiny_model("llama"), "seq-lora")
    tiny.teach(method, "fruit", epochs=1)
    return tiny.predictor_of(method)


PIECES = ["[user]", "[assistant]", "[tool]", "[system]", "[tools]", TOOLS[0], "[1]", '[{"name": 1}]', "{", "mango", " "]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=7))
def test_whatever_a_generator_writes_is_dropped_or_can_be_encoded(teacher, pieces):
    if prompt := transcript.read(" ".join(pieces), True, SPEC):
        assert prompt.text.strip() and teacher.requests([prompt], "fruit", abstain=0)[0].row.prompt


@pytest.mark.parametrize("name", ["sparta", "seq-ft"])
def test_a_generator_leaves_the_model_as_it_was_and_drops_copies_of_real_rows(name, model, monkeypatch):
    method = tiny.method_on(model, name)
    tiny.teach(method, "fruit", epochs=1)
    rows, system = tiny.encoded(method, "fruit", 4), (("system", "look there wolf"),)
    *train, test = (Example(row["text"], row["label"], history=system) for row in tiny.rows("fruit", 9))
    before, trainable = tiny.logits(method, rows), method.trainable_count()
    content = InputGenerator.fit(
        method.backbone, Task(spec=SPEC, train=train, test=[test]), seed=0, max_tokens=128
    ).to_bytes()
    generator = InputGenerator.from_bytes(content)
    generator.sample(method.backbone, SPEC, [0, 1])
    assert torch.equal(tiny.logits(method, rows), before) and method.trainable_count() == trainable
    assert b"wolf" not in content and b"taste" not in content
    texts = [f"[system] other [user] {text}" for text in (f"{train[0].text.upper()}!", test.text, "a new one")]
    monkeypatch.setattr(InputGenerator, "_sample_texts", lambda *_: texts)
    assert [prompt.text for prompt in generator.sample(method.backbone, SPEC, [0])] == ["a new one"]


@pytest.fixture
def desk(tiny_model, tmp_path, monkeypatch):
    """A learner whose generators write one new input and copies of a real one, and a record of what it rehearses."""
    calls = []

    def sample(self, backbone, name, seeds):
        calls.append(("sample", name, len(seeds)))
        return [tiny.rows(name.split()[0], 8)[0]["text"]] * (len(seeds) - 1) + ["a made-up input"]

    def answer(teacher, name, prompts):
        if prompts:
            calls.append(("answer", name, len(teacher.method.tasks), [prompt.text for prompt in prompts]))
        return []

    monkeypatch.setattr(InputGenerator, "_sample_texts", sample)
    monkeypatch.setattr(sampling, "answer_prompts", answer)
    options = {"generative_replay": 6, "rank": 2}
    learner = Learner.create(
        tmp_path / "desk", tiny_model("t5"), "generative-replay", options=options, epochs=1, **tiny.CPU
    )

    def learn(name, rows=None):
        calls.clear()
        learner.learn(
            rows or tiny.rows(name.split()[0], 8), name, test=tiny.rows(name.split()[0], 2, seed=9), max_forget=100
        )
        return calls

    return learner, learn


def test_each_task_is_taught_by_its_own_newest_stage_and_copies_are_dropped(desk, caplog):
    _, learn = desk
    learn("fruit")
    learn("beasts")
    learn("fruit", tiny.rows("fruit", 8)[:1] + tiny.rows("fruit", 7, seed=5))
    assert learn("tools") == [
        ("sample", "fruit", 3),
        ("sample", "beasts", 6),
        ("answer", "beasts", 2, ["a made-up input"]),
        ("sample", "fruit", 3),
        ("answer", "fruit", 3, ["a made-up input"]),
        ("answer", "fruit", 3, ["a made-up input"]),
    ]
    assert "so it may be forgotten" in caplog.text


def test_a_stage_whose_rows_are_all_corrected_is_not_rehearsed(desk):
    _, learn = desk
    learn("fruit")
    assert learn("fruit", [row | {"label": row["label"].upper() + "!"} for row in tiny.rows("fruit", 8)]) == []


def test_many_tasks_share_a_fixed_number_of_examples(desk, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_FULL_TASKS", 1)
    _, learn = desk
    learn("fruit")
    learn("beasts")
    assert [call[2] for call in learn("tools") if call[0] == "sample"] == [3, 3]


def test_generators_are_private_and_a_copy_without_them_answers(desk, tmp_path):
    learner, learn = desk
    learn("fruit")
    learn("tools")
    status = learner.status()
    assert any("generator" in kept for kept in status["keeps"]) and not status["needs_task_id"]
    assert [path.relative_to(tmp_path / "desk").parts[0] for path in tmp_path.rglob(f"*{GENERATOR_FILE}")] == [
        "private"
    ] * 2
    learner.export(tmp_path / "copy", format="learner")
    assert not list((tmp_path / "copy").rglob(f"*{GENERATOR_FILE}"))
    assert Learner.open(tmp_path / "copy", **tiny.CPU).predict("mango") == learner.predict("mango")


def test_what_cannot_work_with_it_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="nothing to rehearse"):
        Learner.create(tmp_path, tiny_model("t5"), "routed", options={"generative_replay": 8})
    with pytest.raises(InputError, match="loss of its own"):
        Learner.create(tmp_path, tiny_model("t5"), "lwf", options={"generative_replay": 8})
    learner = Learner.create(tmp_path, tiny_model("t5"), "seq-ft", options={"generative_replay": 8}, **tiny.CPU)
    with pytest.raises(InputError) as raised:
        learner.learn(tiny.rows("fruit"), "fruit", keep_weights=1)
    assert raised.value.argument == "keep_weights"


@pytest.mark.parametrize(
    ("n_rows", "epochs", "n_generated", "counts"),
    [(6, 10, 40, {1}), (60, 2, 10, {4}), (60, 1, 15, {1, 2}), (6, 2, 0, set())],
    ids=["a small task", "a large task", "uneven", "the first task"],
)
def test_generated_rows_are_trained_on_once_unless_the_task_would_drown_them_out(n_rows, epochs, n_generated, counts):
    rows, generated = [Row((0, n)) for n in range(n_rows)], [Row((1, n)) for n in range(n_generated)]
    seen = Counter(row for step in mixing.mixed_steps(rows, generated, epochs, 8, 0) for row in step)
    assert {seen[row] for row in rows} == {epochs} and {seen[row] for row in generated} == counts


def test_a_label_that_was_renamed_is_not_rehearsed(tiny_model, tmp_path, monkeypatch):
    texts = [row["text"] for row in tiny.rows("fruit", 20, seed=4)]
    monkeypatch.setattr(InputGenerator, "_sample_texts", lambda *_: texts)
    learner = Learner.create(tmp_path, tiny_model("llama"), "generative-replay", epochs=4, lr=0.02, **tiny.CPU)
    rows, rehearsed = tiny.rows("fruit", 24), []
    learner.learn(rows, "fruit")
    monkeypatch.setattr(Method, "rehearse", lambda _, generated: rehearsed.extend(generated[0]) or [])
    renamed = [row | {"label": "sharp"} for row in rows if row["label"] == "sour"]
    learner.learn(renamed, "fruit", epochs=1, max_forget=100)
    assert {row.label for row in rehearsed} == {"sweet"}


@pytest.mark.xdist_group("pretrained")
def test_labels_and_free_text_are_answered_without_naming_the_task(pretrained, tmp_path, monkeypatch):
    texts = [row["text"] for row in tiny.rows("beasts", 40, seed=4)]
    monkeypatch.setattr(InputGenerator, "_sample_texts", lambda *_: texts)
    options = {"rehearsal": 0}
    learner = Learner.create(tmp_path, pretrained("llama"), "generative-replay", options=options, lr=0.005, **tiny.CPU)
    learner.learn(tiny.rows("beasts", 32), "beasts", answers="text")
    assert not learner.learn(tiny.rows("fruit", 32), "fruit")["needs_task_id"]
    answers = learner.predict(["look there tiger wolf shark", "taste this lemon lime"])
    assert [answer["prediction"] for answer in answers] == ["wild", "sour"]
    check = learner.export(tmp_path.with_name("merged"), format="merged")["check"]
    assert check["same_answers"] == check["prompts"] and check["logit_difference"] < 1e-3


def test_an_old_sapt_learners_generator_moves_to_private_and_is_still_sampled(tmp_path, monkeypatch):
    monkeypatch.chdir(root := Path(__file__).parents[1] / "fixtures" / "format_2")
    learner = Learner.open(shutil.copytree(root / "sapt", tmp_path / "desk"), **tiny.CPU)
    learner.export(tmp_path / "copy", format="learner")
    learner.learn(tiny.rows("tools", 12), "tools", epochs=1)
    public = [name for path in tmp_path.glob("*/stages/*/*.safetensors") for name in load_file(path)]
    assert public and not any("generator" in name for name in public)
    stages, old = learner._backend.stages(), load_file(root / "sapt/stages/001-fruit/state.safetensors")
    moved = InputGenerator.from_bytes(learner._folder.read(stages[0], GENERATOR_FILE))
    assert torch.equal(moved.weights["layers.1.B"], old["generators.1.B"])
    assert stages[-1].details["generated_inputs"] == 2


def test_an_old_lfpt5_learners_generation_tokens_stay_out_of_a_copy_for_serving(tmp_path, monkeypatch):
    monkeypatch.chdir(root := Path(__file__).parents[1] / "fixtures" / "format_2")
    learner = Learner.open(shutil.copytree(root / "lfpt5", tmp_path / "desk"), **tiny.CPU)
    learner.export(tmp_path / "copy", format="learner")
    public = {name for path in tmp_path.glob("copy/stages/*/*.safetensors") for name in load_file(path)}
    assert "prompt" in public and "cues" not in public
