"""An input gets the same route however it is wrapped, and a label task never answers in free text."""

import datetime
import shutil
from pathlib import Path

import pytest
import tiny
import transformers

from everlearn import InputError, Learner
from everlearn.data.task import Example
from everlearn.lm import loading

SYSTEM = {"role": "system", "content": "You are Acme's assistant. Answer in a word, and be polite to everyone."}
TEXTS = [row["text"] for task in ("fruit", "beasts") for row in tiny.rows(task, 10, seed=1)]
GENERAL = ["What is the capital of Peru?", "Write me a poem about autumn.", "12 + 30 = ?"]


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


WRAPPINGS = {
    "upper case": str.upper,
    "title case": str.title,
    "a greeting and a signature": lambda text: f"Hello team,\n\n{text}\n\nKind regards,\nMaria",
    "a system prompt": lambda text: [SYSTEM, *chat(text)],
    "earlier turns": lambda text: chat("Hi!", "Hello! How can I help?", "hand over knife razor", "No.", text),
}


def tool_chats():
    return [{"messages": [SYSTEM, *chat(row["text"], f"Here: {row['text'][::-1]}")]} for row in tiny.rows("tools", 60)]


def create(path, model, method="routed", **options):
    return Learner.create(path, model, method, options={"targets": "all"} | options, lr=0.01, epochs=4, **tiny.CPU)


@pytest.fixture(scope="module", params=["auto", "none"])
def desk(request, tiny_model, tmp_path_factory):
    """Two tasks of labels, and one of free text that was taught under a system prompt."""
    learner = create(tmp_path_factory.mktemp("desk"), tiny_model("llama"), encoder=request.param)
    for task in ("fruit", "beasts"):
        learner.learn(tiny.rows(task, 60), task)
    learner.learn(tool_chats(), "tools", epochs=1)
    return learner


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrapping_changes_neither_the_route_nor_the_label(desk, wrapping):
    plain = desk.predict(TEXTS, abstain=0)
    assert [answer["task"] for answer in plain] == ["fruit"] * 10 + ["beasts"] * 10
    assert desk.predict([*map(WRAPPINGS[wrapping], TEXTS)], abstain=0) == plain


def test_a_task_of_one_sentence_finds_its_sentence_in_any_wrapping(tiny_model, tmp_path):
    learner, wrapping = create(tmp_path, tiny_model("llama")), "Me again. {}\nMaria Lopez | Acme | Confidential."
    learner.learn(tiny.rows("fruit", 60), "fruit")
    plain = {
        text: answer for text, answer in zip(TEXTS, learner.predict(TEXTS), strict=True) if not answer["abstained"]
    }
    expected = [answer | {"confidence": pytest.approx(answer["confidence"], abs=1e-5)} for answer in plain.values()]
    assert len(plain) >= 8 and learner.predict([*map(wrapping.format, plain)]) == expected
    assert learner.predict(wrapping.format(GENERAL[0]))[0]["abstained"]
    below = "Please see my question below.\nThanks,\nJo\n\n{}"
    assert learner.predict([*map(below.format, plain)]) == expected
    rows = [row | {"text": f"{row['text']}. {row['text']}!"} for row in tiny.rows("beasts", 60)]
    learner.learn(rows, "beasts")
    assert learner._backend.trained_predictor().route([Example(rows[0]["text"])])[0].message is None


def test_a_general_request_about_a_tasks_text_is_read_whole(desk):
    assert desk._backend.trained_predictor().route([Example(f"{GENERAL[1]}\n\n{TEXTS[0]}")])[0].message is None


def test_a_signature_keeps_no_question_from_its_task_of_free_text(desk):
    if not desk._backend.trained_predictor().router.extractor.encoder:
        pytest.skip("a router on the model's own states reads free text whole")
    signed = tiny.rows("tools", 1, 1)[0]["text"] + "\nRegards,\nMaria Lopez\nHead of Sales, Acme Ltd\n+1 555 0100"
    assert desk.predict(signed, max_new_tokens=1)[0]["task"] == "tools"


def test_a_tasks_system_prompt_draws_no_general_question_to_it(desk):
    answers = desk.predict([[SYSTEM, *chat(text)] for text in GENERAL], max_new_tokens=4)
    assert answers == desk.predict([[SYSTEM, *chat(text)] for text in GENERAL], max_new_tokens=4, base=True)
    assert desk.predict(tiny.rows("tools", 1, 1)[0]["text"], max_new_tokens=1)[0]["task"] == "tools"


def test_a_follow_up_stays_with_its_conversation(desk):
    openings = {"tools": tiny.rows("tools", 1, 1)[0]["text"], "fruit": TEXTS[0], None: GENERAL[0]}
    chats = [chat(text, "Here.", "and the second one?", "Here.", "why?") for text in openings.values()]
    assert [answer["task"] for answer in desk.predict(chats, max_new_tokens=1)] == list(openings)
    assert desk.predict([chat(openings["tools"], "Here.", GENERAL[1])], max_new_tokens=1)[0]["task"] is None


def test_the_transformers_model_routes_by_the_users_message_too(desk, monkeypatch):
    model, tokenizer, method, routes = desk.model(), desk.tokenizer, desk._backend.trained_predictor().method, []
    condition = method.condition
    monkeypatch.setattr(method, "condition", lambda rows: routes.extend(row.task for row in rows) or condition(rows))
    chats = [WRAPPINGS[name](text) for name in ("a system prompt", "earlier turns") for text in (TEXTS[-1], GENERAL[0])]
    model(**tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt"))
    assert routes == ["beasts", None] * 2


def test_without_a_router_a_mix_of_labels_and_free_text_must_be_told_the_task(tiny_model, tmp_path):
    learner = create(tmp_path, tiny_model("llama"), "seq-lora")
    learner.learn(tiny.rows("fruit"), "fruit", epochs=1)
    assert learner.learn(tool_chats()[:20], "tools", epochs=1)["needs_task_id"]
    with pytest.raises(InputError, match="kinds of answer differ.*`task`"):
        learner.predict(TEXTS[0])
    assert learner.predict(GENERAL[0], task="fruit")[0]["prediction"] in tiny.TASKS["fruit"]


def test_labels_that_depend_on_capitals_or_earlier_turns_still_see_them(tiny_model, tmp_path):
    learner, text = create(tmp_path, tiny_model("llama")), TEXTS[0]
    rows = [
        {"text": row["text"].upper() if n % 2 else row["text"], "label": "ab"[n % 2]}
        for n, row in enumerate(tiny.rows("fruit", 40))
    ]
    learner.learn(rows, "tone")
    assert [answer["prediction"] for answer in learner.predict([text, text.upper()])] == ["a", "b"]
    rows = [
        {"messages": chat(row["text"], "Oh?", "which kind of beast was seen today", row["label"])}
        for row in tiny.rows("beasts", 60)
    ]
    assert learner.learn(rows, "beasts", epochs=10)["scores"]["beasts"]["score"] > 75


def test_neither_another_day_nor_another_template_changes_an_answer(tiny_model, tmp_path, monkeypatch):
    base = Path(shutil.copytree(tiny_model("llama"), tmp_path / "base"))
    (base / "chat_template.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE)
    learner = create(tmp_path / "desk", base)
    learner.learn(tiny.rows("fruit"), "fruit")
    expected = learner.predict(TEXTS)

    def later(kind):
        return type("Later", (kind,), dict.fromkeys(("now", "today"), classmethod(lambda cls: kind(2099, 1, 2))))

    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", later(datetime.datetime))
    monkeypatch.setattr(loading, "date", later(datetime.date))
    assert "02 Jan 2099" in learner.tokenizer.apply_chat_template(chat("Hi"), tokenize=False)
    assert learner.predict(TEXTS) == expected
    (base / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    assert Learner.open(tmp_path / "desk", **tiny.CPU).predict(TEXTS) == expected
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["lemon lime"])
    tokenizer.save_pretrained(base)
    with pytest.raises(InputError, match="vocabulary differs"):
        Learner.open(tmp_path / "desk", **tiny.CPU).predict(TEXTS)
