"""Keeping a chat model a good assistant, using the base model's own replies to general prompts.

One set of replies measures drift: how many of their tokens the learner would now choose differently. Another set is
rehearsed, that is, mixed into each task's training rows. Both are generated once for each model, and a copy
is stored in the learner.
"""

import json
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import transformers

from everlearn import distributed
from everlearn.caller import argument, method_option
from everlearn.data.general_prompts import prompts
from everlearn.errors import InputError
from everlearn.lm.batched import in_batches
from everlearn.lm.planning import LanguageModelPlan
from everlearn.lm.predictor import Predictor
from everlearn.lm.replay.soft_targets import with_soft_targets
from everlearn.methods.base import Method, Options
from everlearn.models.decoding import Decoding, generate
from everlearn.models.devices import device_name
from everlearn.models.tokens import Row
from everlearn.store import cache
from everlearn.store.folder import Folder
from everlearn.training.seeds import seed_of

_REPLY_TOKENS = {"drift": 32, "rehearsal": 48}
_MAX_LENGTH = 256
_LOGITS_ROOM = 256  # tokens added to each row when batching, or the batch's logits would set the peak of memory
_DEFAULT_REHEARSAL = 0.5  # rehearsed replies for each training row
# Soft targets say far more than one token does, so under generative replay fewer and shorter replies do.
_DEFAULT_SOFT_REHEARSAL, _SOFT_REPLY_TOKENS = 0.25, 24

Replies = Mapping[str, list[list[int]]]
"""The token ids of the `prompts` and `replies` and, for drift, the base model's `likeliest` token at each position."""


def check_options(predictor: Predictor, folder: Folder, *, is_first: bool, max_drift: float | None) -> None:
    if max_drift is not None and not 0 <= max_drift <= 100:
        raise InputError(f"{argument('max_drift')} takes points from 0 to 100, not {max_drift}.", argument="max_drift")
    if max_drift is not None and not _can_measure(predictor, folder, is_first):
        raise InputError(
            "Drift is measured on a chat model, under a method that needs no task's name, and on full weights only "
            f"from the first stage on. Leave out {argument('max_drift')}.",
            argument="max_drift",
        )
    if predictor.method.options.rehearsal and not predictor.tokens.uses_chat_template:
        raise InputError(
            f"Self-rehearsal needs a model with a chat template. Leave out {method_option('rehearsal')}.",
            argument="options",
        )


def _can_measure(predictor: Predictor, folder: Folder, is_first: bool) -> bool:
    """A method that must be told a task cannot answer a general prompt, and trained weights have lost the base."""
    method = predictor.method
    has_base = is_first or method.traits.trains != "weights" or folder.base_record(0, "drift") is not None
    return predictor.tokens.uses_chat_template and not method.needs_task_id and has_base


def _rehearsal_share(predictor: Predictor) -> float:
    options: Options = predictor.method.options
    if options.rehearsal is not None:
        return options.rehearsal
    return _DEFAULT_SOFT_REHEARSAL if options.rehearses_generated else _DEFAULT_REHEARSAL


def base_replies(predictor: Predictor, folder: Folder, *, is_first: bool) -> dict[str, Replies]:
    """Return the stored replies by purpose, or generate them. Call this before training changes any weight."""
    if not _can_measure(predictor, folder, is_first):
        return {}
    purposes = ["drift", "rehearsal"] if _rehearsal_share(predictor) else ["drift"]
    # Only an untrained commit of the hub is sure to be the same model for another learner.
    shared = predictor.backbone.revision is not None and (is_first or predictor.method.traits.trains != "weights")
    with predictor.backbone.unadapted():
        return {
            purpose: distributed.gather(folder.base_record(0, purpose))[0]
            or _generate_replies(predictor, purpose, shared)
            for purpose in purposes
        }


def _generate_replies(predictor: Predictor, purpose: str, shared: bool) -> Replies:
    """Replies that are `shared` with other learners go through the cache."""
    backbone, tokens, reply_tokens = predictor.backbone, predictor.tokens, _REPLY_TOKENS[purpose]
    rows = [tokens.encode(prompt, predictor.prompt_limit(_MAX_LENGTH, reply_tokens)) for prompt in prompts(purpose)]

    def reply(batch: list[int]) -> list[list[int]]:
        decodings = [Decoding(max_new_tokens=reply_tokens)] * len(batch)
        results = generate(backbone, [rows[index] for index in batch], decodings)
        return [[*result.tokens, tokens.end_id] if result.ended else result.tokens for result in results]

    def make_batches(indices: list[int]) -> list[list[int]]:
        # With activation checkpointing memory is short, so a batch must not take more of it than a training step.
        frugal = backbone.checkpointing
        return backbone.batches(
            [rows[index] for index in indices], training=frugal, added=reply_tokens if frugal else 0
        )

    record = {"prompts": [list(row.prompt) for row in rows]}
    # What affects rounding. Under bf16, the weights are still in float32 if they are to be trained.
    rounding = [torch.__version__, transformers.__version__, device_name(backbone.device), backbone.precision]
    rounding += [str(backbone.embedding.weight.dtype), str(backbone.four_bit)]
    key = [purpose, reply_tokens, record["prompts"], backbone.name, backbone.revision, rounding]
    if shared and (cached := distributed.gather(json.loads(cache.read(key) or "null"))[0]):
        return cached
    record["replies"] = in_batches(backbone, rows, make_batches, reply, "asking the base model")
    if purpose == "drift":
        # Generating a token at a time rounds differently from one forward pass, which is what `measure` runs.
        record["likeliest"] = _likeliest_tokens(predictor, _as_rows(predictor, record), adapted=False)
    if shared:
        cache.write(key, json.dumps(record).encode())
    return record


def _as_rows(predictor: Predictor, replies: Replies) -> list[Row]:
    pairs = zip(map(tuple, replies["prompts"]), map(tuple, replies["replies"]), strict=True)
    return [Row(prompt, reply, predictor.tokens.strip_template(prompt)) for prompt, reply in pairs]


@torch.no_grad()
def _likeliest_tokens(predictor: Predictor, rows: Sequence[Row], *, adapted: bool) -> list[list[int]]:
    """Return the model's top token at each answer position of each row."""
    backbone, method = predictor.backbone, predictor.method

    def top_tokens(indices: list[int]) -> list[list[int]]:
        batch = [rows[index] for index in indices]
        best = backbone.logits(method.condition(batch) if adapted else batch).argmax(dim=1)
        return [part.tolist() for part in best.split([len(row.answer) for row in batch])]

    def make_batches(indices: list[int]) -> list[list[int]]:
        added = _LOGITS_ROOM + (method.added_tokens if adapted else 0)
        return backbone.batches([rows[index] for index in indices], training=True, added=added)

    return in_batches(backbone, rows, make_batches, top_tokens, None)


def measure(predictor: Predictor, replies: Mapping[str, Replies]) -> float | None:
    """Return the percentage of tokens in the base model's replies at which the learner prefers another token."""
    if "drift" not in replies:
        return None
    rows, expected = dict(enumerate(_as_rows(predictor, replies["drift"]))), replies["drift"]["likeliest"]
    if predictor.router:
        if all(spec.labels for spec in predictor.specs.values()):  # it answers with a label or abstains
            return None
        routes = predictor.route([predictor.tokens.decode_example(row.prompt) for row in rows.values()])
        # A prompt that goes to the base model cannot drift.
        rows = {
            index: replace(rows[index], task=route.stage.task, version=route.stage.version)
            for index, route in enumerate(routes)
            if route.stage
        }
    actual = _likeliest_tokens(predictor, list(rows.values()), adapted=True)
    n_changed = sum(
        new != old
        for index, tokens in zip(rows, actual, strict=True)
        for new, old in zip(tokens, expected[index], strict=True)
    )
    return 100 * n_changed / sum(map(len, expected))


def rehearsal_rows(predictor: Predictor, replies: Mapping[str, Replies], plan: LanguageModelPlan) -> list[Row]:
    """Return the base model's replies to mix into the stage's training rows."""
    if "rehearsal" not in replies:
        return []
    count = math.ceil(_rehearsal_share(predictor) * sum(len(part.data.train) for part in plan.parts))
    pool = _as_rows(predictor, replies["rehearsal"])
    random.Random(seed_of(plan.settings.seed, plan.names[0], "rehearsal")).shuffle(pool)
    method = predictor.method
    if method.options.rehearses_generated and method.traits.trains != "weights":  # which would have lost the base model
        openings = [replace(row, answer=row.answer[:_SOFT_REPLY_TOKENS]) for row in pool[:count]]
        with predictor.backbone.unadapted():
            pool = with_soft_targets(Method(predictor.backbone, Options()), openings)
    return [replace(pool[index % len(pool)], task=plan.names[0]) for index in range(count)]
