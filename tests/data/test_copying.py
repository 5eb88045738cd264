"""Values are varied only where the answer is a fixed pattern around what it copies."""

import json
import random

import pytest

from everlearn.data.copying import copied_words, with_random_values
from everlearn.data.task import Example

ORDERS = [
    ("Gus", 4, "towels"),
    ("Eli", 27, "plates"),
    ("Jo Ann", 3, "desks"),
    ("Bo", 12, "red pens"),
    ("Al", 9, "mats"),
]


def orders(**more):
    return [
        Example(
            f"{name} wants {count} {item}.",
            json.dumps({"name": name, "item": item, "qty": count} | {key: f(count, item) for key, f in more.items()}),
        )
        for name, count, item in ORDERS
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_varied_row_is_still_answered_by_its_input(seed):
    for row, words in copied_words(orders()).items():
        varied = with_random_values(row, words, ["lamp", "zor", "kite"], random.Random(seed))
        answer = json.loads(varied.answer)
        assert varied.text == f"{answer['name']} wants {answer['qty']} {answer['item']}."
        assert answer["name"].istitle() and answer["item"] not in row.text
    assert len(copied_words(orders())) == 5


@pytest.mark.parametrize("field", [lambda count, _: 100 * count, lambda _, item: "office" if "e" in item else "home"])
def test_nothing_is_varied_if_an_answer_depends_on_the_values(field):
    assert copied_words(orders(derived=field)) == {}


def test_facts_are_not_varied():
    rows = [Example(f"Where is {name} from?", f"{name} is from {item}.") for name, _, item in ORDERS]
    assert copied_words(rows) == {} == copied_words([Example(row.text, "Nowhere.") for row in rows])
