"""Whether answers are a closed set of labels, and one spelling for each."""

import re
from collections import Counter, defaultdict

from everlearn.data.table import Reading, normalized, quoted
from everlearn.errors import InputError

_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?([eE]\+0+)?", re.ASCII)


def are_labels(answers: Counter[str], named_as_labels: bool) -> bool:
    """Under a name such as "label" they are unless they plainly cannot be. Others must be short and recur."""
    if (longest := max(map(len, answers))) > 200:
        return False
    counts: Counter[str] = Counter()
    for answer, count in answers.items():
        counts[_folded(answer)] += count
    rows = answers.total()
    # The share of rows with an answer of their own estimates how often a new input needs a new answer.
    unseen = sum(count == 1 for count in counts.values()) / rows
    if named_as_labels:
        return rows < 200 or unseen <= 0.5
    # Labels are stored, so a sentence that only one row has must never be taken for one.
    personal = any(count == 1 and len(answer.split()) > 3 for answer, count in answers.items())
    return longest <= 50 and unseen <= 0.05 and len(counts) <= 200 and not personal


def respell(answers: Counter[str], reading: Reading, notes: list[str]) -> dict[str, str]:
    """The new spelling of each label that needs one."""
    if reading.label_case == "keep":
        return {}
    # Spreadsheets and pandas write a truth value as TRUE or True, and a whole number as 1.0.
    if all(label.lower() in ("true", "false") for label in answers):
        spelled, how = {label: label.lower() for label in answers}, "true and false in lower case"
    elif all(map(_WHOLE_NUMBER.fullmatch, answers)):
        spelled = {label: _WHOLE_NUMBER.sub(r"\1", label) for label in answers}
        how = "whole numbers with no .0"
    else:
        spelled, how = _merge_case(answers, reading), "look-alikes as the commonest of them"
    changed = {label: spelling for label, spelling in spelled.items() if label != spelling}
    if changed:
        notes.append(f"Respelled the labels: {how}. To leave them as written, give --label-case keep.")
    return changed


def _merge_case(answers: Counter[str], reading: Reading) -> dict[str, str]:
    alike = defaultdict(list)
    for label in sorted(answers, key=lambda label: (-answers[label], label)):
        alike[_folded(label)].append(label)
    clashes = [labels for labels in alike.values() if len(labels) > 1]
    if clashes and reading.label_case == "refuse":
        listed = "; ".join(map(quoted, clashes[:5]))
        raise InputError(
            f"Some labels differ only in case, spacing or a full stop: {listed}. "
            "Give --label-case merge to make them one, or --label-case keep if they mean different things."
        )
    return {label: labels[0] for labels in clashes for label in labels}


def _folded(label: str) -> str:
    return " ".join(normalized("NFKC", label).casefold().removesuffix(".").split())
