"""Metrics that give partial credit to free text. Each returns a score from 0 to 1."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache
from statistics import fmean

from rapidfuzz.distance import Indel

# Thai, Lao, Burmese, Khmer, kana and Chinese characters put no spaces between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
_WORD = re.compile(f"[{_UNSPACED}]|[^ {_UNSPACED}]+")
_PY150_LITERAL = re.compile(r"<(?:STR|NUM|CHAR)_LIT:(.*?)>|<(?:STR|CHAR)_LIT>")

NGrams = Counter[tuple[str, ...]]


def text_overlap(prediction: str, reference: str) -> float:
    """Return ROUGE-L without stemming. A reference with no words, such as an emoji, must be matched exactly."""
    if words := _words(reference):
        return Indel.normalized_similarity(_words(prediction), words)
    return prediction.strip() == reference.strip()


def rouge_l(prediction: str, reference: str) -> float:
    """Return the F1 of the longest common subsequence of word stems. On ASCII text it equals Google's rouge-score."""
    stem = _stemmer()
    predicted, expected = (
        [stem(word) if len(word) > 3 else word for word in _words(text)] for text in (prediction, reference)
    )
    return Indel.normalized_similarity(predicted, expected) if expected else 0.0


def edit_similarity(prediction: str, reference: str) -> float:
    """Return 2 * LCS / total length over characters, rounded to 0.01, after filling in Py150's literal placeholders."""
    predicted, expected = (
        _PY150_LITERAL.sub(r"\1", text.strip().replace("<NUM_LIT>", "0")) for text in (prediction, reference)
    )
    return round(100 * Indel.normalized_similarity(predicted, expected)) / 100


def sari(prediction: str, reference: str, *, source: str) -> float:
    """Return SARI (Xu et al. 2016) for a single reference. 0/0 counts as 1, as in Hugging Face's version."""
    tokenise = _tokeniser()
    texts = [tokenise(text.lower()).split() for text in (source, prediction, reference)]
    return fmean(part for n in (1, 2, 3, 4) for part in _sari_parts(*(_ngrams(words, n) for words in texts)))


def _sari_parts(source: NGrams, predicted: NGrams, expected: NGrams) -> tuple[float, float, float]:
    """Return the F1 of kept n-grams, the precision of deleted ones, and the F1 of added ones."""
    kept, deleted = source & predicted, source - predicted
    correctly_kept, correctly_deleted = kept & expected, deleted - expected
    added, to_add = predicted.keys() - source.keys(), expected.keys() - source.keys()
    return (
        _f1(_precision(correctly_kept, kept), _ratio(correctly_kept.total(), (source & expected).total())),
        _precision(correctly_deleted, deleted),
        _f1(_ratio(len(added & to_add), len(added)), _ratio(len(added & to_add), len(to_add))),
    )


def _ngrams(words: list[str], n: int) -> NGrams:
    return Counter(tuple(words[start : start + n]) for start in range(len(words) - n + 1))


def _precision(correct: NGrams, chosen: NGrams) -> float:
    return _ratio(sum(correct[gram] / count for gram, count in chosen.items()), len(chosen))


def _ratio(part: float, whole: int) -> float:
    return part / whole if whole else 1.0


def _f1(precision: float, recall: float) -> float:
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _words(text: str) -> list[str]:
    """Split text into lower-case runs of letters, marks and digits, or single characters in scripts without spaces."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall("".join(char if unicodedata.category(char)[0] in "LMN" else " " for char in folded))


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.porter import PorterStemmer

    return lru_cache(2**16)(PorterStemmer().stem)


@cache
def _tokeniser() -> Callable[[str], str]:
    from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

    return Tokenizer13a()
