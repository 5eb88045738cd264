"""Rows that come and go, against each row alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch

from everlearn.data.task import Example
from everlearn.lm.batched import engine_of, write_all
from everlearn.models.decoding import Decoding, SequenceState, engine
from everlearn.models.kv_cache import CacheBuffer


@pytest.mark.parametrize("seed", range(5))
def test_slots_hold_what_plain_lists_do(seed):
    chance, draw = random.Random(seed), lambda rows, tokens: torch.randn(rows, 2, tokens, 3)
    rows = [*draw(2, 4)]
    slots = CacheBuffer(torch.stack(rows))
    for _ in range(200):
        if (pick := chance.random()) < 0.6:
            new = draw(len(rows), 1)
            rows = [torch.cat(pair, dim=1) for pair in zip(rows, new, strict=True)]
            slots.append(new)
        elif pick < 0.8:
            new = draw(chance.randint(1, 3), chance.randint(1, 40))
            rows += new
            slots.join(CacheBuffer(new.clone()))
        else:
            places = chance.sample(range(len(rows)), chance.randint(1, len(rows)))
            rows = [rows[place] for place in places]
            slots.keep(places, max(row.shape[1] for row in rows))
        assert slots.states.shape[::2] == (len(rows), max(row.shape[1] for row in rows))
        assert all(torch.equal(held[:, -row.shape[1] :], row) for held, row in zip(slots.states, rows, strict=True))


def routed(tiny_model, kind):
    method = tiny.method_on(tiny_model(kind), "routed")
    for task in ("fruit", "beasts"):
        tiny.teach(method, task)
    method.backbone.tokens.stop_ids = []
    return method


def asked(method, count):
    chance, tokens = random.Random(0), method.backbone.tokens
    for _ in range(count):
        row = tokens.encode(Example("tiger mango " * chance.randint(1, 9)), 300, "Say what this is. " * 4)
        yield (
            replace(row, task=chance.choice(["fruit", "beasts", None])),
            Decoding(max_new_tokens=chance.randint(1, 24), logprobs=0),
        )


@pytest.fixture
def passes(monkeypatch):
    seen, choose = [], engine.choose_tokens
    monkeypatch.setattr(engine, "choose_tokens", lambda rows, logits: seen.append([*rows]) or choose(rows, logits))
    return seen


SHARING = ["t5", "t5-relu", "gpt2", "llama", "qwen3", "deepseek_v3", "llava"]


@pytest.mark.parametrize("kind", [*SHARING, "gemma3_text", "gemma4", "qwen3_5", "bart"])
def test_rows_of_any_route_write_what_they_do_alone(tiny_model, kind, passes):
    method = routed(tiny_model, kind)
    alone = [write_all(method, [SequenceState(*one)], "")[0] for one in asked(method, 10)]
    running, writers = engine_of(method), [SequenceState(*one) for one in asked(method, 10)]
    for writer in writers:
        running.add([writer])
        for _ in range(2):
            if running.sequences:
                running.step()
    running.finish()
    assert (max(len({one.row.task for one in rows}) for rows in passes) == 3) == (kind in SHARING)
    together = write_all(method, [SequenceState(*one) for one in asked(method, 10)], "")
    for expected, *found in zip(alone, (writer.result for writer in writers), together, strict=True):
        for one in found:
            assert one.tokens == expected.tokens
            assert [own for own, _ in one.logprobs] == pytest.approx([own for own, _ in expected.logprobs], abs=1e-3)


def test_a_short_row_does_not_wait_for_a_long_one_that_cannot_share_its_pass(tiny_model):
    method = routed(tiny_model, "gemma3_text")
    running, [(row, _)] = engine_of(method), asked(method, 1)
    long, short = (SequenceState(row, Decoding(max_new_tokens=most)) for most in (100, 20))
    running.add([long])
    running.add([short])
    while not short.done:
        running.step()
    assert len(long.result.tokens) <= 25  # three turns of eight, and its first token


def test_a_long_row_is_not_starved_by_short_ones_that_keep_coming(tiny_model):
    method = routed(tiny_model, "gemma3_text")
    running, [(row, _)] = engine_of(method), asked(method, 1)
    running.add([long := SequenceState(row, Decoding(max_new_tokens=30))])
    for _ in range(60):
        if len(running.sequences) < 2:
            running.add([SequenceState(row, Decoding(max_new_tokens=4))])
        running.step()
    assert long.done


def test_the_rows_being_answered_fit_their_budget(tiny_model, passes):
    method = routed(tiny_model, "llama")
    writers = [SequenceState(*one) for one in asked(method, 20)]
    method.backbone.cache_tokens = budget = 4 * max(writer.max_length for writer in writers)
    write_all(method, writers, "")
    assert budget / 2 < max(len(rows) * max(one.max_length for one in rows) for rows in passes) <= budget


def test_penalties_follow_their_formula(tiny_model):
    method = routed(tiny_model, "llama")
    [(row, _)] = asked(method, 1)
    decoding = Decoding(max_new_tokens=16, frequency_penalty=-0.3, presence_penalty=0.5, logprobs=2)
    [found] = write_all(method, [SequenceState(row, decoding)], "")
    logits = tiny.logits(method, [replace(row, answer=tuple(found.tokens))])
    for place, (token, (own, likeliest)) in enumerate(zip(found.tokens, found.logprobs, strict=True)):
        scores, logs = logits[place].clone(), logits[place].log_softmax(dim=0)
        for earlier, count in Counter(found.tokens[:place]).items():
            scores[earlier] -= -0.3 * count + 0.5
        assert token == scores.argmax()
        assert own == pytest.approx(float(logs[token]), abs=1e-4) and [*likeliest] == logs.topk(2).indices.tolist()
    assert found.tokens != write_all(method, [SequenceState(row, Decoding(max_new_tokens=16))], "")[0].tokens
