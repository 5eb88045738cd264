"""Turning examples into the rows of token ids that a method trains on."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from everlearn.data.message import model_input
from everlearn.data.task import Example, TaskSpec, where
from everlearn.lm.predictor import Predictor
from everlearn.lm.requests import warn_if_shortened
from everlearn.models.tokens import ExampleTokenizer, Ids, Row, merge_turns

log = logging.getLogger(__name__)

BENCHMARK_ANSWER_TOKENS = 1024
"""The longest answer under a published protocol. A user's own rows may have `Predictor.default_length`."""
_KEPT_ENDING = {"gsm8k": 32, "math": 64}  # tokens of a long solution, by metric: its result comes last

EncodedAnswers = Mapping[tuple[str, str], Ids]
"""The tokens of each distinct reply, by its text and its reasoning."""


def encode_answers(tokens: ExampleTokenizer, spec: TaskSpec, examples: Sequence[Example]) -> EncodedAnswers:
    replies = {(reply.answer, reply.thought): reply for example in examples for reply in spec.replies(example)}
    return {key: tokens.encode_reply(model_input(reply, spec)) for key, reply in replies.items()}


def encode(predictor: Predictor, spec: TaskSpec, examples: Sequence[Example], max_length: int) -> list[Row]:
    """Return the training rows of these examples. A chat may give several."""
    encoded = (_encode_replies(predictor, spec, spec.replies(example), max_length) for example in examples)
    return [row for rows in encoded for row in _merge_if_possible(predictor, rows)]


def encode_task(
    predictor: Predictor,
    spec: TaskSpec,
    examples: Sequence[Example],
    max_length: int,
    answers: EncodedAnswers,
    classes: Sequence[str],
) -> list[Row]:
    """Encode a new task's rows as `encode` does, warn of any that are cut, and label those in one of the `classes`."""
    replies = [spec.replies(example) for example in examples]
    encoded = [_encode_replies(predictor, spec, chat, max_length, answers) for chat in replies]
    all_rows = [row for rows in encoded for row in rows]
    sources = [example for example, rows in zip(examples, encoded, strict=True) for _ in rows]
    warn_if_shortened(all_rows, sources, f"training rows of {spec.name}")
    whole_answers = (answers[reply.answer, reply.thought] for chat in replies for reply in chat)
    if cut := [
        source for source, row, whole in zip(sources, all_rows, whole_answers, strict=True) if row.answer != whole
    ]:
        log.warning(
            "%d of %d answers of %s were too long, and lost their %s: at most %d tokens of each are learned%s.",
            len(cut),
            len(all_rows),
            spec.name,
            "middle" if spec.metric in _KEPT_ENDING else "end",
            max(len(row.answer) for row in all_rows),
            where(cut),
        )
    labels = set(classes)
    return [
        replace(row, label=example.answer) if example.answer in labels else row
        for rows, example in zip(encoded, examples, strict=True)
        for row in _merge_if_possible(predictor, rows)
    ]


def _encode_replies(
    predictor: Predictor,
    spec: TaskSpec,
    replies: Sequence[Example],
    max_length: int,
    answers: EncodedAnswers | None = None,
) -> list[Row]:
    """Return a row for each reply of one chat, with its prompt and its answer cut to their limits."""
    tokens, max_new_tokens = predictor.tokens, spec.max_new_tokens or BENCHMARK_ANSWER_TOKENS
    prompt_limit, rows = predictor.prompt_limit(max_length, max_new_tokens), []
    for reply in replies:
        prepared = model_input(reply, spec)
        answer = answers[reply.answer, reply.thought] if answers else tokens.encode_reply(prepared)
        row = tokens.encode(prepared, prompt_limit, spec.instruction)
        if len(answer) > (answer_limit := min(max_new_tokens, predictor.answer_limit(len(row.prompt)))):
            ending = min(_KEPT_ENDING.get(spec.metric, 0), answer_limit // 2)
            answer = answer[: answer_limit - ending] + answer[len(answer) - ending :]
        rows.append(replace(row, answer=answer, task=spec.name))
    return rows


def _merge_if_possible(predictor: Predictor, replies: list[Row]) -> list[Row]:
    """Train a chat's replies in one pass, unless the method adapts the model to each prompt.

    Such a method would then let the earlier replies see the later turns.
    """
    method = predictor.method
    has_fixed_weights = (method.mergeable or method.traits.isolated) and method.traits.trains != "prompts"
    return merge_turns(replies) if has_fixed_weights and not predictor.backbone.encoder_decoder else replies
