"""Guesses whether answers are a closed set of labels or free text.

A learner stores its labels and no other text of a row. So mistaking free text for labels is the worse error: it
puts rows' contents on disk. In doubt, the guess is free text, which the user can overrule.
"""

import re
from collections import Counter
from collections.abc import Collection

from everlearn.caller import argument
from everlearn.data.examples.spelling import fold_label
from everlearn.data.phrases import numbered
from everlearn.data.task import Example
from everlearn.errors import InputError

_MAX_LABEL_LENGTH = 80  # characters
_MAX_ONE_OFF_SHARE = 0.05
_MANY_LABELS = 200
_TINY_FILE = 10  # rows

_PERSONAL_OR_PROSE = re.compile(
    r"""
    \S@\S+\.\w | :// | \bwww\.             # an address
    | (\d[-\s()./]{0,2}){7}                # a phone, card or account number, or a date
    | \s\S*[.!?]["')]?$ | [。！？，؟]      # a sentence, by its punctuation
    | \s\S+\s+\S+\s                        # or by having four words,
    | [\u0e00-\u0eff]{25} | [\u3040-\u30ff\u3400-\u9fff]{11}  # or by its length in scripts that have no spaces
    """,
    re.VERBOSE,
)
_SENTENCE_END = re.compile(r"""\s\S+\s+\S*[.!।]["')]?$|\w{5}[。！]$""")  # three words or more, and a full stop


def are_labels(
    rows: Collection[tuple[int, Example]],
    known: Collection[str],
    unit: str,
    *,
    named_as_labels: bool,
    are_replies: bool,
) -> bool:
    """Whether the answers of these numbered rows are labels, given the `known` labels of the learner.

    `named_as_labels` means a column such as `category`. `are_replies` means a chat, or a column such as `completion`.
    A few answers that look like a row's own text, among what should be labels, raise an error.
    """
    key_of = {answer: fold_label(answer) for answer in {example.answer for _, example in rows}}
    known_keys = set(map(fold_label, known))
    counts = Counter(key_of[example.answer] for _, example in rows)
    new_answers = {answer for answer, key in key_of.items() if key not in known_keys}
    one_offs = [answer for answer in new_answers if counts[key_of[answer]] == 1]

    # A row that was exported twice does not show that its answer is shared, so here count distinct inputs.
    distinct_rows = {(key_of[example.answer], example.history, example.prompt) for _, example in rows}
    n_inputs = Counter(key for key, _, _ in distinct_rows)
    shared = {answer for answer, key in key_of.items() if n_inputs[key] > 1 or key in known_keys}
    strays = _find_strays(key_of.keys() - shared, shared)
    stray_rows = [number for number, example in rows if example.answer in strays]

    labels_expected = named_as_labels or sum(counts[key] for key in known_keys) >= len(rows) / 2
    if not labels_expected:
        # Rule 1. With no hint of labels, the answers must be short and nearly all recur. The share of one-offs
        # estimates how often a future input would need an answer that is not in the set.
        are_short = all(len(answer) <= _MAX_LABEL_LENGTH for answer in new_answers)
        recur = len(one_offs) <= _MAX_ONE_OFF_SHARE * len(rows) or (len(one_offs) == 1 and len(rows) >= 5)
        # Rule 2. Replies also recur when a question is asked in several wordings, so they need more evidence.
        return are_short and recur and not strays and not (are_replies and _look_like_replies(key_of, known))

    # Rule 3. Where labels are expected, the answers are free text only if most are strays or one-offs.
    if stray_rows and len(stray_rows) >= len(rows) / 2:
        return False
    if len(one_offs) > len(rows) / 2 and not _may_be_one_shot_labels(one_offs, len(rows)):
        return False
    # Rule 4. A few strays among labels are probably mistakes, such as a note typed into the wrong column.
    if stray_rows:
        raise _strays_error(sorted(set(stray_rows)), unit)
    return True


def _find_strays(unshared: Collection[str], shared: Collection[str]) -> set[str]:
    """Return the answers that only one input has and that do not look like a rare label.

    A rare label resembles the common ones: it has at most one word more than the longest of them, and is capitalised
    like a name only if one of them is.
    """
    single_words = [answer for answer in unshared if len(answer.split()) == 1]
    common = shared
    if not shared and len(single_words) >= len(unshared) / 2:  # nothing recurs, so go by the majority
        common = single_words
    max_words = 1 + max((len(answer.split()) for answer in common), default=0)
    allow_names = any(map(_is_like_a_name, common))
    return {
        answer
        for answer in unshared
        if _is_personal_or_prose(answer)
        or len(answer.split()) > max_words
        or (_is_like_a_name(answer) and not allow_names)
    }


def _look_like_replies(answers: Collection[str], known: Collection[str]) -> bool:
    """Whether these distinct answers, although they recur, are better taken as replies to questions."""
    if _are_sentences(answers) and not _are_sentences(known):  # a learner may already have sentences for labels
        return True
    # Hundreds of short answers are facts, unless they are written as identifiers such as lost_card.
    return len(answers) > _MANY_LABELS and sum("_" in answer for answer in answers) <= len(answers) / 2


def _may_be_one_shot_labels(answers: Collection[str], n_rows: int) -> bool:
    """Whether answers that never recur could be one example of each label, and not names or serial numbers."""
    if n_rows <= _TINY_FILE:  # too few rows for labels to recur
        return True
    n_tags = sum(bool(re.fullmatch(r"[^\d\s]+", answer)) and (answer.islower() or "_" in answer) for answer in answers)
    return n_rows < _MANY_LABELS and n_tags > len(answers) / 2


def _are_sentences(answers: Collection[str]) -> bool:
    """Whether one of these distinct answers ends as a sentence does, or most are as long as one. JSON is not prose."""
    texts = [answer for answer in answers if not answer.startswith(("{", "["))]
    if any(_SENTENCE_END.search(text[-_MAX_LABEL_LENGTH:]) for text in texts):
        return True
    return sum(_is_personal_or_prose(text.rstrip(".!?。！？")) for text in texts) > len(answers) / 2


def _is_personal_or_prose(answer: str) -> bool:
    return len(answer) > _MAX_LABEL_LENGTH or bool(_PERSONAL_OR_PROSE.search(answer))


def _is_like_a_name(answer: str) -> bool:
    return any(word[0].isupper() for word in answer.split()[1:])


def _strays_error(numbers: list[int], unit: str) -> InputError:
    return InputError(
        f"The answers are labels, but on {numbered(unit, numbers)} there is one that no other input has and that "
        "looks like a sentence, a name or contact details. Labels are stored in the learner, so correct or remove "
        f"it. If it is a label, give {argument('answers', 'labels')}; if it is several, give "
        f"{argument('label_separator')}; if the answers are free text, give {argument('answers', 'text')}.",
        argument="answers",
        line=numbers[0] if unit == "line" else None,
    )
