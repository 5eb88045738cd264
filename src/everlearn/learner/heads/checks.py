"""What a head cannot learn, said before any row is encoded."""

import logging
from dataclasses import replace

from everlearn.data.language import foreign_share
from everlearn.data.task import Task
from everlearn.data.user_task import free_text
from everlearn.errors import InputError
from everlearn.inference.classifier import Classifier
from everlearn.models.sentences import ENGLISH_ENCODERS, MULTILINGUAL

log = logging.getLogger(__name__)

_UNREADABLE, _FOREIGN = 0.1, 0.3  # shares of a task's rows past which it is refused


def labelled(task: Task) -> Task:
    """A benchmark's recurring answers become labels, and its rows lose the prompt that a language model needs."""
    if task.spec.labels is None and not (task.published and task.classes):
        raise free_text(task.name)
    if not task.published:
        return task
    train, test = ([replace(row, prefix="", suffix="") for row in rows] for rows in (task.train, task.test))
    spec = replace(task.spec, labels=tuple(sorted(task.classes)), prefix="", suffix="")
    return replace(task, spec=spec, train=train, test=test, published=False)


def check_labelled(task: Task, classifier: Classifier) -> None:
    encoder, texts = classifier.method.encoder, [row.prompt for row in task.train]
    way_out = f"Make a learner with an encoder of their language, such as --model {MULTILINGUAL}."
    if unreadable := sum(map(classifier.cannot_read, texts)):
        problem = f"{encoder.name} cannot read {unreadable} of the {len(texts)} inputs of {task.name}."
        if unreadable > _UNREADABLE * len(texts):
            raise InputError(f"{problem} {way_out}")
        log.warning("%s", problem)
    if encoder.name in ENGLISH_ENCODERS and (share := foreign_share(texts)) > _FOREIGN:
        raise InputError(
            f"{encoder.name} reads only English, and {share:.0%} of the inputs of {task.name} are not. {way_out}"
        )
    most = classifier.method.options.windows
    long = (text for text in texts if len(text) > most * encoder.window)  # a token has a character at least
    if cut := sum(len(encoder.windows([text], most + 1)[0]) > most for text in long):
        log.warning(
            "%d of %d inputs of %s have over %d tokens, and lose their end. See the option `windows`.",
            *(cut, len(texts), task.name, most * encoder.window),
        )
    if task.spec.history and any(row.history for row in task.train):
        log.warning("analytic reads only the last message of a chat, and not the turns before it.")
    if task.spec.instruction:
        log.warning("analytic has no use for an instruction.")
