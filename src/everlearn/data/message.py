"""Extracts what the user asked from an example, leaving out greetings, earlier turns and capitalisation."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from everlearn.data import wrapping
from everlearn.data.task import Example, TaskSpec

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n|\s\|\s")
_REFERS_BACK = re.compile(
    r"^\W*(?:and|but|or|so|also|then|now|ok|okay|yes|no|what about|how about)\b"
    r"|\b(?:it|that|this|those|these|them|they|one|ones|same|again|more|another|other|else|instead|too)\b",
    re.IGNORECASE,
)

Unwrap = Callable[[str], str]


def last_message(example: Example, *, keep_case: bool = False, unwrap: Unwrap = wrapping.unwrap) -> Example:
    """Return the example unwrapped and without its earlier turns.

    Text in UPPER CASE or Title Case is lowercased, unless `keep_case` is set. A benchmark's prompt is not unwrapped.
    """
    text = example.text if example.prefix or example.suffix else unwrap(example.text)
    capitalised = text.isupper() or (text.istitle() and text.count(" ") > 1)
    if capitalised and not keep_case:
        text = text.lower()
    return replace(example, text=text, history=())


def model_input(example: Example, spec: TaskSpec, unwrap: Unwrap = wrapping.unwrap) -> Example:
    """Return the example as a language model sees it, in both training and prediction.

    Free text is left whole. A label task sees the unwrapped message, with earlier turns and capitalisation only if
    those varied among its training rows.
    """
    if not spec.labels:
        return replace(example, chat=replace(example.chat, thinks=True)) if spec.thinks else example
    chat = replace(example.chat, tools="")  # clients send their tools with every request, but a label calls none
    message = last_message(example, keep_case=spec.capitals, unwrap=unwrap)
    return replace(message, history=example.history if spec.history else (), chat=chat)


def is_follow_up(text: str, unwrap: Unwrap = wrapping.unwrap) -> bool:
    """Guess whether a message depends on the one before it, as "and the second one?" does."""
    text = unwrap(text)
    n_words = len(text.split())
    if n_words <= 2 and len(text) <= 12:
        return True
    return n_words <= 10 and len(text) <= 80 and bool(_REFERS_BACK.search(text))


def follow_up_chain(example: Example, unwrap: Unwrap = wrapping.unwrap) -> list[Example]:
    """Return the user's messages, newest first, back to the first one that is not a follow-up."""
    chain = [example]
    earlier = [text for role, text in example.history if role == "user"]
    while earlier and is_follow_up(chain[-1].prompt, unwrap):
        chain.append(Example(earlier.pop()))
    return [last_message(message, unwrap=unwrap) for message in chain]


def text_with_context(example: Example) -> str:
    """Return the unwrapped last message, preceded by the turns that it depends on if it is a follow-up."""
    turns = [(role, text) for role, text in (*example.history, ("user", example.prompt)) if role != "system"]
    user_turns = [index for index, (role, _) in enumerate(turns) if role == "user"]
    start = next((index for index in reversed(user_turns) if not is_follow_up(turns[index][1])), 0)
    return "\n".join(wrapping.unwrap(text) for _, text in turns[start:])


def split_sentences(example: Example) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(example.prompt) if wrapping.has_content(part)]


def opening_sentences(text: str) -> list[str]:
    """Return the sentences up to the end of the first line of more than three words, or none for a single sentence."""
    if len(split_sentences(Example(text))) <= 1:
        return []
    lines = text.split("\n")
    last = next((index for index, line in enumerate(lines) if len(line.split()) > 3), len(lines))
    return split_sentences(Example("\n".join(lines[: last + 1])))


def shorten_for_routing(
    texts: Sequence[str], assess: wrapping.Assessor, *, one_sentence: bool, quotations: bool, may_use_base_model: bool
) -> list[str]:
    """Apply `drop_out_of_scope_parts`, but cautiously if unrelated input should go to the base model.

    In that case an out-of-scope opening may be the real request, as in "Translate this: <an in-scope sentence>". So a
    shortened text is used only if it keeps the opening, and either is in scope or has lost no more than a name.
    """
    shortened = wrapping.drop_out_of_scope_parts(texts, assess, one_sentence=one_sentence, quotations=quotations)
    if not may_use_base_model:
        return shortened
    results = []
    for text, short, assessment in zip(texts, shortened, assess(shortened), strict=True):
        keeps_opening = any(short.split("\n")[0] in sentence for sentence in opening_sentences(text))
        safe = keeps_opening and (assessment.in_scope or wrapping.lacks_only_a_name(short, text))
        results.append(short if safe else text)
    return results
