"""Staying a good assistant: the base model's own replies to general prompts, to measure drift by and to rehearse."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from everlearn import distributed
from everlearn.data.general_prompts import prompts
from everlearn.errors import InputError
from everlearn.learner.plan import Plan
from everlearn.lm.batched import in_batches
from everlearn.lm.predictor import Predictor
from everlearn.models import Generator, Row
from everlearn.models.decoding import Decoding, generate
from everlearn.store.folder import Folder
from everlearn.training.seeds import seed_of

_TOKENS = {"drift": 32, "rehearsal": 48}  # of each reply
_MAX_LENGTH = 256
_LOGITS_ROOM = 256  # tokens that a reply is counted as longer, or the logits of a batch would set the peak of memory
_REHEARSAL = 0.5  # replies a row, where a method leaves that to the model


def is_measured(predictor: Predictor) -> bool:
    """A method that must be told a task has no answer to a general prompt."""
    return (
        isinstance(predictor.backbone, Generator)
        and predictor.tokens.uses_chat_template
        and not predictor.method.needs_task_id
    )


def check(predictor: Predictor, folder: Folder, first: bool, max_drift: float | None) -> None:
    if max_drift is not None and not 0 <= max_drift <= 100:
        raise InputError(f"--max-drift takes points from 0 to 100, not {max_drift}.")
    if max_drift is not None and not (is_measured(predictor) and _base_is_known(predictor, folder, first)):
        raise InputError(
            "Drift is measured on a chat model, under a method that needs no task's name, and on full weights only "
            "from the first stage on. Leave out --max-drift."
        )
    if predictor.method.options.rehearsal and not predictor.tokens.uses_chat_template:
        raise InputError("Self-rehearsal needs a model with a chat template. Leave out --set rehearsal.")


def _rehearsal(predictor: Predictor) -> float:
    """Of a chat model."""
    share: float | None = predictor.method.options.rehearsal
    return _REHEARSAL if share is None else share


def _base_is_known(predictor: Predictor, folder: Folder, first: bool) -> bool:
    return first or predictor.method.traits.trains != "weights" or folder.base_record(0, "drift") is not None


def base_replies(predictor: Predictor, folder: Folder, first: bool) -> dict[str, Any]:
    """By purpose. They are asked for once, before any training, which may change the weights themselves."""
    if not (is_measured(predictor) and _base_is_known(predictor, folder, first)):
        return {}
    purposes = ["drift", *(["rehearsal"] if _rehearsal(predictor) else [])]
    with predictor.backbone.unadapted():
        return {
            one: distributed.gather(folder.base_record(0, one))[0] or _base_replies(predictor, one) for one in purposes
        }


def keep(folder: Folder, number: int, records: Mapping[str, Any]) -> None:
    def write() -> None:
        for name in (name for name in records if folder.base_record(number, name) is None):
            folder.write_base_record(number, name, records[name])

    distributed.once(write)


def _base_replies(predictor: Predictor, purpose: str) -> dict[str, list[list[int]]]:
    backbone, tokens, decoding = predictor.backbone, predictor.tokens, Decoding(max_new_tokens=_TOKENS[purpose])
    rows = [tokens.encode(prompt, predictor.prompt_limit(_MAX_LENGTH, _TOKENS[purpose])) for prompt in prompts(purpose)]

    def write(batch: list[int]) -> list[list[int]]:
        written = generate(backbone, [rows[index] for index in batch], [decoding] * len(batch))
        return [one.tokens + [tokens.end_id] * one.ended for one in written]

    def cut(indices: list[int]) -> list[list[int]]:
        """Checkpointing asks to save memory, which these must then not take more of than a step does."""
        frugal = backbone.checkpointing
        return backbone.batches([rows[index] for index in indices], training=frugal, added=frugal * _TOKENS[purpose])

    replies = in_batches(backbone, rows, cut, write, "asking the base model")
    record = {"prompts": [list(row.prompt) for row in rows], "replies": replies}
    # Rounding differs between writing a token at a time and reading them all, so like is compared with like.
    return (
        record | {"likeliest": _likeliest(predictor, _rows(predictor, record), False)} if purpose == "drift" else record
    )


def _rows(predictor: Predictor, record: Mapping[str, list[list[int]]]) -> list[Row]:
    pairs = zip(map(tuple, record["prompts"]), map(tuple, record["replies"]), strict=True)
    return [Row(prompt, reply, predictor.tokens.strip_template(prompt)) for prompt, reply in pairs]


@torch.no_grad()
def _likeliest(predictor: Predictor, rows: Sequence[Row], adapted: bool) -> list[list[int]]:
    backbone, method = predictor.backbone, predictor.method

    def read(batch: list[int]) -> list[list[int]]:
        some = [rows[index] for index in batch]
        best = backbone.logits(method.condition(some) if adapted else some).argmax(dim=1)
        return [part.tolist() for part in best.split([len(row.answer) for row in some])]

    def cut(indices: list[int]) -> list[list[int]]:
        added = _LOGITS_ROOM + method.added_tokens * adapted
        return backbone.batches([rows[index] for index in indices], training=True, added=added)

    return in_batches(backbone, rows, cut, read, None)


def drift(predictor: Predictor, folder: Folder) -> float | None:
    """From 0 to 100: the share of the tokens in the base model's replies at which the learner prefers another."""
    if not (is_measured(predictor) and (record := folder.base_record(0, "drift"))):
        return None
    rows, places = _rows(predictor, record), list(range(len(record["replies"])))
    if predictor.router:
        if all(spec.labels for spec in predictor.specs.values()):  # it answers with a label or abstains
            return None
        stages = [
            route.stage for route in predictor.route([predictor.tokens.decode_example(row.prompt) for row in rows])
        ]
        rows = [
            replace(row, task=one.task, version=one.version) if one else row
            for row, one in zip(rows, stages, strict=True)
        ]
        places = [place for place in places if stages[place]]
    found = _likeliest(predictor, [rows[place] for place in places], True)
    pairs = (zip(ours, record["likeliest"][place], strict=True) for ours, place in zip(found, places, strict=True))
    return 100 * sum(a != b for pair in pairs for a, b in pair) / sum(map(len, record["likeliest"]))


def rehearsed(predictor: Predictor, replies: Mapping[str, Any], plan: Plan) -> list[Row]:
    """The base model's replies to mix into the stage's rows."""
    if "rehearsal" not in replies:
        return []
    count = math.ceil(_rehearsal(predictor) * sum(len(part.task.train) for part in plan.parts))
    pool = _rows(predictor, replies["rehearsal"])
    random.Random(seed_of(plan.settings.seed, plan.names[0], "rehearsal")).shuffle(pool)
    return [replace(pool[index % len(pool)], task=plan.names[0]) for index in range(count)]
