"""Recognising the rows that formats 1 and 2 stored under other hashes than they have now, or under none."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from everlearn.config import Settings, build
from everlearn.data.keys import key_of
from everlearn.data.splits import KnownRows, held_out_count, hold_out
from everlearn.data.task import Example, digest, sample
from everlearn.data.user_task import TaskRows
from everlearn.store.migrate.text import OLD_RULES, text_rules
from everlearn.store.records import Stage, TaskRecord

if TYPE_CHECKING:
    from everlearn.backend.history import LearnedTask
    from everlearn.classifier.history import ClassifierTask


def translate_keys(
    known: KnownRows, rows: TaskRows, related: Sequence["LearnedTask"]
) -> tuple[KnownRows, list[tuple[str, str]]]:
    """Copy what is `known` about these rows under their old keys in the `related` stages to their current keys.

    Returns the extended `KnownRows`, and the pairs (current key, old key) for `Task.former_keys`.
    """
    old_tasks = [task for task in related if text_rules(task.spec).is_old]
    was_learned = {key: False for task in old_tasks for key in task.labels_by_key}
    was_learned |= {key: True for task in old_tasks for key in task.all_learned}
    if not was_learned:
        return known, []
    spec, to_learn = rows.spec, set(rows.examples)
    held_out, labels, former_keys = dict(known.held_out), dict(known.labels), set()
    for row in (*rows.examples, *rows.test):
        for reply in spec.replies(row):
            key, old_key = key_of(reply, spec.numbers), OLD_RULES.key_of(reply, spec.numbers)
            if old_key == key or old_key not in was_learned:
                continue
            former_keys.add((key, old_key))
            # A row that is only tested now keeps its old entry in a classifier head, where scoring cannot find it
            # to leave it out. So if it was ever learned, it counts as a training row.
            is_held_out = known.held_out[old_key] if row in to_learn else not was_learned[old_key]
            held_out[key] = is_held_out and held_out.get(key, True)
            if old_key in known.labels:
                labels.setdefault(key, known.labels[old_key])
    return replace(known, held_out=held_out, labels=labels), sorted(former_keys)


def outdated_entries(
    examples: Sequence[Example], current_ids: Collection[str], stages: Sequence["ClassifierTask"]
) -> dict[str, str]:
    """Return, by id, the shortened texts under which a task's format 2 `stages` learned these rows.

    The caller subtracts those entries from the head, so that no row counts twice.
    """
    old_ids = {row_id for stage in stages if text_rules(stage.spec).is_old for row_id in stage.ledger.learned}
    for stage in stages:
        if not text_rules(stage.spec).is_old:
            old_ids.difference_update(stage.ledger.retired, stage.ledger.learned)
    old_ids.difference_update(current_ids)
    if not old_ids:
        return {}
    entries = (OLD_RULES.id_and_text(example, stages[0].spec) for example in examples)
    return {row_id: text for row_id, text in entries if row_id in old_ids}


def with_trimmed_copies(rows: Sequence[Example]) -> list[Example]:
    """Add each row without its outer white space, since formats 1 and 2 hashed code without its first indent."""
    trimmed = (replace(row, text=row.text.strip(), answer=row.answer.strip()) for row in rows)
    return list(dict.fromkeys([*trimmed, *rows]))


def recover_split(
    stage: Stage, record: TaskRecord, sources: Sequence[Sequence[Example]]
) -> tuple[Sequence[Example], Sequence[Example]]:
    """Find the training and test rows of a stage that stored no keys, in any of `sources` that begins with them.

    Format 1 stored only a hash of each side, so its split is repeated until a hash matches. A side that is not found
    is empty.
    """
    train: Sequence[Example] = ()
    test: Sequence[Example] = ()
    for source in sources:
        for count in {len(source), record.train_rows + record.test_rows, record.train_rows, record.test_rows}:
            if not (rows := source[:count]):
                continue
            for rest, held_out in ((rows, rows), hold_out(rows, held_out_count(len(rows)))):
                if not train and digest(part := sample(rest, stage.settings["train_size"])) == record.train_sha256:
                    train = part
                if not test and digest(part := sample(held_out, stage.settings["test_size"])) == record.test_sha256:
                    test = part
    return train, test


def is_repeat_of_format_1(
    stage: Stage, history: Sequence["LearnedTask"], rows: TaskRows, settings: Mapping[str, Any]
) -> bool:
    """Format 1 hashed a `learn` call differently, so a repeat of one is recognised by its rows and settings."""
    if stage.format != 1:
        return False
    task, validated = next(task for task in history if task.stage == stage.number), build(Settings, settings)
    spec = task.spec
    return (
        all(getattr(rows.spec, name) == getattr(spec, name) for name in ("name", "instruction", "metric"))
        and all(stage.settings.get(name) == getattr(validated, name) for name in settings)
        and task.labels_by_key
        == {key_of(row, spec.numbers): spec.label_of(row) for row in (*rows.test, *rows.examples)}
    )
