"""A row's key: a hash that its near-duplicates share. Stored learners hold keys, so this is part of the format."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from everlearn.data.table import normalized
from everlearn.data.task import Example, Numbers, TaskSpec
from everlearn.data.wrapping import unwrapped

_SIZE = 16  # hexadecimal digits
_NO_PUNCTUATION = {code: " " for code in range(0x10000) if unicodedata.category(chr(code))[0] == "P"}
_NO_PUNCTUATION |= dict.fromkeys(map(ord, "'’"), "")
_IDENTIFIER = re.compile(r"#\s?\d+|\b[a-z]{2,5}-\d+|\b(?:ticket|order|case|ref|id|invoice)[\s#:.]{0,3}\d+")
_NUMBER = re.compile(r"\b(?:ticket|ref|case) \d+|\d+")


def key_of(example: Example, numbers: Numbers) -> str:
    return hashlib.sha256(gist(example, numbers).encode()).hexdigest()[:_SIZE]


def reply_keys(example: Example, spec: TaskSpec) -> list[str]:
    """Of every prompt that the row trains an answer to."""
    return [key_of(reply, spec.numbers) for reply in spec.replies(example)]


def gist(example: Example, numbers: Numbers) -> str:
    """The same for another case, other punctuation, a greeting, a system prompt or another ticket number."""
    turns = [text for role, text in example.history if role != "system" or numbers == "counted"]
    whole = normalized("NFKC", "\n".join([*turns, unwrapped(example.prompt)])).casefold()
    text = whole if numbers == "counted" else _IDENTIFIER.sub(" ", whole)
    if numbers == "ignored":
        text = _NUMBER.sub(" ", text.translate(_NO_PUNCTUATION))
    else:  # signs and points are part of a sum
        text = " ".join(
            word if re.search(r"\d|^[-*/]$", word) else word.translate(_NO_PUNCTUATION) for word in text.split()
        )
    return " ".join(text.split()) or whole


def fraction(key: str) -> float:
    return int(key, 16) / 16**_SIZE


def choose_numbers(rows: Sequence[Example], labelled: bool) -> Numbers:
    """Numbers count where rows that differ only in them have other answers, or where nothing else differs."""
    for numbers in ("ignored", "amounts"):
        answers, keys = defaultdict(list), defaultdict(set)
        for row in rows:
            answers[key := key_of(row, numbers)].append(row.answer)
            keys[row.answer if labelled else ""].add(key)
        disputed = sum(len(group) for group in answers.values() if len(set(group)) > 1)
        echoes_its_number = numbers == "amounts" and not labelled
        if max(map(len, keys.values())) > 1 and (disputed <= 0.2 * len(rows) or echoes_its_number):
            return numbers
    return "counted"
