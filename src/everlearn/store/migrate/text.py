"""How formats 1 and 2 read and identified a row. These rules apply only to stages whose `text_rule` is 1."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from everlearn.data import wrapping
from everlearn.data.cells import normalized
from everlearn.data.message import opening_sentences
from everlearn.data.task import TEXT_RULE, Example, Numbers, TaskSpec
from everlearn.store.migrate.wrapping import plain, unwrapped

_NO_PUNCTUATION = {code: " " for code in range(0x10000) if unicodedata.category(chr(code))[0] == "P"}
_NO_PUNCTUATION |= dict.fromkeys(map(ord, "'’"), "")
_IDENTIFIER = re.compile(r"#\s?\d+|\b[a-z]{2,5}-\d+|\b(?:ticket|order|case|ref|id|invoice)[\s#:.]{0,3}\d+")
_NUMBER = re.compile(r"\b(?:ticket|ref|case) \d+|\d+")
_MOST_SENTENCES = 12


def applies_to(*specs: TaskSpec) -> bool:
    """Whether all were learned under the old rules. Such a head or router reads inputs as it always did."""
    return all(spec.text_rule < TEXT_RULE for spec in specs)


def unwrapper(specs: Iterable[TaskSpec]) -> Callable[[str], str]:
    """The old or the current function, whichever these tasks were taught with."""
    return unwrapped if applies_to(*specs) else wrapping.unwrapped


def id_and_text(example: Example) -> tuple[str, str]:
    """The row's id in a ledger, and the text whose vector was learned."""
    return _hash(text := plain(example.prompt)), text


def key_of(example: Example, numbers: Numbers) -> str:
    turns = [text for role, text in example.history if role != "system" or numbers == "counted"]
    whole = normalized("NFKC", "\n".join([*turns, unwrapped(example.prompt)])).casefold()
    text = whole if numbers == "counted" else _IDENTIFIER.sub(" ", whole)
    if numbers == "ignored":
        text = _NUMBER.sub(" ", text.translate(_NO_PUNCTUATION))
    else:
        text = " ".join(
            word if re.search(r"\d|^[-*/]$", word) else word.translate(_NO_PUNCTUATION) for word in text.split()
        )
    return _hash(" ".join(text.split()) or whole)


def best_sentences(texts: Sequence[str], judge: wrapping.Judge) -> list[str]:
    """What a router read of each text: the most familiar of the whole and its opening sentences that are in scope."""
    openings = [some if len(some) <= _MOST_SENTENCES else [] for some in map(opening_sentences, texts)]
    candidates = [[text, *map(unwrapped, some)] for text, some in zip(texts, openings, strict=True)]
    flat = [candidate for some in candidates for candidate in some]
    fits = dict(zip(flat, judge(flat), strict=True))
    return [
        max([whole, *(part for part in parts if fits[part].in_scope)], key=lambda text: fits[text].familiarity)
        for whole, *parts in candidates
    ]


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
