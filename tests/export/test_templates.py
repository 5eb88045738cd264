"""With no argument of everlearn's, an export's template writes the prompts that its learner was trained on."""

import datetime

import gguf
import pytest
import templates
import tiny
import transformers

from everlearn import Learner
from everlearn.data.inputs import as_examples

# It thinks unless it is told not to, as Qwen3's does, shows the date, and has no place for tools or a system turn.
TEMPLATE = (
    "<s>{{ strftime_now('%Y') }}{% for m in messages %}"
    "{% if m.role not in ('user', 'assistant') %}{{ raise_exception('No such role.') }}{% endif %}"
    "<turn>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>assistant\n"
    "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Größe", "parameters": {"type": "object"}}}]
CALLS = [{"id": key, "type": "function", "function": {"name": "f", "arguments": {"a": key}}} for key in "xy"]
USER, SYSTEM = {"role": "user", "content": "taste this"}, {"role": "system", "content": "Be brief."}
RESULTS = [{"role": "tool", "tool_call_id": key, "content": key * 2} for key in "xy"]
CHATS = [
    {"messages": [USER]},
    {"messages": [SYSTEM, USER, {"role": "assistant", "content": "sweet"}, USER]},
    {"messages": [USER], "tools": TOOLS},
    {
        "messages": [SYSTEM, USER, {"role": "assistant", "content": "Wait.", "tool_calls": CALLS}, *RESULTS],
        "tools": TOOLS,
    },
]


def taught(folder, model, thinks=False):
    reply = {"role": "assistant"} | ({"reasoning_content": "hm"} if thinks else {})
    rows = [
        {"messages": [USER | {"content": row["text"]}, reply | {"content": f"lime {row['text']}"}]}
        for row in tiny.rows("fruit", 4)
    ]
    learner = Learner.create(folder / "desk", model, "seq-lora", epochs=1, **tiny.CPU)
    learner.learn(rows, "fruit", test=rows[:1])
    return learner


def trained_prompts(learner):
    return [list(request.row.prompt) for request in learner._backend.predictor().requests(as_examples(CHATS))]


@pytest.mark.parametrize("thinks", [False, True])
def test_merged_and_peft_exports_write_the_prompts_of_training(tmp_path, monkeypatch, thinks):
    learner = taught(tmp_path, templates.save_model(tmp_path / "model", TEMPLATE), thinks)
    expected = trained_prompts(learner)
    assert ("<think></think>" in learner.tokenizer.decode(expected[0])) != thinks
    for format in ("merged", "peft"):
        learner.export(tmp_path / format, format=format)

    class Later(datetime.datetime):
        now = classmethod(lambda cls: cls(2099, 1, 1))

    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", Later)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    for template in (None, (tmp_path / "peft" / "chat_template.jinja").read_text(encoding="utf-8")):
        options = {"chat_template": template, "add_generation_prompt": True}
        written = [tokenizer.apply_chat_template(chat["messages"], chat.get("tools"), **options) for chat in CHATS]
        assert [encoded["input_ids"] for encoded in written] == expected
    assert trained_prompts(taught(tmp_path / "again", tmp_path / "merged", thinks)) == expected


@pytest.mark.parametrize("template", [TEMPLATE, None], ids=["thinks by default", "no template"])
def test_llama_cpp_writes_the_prompts_of_training(tmp_path, llama_server, template):
    learner = taught(tmp_path, templates.save_model(tmp_path / "model", template))
    learner.export(tmp_path / "out", format="gguf")
    assert (
        "strftime_now" not in gguf.GGUFReader(tmp_path / "out/model.gguf").fields["tokenizer.chat_template"].contents()
    )
    with llama_server(tmp_path / "out/model.gguf") as client:
        url = str(client.base_url).replace("v1/", "apply-template")
        written = [client.post(url, body=chat, cast_to=object)["prompt"] for chat in CHATS]
    expected = map(learner.tokenizer.decode, trained_prompts(learner))
    assert [text.removeprefix("<s>") for text in written] == [text.removeprefix("<s>") for text in expected]
