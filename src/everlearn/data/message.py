"""What a user asked, apart from how it was wrapped. Splitting, routing and tasks of labels all read this."""

import re
from collections.abc import Callable
from dataclasses import replace

from everlearn.data.task import Example, TaskSpec
from everlearn.data.wrapping import says_something, unwrapped

_REFERS_BACK = re.compile(
    r"^\W*(?:and|but|or|so|also|then|now|ok|okay|yes|no|what about|how about)\b"
    r"|\b(?:it|that|this|those|these|them|they|one|ones|same|again|more|another|other|else|instead|too)\b",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n|\s\|\s")

Unwrap = Callable[[str], str]


def alone(example: Example, *, capitals: bool = False, unwrap: Unwrap = unwrapped) -> Example:
    """The last message with no wrapping, no earlier turn and, unless `capitals` count, no shouting."""
    text = example.text if example.prefix or example.suffix else unwrap(example.text)
    shouted = text.isupper() or (text.istitle() and text.count(" ") > 1)
    return replace(example, text=text.lower() if shouted and not capitals else text, history=())


def with_context(example: Example) -> str:
    """The last message, unwrapped. If it may be a follow-up, the turns that it leans on come before it."""
    turns = [(role, text) for role, text in (*example.history, ("user", example.prompt)) if role != "system"]
    asked = [index for index, (role, _) in enumerate(turns) if role == "user"]
    start = next((index for index in reversed(asked) if not follows_up(turns[index][1])), 0)
    return "\n".join(unwrapped(text) for _, text in turns[start:])


def follows_up(text: str, unwrap: Unwrap = unwrapped) -> bool:
    """Whether it may lean on the message before it, as "and the second one?" does."""
    text = unwrap(text)
    words = len(text.split())
    return len(text) <= 80 and (words <= 2 and len(text) <= 12 or words <= 10 and bool(_REFERS_BACK.search(text)))


def messages(example: Example, unwrap: Unwrap = unwrapped) -> list[Example]:
    """The last message and then, for as long as each may be a follow-up, the user's message before it."""
    found, earlier = [example], [text for role, text in example.history if role == "user"]
    while earlier and follows_up(found[-1].prompt, unwrap):
        found.append(Example(earlier.pop()))
    return [alone(message, unwrap=unwrap) for message in found]


def sentences(example: Example) -> list[str]:
    return [part.strip() for part in _SENTENCE_END.split(example.prompt) if says_something(part)]


def opening_sentences(text: str) -> list[str]:
    """Of a message of several sentences, those down to its first line of more than three words."""
    lines = text.split("\n")
    first = next((index for index, line in enumerate(lines) if len(line.split()) > 3), len(lines))
    return sentences(Example("\n".join(lines[: first + 1]))) if len(sentences(Example(text))) > 1 else []


def as_taught(example: Example, spec: TaskSpec, unwrap: Unwrap = unwrapped) -> Example:
    """What the model is shown. A label depends on no wrapping that was the same in all its task's rows."""
    if not spec.labels:
        return replace(example, chat=replace(example.chat, thinks=True)) if spec.thinks else example
    chat = replace(example.chat, tools="")  # which clients offer whatever the question, and no label calls
    message = alone(example, capitals=spec.capitals, unwrap=unwrap)
    return replace(message, history=example.history if spec.history else (), chat=chat)
