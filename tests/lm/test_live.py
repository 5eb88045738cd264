"""A learner as a Transformers model."""

import functools
from dataclasses import replace

import pytest
import tiny
import torch
import transformers

from everlearn import InputError, Learner
from everlearn.data.task import Example
from everlearn.lm.live import batch_tokenizer, live_model
from everlearn.models.kv_cache import CACHE

TEXTS = [tiny.rows("fruit", 8)[0]["text"], tiny.rows("beasts", 8)[1]["text"], "what is 2 + 2? " * 3 + "Say."]
UNLIKE_METHODS = ["routed", "sapt", "l2p"]


@functools.cache
def trained_method(model, name):
    """No test changes the weights, so each method is trained once on each model."""
    torch.manual_seed(0)
    method = tiny.method_on(model, name)
    for task in ("fruit", "beasts"):
        tiny.teach(method, task, epochs=1)
    return method


def taught(model, name, instruction=None):
    return tiny.predictor_of(trained_method(model, name), instruction)


def encode(tokenizer, texts):
    if not tokenizer.chat_template:
        return tokenizer(texts, padding=True, return_tensors="pt")
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def written(model, tokenizer, texts, **options):
    batch = encode(tokenizer, texts)
    ids = model.generate(**batch, max_new_tokens=5, **options)
    if not model.config.is_encoder_decoder:
        prompts = batch.input_ids.repeat_interleave(len(ids) // len(texts), dim=0)
        assert torch.equal(ids[:, : prompts.shape[1]], prompts)
        ids = ids[:, batch.input_ids.shape[1] :]
    return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def predicted(predictor, task=None):
    return predictor.answer(predictor.requests([*map(Example, TEXTS)], task, max_new_tokens=5))


@pytest.mark.parametrize("name", tiny.WRITERS)
def test_every_method_generates_what_it_predicts(model, name):
    predictor = taught(model, name)
    task = "fruit" if predictor.method.needs_task_id else None
    live, tokenizer = live_model(predictor, task), batch_tokenizer(predictor.backbone)
    assert isinstance(live, transformers.PreTrainedModel)
    assert written(live, tokenizer, TEXTS) == [answer.text for answer in predicted(predictor, task)]


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
@pytest.mark.parametrize("name", UNLIKE_METHODS)
def test_beams_in_a_batch_are_those_of_each_row_alone(tiny_model, kind, name):
    predictor = taught(tiny_model(kind), name)
    live, tokenizer = live_model(predictor, None), batch_tokenizer(predictor.backbone)
    options = {"num_beams": 3, "num_return_sequences": 2, "repetition_penalty": 1.3}
    alone = [beam for text in TEXTS for beam in written(live, tokenizer, [text], **options)]
    assert written(live, tokenizer, TEXTS, **options) == alone


def test_a_batch_of_mixed_routes_is_routed_and_conditioned_once_and_gets_its_instruction(model, monkeypatch):
    predictor = taught(model, "routed", instruction="Answer briefly.")
    expected, method, calls = predicted(predictor), predictor.method, []
    assert [answer.task for answer in expected] == ["fruit", "beasts", None]
    for owner, name in ((method, "condition"), (predictor.router, "route")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda x, real=real, name=name, **more: calls.append(name) or real(x, **more))
    texts = written(live_model(predictor, None), batch_tokenizer(predictor.backbone), TEXTS)
    assert (texts, calls) == ([answer.text for answer in expected], ["route", "condition"])


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
@pytest.mark.parametrize("name", UNLIKE_METHODS)
def test_forward_gives_the_learner_s_logits_and_loss_at_the_caller_s_positions(tiny_model, kind, name):
    predictor = taught(tiny_model(kind), name, instruction="Answer briefly.")
    backbone, answer = predictor.backbone, predictor.tokens.encode_answer("sweet and sour")
    rows = [request.row for request in predictor.requests([*map(Example, TEXTS)])]
    rows = [replace(row, answer=answer) for row in rows]
    expected = tiny.logits(predictor.method, rows)
    prompts = [predictor.tokens.encode(Example(text), 512).prompt for text in TEXTS]
    for left in (False, True):
        if backbone.encoder_decoder:
            (ids, mask), labels = backbone.pad(prompts, left=left), torch.tensor([answer] * len(TEXTS))
        else:
            ids, mask = backbone.pad([prompt + answer for prompt in prompts], left=left)
            labels = ids.where(mask & (mask.flip(1).cumsum(dim=1).flip(1) <= len(answer)), -100)
        output = live_model(predictor, None)(ids, attention_mask=mask, labels=labels)
        assert output.logits.shape[:2] == labels.shape
        logits = output.logits.flatten(0, 1) if kind == "t5" else output.logits[:, :-1][labels[:, 1:] != -100]
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(output.loss, torch.nn.functional.cross_entropy(expected, backbone.targets(rows)))


@pytest.mark.parametrize("kind", ["t5", "llama", "gpt2"])
@pytest.mark.parametrize("name", UNLIKE_METHODS)
def test_a_caller_s_own_decoding_loop_keeps_its_route(tiny_model, kind, name):
    predictor = taught(tiny_model(kind), name)
    live, batch = live_model(predictor, None), encode(batch_tokenizer(predictor.backbone), TEXTS)
    expected = live.generate(**batch, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    start = {"decoder_input_ids": torch.zeros(len(TEXTS), 1, dtype=torch.long)} if kind == "t5" else {}
    first = live(**batch, **start, use_cache=True)
    predicted(predictor, "fruit")
    token = first.logits[:, -1:].argmax(dim=2)
    step = {"input_ids": token}
    if kind == "t5":
        step = {"decoder_input_ids": token, "encoder_outputs": (first.encoder_last_hidden_state,)}
    second = live(**step, **{CACHE: first[CACHE]})
    torch.testing.assert_close(second.logits[:, -1], expected.logits[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["routed", "l2p"])
def test_a_pipeline_answers_as_predict_does_and_the_learner_goes_on(tiny_model, tmp_path, monkeypatch, name):
    tiny.shorten_general_replies(monkeypatch, "drift", "rehearsal")

    def learn(learner, task):
        rows = [{"text": row["text"], "answer": f"{task} {index}"} for index, row in enumerate(tiny.rows(task, 12))]
        learner.learn(rows[2:], task, test=rows[:2], answers="text", epochs=1, lr=0.02)

    used, unused = (Learner.create(tmp_path / folder, tiny_model("llama"), name, **tiny.CPU) for folder in "ab")
    learn(used, "fruit")
    pipeline = transformers.pipeline("text-generation", model=used.model(), tokenizer=used.tokenizer)
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    replies = [output[0]["generated_text"][-1]["content"] for output in pipeline(chats, max_new_tokens=5, batch_size=3)]
    assert [text.strip() for text in replies] == [a["prediction"] for a in used.predict(TEXTS, max_new_tokens=5)]
    learn(used, "beasts")
    learn(unused, "fruit")
    learn(unused, "beasts")
    assert used.predict(TEXTS, max_new_tokens=5) == unused.predict(TEXTS, max_new_tokens=5)


def test_what_would_harm_the_learner_or_pass_the_base_model_off_as_it_is_refused(tiny_model, tmp_path):
    predictor = taught(tiny_model("llama"), "prog-prompt")
    for task, message in ((None, "must be told"), ("frut", "Did you mean")):
        with pytest.raises(InputError, match=message):
            live_model(predictor, task)
    live = live_model(predictor, "fruit")
    assert live.to("cpu").eval() is live
    embedded = torch.zeros(1, 2, 32)
    for call in (live.half, live.train, lambda: live.save_pretrained(tmp_path), lambda: live(inputs_embeds=embedded)):
        with pytest.raises(InputError):
            call()
    assert predictor.backbone.model.dtype == torch.float32
    ids = torch.tensor([[7, 8, 9]])
    assert live.generate(ids, max_length=6, min_new_tokens=3).shape == (1, 6)
