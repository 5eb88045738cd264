"""Mail, HTML, dashes and emoji on a real sentence encoder, with default settings. All rows are model-written."""

import pytest

from everlearn import Learner
from everlearn.data.wrapping import Assessment, drop_out_of_scope_parts

TRAIN = {
    "washer": [
        "The washer will not spin",
        "Water stays in the drum after the wash",
        "The washing machine leaks onto the floor",
        "My wash stopped halfway through the rinse",
        "The washer door is locked with my clothes inside",
        "Soap is left in the drawer after a wash",
        "The washer shakes loudly when it spins",
        "No water comes into the washing machine",
        "The wash cycle never finishes",
        "My clothes came out of the washer still soapy",
        "Washer four does not drain",
        "The washing machine only fills with cold water",
    ],
    "dryer": [
        "The dryer gives no heat",
        "My towels are still damp after an hour of drying",
        "The dryer smells of burning",
        "The lint filter in the dryer is torn",
        "The dryer drum does not turn",
        "The tumble dryer stops after two minutes",
        "The dryer scorched my shirt",
        "Dryer two blows only cold air",
        "The dryer door will not stay shut",
        "The tumble dryer squeaks as it turns",
        "Drying takes three rounds now",
        "The dryer gets far too hot",
    ],
    "payment": [
        "The card reader took my money twice",
        "The coin slot swallowed my coins",
        "My top-up never showed on the card",
        "I was charged but nothing started",
        "The change machine gave no coins back",
        "I would like my money back for a failed payment",
        "The app declines my bank card",
        "My balance dropped though I paid nothing",
        "The price charged was higher than the sign says",
        "I need a receipt for what I paid",
        "The terminal will not take contactless payment",
        "My prepaid credit has vanished",
    ],
}
TEST = {
    "washer": [
        "The washer is full of water and will not empty.",
        "The spin cycle on the washing machine never starts.",
        "Foam is pouring out of the washer.",
        "The washing machine stopped during the rinse.",
    ],
    "dryer": [
        "The dryer runs but my sheets stay wet.",
        "There is no warm air in the tumble dryer.",
        "The dryer makes a burning smell.",
        "The tumble dryer cuts out after a minute.",
    ],
    "payment": [
        "My bank card was charged two times.",
        "The slot kept my coins and gave no credit.",
        "The credit I paid for is not on my card.",
        "Please refund the payment that failed.",
    ],
}
COVERS = [
    "Please see the message below.\n\n-----Original Message-----\nFrom: Front desk\nSubject: Laundry room\n\n{}",
    "Passing this on from a tenant.\n\n----- Original Message -----\nFrom: Flat 2\n\n{}",
    "My answer is under your question.\n\nOn Monday, the help desk wrote:\n> What seems to be wrong?\n\n{}",
    "Hello laundry team,\n\nThank you for your help.\n{}",
]


def rows(texts, forms=("{}",)):
    return [
        {"text": forms[index % len(forms)].format(text), "label": label}
        for label, examples in texts.items()
        for index, text in enumerate(examples)
    ]


@pytest.fixture(scope="module")
def taught(small_encoder, tmp_path_factory):
    def learner_of(some_rows):
        (learner := Learner.create(tmp_path_factory.mktemp("desk"), small_encoder)).learn(some_rows, "task")
        return learner

    return learner_of


@pytest.fixture(scope="module")
def desk(taught):
    return taught(rows(TRAIN))


def test_a_request_under_a_cover_line_is_read(desk):
    result = desk.evaluate(rows(TEST, COVERS))
    assert result["score"] >= 100 * 11 / 12 and result["abstained"] <= 100 * 2 / 12


@pytest.mark.parametrize(
    "form",
    [
        "<html><head><style>.c0 {{ color: #330066; }}</style></head><body><p>{}</p><p>&nbsp;</p></body></html>",
        "{}\n\nOn Monday, the help desk wrote:\n> Your payment was refunded to your card.",
        "Dzień dobry,\n{}\nPozdrawiam,\nAnna Nowak",
    ],
)
def test_a_wrapped_request_gets_the_answer_of_the_bare_one(desk, form):
    bare, wrapped = (desk.predict([row["text"] for row in rows(TEST, [template])]) for template in ("{}", form))
    assert wrapped == [pytest.approx(answer, abs=1e-4) for answer in bare]
    assert not any(answer["abstained"] for answer in bare)


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("The dryer is fine.\nThanks,\nJo\n\nPS: I was charged twice", "The dryer is fine. PS: I was charged twice"),
        ("My wash stopped -- the dryer too", "My wash stopped -- the dryer too"),
    ],
)
def test_what_follows_a_sign_off_or_a_dash_is_read(desk, text, read):
    whole, expected, opening = desk.predict([text, read, " ".join(read.split()[:3])])
    assert whole == pytest.approx(expected, abs=1e-4) and whole != pytest.approx(opening, abs=1e-2)


def test_mails_with_one_cover_line_are_different_rows(taught):
    learner = taught(rows(TEST, COVERS))
    assert learner.status()["stages"][0]["train_rows"] == 12 and learner.evaluate(rows(TEST, COVERS))["score"] == 100


def test_spam_under_a_sign_off_is_spam(taught):
    plans = ("Can we meet", "I will call you", "Lunch is booked", "The report is due", "See you at the office")
    offers = ("Win a free phone", "Claim your cash prize", "Cheap pills on sale", "You won the lottery", "Get a loan")
    ham = [f"{plan} {when}." for plan in plans for when in ("on Monday", "tomorrow", "after the meeting", "at ten")]
    spam = [f"{offer} {how}!" for offer in offers for how in ("now", "- click here", "today only", "at this link")]
    [answer] = taught(rows({"ham": ham, "spam": spam})).predict(
        "See you on Monday.\nThanks,\nClaim your free prize now, click here to win cash!"
    )
    assert (answer["prediction"], answer["abstained"]) == ("spam", False)


@pytest.mark.parametrize(("confidence", "lines_read"), [(0.99, 2), (0.6, 1)])
def test_an_unfamiliar_line_is_read_if_it_decides_the_label(confidence, lines_read):
    def assess(texts):
        return [
            Assessment(-0.2, False, 1, confidence) if "crypto" in text else Assessment(-0.9, True, 0, 1.0)
            for text in texts
        ]

    lines = ["Lunch is booked.", "Double your crypto in a week"]
    [read] = drop_out_of_scope_parts(["\n".join(lines)], assess, one_sentence=True, quotations=False)
    assert read.splitlines() == lines[:lines_read]


def test_emoji_are_read(taught):
    things = ["my parcel", "the menu", "that haircut", "the bus ride", "our room", "the concert", "this update"]
    faces = {"pleased": "😍👍😊", "upset": "😡👎😞"}
    texts = {label: [f"{thing} {face}" for thing in things for face in emoji] for label, emoji in faces.items()}
    answers = taught(rows(texts)).predict(["the soup 😍", "the soup 😡"])
    assert [answer["prediction"] for answer in answers] == ["pleased", "upset"]
