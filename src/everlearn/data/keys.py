"""The two hashes that identify a row without storing its text.

A row's key is shared by its near-duplicates, which keeps them on one side of a train/test split. A row's id stands for
its exact text, so that a classifier can erase it. Learners store both, so changing either needs a new `TEXT_RULE`.
"""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from everlearn.data.cells import normalized
from everlearn.data.message import text_with_context
from everlearn.data.task import Example, Numbers, TaskSpec
from everlearn.data.wrapping import normalize_text, unwrap, without_names

_HASH_DIGITS = 16  # hexadecimal
_MAX_CONFLICTING_SHARE = 0.2  # of rows that may get one key despite different answers
_NO_PUNCTUATION = {code: " " for code in range(0x10000) if unicodedata.category(chr(code))[0] == "P"}
_NO_PUNCTUATION |= dict.fromkeys(map(ord, "'’"), "")
_IDENTIFIER = re.compile(r"#\s?\d+|\b[a-z]{2,5}-\d+|\b(?:ticket|order|case|ref|id|invoice)[\s#:.]{0,3}\d+")
_EMOTICON = re.compile(r"[:;]-?([()])")
_NUMBER = re.compile(r"\b(?:ticket|ref|case) \d+|\d+")


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_HASH_DIGITS]


def key_fraction(key: str) -> float:
    """Map a key or an id to a uniform number in [0, 1), for sampling that does not depend on the order of rows."""
    return int(key, 16) / 16**_HASH_DIGITS


def id_and_text(example: Example, spec: TaskSpec) -> tuple[str, str]:
    """Return a row's id, and the text that a classifier encodes for it.

    The id covers the whole input apart from case and spacing, so rows with one id have one vector. If the whole input
    is encoded, the id is just its hash, as in older formats. Otherwise the hash also covers the encoded text, so that
    it cannot equal an older id that stands for a different vector.
    """
    turns = [text for role, text in example.history if spec.history and role != "system"]
    whole = "\n".join(map(normalize_text, [*turns, example.prompt]))
    text = normalize_text(text_with_context(example) if turns else unwrap(example.prompt))
    return short_hash(text if text == whole else f"{text}\n{whole}"), text


def key_of(example: Example, numbers: Numbers) -> str:
    return short_hash(canonical_text(example, numbers))


def reply_keys(example: Example, spec: TaskSpec) -> list[str]:
    """Return the key of each prompt that the row trains a reply to. A chat may have several."""
    return [key_of(reply, spec.numbers) for reply in spec.replies(example)]


def canonical_text(example: Example, numbers: Numbers) -> str:
    """Return the input without what near-duplicates differ in: case, punctuation, greetings and signatures.

    `numbers` says what else goes. "counted" keeps all numbers and the system prompt, "amounts" drops the system prompt
    and identifiers such as ticket numbers, and "ignored" drops all other numbers too.
    """
    turns = [text for role, text in example.history if role != "system" or numbers == "counted"]
    whole = normalized("NFKC", "\n".join([*turns, without_names(example.prompt)])).casefold()
    whole = _EMOTICON.sub(lambda face: unicodedata.name(face[1]), whole)  # or it would be lost as punctuation
    text = whole if numbers == "counted" else _IDENTIFIER.sub(" ", whole)
    if numbers == "ignored":
        text = _NUMBER.sub(" ", text.translate(_NO_PUNCTUATION))
    else:  # keep the operators, signs and decimal points of arithmetic
        text = " ".join(
            word if re.search(r"\d|^[-*/]$", word) else word.translate(_NO_PUNCTUATION) for word in text.split()
        )
    return " ".join(text.split()) or whole


def choose_numbers(rows: Sequence[Example], labelled: bool) -> Numbers:
    """Choose the coarsest treatment of numbers under which keys still tell the rows apart.

    A treatment is too coarse if it gives one key to many rows with different answers, or leaves no label with two keys.
    Free text always keeps its amounts, or a later question about room 12 would replace one about room 11.
    """
    choices: tuple[Numbers, ...] = ("ignored", "amounts") if labelled else ("amounts",)
    for numbers in choices:
        rows_by_key, keys_by_label = defaultdict(list), defaultdict(set)
        for row in rows:
            key = key_of(row, numbers)
            rows_by_key[key].append(row)
            keys_by_label[row.answer if labelled else ""].add(key)
        n_conflicting = sum(len(group) for group in rows_by_key.values() if _depends_on_numbers(group, labelled))
        if max(map(len, keys_by_label.values())) > 1 and n_conflicting <= _MAX_CONFLICTING_SHARE * len(rows):
            return numbers
    return "counted"


def _depends_on_numbers(group: Sequence[Example], labelled: bool) -> bool:
    """Return whether rows that share a key have different answers because their numbers differ."""
    if labelled or len(group) == 1:
        return len({row.answer for row in group}) > 1
    pairs = {(canonical_text(row, "counted"), _without_copied_numbers(row)) for row in group}
    inputs, answers = ({*column} for column in zip(*pairs, strict=True))
    # If one input has several answers, they vary for some reason other than the numbers.
    return len(answers) > 1 and len(inputs) == len(pairs)


def _without_copied_numbers(row: Example) -> str:
    """Return the answer without the numbers that it repeats from the input."""
    in_input = set(re.findall(r"\d+", row.prompt))
    return re.sub(r"\d+", lambda number: "" if number[0] in in_input else number[0], row.answer)
