"""Unwrapping removes markup and fixed phrases, and never a word of the message. The examples are model-written."""

import time

import pytest

from everlearn.data.keys import key_of
from everlearn.data.task import Example
from everlearn.data.wrapping import (
    Assessment,
    drop_out_of_scope_parts,
    normalize_text,
    split_parts,
    unwrap,
    visible_text,
)

REQUEST, OTHER = "the dryer gives no heat", "my card was charged two times"


@pytest.mark.parametrize(
    "wrapping",
    [
        "Hi team, {}\nThanks!",
        "Hello,\r\n\r\n{}\r\n\r\nBest regards,\r\nSent from my iPhone",
        "Good morning! Hope you are doing well. {}, thank you in advance!",
        "Sehr geehrte Damen und Herren,\n{}\nMit freundlichen Grüßen",
        "Bonjour,\n{}\nMerci d'avance. Cordialement",
        "<html><head><style>p {{ margin: 0 }}</style></head><body><!-- x --><p class='a'>{}</p>&nbsp;</body></html>",
        'Hi,<div><br></div><div dir="ltr"><b>{}</b></div>',
    ],
)
def test_markup_and_fixed_phrases_are_removed_in_any_case(wrapping):
    text = wrapping.format(REQUEST)
    assert unwrap(text) == REQUEST and unwrap(text.upper()) == REQUEST.upper()


@pytest.mark.parametrize(
    "text",
    [
        "The food was great — service terrible",
        "Payment failed -- error 402",
        "Please see below.\n-----Original Message-----\nThe dryer is cold.",
        "My name is spelled wrong",
        "Great food. Thanks for nothing",
        "Hello Kitty backpack, never arrived",
        "List<String> is empty if a < b and c > d, says <jo@x.com>",
        "Why is <div>this</div> not centred?",
        "<script>alert(1)</script>",
        *["hello", "hello there", "Hello, Sam", "thanks, bye", "how do i say thanks, in french", "dear me"],
    ],
)
def test_words_of_the_message_stay(text):
    assert unwrap(text) == text


def test_what_follows_a_sign_off_stays():
    text = "The dryer is fine.\nThanks,\nJo\n\nPS: I was charged twice"
    assert normalize_text(unwrap(text)) == "the dryer is fine. jo ps: i was charged twice"


def test_html_keeps_what_a_person_sees_and_emoji_become_words():
    html = "<p>Ask <jo@x.com> &amp; Sam</p><img alt='50% off' src='a.png'><p>w<b>i</b>n 👍🏽</p>"
    assert normalize_text(unwrap(html)) == "ask <jo@x.com> & sam 50% off win thumbs up sign"


def test_emoji_are_named_alike_in_every_python():
    """Row hashes depend on it. Python 3.11 has Unicode 14, and the pink heart came in Unicode 15."""
    named = [char for char in map(chr, range(0x20000)) if visible_text(char) != char]
    assert len(named) == 1840
    assert unwrap("so\U0001fa77nice") == "so\U0001fa77nice"


def test_a_sentence_that_a_mail_program_wrapped_is_one_part():
    text = "I wrote to you last week about this order, and I really do not\nwant to cancel it. Sam"
    assert split_parts(text) == [text.replace("\n", " ").removesuffix(" Sam"), "Sam"]


def read(text, one_sentence=False, quotations=False):
    """Shorten with a fake model that scores a text by the share of its words that come from two known requests."""
    known, assessed = {*REQUEST.split(), *OTHER.split()}, []

    def assess(texts):
        assessed.extend(texts)
        shares = [sum(word.strip(".") in known for word in text.split()) / len(text.split()) for text in texts]
        return [Assessment(-share, share > 0.7) for share in shares]

    [reading] = drop_out_of_scope_parts([unwrap(text)], assess, one_sentence=one_sentence, quotations=quotations)
    assert len(assessed) == len(set(assessed))
    return reading, len(assessed)


def test_only_parts_that_are_out_of_scope_are_left_out():
    mail = f"Passing this on from a tenant.\n{REQUEST}\nThanks,\nJo Smith\n{OTHER}"
    assert read(mail)[0] == f"{REQUEST}\n{OTHER}"
    assert read(f"Hey Sam, {REQUEST} Thanks, Jo", one_sentence=True)[0] == REQUEST
    assert read("Nothing here is known. Nor here.")[0] == "Nothing here is known. Nor here."


def test_a_model_of_longer_rows_is_not_given_one_sentence_of_a_strange_paragraph():
    paragraph = f"This is about something else entirely. {REQUEST}."
    assert read(paragraph) == (paragraph, 1) and read(paragraph, one_sentence=True)[0] == f"{REQUEST}."


def test_a_familiar_text_or_a_single_sentence_is_assessed_once():
    for text in (f"{REQUEST}. Oh dear. {OTHER}", "what is the capital of Peru?"):
        assert read(text) == read(text, one_sentence=True) == (text, 1)


def test_a_familiar_mail_may_lose_a_name_but_no_sentence():
    known = f"{REQUEST}\n{OTHER}\n{REQUEST}"
    assert (
        read(f"{known}\nJo\nclaim your free prize now", one_sentence=True)[0] == f"{known}\nclaim your free prize now"
    )


@pytest.mark.parametrize("quotation", ["On Monday, Jo wrote:\n> {}", "-----Original Message-----\nFrom: Jo\n\n{}"])
def test_a_quotation_is_left_out_only_under_a_request(quotation):
    assert read(f"{REQUEST}\n\n{quotation.format(OTHER)}")[0] == REQUEST
    assert read(f"Please see below.\n\n{quotation.format(OTHER)}")[0] == OTHER
    assert OTHER in read(f"{REQUEST}\n\n{quotation.format(OTHER)}", quotations=True)[0]


@pytest.mark.parametrize(
    "piece", ["<a ", "<p><!--", "<p><style>", "<br><img alt='' ", "thanks, ", "hi, ", " ", "\n", "on x ", "😍", "Hi A "]
)
def test_a_long_run_of_anything_takes_linear_time(piece):
    text, started = f"hi {piece * 20_000} x", time.process_time()
    read(text, one_sentence=True)
    key_of(Example(text), "ignored")
    assert time.process_time() - started < 2
