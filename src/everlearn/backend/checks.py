"""Checks that both backends make on a task's rows, and on the model that they load."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import compress

from everlearn.backend.predictor import input_log
from everlearn.data.phrases import counted
from everlearn.data.task import Example, where
from everlearn.errors import InputError
from everlearn.store.records import LearnerConfig

log = logging.getLogger(__name__)

_MAX_UNREADABLE_SHARE = 0.1


def check_readable(
    examples: Sequence[Example], cannot_read: Callable[[str], bool], *, reader: str, task: str, advice: str | None
) -> None:
    """Warn if a tokenizer cannot represent some of a task's inputs, and raise if that is over a tenth of them.

    `reader` names the tokenizer's model in the message. Without `advice` on what to use instead, it only warns.
    """
    if unreadable := [example for example in examples if cannot_read(example.text)]:
        problem = f"{reader} cannot read {len(unreadable)} of the {len(examples)} inputs of {task}{where(unreadable)}."
        if advice and len(unreadable) > _MAX_UNREADABLE_SHARE * len(examples):
            raise InputError(f"{problem} {advice}")
        log.warning("%s", problem)


def warn_of_unreadable(examples: Sequence[Example], unreadable: Iterable[bool]) -> None:
    if rows := list(compress(examples, unreadable)):
        input_log.warning(
            "This model's tokenizer cannot read %d of %s%s.", len(rows), counted(len(examples), "input"), where(rows)
        )


def mostly_same_rows(keys: Collection[str], other_keys: Collection[str]) -> bool:
    """Return whether most rows of the smaller set are also in the other."""
    return 2 * len(set(keys).intersection(other_keys)) > min(len(keys), len(other_keys))


def check_same_model(config: LearnerConfig, weights: str, vocabulary: str) -> None:
    """Raise unless these fingerprints are those of the model that the learner was created on."""
    if weights != config.fingerprint:
        difference = "weights differ"
    elif config.vocabulary not in (None, vocabulary):
        difference = "vocabulary differs"
    else:
        return
    raise InputError(
        f"{config.model} is no longer the base model that this learner was trained on: its {difference}. "
        'Restore that model, or give its location as "model" in learner.json.'
    )
