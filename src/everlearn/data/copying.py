"""Data augmentation for tasks that copy words from the input into a fixed pattern, such as extraction to JSON.

Trained on a few dozen rows, a model memorises the values that it saw, and writes one of them in place of a new value.
Training on the same rows with random values leaves copying as the only way to be right.
"""

import random
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from everlearn.data.task import PLAIN, Example

_WORD = re.compile(r"[^\W\d_]+|\d+")
_SLOT = "\0"
_ADJACENT_SLOTS = re.compile(r"\0(?:\W?\0)*")  # a value may have several words
_MIN_ROWS = 5


def copied_words(examples: Sequence[Example]) -> dict[Example, list[str]]:
    """Map each row to the words that its answer copies from its input.

    The result is empty unless the answers are identical apart from those words. If anything else in an answer varies,
    it may depend on the values, so they must not be changed.
    """
    if len(examples) < _MIN_ROWS or any(row.chat != PLAIN or len(row.replies()) != 1 for row in examples):
        return {}
    in_every_answer = set.intersection(*(_words(row.answer) for row in examples))
    copied = {row: sorted((_words(row.answer) & _words(row.text)) - in_every_answer) for row in examples}
    patterns = {
        _ADJACENT_SLOTS.sub(_SLOT, _replace_words(row.answer, dict.fromkeys(words, _SLOT)))
        for row, words in copied.items()
    }
    return copied if len(patterns) == 1 and _SLOT in patterns.pop() else {}


def vocabulary_words(tokens: Iterable[str]) -> list[str]:
    """Return the whole words among a tokenizer's tokens, which mark the start of a word with Ġ or ▁."""
    return sorted(token[1:] for token in tokens if re.fullmatch("[Ġ▁][a-z]{3,12}", token)) or ["word"]


def with_random_values(
    example: Example, words: Sequence[str], vocabulary: Sequence[str], rng: random.Random
) -> Example:
    """Replace each of `words`, in both the input and the answer, by a random word or number of the same form."""

    def random_value(word: str) -> str:
        if word.isdecimal():
            return str(rng.randrange(10 ** (len(word) - 1), 10 ** len(word)))
        # Some values span several tokens or end like the original, so that the model learns to copy a whole word.
        new = rng.choice(vocabulary) + rng.choice(["", "", word[-1].lower(), rng.choice(vocabulary)])
        if word.istitle():
            return new.capitalize()
        return new.upper() if word.isupper() else new

    values = {word: random_value(word) for word in words}
    return replace(example, text=_replace_words(example.text, values), answer=_replace_words(example.answer, values))


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text))


def _replace_words(text: str, values: dict[str, str]) -> str:
    return _WORD.sub(lambda match: values.get(match[0], match[0]), text)
