"""Rows that come and go, against each row alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch

from everlearn.data.task import Example
from everlearn.lm.batched import generate_all, make_engine
from everlearn.models.decoding import Decoding, SequenceState, engine
from everlearn.models.kv_cache import CacheBuffer


@pytest.mark.parametrize("seed", range(5))
def test_a_cache_buffer_holds_what_plain_lists_do(seed):
    rng, draw = random.Random(seed), lambda rows, tokens: torch.randn(rows, 2, tokens, 3)
    rows = [*draw(2, 4)]
    buffer = CacheBuffer(torch.stack(rows))
    for _ in range(200):
        if (pick := rng.random()) < 0.6:
            new = draw(len(rows), 1)
            rows = [torch.cat(pair, dim=1) for pair in zip(rows, new, strict=True)]
            buffer.append(new)
        elif pick < 0.8:
            new = draw(rng.randint(1, 3), rng.randint(1, 40))
            rows += new
            buffer.join(CacheBuffer(new.clone()))
        else:
            indices = rng.sample(range(len(rows)), rng.randint(1, len(rows)))
            rows = [rows[index] for index in indices]
            buffer.keep(indices, max(row.shape[1] for row in rows))
        assert buffer.states.shape[::2] == (len(rows), max(row.shape[1] for row in rows))
        assert all(torch.equal(held[:, -row.shape[1] :], row) for held, row in zip(buffer.states, rows, strict=True))


def routed(tiny_model, kind):
    method = tiny.method_on(tiny_model(kind), "routed")
    for task in ("fruit", "beasts"):
        tiny.teach(method, task, epochs=1)
    method.backbone.tokens.stop_ids = []
    return method


def random_requests(method, count):
    rng, tokens = random.Random(0), method.backbone.tokens
    for _ in range(count):
        row = tokens.encode(Example("tiger mango " * rng.randint(1, 9)), 300, "Say what this is. " * 4)
        yield (
            replace(row, task=rng.choice(["fruit", "beasts", None])),
            Decoding(max_new_tokens=rng.randint(1, 12), logprobs=0),
        )


@pytest.fixture
def passes(monkeypatch):
    seen, choose = [], engine.choose_tokens
    monkeypatch.setattr(engine, "choose_tokens", lambda rows, logits: seen.append([*rows]) or choose(rows, logits))
    return seen


SHARING = ["t5", "t5-relu", "gpt2", "llama", "qwen3", "qwen3_vl", "deepseek_v3", "llava"]


@pytest.mark.parametrize("kind", [*SHARING, "gemma3_text", "gemma4", "qwen3_5", "bart"])
def test_rows_of_any_route_write_what_they_do_alone(tiny_model, kind, passes):
    method = routed(tiny_model, kind)
    alone = [generate_all(method, [SequenceState(*request)], "")[0] for request in random_requests(method, 10)]
    running, sequences = make_engine(method), [SequenceState(*request) for request in random_requests(method, 10)]
    for sequence in sequences:
        running.add([sequence])
        for _ in range(2):
            if running.sequences:
                running.step()
    running.finish()
    assert (max(len({sequence.row.task for sequence in rows}) for rows in passes) == 3) == (kind in SHARING)
    together = generate_all(method, [SequenceState(*request) for request in random_requests(method, 10)], "")
    for expected, *batched in zip(alone, (sequence.result for sequence in sequences), together, strict=True):
        for result in batched:
            assert result.tokens == expected.tokens
            assert [value for value, _ in result.logprobs] == pytest.approx(
                [value for value, _ in expected.logprobs], abs=1e-3
            )


def test_a_short_row_does_not_wait_for_a_long_one_that_cannot_share_its_pass(tiny_model):
    method = routed(tiny_model, "gemma3_text")
    running, [(row, _)] = make_engine(method), random_requests(method, 1)
    long, short = (SequenceState(row, Decoding(max_new_tokens=limit)) for limit in (100, 20))
    running.add([long])
    running.add([short])
    while not short.done:
        running.step()
    assert len(long.result.tokens) <= 25  # three turns of eight, and its first token


def test_a_long_row_is_not_starved_by_short_ones_that_keep_coming(tiny_model):
    method = routed(tiny_model, "gemma3_text")
    running, [(row, _)] = make_engine(method), random_requests(method, 1)
    running.add([long := SequenceState(row, Decoding(max_new_tokens=30))])
    for _ in range(60):
        if len(running.sequences) < 2:
            running.add([SequenceState(row, Decoding(max_new_tokens=4))])
        running.step()
    assert long.done


def test_the_rows_being_answered_fit_their_budget(tiny_model, passes):
    method = routed(tiny_model, "llama")
    sequences = [SequenceState(*request) for request in random_requests(method, 20)]
    method.backbone.cache_tokens = budget = 4 * max(sequence.max_length for sequence in sequences)
    generate_all(method, sequences, "")
    assert budget / 2 < max(len(rows) * max(sequence.max_length for sequence in rows) for rows in passes) <= budget


def test_penalties_follow_their_formula(tiny_model):
    method = routed(tiny_model, "llama")
    [(row, _)] = random_requests(method, 1)
    decoding = Decoding(max_new_tokens=16, frequency_penalty=-0.3, presence_penalty=0.5, logprobs=2)
    [result] = generate_all(method, [SequenceState(row, decoding)], "")
    logits = tiny.logits(method, [replace(row, answer=tuple(result.tokens))])
    for index, (token, (logprob, likeliest)) in enumerate(zip(result.tokens, result.logprobs, strict=True)):
        scores, logs = logits[index].clone(), logits[index].log_softmax(dim=0)
        for earlier, count in Counter(result.tokens[:index]).items():
            scores[earlier] -= -0.3 * count + 0.5
        assert token == scores.argmax()
        assert logprob == pytest.approx(float(logs[token]), abs=1e-4) and [*likeliest] == logs.topk(2).indices.tolist()
    assert result.tokens != generate_all(method, [SequenceState(row, Decoding(max_new_tokens=16))], "")[0].tokens
