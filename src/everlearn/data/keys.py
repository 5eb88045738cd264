"""A row's key: a hash that its near-duplicates share. Stored learners hold keys, so this is part of the format."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from everlearn.data.cells import normalized
from everlearn.data.task import Example, Numbers, TaskSpec
from everlearn.data.wrapping import without_names

_SIZE = 16  # hexadecimal digits
_NO_PUNCTUATION = {code: " " for code in range(0x10000) if unicodedata.category(chr(code))[0] == "P"}
_NO_PUNCTUATION |= dict.fromkeys(map(ord, "'’"), "")
_IDENTIFIER = re.compile(r"#\s?\d+|\b[a-z]{2,5}-\d+|\b(?:ticket|order|case|ref|id|invoice)[\s#:.]{0,3}\d+")
_EMOTICON = re.compile(r"[:;]-?([()])")
_NUMBER = re.compile(r"\b(?:ticket|ref|case) \d+|\d+")


def key_of(example: Example, numbers: Numbers) -> str:
    return hashlib.sha256(gist(example, numbers).encode()).hexdigest()[:_SIZE]


def reply_keys(example: Example, spec: TaskSpec) -> list[str]:
    """Of every prompt that the row trains an answer to."""
    return [key_of(reply, spec.numbers) for reply in spec.replies(example)]


def gist(example: Example, numbers: Numbers) -> str:
    """The same for another case, other punctuation, a greeting, a system prompt or another ticket number."""
    turns = [text for role, text in example.history if role != "system" or numbers == "counted"]
    whole = normalized("NFKC", "\n".join([*turns, without_names(example.prompt)])).casefold()
    whole = _EMOTICON.sub(lambda face: unicodedata.name(face[1]), whole)  # or it would be lost as punctuation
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
    """Numbers count where rows that differ only in them have other answers, or where nothing else differs.

    In free text all but identifiers always count, or a later question about room 12 would replace one about room 11.
    """
    choices: tuple[Numbers, ...] = ("ignored", "amounts") if labelled else ("amounts",)
    for numbers in choices:
        groups, keys = defaultdict(list), defaultdict(set)
        for row in rows:
            groups[key := key_of(row, numbers)].append(row)
            keys[row.answer if labelled else ""].add(key)
        disputed = sum(len(group) for group in groups.values() if _depends_on_numbers(group, labelled))
        if max(map(len, keys.values())) > 1 and disputed <= 0.2 * len(rows):
            return numbers
    return "counted"


def _depends_on_numbers(group: Sequence[Example], labelled: bool) -> bool:
    """Of rows with one key. Free text that varies even for the same numbers does not depend on them."""
    if labelled or len(group) == 1:
        return len({row.answer for row in group}) > 1
    pairs = {(gist(row, "counted"), _without_echoes(row)) for row in group}
    return len({answer for _, answer in pairs}) > 1 and len(dict(pairs)) == len(pairs)


def _without_echoes(row: Example) -> str:
    """The answer, without the numbers that it repeats from the question."""
    asked = set(re.findall(r"\d+", row.prompt))
    return re.sub(r"\d+", lambda number: "" if number[0] in asked else number[0], row.answer)
