"""Data augmentation for tasks that copy words from the input into a fixed pattern, such as extraction to JSON.

From a few dozen rows, a model learns the few values that it saw, and writes one of those in place of a new one.
Training on the same rows with other values leaves copying as the only way to be right.
"""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from everlearn.data.task import PLAIN, Example

_WORD = re.compile(r"[^\W\d_]+|\d+")
_SLOT = re.compile(r"\0(?:\W?\0)*")  # a value may have several words


def copied_words(examples: Sequence[Example]) -> dict[Example, list[str]]:
    """By row, the words that its answer copies. It is empty unless all the answers are the same apart from those.

    If anything else in an answer varies, it may depend on the values, which then must not be changed.
    """
    if len(examples) < 5 or any(row.chat != PLAIN or len(row.replies()) != 1 for row in examples):
        return {}
    answers_with = Counter(word for row in examples for word in set(_WORD.findall(row.answer)))
    copied = {
        row: sorted(
            word
            for word in set(_WORD.findall(row.answer)).intersection(_WORD.findall(row.text))
            if answers_with[word] < len(examples)
        )
        for row in examples
    }
    patterns = {_SLOT.sub("\0", _substituted(row.answer, dict.fromkeys(words, "\0"))) for row, words in copied.items()}
    return copied if len(patterns) == 1 and "\0" in patterns.pop() else {}


def vocabulary_words(tokens: Iterable[str]) -> list[str]:
    """The words in a tokenizer's vocabulary. Its tokens mark the start of a word with Ġ or ▁."""
    return sorted(token[1:] for token in tokens if re.fullmatch("[Ġ▁][a-z]{3,12}", token)) or ["word"]


def with_random_values(
    example: Example, words: Sequence[str], vocabulary: Sequence[str], rng: random.Random
) -> Example:
    """The row with each of `words` replaced by a random one of the same kind, in both its input and its answer."""

    def other(word: str) -> str:
        if word.isdecimal():
            return str(rng.randrange(10 ** (len(word) - 1), 10 ** len(word)))
        # Some are longer than one token, or end as the old value did, so that a word is copied to its end.
        new = rng.choice(vocabulary) + rng.choice(["", "", word[-1].lower(), rng.choice(vocabulary)])
        return new.capitalize() if word.istitle() else new.upper() if word.isupper() else new

    values = {word: other(word) for word in words}
    return replace(example, text=_substituted(example.text, values), answer=_substituted(example.answer, values))


def _substituted(text: str, values: dict[str, str]) -> str:
    return _WORD.sub(lambda match: values.get(match[0], match[0]), text)
