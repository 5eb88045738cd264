"""No row that is trained on, or nearly the same as one, is ever a test row."""

import random
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from everlearn.data.keys import key_of
from everlearn.data.message import follow_up_chain, is_follow_up
from everlearn.data.splits import KnownRows, split_task
from everlearn.data.task import Example
from everlearn.data.user_task import read_task
from everlearn.errors import InputError


def tickets(count, seed=0, labels=("open", "shut")):
    chance = random.Random(seed)
    texts = [" ".join("".join(chance.choices(string.ascii_lowercase, k=5)) for _ in range(4)) for _ in range(count)]
    return [{"text": text, "label": labels[n % len(labels)]} for n, text in enumerate(texts)]


def task_of(rows, test=None, seen=None, **sizes):
    return split_task(read_task("t", rows, test), seen, **sizes)


def texts(rows):
    return {row.text for row in rows}


def test_a_rows_side_depends_on_neither_the_other_rows_nor_their_order_nor_train_size(caplog):
    caplog.set_level("INFO", "everlearn")
    rows = tickets(1000)
    whole = task_of(rows)
    assert 120 < len(whole.test) < 180 and f"{len(whole.test)} of 1000 rows are held out" in caplog.text
    assert texts(task_of(rows[300:0:-1]).test) == texts(whole.test) & {row["text"] for row in rows[300:0:-1]}
    small = task_of(rows, train_size=10)
    assert (len(small.train), small.test) == (10, whole.test)
    assert 430 < len(task_of(tickets(10_000)).test) < 570


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(0, 99), st.integers(1, 4))
def test_however_a_file_grows_no_trained_row_is_held_out_and_every_label_is_taught(growth, seed, labels):
    rows, count, sides = tickets(80, seed, "abcd"[:labels]), 12, {}
    for more in growth:
        task = task_of(rows[: (count := count + more)], seen=KnownRows(sides))
        train, test = ({key_of(row, "ignored") for row in side} for side in (task.train, task.test))
        assert all(sides.get(key, True) for key in test) and not train & test
        assert {row.answer for row in task.train} == {row.answer for row in task.test} == set("abcd"[:labels])
        sides |= dict.fromkeys(test, True) | dict.fromkeys(train, False)


@pytest.mark.parametrize("answer", ["label", "reply"])
def test_near_duplicates_stay_together(answer):
    forms = ["{}", "{}!!", "Ticket #{n}: {}", "Hi team, {}. Thanks, Sam", "[AB-{n}] {}", "{} (order {n})"]
    rows = [
        {"text": form.format(row["text"].upper() if i % 2 else row["text"], n=7 * n + i)}
        | {answer: row["label"] if answer == "label" else f"We will look into {row['text']}, case {7 * n + i}."}
        for n, row in enumerate(tickets(60))
        for i, form in enumerate(forms)
    ]
    held = texts(task_of(rows).test)
    sides = [{row["text"] in held for row in rows[start : start + 6]} for start in range(0, 360, 6)]
    assert all(len(side) == 1 for side in sides) and {True} in sides


def test_a_typo_or_one_more_word_makes_no_other_row():
    forms = [str, "{} pls".format, "olly {}".format, lambda text: text[:7] + text[8:]]
    rows = [row | {"text": form(row["text"] + row["text"][::-1])} for row in tickets(60) for form in forms]
    held = texts(task_of(rows).test)
    assert {sum(row["text"] in held for row in rows[start : start + 4]) for start in range(0, 240, 4)} == {0, 4}
    assert 20 < len(held) < 60
    singles = tickets(600, 1)
    held = texts(task_of(rows + singles).test)  # a text is no likelier to be held out for having copies
    assert sum(row["text"] in held for row in rows) / 240 < 0.25 and sum(row["text"] in held for row in singles) > 70


def test_a_few_corrected_rows_are_trained_on_though_they_were_held_out():
    first = task_of(tickets(100))
    labels = {key_of(row, "ignored"): row.answer for row in (*first.train, *first.test)}
    known = KnownRows({key_of(row, "ignored"): True for row in first.test}, labels, ("open", "shut"))
    fixed = [{"text": row.text, "label": "shut"} for row in first.test if row.answer == "open"]
    assert texts(task_of(fixed + tickets(9, 1), seen=known).train) >= {row["text"] for row in fixed} > set()


def test_numbers_count_where_the_answer_depends_on_them():
    sums = [
        {"text": f"{a} {op} {b}", "answer": f"It is {eval(f'{a}{op}{b}')}."}
        for a in range(9)
        for b in range(9)
        for op in "+-"
    ]
    fever = [{"text": f"{who} has {n} degrees", "label": str(n > 38)} for n in range(30, 45) for who in ("he", "she")]
    for rows in (sums, fever):
        task = task_of(rows)
        assert len({key_of(row, task.spec.numbers) for row in (*task.train, *task.test)}) == len(rows)


def test_facts_that_differ_only_in_a_number_stay_different():
    first = [{"text": row["text"], "answer": f"The answer to {row['text']} is long."} for row in tickets(20)]
    numbers = read_task("t", first).spec.numbers  # which later months inherit
    assert key_of(Example("Who sits in room 11?"), numbers) != key_of(Example("Who sits in room 12?"), numbers)
    orders = [
        {"text": f"{verb} order {n}?", "answer": f"Order {n} arrives in {n + 100} hours."}
        for n in range(20)
        for verb in ("Where is", "When comes")
    ]
    numbers = read_task("t", orders).spec.numbers
    assert len({key_of(Example(row["text"]), numbers) for row in orders}) == len(orders)


def test_given_test_rows_that_were_trained_on_are_not_scored(caplog):
    fresh = tickets(2, 1, ["odd"])
    shouted = [row | {"text": row["text"].upper()} for row in tickets(2)]
    assert texts(task_of(tickets(20), shouted + fresh).test) == {row["text"] for row in fresh}
    assert "2 of 4 test rows are also training rows" in caplog.text and "of the test rows: 'odd'." in caplog.text
    assert task_of(tickets(20), tickets(20)) == task_of(tickets(20))


def test_free_text_needs_no_labels_and_no_extra():
    rows = [{"text": f"question {n}", "answer": f"A long reply that is only about case {n}."} for n in range(40)]
    spec = task_of(rows).spec
    assert (spec.labels, spec.metric) == (None, "text_overlap")


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        *[(name, tickets(9), "name must be printable") for name in ("", " ", "a\nb", None)],
        ("t", tickets(1), "too few rows"),
        ("t", tickets(1) * 9, "too few different rows"),
    ],
)
def test_a_bad_name_or_too_few_rows_is_refused(name, rows, message):
    with pytest.raises(InputError, match=message):
        split_task(read_task(name, rows))


def test_keys_are_part_of_the_format():
    row = Example("Hi, Ticket #12: où est my 2nd parcel? Thanks, Jo", history=(("system", "Be brief."),))
    assert [key_of(row, numbers) for numbers in ("ignored", "amounts", "counted")] == [
        "2fbe4a781099ccf6",
        "983a2d53655f5247",
        "0c18d8405ee852b7",
    ]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Card — lock now", "Card — refund wanted"),
        ("Payment failed -- no funds", "Payment failed -- card expired"),
        ("See you.\nThanks,\nSam", "See you.\nThanks,\nWIN CASH NOW"),
        ("See below.\n--- Original Message ---\nNo heat", "See below.\n--- Original Message ---\nNo water"),
        ("the soup 😍", "the soup 😡"),
        ("the soup :)", "the soup :("),
    ],
)
def test_different_rows_have_different_keys(first, second):
    assert key_of(Example(first), "ignored") != key_of(Example(second), "ignored")


def test_names_beside_formulas_and_markup_make_no_other_key():
    forms = ["{}", "Dear Ms. Lopez,\n{}\n\nKind regards,\nJo Smith", "HEY SAM, {} THANKS, JO", "<p>{}</p>"]
    assert len({key_of(Example(form.format("my parcel never came")), "ignored") for form in forms}) == 1


def test_only_what_may_be_a_follow_up_reaches_back():
    history = (("system", "Be brief."), ("user", "Old topic here"), ("user", "List three rivers"), ("user", "why?"))
    found = follow_up_chain(Example("And the second one?", history=history))
    assert [one.text for one in found] == ["And the second one?", "why?", "List three rivers"]
    assert not is_follow_up("my parcel never came")
