"""Whether text is English, as far as the choice of a sentence encoder needs to know."""

import re
from collections.abc import Sequence

_START = 400  # characters
_MULTILINGUAL_SHARE = 0.1  # of the texts
_WORD = re.compile(r"[^\W\d_]+")
_ENGLISH = re.compile(
    "the|a|an|i|you|we|it|my|your|is|are|was|be|do|does|can|how|what|why|when|where|who|to|of|for|and|or|not|with|"
    "this|that|have|has|please|on|in|at|me|from|will|would"
)
# Common in German, Dutch, the Nordic and Romance languages, Polish, Czech, Turkish and Indonesian, and not in English.
_OTHER = re.compile(
    "ich|der|das|und|nicht|ist|ein|eine|mein|meine|meinen|wie|kann|bitte|wurde|ik|het|een|mijn|niet|jag|jeg|och|ikke|"
    "inte|je|le|les|mon|est|pas|une|pour|vous|el|los|las|que|por|una|mi|es|puedo|de|la|un|il|che|di|non|mio|sono|meu|"
    "minha|uma|eu|nao|nie|jest|czy|moje|jak|jsem|bir|ve|bu|ne|saya|yang|tidak|dan|bisa"
)


def is_non_latin(text: str) -> bool:
    """Whether most of its letters are not Latin ones."""
    if text.isascii():
        return False
    letters = [char for char in text[:_START] if char.isalpha()]
    return 2 * sum(char > "\u024f" and not "\u1e00" <= char <= "\u1eff" for char in letters) > len(letters)


def _is_foreign(text: str) -> bool:
    found = _WORD.findall(text[:_START])
    # A name, such as El Paso or José, says nothing of the language around it.
    words = [word.lower() for place, word in enumerate(found) if not (place and word.istitle())]
    other = sum(bool(_OTHER.fullmatch(word)) or not word.isascii() for word in words)
    return other > sum(bool(_ENGLISH.fullmatch(word)) for word in words) or is_non_latin(text)


def non_english_share(texts: Sequence[str]) -> float:
    return sum(map(_is_foreign, texts)) / len(texts)


def needs_multilingual(texts: Sequence[str]) -> bool:
    """Whether so many of the texts are not English that a default encoder should be a multilingual one."""
    return bool(texts) and non_english_share(texts) > _MULTILINGUAL_SHARE
