"""A GGUF export, run by llama.cpp itself where that is installed."""

import json
import shutil
import socket
import subprocess

import gguf
import openai
import pytest
import tiny
from tokenizers import Regex, pre_tokenizers

from everlearn import InputError, Learner
from everlearn.config import Hardware
from everlearn.lm.export.gguf import _pre_tokenizer_name
from everlearn.lm.export.ollama import write_modelfile
from everlearn.models.generator import Generator

ROWS = [{"text": row["text"], "output": f"lime {row['text']}"} for row in tiny.rows("fruit", 32)]
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def taught(folder, model, **hardware):
    options = {"targets": "all"}
    learner = Learner.create(folder, model, "seq-lora", options=options, epochs=12, lr=0.01, **tiny.CPU | hardware)
    learner.learn(ROWS, "echo", test=ROWS[:1])
    return learner


@pytest.mark.parametrize("kind", ["llama", "llama-3", "qwen2", "qwen3"])
def test_llama_cpp_answers_as_predict_does(kind, tiny_model, tmp_path, llama_server):
    model = shutil.copytree(tiny_model(kind.removesuffix("-3")), tmp_path / "model")
    if kind == "llama-3":
        config = json.loads((model / "config.json").read_text())
        config["rope_parameters"] |= LLAMA_3 | {"original_max_position_embeddings": 16}
        (model / "config.json").write_text(json.dumps(config))
    learner = taught(tmp_path / "desk", model)
    learner.export(tmp_path / "out", format="gguf")
    texts = [row["text"] for row in tiny.rows("fruit", 6, seed=1)]
    with llama_server(tmp_path / "out/model.gguf") as client:
        replies = [
            client.chat.completions.create(
                model="desk", messages=[{"role": "user", "content": text}], temperature=0, max_tokens=12
            )
            for text in texts
        ]
    expected = [answer["prediction"] for answer in learner.predict(texts, max_new_tokens=12)]
    assert [reply.choices[0].message.content.strip() for reply in replies] == expected and len(set(expected)) > 1


def test_the_file_has_the_template_and_the_precision(tiny_model, tmp_path, cli):
    learner = Learner.create(tmp_path / "desk", tiny_model("llama"), "seq-lora", epochs=1, **tiny.CPU)
    learner.learn(ROWS[:8], "echo")
    for precision in ("fp32", "bf16"):
        assert (
            cli("export", tmp_path / "desk", tmp_path / precision, "--format", "gguf", "--precision", precision)[0] == 0
        )
    assert {path.name for path in (tmp_path / "bf16").iterdir()} == {
        "model.gguf",
        "Modelfile",
        "README.md",
        "everlearn.json",
    }
    exact, rounded = (gguf.GGUFReader(tmp_path / name / "model.gguf") for name in ("fp32", "bf16"))
    assert rounded.fields["tokenizer.chat_template"].contents().count(tiny.CHAT_TEMPLATE) == 1
    assert {tensor.tensor_type.name for tensor in rounded.tensors} == {"BF16", "F32"}
    for expected, actual in zip(exact.tensors, rounded.tensors, strict=True):
        assert gguf.dequantize(actual.data, actual.tensor_type) == pytest.approx(expected.data, rel=0.02, abs=2e-3)


def test_a_tokenizer_that_splits_at_a_change_of_case_is_not_taken_for_qwens():
    def split_by(words):
        pattern = rf"'(?i:s)|[^\r\n\p{{L}}\p{{N}}]?{words}|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s+"
        tokenizer = tiny.tokenizer("llama")
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(pattern), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        return _pre_tokenizer_name(tokenizer)

    assert [*map(split_by, (r"\p{L}+", r"(?:\p{Lu}*\p{Ll}+|\p{Lu}+)", r"[\p{L}\p{M}]+"))] == ["qwen2", None, None]


@pytest.mark.parametrize("kind", ["t5", "gemma", "mistral"])
def test_other_models_are_refused_with_the_way_out(kind, tiny_model, tmp_path):
    learner = Learner.create(tmp_path / "desk", tiny_model(kind), "seq-lora", epochs=1, **tiny.CPU)
    learner.learn(tiny.rows("fruit", 8), "fruit")
    with pytest.raises(InputError, match="convert_hf_to_gguf"):
        learner.export(tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")
def test_ollama_builds_the_prompts_of_training_and_answers_as_predict_does(tiny_model, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    default_system = """{% if messages[0].role != 'system' %}<turn>system\n"{{ '{{' }} mango"<end>{% endif %}"""
    (model / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE.replace("<s>", "<s>" + default_system))
    learner = taught(tmp_path / "desk", model)
    learner.export(tmp_path / "out", format="gguf")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    for name, value in {"OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path), "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    user, other = ({"role": "user", "content": row["text"]} for row in tiny.rows("fruit", 2, seed=1))
    chats = [
        [user],
        [{"role": "system", "content": "lime"}, user],
        [user, {"role": "assistant", "content": "a"}, other],
    ]
    with (
        subprocess.Popen(["ollama", "serve"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        openai.OpenAI(base_url=f"http://{host}/v1", api_key="none", max_retries=0, timeout=60) as client,
    ):
        try:
            client.with_options(max_retries=6).models.list()  # the retries wait for the server to start
            subprocess.run(["ollama", "create", "desk"], cwd=tmp_path / "out", check=True, capture_output=True)
            replies = [
                client.chat.completions.create(model="desk", messages=chat, temperature=0, max_tokens=8)
                for chat in chats
            ]
        finally:
            server.terminate()
    prompts = [learner.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    assert [reply.usage.prompt_tokens for reply in replies] == list(map(len, prompts))
    expected = [answer["prediction"] for answer in learner.predict(chats, max_new_tokens=8)]
    assert [reply.choices[0].message.content.strip() for reply in replies] == expected


def test_a_template_that_moves_the_system_prompt_gets_no_modelfile(tiny_model, tmp_path):
    template = (
        "{% for m in messages if m.role != 'system' %}<turn>{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}<end>{% endfor %}"
    )
    tokens = Generator(tiny_model("llama"), Hardware(**tiny.CPU), chat_template=template).tokens
    assert not write_modelfile(tmp_path, tokens, template) and not (tmp_path / "Modelfile").exists()
