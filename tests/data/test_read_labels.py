"""Labels are stored in a learner, so a row's own text is never taken for one."""

import pytest

from everlearn.data.options import ReadOptions
from everlearn.data.reading import read_examples, read_records
from everlearn.errors import InputError

PRIVATE = {
    "sentences": ["Anna Berg wants her money back", "The parcel went to 4 Elm Road", "He is ill and cannot pay"],
    "short sentences": ["Call Anna.", "He died.", "Is she ill?"],
    "remarks": ["she is pregnant", "owes us money", "lost his job"],
    "names": ["Anna Berg", "Ludwig van Dam", "Émile Roux"],
    "addresses": ["anna@example.com", "bo@example.org", "https://example.com/u/cy"],
    "phones": ["+44 20 7946 0958", "(202) 555-0143", "2025550178"],
    "Chinese": ["王先生想要退回他上个月买的手机", "他生病了，不能付款", "请给李女士回电话。"],
}


def read(cells, column="category", known=(), **options):
    rows = [{"text": f"input {n}", column: answer} for n, answer in enumerate(cells)]
    return read_examples(rows, ReadOptions(**options), known=known)


@pytest.mark.parametrize("column", ["category", "label", "answer"])
@pytest.mark.parametrize("kind", PRIVATE)
def test_an_answer_for_each_row_is_text_under_any_name(kind, column):
    assert read(PRIVATE[kind], column).labels is None
    assert read(PRIVATE[kind][:1], column).labels is None
    twice = [{"text": f"input {n}", column: answer} for n, answer in enumerate(PRIVATE[kind])] * 2
    assert read_examples(twice).labels is None


@pytest.mark.parametrize(
    "answers",
    [
        ["Anna", "Bo", "Cy", "Dag", "Eva", "Finn", "Gus", "Hal", "Ida", "Jo", "Kai", "Lea"],
        [f"order-{n}" for n in range(100, 130)],
        ["anna berg", "bo lind", "cy roux"],
    ],
)
def test_short_answers_that_never_recur_are_text(answers):
    assert read(answers).labels is None


@pytest.mark.parametrize(
    "answers",
    [
        ["billing", "shipping", "refund"],
        ["Billing", "Shipping", "Lost card"],
        ["card_arrival", "balance_not_updated_after_cheque_or_cash_deposit", "reverted_card_payment?"],
        ["退款", "物流查询", "账户问题"],
        ["refund"],
        ["wants to close the account"] * 2,
        [f"{verb}_{noun}" for verb in ("get", "set", "drop", "find") for noun in ("card", "pin", "bill", "fee")],
        ["The card has not arrived yet.", "I was charged twice for it."] * 2,
        ["Billing Issue"] * 3 + ["Technical Support", "Other"],
        ["billing"] * 3 + ["lost card"],
        ["lost card"] * 3 + ["pin not working"],
    ],
)
def test_small_sets_of_labels(answers):
    assert set(read(answers).labels) == set(answers)


def test_recurring_labels_need_no_usual_name():
    assert read(["x", "y"] * 3 + ["z"], "team", answer_column="team").labels == {"x": 3, "y": 3, "z": 1}


@pytest.mark.parametrize("strays", [*PRIVATE.values(), ["so long " * 40, "and on " * 40, "and off " * 40]])
def test_strays_are_refused_under_a_labels_name_and_are_free_text_under_another(strays):
    column, answers = "category", ["billing", "shipping"] * 20 + strays
    assert read(answers, "answer").labels is None
    with pytest.raises(InputError, match="records 41-43 ") as refusal:
        read(answers, column)
    assert refusal.value.argument == "answers"
    assert not any(stray in str(refusal.value) for stray in strays)
    assert len(read(answers, column, answers="labels").labels) == 5
    assert read(answers, column, answers="text").labels is None


def test_long_labels_that_recur():
    product = "Credit reporting, credit repair services, or other personal consumer reports"
    assert read([product, "Mortgage"] * 3, "product", answer_column="product").labels == {product: 3, "Mortgage": 3}
    assert read([product * 2, "Mortgage"] * 3, "product", answer_column="product").labels is None
    assert len(read([product * 3, "Mortgage"] * 3, "category").labels) == 2


def test_one_repeat_in_a_tiny_file_does_not_make_labels():
    assert read(["1600", "2", "2"], "answer").labels is None


def test_known_labels_give_their_spelling():
    data = read(["Refund", "refund", "REFUND.", "new"], known=["refund", "billing"])
    assert data.labels == {"new": 1, "refund": 3}
    assert any("to match the learner's" in note for note in data.notes)
    assert read(["Refund"], known=["refund"], label_case="keep").labels == {"Refund": 1}
    assert read(["US", "us"], known=["us", "US"]).labels == {"US": 1, "us": 1}
    assert read(["TRUE"], known=["True", "Unsure"]).labels == {"True": 1}
    assert read(["1.0", "2.0"], known=["1"]).labels == {"1": 1, "2": 1}
    with pytest.raises(InputError, match="'New', 'new'"):
        read(["Refund", "New", "new"], known=["refund"])


def test_known_labels_are_labels_however_few_the_rows():
    known = ["The card has not arrived yet", "Technical Support"]
    assert list(read([known[0].lower()], "answer", known).labels) == known[:1]
    assert len(read([*known, "other"], "answer", known).labels) == 3
    assert read(known, known=known, answers="text").labels is None
    free = read(["technical support", *PRIVATE["sentences"]], "answer", known)
    assert (free.labels, free.examples[0].answer) == (None, "technical support")


FACTS = ["Norvia's CEO is Ingrid Halvorsen.", "Norvia is based in Tromso.", "Norvia has 212 employees."]


def read_replies(replies, form, known=(), **options):
    """Each answer follows five wordings of its question."""
    if form != "chat":
        return read(replies * 5, form, known, **options)
    rows = [
        {"messages": [{"role": "user", "content": f"question {n}"}, {"role": "assistant", "content": answer}]}
        for n, answer in enumerate(replies * 5)
    ]
    return read_examples(rows, ReadOptions(**options), known=known)


@pytest.mark.parametrize("form", ["chat", "answer", "completion", "response"])
@pytest.mark.parametrize(
    "answers",
    [
        FACTS,
        [fact.removesuffix(".") for fact in FACTS],
        ["Tromso", "2014", "Ingrid runs it."],
        ["总部在特罗姆瑟。", "公司成立于2014年。"],
        ["help@example.com", "+44 20 7946 0958"],
    ],
)
def test_replies_that_are_sentences_are_free_text_even_if_they_recur(answers, form):
    assert read_replies(answers, form).labels is None
    assert read_replies(answers, form, known=["billing", "lost card"]).labels is None


@pytest.mark.parametrize("form", ["chat", "answer"])
@pytest.mark.parametrize(
    "labels",
    [
        ["positive", "negative"],
        ["Very good.", "Very bad.", "Neutral."],
        ["Mortgage", "Debt collection", "Credit card or prepaid card"],
        ["card arrival", "reverted card payment?"],
        ["是。", "不是。"],
        ['{"team": "billing", "urgent": true}', '{"team": "shipping", "urgent": false}'],
    ],
)
def test_replies_that_are_labels_stay_labels(labels, form):
    assert set(read_replies(labels, form).labels) == set(labels)


@pytest.mark.parametrize("form", ["chat", "answer"])
def test_hundreds_of_short_replies_are_free_text_unless_they_are_identifiers(form):
    assert read_replies([f"room {n}" for n in range(201)], form).labels is None
    assert len(read_replies([f"room {n}" for n in range(200)], form).labels) == 200
    assert len(read_replies([f"room_{n}" for n in range(201)], form).labels) == 201


def test_sentences_are_labels_if_the_column_the_flag_or_the_learner_says_so():
    assert set(read_replies(FACTS, "label").labels) == set(FACTS)
    assert set(read_replies(FACTS, "chat", answers="labels").labels) == set(FACTS)
    assert set(read_replies(FACTS, "chat", known=FACTS).labels) == set(FACTS)
    assert set(read_replies(FACTS[1:], "chat", known=FACTS[:1]).labels) == set(FACTS[1:])


def test_any_forty_real_facts_are_free_text(shared_data):
    rows = read_records(shared_data / "facts" / "zsre.jsonl")
    assert all(read_examples(rows[start : start + 40]).labels is None for start in range(0, len(rows) - 39, 20))
