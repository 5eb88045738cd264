"""Recognises the rows that formats 1 and 2 stored under other keys than they have now."""

from collections.abc import Mapping
from dataclasses import replace

from everlearn.data.keys import key_of
from everlearn.data.splits import KnownRows
from everlearn.data.user_task import TaskRows
from everlearn.store.migrate.text import OLD_RULES


def translate_keys(
    known: KnownRows, rows: TaskRows, old_rows: Mapping[str, bool]
) -> tuple[KnownRows, list[tuple[str, str]]]:
    """Copy what is `known` about these rows under their old keys to their current keys.

    `old_rows` has the key of every row in a stage with an older `text_rule`. Its value is whether the row was
    learned, which a held-out row may also have been. Returns the extended `KnownRows`, and the pairs
    (current key, old key) for `Task.former_keys`.
    """
    if not old_rows:
        return known, []
    spec, to_learn = rows.spec, set(rows.examples)
    held_out, labels, former_keys = dict(known.held_out), dict(known.labels), set()
    for row in (*rows.examples, *rows.test):
        for reply in spec.replies(row):
            key, old_key = key_of(reply, spec.numbers), OLD_RULES.key_of(reply, spec.numbers)
            if old_key == key or old_key not in old_rows:
                continue
            former_keys.add((key, old_key))
            # A row that is only tested now keeps its old entry in a classifier head, where scoring cannot find it
            # to leave it out. So if it was ever learned, it counts as a training row.
            is_held_out = known.held_out[old_key] if row in to_learn else not old_rows[old_key]
            held_out[key] = is_held_out and held_out.get(key, True)
            if old_key in known.labels:
                labels.setdefault(key, known.labels[old_key])
    return replace(known, held_out=held_out, labels=labels), sorted(former_keys)
