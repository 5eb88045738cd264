"""The keys that each command prints with --json. `--help` and the reference are generated from this table.

A command that prints what a `Learner` method returns has that method's TypedDict here. Any other lists its keys.
"""

from collections.abc import Mapping

from everlearn.results import Analysis, Evaluation, Export, Prediction, Status

KEYS: dict[str, type | Mapping[str, str]] = {
    "check": {
        "rows": "usable records",
        "replies": "answers that will be trained on, of which a chat may have several",
        "skipped": "records that were left out",
        "labels": "the rows of each label, or null for free text",
        "sha256": "of the examples as read, so the same for every form of the same data",
        "seen": "with `--model`: each pass over the row, as parts with `text` and `trained`",
    },
    "predict": Prediction,
    **dict.fromkeys(("status", "learn", "rollback", "forget", "run"), Status),
    "evaluate": Evaluation,
    "export": Export,
    "analyze": Analysis,
    "methods": {
        "name": "for `--method`",
        "summary": "in one line",
        "needs_task_id": "whether it must be told each input's task",
        "keeps_examples": "whether it stores rows as text",
        "joint": "whether it learns all tasks at once",
        "mergeable": "whether its result is one set of weights",
        "options": "each one's `default` and `help`",
    },
    "streams": {
        "name": "for `run` and `compare`",
        "description": "in one line",
        "tasks": "each one's `name`, `metric`, `epochs`, `licence` and `source`",
    },
}


def key_names(command: str) -> list[str]:
    keys = KEYS[command]
    return list(keys.__annotations__ if isinstance(keys, type) else keys)
