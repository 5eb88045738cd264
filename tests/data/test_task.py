from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn.data.task import Example, digest, hold_out, sample

quick = settings(derandomize=True, deadline=None, database=None)
rows = st.lists(st.builds(Example, st.text("abc", max_size=3), st.sampled_from("xyz")), max_size=40)


def numbered(count, answer=str):
    return [Example(f"row {index}", answer(index)) for index in range(count)]


@quick
@given(rows, st.integers(0, 50), st.integers(0, 5))
def test_hold_out_loses_no_row_shares_no_prompt_and_leaves_some_to_train_on(examples, count, seed):
    rest, held = hold_out(examples, count, seed)
    assert Counter(rest + held) == Counter(examples)
    assert not {row.prompt for row in rest} & {row.prompt for row in held}
    assert bool(rest) == bool(examples)
    assert hold_out(examples, count, seed) == (rest, held)


@quick
@given(st.integers(1, 60), st.integers(0, 70))
def test_hold_out_of_distinct_rows_is_exact(size, count):
    assert len(hold_out(numbered(size), count)[1]) == min(count, size - 1)


@quick
@given(st.lists(st.integers(2, 40), min_size=1, max_size=5), st.integers(0, 200))
def test_hold_out_leaves_every_label_a_training_row(sizes, count):
    labels = [str(label) for label, size in enumerate(sizes) for _ in range(size)]
    rest, _ = hold_out(numbered(len(labels), labels.__getitem__), count)
    assert {row.answer for row in rest} == set(labels)


def test_hold_out_keeps_the_labels_shares():
    _, held = hold_out(numbered(200, lambda index: "rare" if index < 40 else "common"), 30)
    assert Counter(row.answer for row in held) == {"rare": 6, "common": 24}


@quick
@given(st.integers(0, 40), st.integers(0, 50), st.integers(0, 50), st.integers(0, 5))
def test_samples_are_nested_and_in_order(size, count, more, seed):
    examples = numbered(size)
    small, large = sample(examples, count, seed), sample(examples, count + more, seed)
    assert len(small) == min(count, size)
    assert set(small) <= set(large)
    assert small == [row for row in examples if row in small]
    assert sample(examples, None) == examples


def test_the_rows_drawn_are_the_same_on_every_machine():
    assert [row.answer for row in sample(numbered(10), 3)] == ["1", "7", "8"]
    assert [row.answer for row in hold_out(numbered(10), 3)[1]] == ["1", "5", "8"]


@quick
@given(rows, rows)
def test_digests_are_equal_only_for_equal_rows(a, b):
    assert digest(a) == digest(iter(a))
    assert (digest(a) == digest(b)) == (a == b)
    assert (digest(a) == digest(a[::-1])) == (a == a[::-1])


def test_digest_covers_all_that_a_model_sees():
    row = Example("ab", "c")
    changes = [{}, {"text": "a", "answer": "bc"}, {"prefix": "!"}, {"suffix": "!"}, {"history": (("user", "hi"),)}]
    assert len({digest([replace(row, **change)]) for change in changes}) == len(changes)
