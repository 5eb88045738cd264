"""Detects text that is not English, to choose a sentence encoder or to reject a file that it cannot read."""

import functools
import random
from collections.abc import Sequence
from typing import Any

_MAX_CHARACTERS = 400
_MAX_SAMPLE = 1000
_MULTILINGUAL_SHARE = 0.1
_NO_LANGUAGE = "zxx"  # the ISO 639 code for identifiers, markup and the like
# The detector's top guess is wrong for half of all two-word English texts, so English must be positively unlikely.
# This is under half of what a uniform guess over its 140 languages gives.
_MAX_ENGLISH_PROBABILITY = 0.003


def is_non_latin(text: str) -> bool:
    """Return whether most letters are outside the Latin script. This loads no model, so it suits prediction."""
    if text.isascii():
        return False
    letters = [char for char in text[:_MAX_CHARACTERS] if char.isalpha()]
    n_non_latin = sum(char > "\u024f" and not "\u1e00" <= char <= "\u1eff" for char in letters)
    return n_non_latin > len(letters) / 2


def non_english_share(texts: Sequence[str]) -> float:
    """Estimate the share of the texts that are clearly not English, from a sample if there are many."""
    if len(texts) > _MAX_SAMPLE:
        texts = random.Random(0).sample(texts, _MAX_SAMPLE)
    return sum(map(_is_non_english, texts)) / len(texts)


def needs_multilingual(texts: Sequence[str]) -> bool:
    """Return whether so many texts are not English that the default encoder should be a multilingual one."""
    return bool(texts) and non_english_share(texts) > _MULTILINGUAL_SHARE


def _is_non_english(text: str) -> bool:
    if is_non_latin(text):
        return True
    ranking = _detector().rank(text[:_MAX_CHARACTERS].lower())  # (language, probability), likeliest first
    return ranking[0][0] != _NO_LANGUAGE and dict(ranking)["en"] < _MAX_ENGLISH_PROBABILITY


@functools.cache
def _detector() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier  # loading it takes 0.7 s and 100 MB

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
