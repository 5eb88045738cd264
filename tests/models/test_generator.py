"""Encoding, and every shortcut of the forward pass against the plain Transformers call."""

import itertools
import logging
import random
import shutil
import string
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from everlearn import InputError, Learner
from everlearn.config import Hardware
from everlearn.data.task import Example, TaskSpec
from everlearn.lm.encoding import encode
from everlearn.lm.loading import add_task
from everlearn.lm.planning import default_epochs
from everlearn.methods.lora import LoraOptions, SeqLora
from everlearn.models import batching, devices, prefix_tree
from everlearn.models.decoding import Decoding, LabelTree, engine, generate
from everlearn.models.generator import Generator
from everlearn.models.prefix_tree import PrefixTree
from everlearn.models.tokens import Row
from everlearn.training.gradient import compute_gradient

FAMILIES = ["t5", "t5-relu", "gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text", "llava"]
UNUSUAL = ["bart", "t5gemma", "qwen3_5", "qwen3_vl", "gemma4", "gpt_oss", "deepseek_v3"]


@pytest.fixture
def backbone(tiny_model):
    return lambda kind, **choices: Generator(tiny_model(kind), Hardware(**tiny.CPU | choices))


def instructed(method):
    """Rows of very unlike lengths that open with one long instruction."""
    tokens, texts = method.backbone.tokens, ["mango", "tiger wolf " * 70, "knife razor chisel", "sheep " * 9]
    return [
        replace(
            tokens.encode(Example(text), 300, "Say what this is. " * 3),
            answer=tokens.encode_answer(text[:9]),
            task="fruit",
        )
        for text in texts
    ]


def plain_logits(backbone, row):
    if backbone.encoder_decoder:
        return backbone.model(torch.tensor([row.prompt]), labels=torch.tensor([row.answer])).logits[0]
    return backbone.model(torch.tensor([row.prompt + row.answer])).logits[0, len(row.prompt) - 1 : -1]


@pytest.mark.parametrize("kind", FAMILIES + UNUSUAL)
def test_every_family_gives_the_plain_gradient_and_the_plain_text(tiny_model, kind):
    method = tiny.method_on(tiny_model(kind), "inc-lora")
    tiny.teach(method, "fruit", epochs=1)
    tiny.teach(method, "beasts", epochs=1)
    backbone, rows, parameters = method.backbone, instructed(method), list(method.parameters())
    assert {layer.block for layer in backbone.all_layers} == {0, 1}
    assert not any("vision" in layer.name for layer in backbone.all_layers)
    logits = torch.cat([plain_logits(backbone, row) for row in rows])
    expected = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, backbone.targets(rows)), parameters)
    compute_gradient(method, parameters, rows)
    torch.testing.assert_close([parameter.grad for parameter in parameters], list(expected), atol=2e-5, rtol=1e-3)

    limits, backbone.tokens.stop_ids = [2, 9, 1, 5], []
    results = generate(backbone, rows, [Decoding(max_new_tokens=limit) for limit in limits])
    for row, limit, result in zip(rows, limits, results, strict=True):
        ids = backbone.model.generate(
            torch.tensor([row.prompt]), max_new_tokens=limit, eos_token_id=None, do_sample=False
        )
        assert result.tokens == ids[0, -limit:].tolist()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen3", "gemma"])
def test_unfused_attention_in_bf16_gives_the_plain_gradient(backbone, kind):
    method = SeqLora(backbone(kind, precision="bf16"), LoraOptions())
    add_task(method, "fruit", 0)
    model, rows, parameters = method.backbone, instructed(method), list(method.eval().parameters())
    with torch.profiler.profile() as profile:
        logits = model.logits(rows)
    assert type(logits) is torch.Tensor
    assert not any("scaled_dot_product" in event.key for event in profile.key_averages())

    def gradient(logits):
        loss = torch.nn.functional.cross_entropy(logits.float(), model.targets(rows))
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters)])

    expected = gradient(torch.cat([plain_logits(model, row) for row in rows]))
    assert (gradient(logits) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_learns_and_routes_two_tasks(tiny_model, kind, tmp_path):
    learner = Learner.create(tmp_path, tiny_model(kind), options={"targets": "all"}, lr=0.02, **tiny.CPU)
    for task in ("fruit", "beasts"):
        status = learner.learn(tiny.rows(task, 40), task, test=tiny.rows(task, 10, seed=1), epochs=3)
    assert status["fp"] >= 85


@pytest.mark.parametrize("trees", [True, False], ids=["as on a CPU", "as on a GPU"])
def test_a_shared_instruction_is_computed_once(tiny_model, trees, monkeypatch):
    method = tiny.method_on(tiny_model("llama"), "seq-lora")
    monkeypatch.setattr(Generator, "_runs_prefix_trees", lambda _: trees)
    rows, seen = instructed(method)[:1] * 8, []
    method.backbone.embedding.register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    logits = tiny.logits(method, rows)
    assert sum(seen) == len(rows[0].prompt) - 1 + (1 if trees else 8) * len(rows[0].answer)
    torch.testing.assert_close(logits, plain_logits(method.backbone, rows[0]).repeat(8, 1), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_prefix_trees_give_the_plain_logits_within_their_budget(tiny_model, seed):
    backbone, rng = tiny.method_on(tiny_model("llama"), "seq-lora").backbone, random.Random(seed)
    backbone.micro_tokens = rng.choice([12, 40, 1024])

    def ids(max_length):
        return tuple(rng.choices([10, 11], k=rng.randint(1, max_length)))

    openings = [ids(20), ids(20), ()]
    rows = [Row(rng.choice(openings) + ids(4), ids(3)) for _ in range(12)]
    expected = torch.cat([plain_logits(backbone, row) for row in rows])
    torch.testing.assert_close(backbone.logits(rows), expected, atol=1e-5, rtol=1e-4)
    batches = backbone.logits_batches(rows)
    assert sorted(itertools.chain(*batches)) == list(range(12))
    for batch in batches:
        inputs = [rows[index].decoder_input for index in batch]
        prefixes = {ids[:end] for ids in inputs for end in range(1, len(ids) + 1)}
        assert len(PrefixTree.of(inputs).ids) == len(prefixes)
        assert len(batch) == 1 or len(prefixes) <= backbone.micro_tokens


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_tree_attends_row_by_row_and_gives_the_gradient_of_its_whole_mask(tiny_model, kind, monkeypatch):
    method, calls = tiny.method_on(tiny_model(kind), "seq-lora"), []
    add_task(method, "tree", 0)
    rows = [Row((10, 11, 12), (13, 14)), Row((10, 11, 12), (13,)), Row((10, 15), (11, 12)), Row((10, 15), (11, 12))]

    def gradients(attend):
        monkeypatch.setattr(prefix_tree, "_attend_by_row", lambda *args, **kw: calls.append(1) or attend(*args, **kw))
        parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        return torch.autograd.grad(method.loss(rows), parameters)

    by_row, whole = gradients(prefix_tree._attend_by_row), gradients(torch.nn.functional.scaled_dot_product_attention)
    assert len(calls) == 2 * method.backbone.depth and any(gradient.any() for gradient in by_row)
    torch.testing.assert_close(by_row, whole, atol=1e-5, rtol=1e-4)


def test_many_rows_with_a_long_prefix_do_not_each_copy_it():
    tree = PrefixTree.of([(*range(100), 100 + row) for row in range(20)])
    assert len(tree.model_inputs(torch.float32)["attention_mask"].rows.key_indices) == len(tree.ids) == 120


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5"])
def test_label_confidence_and_features_ignore_the_rest_of_the_batch(tiny_model, kind):
    method = tiny.method_on(tiny_model(kind), "routed")
    backbone, rows = method.backbone, instructed(method)
    labels = ["sweet", "sweet sour", "sweet wild", "tame"]
    decoding = Decoding(max_new_tokens=1, labels=LabelTree.build(labels, backbone.tokens))
    alone, beside = (generate(backbone, batch, [decoding] * len(batch))[0] for batch in (rows[:1], rows))
    answers, expected = [backbone.tokens.encode_answer(label) for label in labels], 1.0
    chosen = backbone.tokens.encode_answer(alone.label)
    for index, scores in enumerate(plain_logits(backbone, replace(rows[0], answer=chosen))):
        allowed = list({answer[index] for answer in answers if answer[:index] == chosen[:index]})
        expected *= scores[allowed].softmax(dim=0)[allowed.index(chosen[index])].item()
    assert alone.label == beside.label
    assert [alone.confidence, beside.confidence] == pytest.approx([expected] * 2, rel=1e-3)
    features = [backbone.features(batch, 2)[0] for batch in (rows[:1], rows)]
    torch.testing.assert_close(*features, atol=1e-4, rtol=1e-4)


def test_the_end_token_is_learned_when_it_is_also_the_padding(tiny_model, tmp_path):
    rows = [
        {"prompt": word, "completion": "sour"}
        for word in ["mango", "honey", "melon", "peach", "tiger", "wolf", "shark", "eagle"]
    ]
    learner = Learner.create(tmp_path, tiny_model("gpt2"), "seq-lora", options={"targets": "all"}, **tiny.CPU)
    assert (tokens := learner._backend.predictor().tokens).pad_id == tokens.end_id
    learner.learn(rows, "words", test=rows, epochs=40, lr=0.01, answers="text")
    assert {answer["prediction"] for answer in learner.predict([row["prompt"] for row in rows])} == {"sour"}


@pytest.mark.parametrize("kind", ["t5", "llama"])
@pytest.mark.parametrize("keep_end", [False, True])
def test_a_long_prompt_loses_only_some_of_its_text(backbone, kind, keep_end):
    tokens = backbone(kind).tokens
    example = Example("first" + " tiger" * 200 + " last", prefix="Q: ", suffix="\nAnswer:", keep_end=keep_end)
    row = tokens.encode(example, 32)
    text = tokens.decode(row.prompt)
    assert row.shortened and 24 <= len(row.prompt) <= 32
    assert "Q: " in text and "\nAnswer:" in text
    assert ("first" in text, "last" in text) == (not keep_end, keep_end)
    with pytest.raises(InputError, match="leaves no room for the text") as raised:
        tokens.encode(example, 32, instruction="x" * 40)
    assert raised.value.argument == "max_length"


def test_shortened_rows_are_counted(model, tmp_path, caplog):
    rows = tiny.rows("fruit", 8)
    rows[0]["text"] *= 40
    with caplog.at_level(logging.WARNING):
        Learner.create(tmp_path, model, **tiny.CPU).learn(
            rows, "fruit", test=tiny.rows("fruit", 2, 1), epochs=1, max_length=32
        )
    assert "1 of 8 training rows of fruit were too long" in caplog.text


def test_shortened_answers_are_counted(model, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("everlearn.lm.predictor.Predictor.default_length", 40)
    rows = [{"prompt": row["text"], "answer": row["text"]} for row in tiny.rows("fruit", 8)]
    rows[0]["answer"] *= 40
    test = [{"prompt": "look there", "answer": "a wolf"}]
    with caplog.at_level(logging.WARNING):
        Learner.create(tmp_path, model, **tiny.CPU).learn(rows, "fruit", test=test, epochs=1, max_length=32)
    assert "1 of 8 answers of fruit were too long, and lost their end" in caplog.text


def test_long_rows_are_read_and_learned_whole_by_default(model, tmp_path, caplog, monkeypatch):
    """The tiny decoder has 2,048 positions, of which the long answer needs more than half."""
    long_prompt, long_answer = "taste this" + " mango" * 600 + " lime", "a" + " wolf" * 1100 + " sheep"
    rows = [{"prompt": long_prompt, "answer": "a peach"}, {"prompt": "look there", "answer": long_answer}]
    learner = Learner.create(tmp_path, model, "seq-lora", **tiny.CPU)
    # Scoring the test row is beside the point, and an untrained model would run on for over a thousand tokens.
    end_id, choose_tokens = learner._backend.predictor().tokens.end_id, engine.choose_tokens
    monkeypatch.setattr(
        engine,
        "choose_tokens",
        lambda rows, logits: choose_tokens(rows, logits.index_fill(1, torch.tensor(end_id), 1e9)),
    )
    status = learner.learn(rows, "long", test=[{"prompt": "hand over", "answer": "a knife"}], epochs=1, answers="text")
    predictor = Learner.open(tmp_path, **tiny.CPU)._backend.predictor()
    examples = [Example(row["prompt"], row["answer"]) for row in rows]
    trained = encode(predictor, predictor.specs["long"], examples, status["stages"][0]["settings"]["max_length"])
    assert long_prompt in predictor.tokens.decode(trained[0].prompt)
    assert predictor.tokens.decode(trained[1].answer) == long_answer and "too long" not in caplog.text
    [request] = predictor.requests([Example("hand over" + " knife" * 900)])
    assert not request.row.shortened and request.decoding.max_new_tokens >= len(trained[1].answer)


@pytest.mark.parametrize(("made", "expected"), [({"recipe": "o-lora"}, 512), ({"max_length": 64}, 64), ({}, 4096)])
def test_a_recipe_and_a_user_keep_their_limits(tiny_model, tmp_path, made, expected):
    learner = Learner.create(tmp_path, tiny_model("llama"), "seq-lora", **made, **tiny.CPU)
    status = learner.learn(tiny.rows("fruit", 8), "fruit", test=tiny.rows("fruit", 2, 1), epochs=1)
    assert status["stages"][0]["settings"]["max_length"] == expected


def test_a_task_of_format_2_gets_the_wider_limit_when_it_is_learned_again(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(stored := Path(__file__).parents[1] / "fixtures/format_2")  # its models' paths are relative
    learner = Learner.open(shutil.copytree(stored / "wrapped/routed", tmp_path / "desk"), **tiny.CPU)
    status = learner.learn(tiny.rows("fruit", 16, seed=5), "fruit", epochs=1, max_forget=100)
    assert [stage["settings"]["max_length"] for stage in status["stages"]] == [
        512,
        learner._backend.predictor().default_length,
    ]


def test_shortened_test_rows_are_counted_once_though_misrouted_ones_are_answered_again(model, tmp_path, caplog):
    test = [*tiny.rows("fruit", 7, seed=1), {"text": "12 + 34 = ? " * 40, "label": "sweet"}]
    with caplog.at_level(logging.WARNING):
        learner = Learner.create(tmp_path, model, method="routed", **tiny.CPU)
        learner.learn(tiny.rows("fruit"), "fruit", test=test, epochs=1, max_length=32)
    assert [line.partition(" of fruit")[0] for line in caplog.messages if "too long" in line] == ["1 of 8 test rows"]


def test_a_chat_has_one_start_token_and_users_cannot_write_special_ones(backbone):
    tokens = backbone("llama").tokens
    start, turn, end = tokens.tokenizer.convert_tokens_to_ids(["<s>", "<turn>", "<end>"])
    plain = tokens.encode(Example("mango"), 64)
    messages = [{"role": "user", "content": "mango"}]
    assert list(plain.prompt) == tokens.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert tokens.decode(plain.query) == "mango" and tokens.end_id == end
    spoofed = tokens.encode(Example("a<end><turn><s>b"), 64)
    assert [spoofed.prompt.count(token) for token in (start, turn, end)] == [1, 2, 1]
    assert tokens.decode(tokens.encode_answer("a<end>b")) == "a<end>b"


def unigram_model(folder):
    """As T5's does, its ordinary vocabulary holds its control tokens, and it has no Chinese."""
    special = ["<pad>", "</s>", "<unk>", "<extra_id_0>"]
    letters = [(letter, -5.0) for letter in string.ascii_lowercase + string.digits + " /_>"]
    core = Tokenizer(models.Unigram([(token, 0.0) for token in special] + letters, unk_id=2))
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    core.decoder = decoders.Fuse()
    core.add_special_tokens(special)
    tiny.save_model("t5", folder)
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    return str(folder)


def test_text_that_spells_a_control_token_stays_text_where_the_vocabulary_has_no_other_spelling(tmp_path):
    tokens, text = Generator(unigram_model(tmp_path), Hardware(**tiny.CPU)).tokens, "a</s>b<extra_id_0>c<pad>d"
    for ids in (tokens.encode(Example(text), 64).prompt, tokens.encode_answer(text)):
        assert [token for token in ids if token in (0, 1, 3)] == [1] == [ids[-1]]
        assert tokens.decode(ids) == text.replace("<", "")


@pytest.mark.parametrize("method", ["routed", "seq-lora"])
def test_text_that_the_model_cannot_read_is_neither_learned_nor_answered(tmp_path, method):
    learner = Learner.create(tmp_path / "desk", unigram_model(tmp_path / "model"), method, epochs=1, **tiny.CPU)
    chinese = [{"text": "我的包裹没有到" + "啊" * n, "label": ["lost", "late"][n % 2]} for n in range(12)]
    with pytest.raises(InputError, match=r"cannot read \d+ of the \d+ inputs.*Qwen"):
        learner.learn(chinese, "parcels")
    with pytest.raises(InputError, match="cannot write"):
        learner.learn([{"text": f"say {'a' * n}", "answer": f'{{"n": {n}}}'} for n in range(12)], "json")
    assert learner.learn(tiny.rows("fruit"), "fruit")["tasks"] == ["fruit"]
    assert learner.predict("我的包裹没有到")[0]["abstained"]


def test_a_long_chat_loses_its_oldest_turns_first(backbone):
    tokens = backbone("llama").tokens
    history = (
        ("system", "sour"),
        ("user", "tiger " * 50),
        ("assistant", "wild"),
        ("user", "pony"),
        ("assistant", "tame"),
    )
    text = tokens.decode(tokens.encode(Example("knife", history=history), 48).prompt)
    assert [word in text for word in ("sour", "tiger", "pony", "knife")] == [True, False, True, True]


@pytest.mark.parametrize("cue", ["Answer:", "Answer: ", "Answer:\n"])
def test_training_and_inference_see_the_same_prompt(tiny_model, tmp_path, cue):
    predictor = Learner.create(tmp_path, tiny_model("gpt2"), "seq-lora", **tiny.CPU)._backend.predictor()
    spec, example = TaskSpec(name="task", max_new_tokens=8), Example("mango", "sweet", suffix=cue)
    predictor = predictor.with_tasks([(spec, 64)])
    (row,) = encode(predictor, spec, [example], 64)
    assert row.prompt == predictor.requests([example])[0].row.prompt
    assert predictor.tokens.decode(row.prompt) == "mango" + cue and predictor.tokens.decode(row.answer) == "sweet"


def test_prompts_and_answers_stay_within_the_models_positions(tiny_model, tmp_path):
    rows = [{"prompt": f"{index}" + " tiger" * 900, "completion": f"{index}" + " wild" * 900} for index in range(3)]
    learner = Learner.create(tmp_path, tiny_model("gpt2"), "seq-lora", **tiny.CPU)
    assert learner.learn(rows, "long", epochs=1, max_length=2000)["fp"] is not None


@pytest.mark.parametrize(("metric", "ending"), [("math", " #### 42"), ("text_overlap", " tiger")])
def test_a_long_solution_keeps_its_result(tiny_model, tmp_path, metric, ending):
    predictor = Learner.create(tmp_path, tiny_model("gpt2"), "seq-lora", **tiny.CPU)._backend.predictor()
    spec = TaskSpec(name="task", max_new_tokens=24, metric=metric)
    (row,) = encode(predictor, spec, [Example("mango", "wild" + " tiger" * 99 + " #### 42")], 64)
    text = predictor.tokens.decode(row.answer)
    assert len(row.answer) == 24 and text.startswith("wild tiger") and text.endswith(ending)


def test_default_epochs_follow_the_rows():
    assert [default_epochs(rows) for rows in (3, 200, 1000, 20_000)] == [10, 9, 4, 1]


def test_apples_gpu_is_chosen_where_it_is_the_only_one(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [devices.choose_device(name).type for name in ("auto", "cpu")] == ["mps", "cpu"]


@pytest.mark.parametrize("seed", range(20))
def test_batches_are_the_cheapest_that_fit(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 60) for _ in range(rng.randint(1, 8))]
    ordered = sorted(lengths, reverse=True)

    def cost(batches):
        fits = all(len(batch) == 1 or len(batch) * max(batch) <= 50 for batch in batches)
        return sum(5 + len(batch) * max(batch) for batch in batches) if fits else float("inf")

    inner = range(1, len(lengths))
    cuts = (chosen for count in range(len(lengths)) for chosen in itertools.combinations(inner, count))
    best = min(cost([ordered[a:b] for a, b in itertools.pairwise([0, *chosen, len(lengths)])]) for chosen in cuts)
    batches = batching.padded_batches(lengths, 50, 5)
    assert sorted(sum(batches, [])) == list(range(len(lengths)))
    assert cost([[lengths[index] for index in batch] for batch in batches]) == best
