"""Checks that a language model can take a task, so that one that it cannot take costs no training."""

import logging
from dataclasses import replace

from everlearn.backend.checks import check_readable
from everlearn.caller import argument
from everlearn.config import Settings
from everlearn.data.phrases import quoted
from everlearn.data.task import Task, TaskSpec, where
from everlearn.errors import InputError
from everlearn.lm.encoding import BENCHMARK_ANSWER_TOKENS
from everlearn.lm.predictor import Predictor
from everlearn.methods.base import Traits
from everlearn.models.decoding import LabelTree
from everlearn.models.tokens import ExampleTokenizer

log = logging.getLogger(__name__)


def check_keep_weights(count: int | None, traits: Traits) -> None:
    if count is not None and not traits.newest_state_suffices:
        raise InputError(
            f"{argument('keep_weights')} is only for methods that store a full copy of the model at each stage. Leave "
            "it out.",
            argument="keep_weights",
        )
    if count is not None and count < 1:
        raise InputError(f"{argument('keep_weights')} must be at least 1, not {count}.", argument="keep_weights")


def check_inputs(task: Task, settings: Settings, predictor: Predictor) -> None:
    """Raise if the tokenizer cannot read the inputs, the instruction leaves no room, or labels cannot be told apart."""
    tokens, spec = predictor.tokens, task.spec
    advice = None if task.published else "Use a model that has their characters, such as Qwen/Qwen2.5-0.5B-Instruct."
    check_readable(task.train, tokens.cannot_read, reader="This model's tokenizer", task=spec.name, advice=advice)
    limit = predictor.prompt_limit(settings.max_length, spec.max_new_tokens or BENCHMARK_ANSWER_TOKENS)
    for frame in {replace(row, text="?", answer="") for row in (*task.train[:1], *task.test)}:
        tokens.encode(frame, limit, spec.instruction)  # raises if what surrounds the text is too long
    if spec.labels:
        rivals = [] if predictor.method.traits.isolated else [other.labels or () for other in predictor.specs.values()]
        LabelTree.build(sorted(set(spec.labels).union(*rivals)), tokens)  # raises if two labels have the same tokens


def check_answers(task: Task, tokens: ExampleTokenizer) -> None:
    """Warn if free-text answers do not survive tokenization, and raise if most of them lose characters."""
    if task.spec.labels is not None:  # a label is returned as it was written, whatever its tokens
        return
    pairs = [(row.answer.strip(), tokens.decode(tokens.encode_text(row.answer)).strip()) for row in task.train]
    if changed := [(answer, decoded) for answer, decoded in pairs if answer != decoded]:
        rows = where(row for row, (answer, decoded) in zip(task.train, pairs, strict=True) if answer != decoded)
        problem = (
            f"This model cannot write {len(changed)} of the {len(pairs)} answers of {task.name} exactly{rows}. "
            "T5 has no newline, brace, backslash, '<' or Chinese; "
            "a decoder such as HuggingFaceTB/SmolLM2-135M-Instruct has."
        )
        n_damaged = sum(len("".join(decoded.split())) < len("".join(answer.split())) - 1 for answer, decoded in changed)
        if n_damaged > len(pairs) / 2 and not task.published:
            raise InputError(problem, argument="model")
        log.warning("%s", problem)


def without_unsupported_reasoning(task: Task, tokens: ExampleTokenizer) -> TaskSpec:
    """Return the task's spec, with reasoning turned off and a warning if the chat template has no place for it."""
    if not task.spec.thinks or (tokens.can_reason and not task.spec.labels):
        return task.spec
    log.warning(
        "%d replies of %s have reasoning that is not trained%s: this model's chat template has no place for it.",
        sum(len(row.chat.reasoning) for row in task.train),
        task.name,
        where(row for row in task.train if row.chat.reasoning),
    )
    return replace(task.spec, thinks=False)


def warn_of_absent_labels(spec: TaskSpec, previous: TaskSpec) -> None:
    """Warn when a method that trains shared weights learns a task again without some of its labels."""
    if absent := sorted(set(previous.labels or ()).difference(spec.labels or ())):
        log.warning(
            "This method trains the same weights again, and no row has these labels of %s, so they may be lost: %s. "
            "Add rows of them, or use the method routed.",
            *(spec.name, quoted(absent, 5)),
        )
