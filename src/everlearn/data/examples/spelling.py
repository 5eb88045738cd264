"""Gives each label one spelling."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection

from everlearn.caller import argument
from everlearn.data.cells import normalized
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import counted, quoted
from everlearn.errors import InputError

_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?([eE]\+0+)?", re.ASCII)


def fold_label(label: str) -> str:
    """Return a key that is the same for labels that differ only in case, spacing, letter width or a final full stop."""
    return " ".join(normalized("NFKC", label).casefold().removesuffix(".").split())


def respell(counts: Counter[str], reading: ReadOptions, known: Collection[str], notes: list[str]) -> dict[str, str]:
    """Return the new spelling of each label that needs one. `counts` has the rows of each label as it is written."""
    if reading.label_case == "keep":
        return {}
    known_by_key = {fold_label(label): label for label in sorted(known)}
    as_known = {
        label: label if label in known else known_by_key[fold_label(label)]
        for label in counts
        if fold_label(label) in known_by_key
    }
    new = Counter({label: count for label, count in counts.items() if label not in as_known})
    # Spreadsheets and pandas write a truth value as TRUE or True, and a whole number as 1.0.
    if all(label.lower() in ("true", "false") for label in counts):
        unified, rule = {label: label.lower() for label in new}, "as true and false in lower case"
    elif all(map(_WHOLE_NUMBER.fullmatch, counts)):
        unified, rule = {label: _WHOLE_NUMBER.sub(r"\1", label) for label in new}, "as whole numbers with no .0"
    else:
        unified, rule = _merge_look_alikes(new, reading), "to match the commonest look-alike"

    changes: dict[str, str] = {}
    for spellings, description in ((as_known, "to match the learner's"), (unified, rule)):
        if changed := {label: spelling for label, spelling in spellings.items() if label != spelling}:
            notes.append(
                f"Respelled {counted(len(changed), 'label')} {description}. "
                f"To keep the file's spelling, give {argument('label_case', 'keep')}."
            )
            changes |= changed
    return changes


def _merge_look_alikes(counts: Counter[str], reading: ReadOptions) -> dict[str, str]:
    """Map labels that fold alike to the commonest of them, if the user allows it."""
    by_key = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        by_key[fold_label(label)].append(label)
    clashes = [labels for labels in by_key.values() if len(labels) > 1]
    if clashes and reading.label_case == "refuse":
        raise InputError(
            f"Some labels differ only in case, spacing or a full stop: {'; '.join(map(quoted, clashes[:5]))}. "
            f"Give {argument('label_case', 'merge')} to make them one, or {argument('label_case', 'keep')} if they "
            "mean different things.",
            argument="label_case",
        )
    return {label: labels[0] for labels in clashes for label in labels}
