"""Whether answers are a closed set of labels."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from everlearn.caller import argument
from everlearn.data.examples.spelling import fold_label
from everlearn.data.phrases import numbered
from everlearn.data.task import Example
from everlearn.errors import InputError

_PRIVATE = re.compile(
    r"""
    \S@\S+\.\w | :// | \bwww\.             # an address
    | (\d[-\s()./]{0,2}){7}                # a phone, card or account number, or a date
    | \s\S*[.!?]["')]?$ | [。！？，؟]      # a sentence, by its punctuation
    | \s\S+\s+\S+\s                        # or by its length,
    | [\u0e00-\u0eff]{25} | [\u3040-\u30ff\u3400-\u9fff]{11}  # also in scripts that have no spaces
    """,
    re.VERBOSE,
)
_SENTENCE = re.compile(r"""\s\S+\s+\S*[.!।]["')]?$|\w{5}[。！]$""")


def are_labels(
    rows: Collection[tuple[int, Example]],
    unit: str,
    named_as_labels: bool,
    known: Collection[str],
    named_as_text: bool = False,
    in_chat: bool = False,
) -> bool:
    """Whether the numbered answers are labels. Labels are stored, so no row's own text may pass for one."""
    examples = [example for _, example in rows]
    keys = {answer: fold_label(answer) for answer in {example.answer for example in examples}}
    counts = Counter(keys[example.answer] for example in examples)
    old = set(map(fold_label, known))
    if old >= counts.keys():
        return True
    likely = named_as_labels or 2 * sum(counts[key] for key in old) >= len(examples)
    # Several wordings of a question share a reply, so a sentence that recurs is not thereby a label.
    # A learner whose labels are already sentences must be able to learn more of them.
    if (named_as_text or in_chat) and not likely and _are_sentences(keys) and not _are_sentences(known):
        return False
    # A row that was exported twice does not make its answer recur.
    inputs = Counter(key for key, *_ in {(keys[one.answer], one.history, one.prompt) for one in examples})
    recurring = {answer for answer, key in keys.items() if inputs[key] > 1 or key in old}
    odd = _unlike_labels(keys.keys() - recurring, recurring)
    strays = [number for number, example in rows if example.answer in odd]
    if strays and (not likely or 2 * len(strays) >= len(examples)):
        return False
    rest = {answer: counts[key] for answer, key in keys.items() if answer not in odd and key not in old}
    if not _closed(rest, len(examples) - len(strays), likely, named_as_text):
        return False
    if strays:
        raise InputError(
            f"The answers are labels, but on {numbered(unit, sorted(set(strays)))} there is one that no other input "
            "has and that looks like a sentence, a name or contact details. Labels are stored in the learner, so "
            f"correct or remove it. If it is a label, give {argument('answers', 'labels')}; if it is several, give "
            f"{argument('label_separator')}; if the answers are free text, give {argument('answers', 'text')}.",
            argument="answers",
            line=strays[0] if unit == "line" else None,
        )
    return True


def _are_sentences(answers: Collection[str]) -> bool:
    """Whether these distinct answers are prose: one is punctuated as a sentence, or most are as long as one."""
    texts = [answer for answer in answers if not answer.startswith(("{", "["))]
    if any(_SENTENCE.search(text[-200:]) for text in texts):
        return True
    return 2 * sum(_shape(text.rstrip(".!?。！？")) == "private" for text in texts) > len(answers)


def _unlike_labels(one_offs: set[str], recurring: set[str]) -> set[str]:
    """A rare label is a word or two, or is written as the recurring ones are."""
    usual = {"word", *map(_shape, recurring)}
    if len(usual) > 1:
        usual |= {"pair", "phrase"}
    shapes = {answer: _shape(answer) for answer in one_offs}
    if recurring or 2 * Counter(shapes.values())["word"] >= len(shapes):
        usual.add("pair")
    return {answer for answer, shape in shapes.items() if shape == "private" or shape not in usual}


def _shape(answer: str) -> str:
    if len(answer) > 80 or _PRIVATE.search(answer):
        return "private"
    words = answer.split()
    if any(word[0].isupper() for word in words[1:]):
        return "name"
    return {1: "word", 2: "pair"}.get(len(words), "phrase")


def _closed(counts: Mapping[str, int], rows: int, likely: bool, named_as_text: bool) -> bool:
    """The share of rows with an answer of their own estimates how often a new input needs a new answer."""
    lone, longest = [answer for answer, count in counts.items() if count == 1], max(map(len, counts), default=0)
    if not likely:
        # Short answers to questions recur too, so very many of them must be written as identifiers are.
        few = len(counts) <= 200 or not named_as_text or 2 * sum("_" in answer for answer in counts) > len(counts)
        return longest <= 50 and few and len(lone) <= max(0.05 * rows, rows >= 5)
    if 2 * len(lone) <= rows or rows <= 10:
        return longest <= 200
    # One example for each of many labels, unless these are first names, serial numbers or remarks.
    tags = sum(bool(re.fullmatch(r"[^\d\s]+", answer)) and (answer.islower() or "_" in answer) for answer in lone)
    return longest <= 200 and rows < 200 and 2 * tags > len(lone)
