"""Deciding what a method can be exported as, and writing it whole or not at all."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import transformers

from everlearn.config import Hardware
from everlearn.data.phrases import quoted
from everlearn.data.task import Example, sample
from everlearn.errors import EverlearnError, InputError, NotLowRankError, RoundingError
from everlearn.lm.export.adapter import Update, compress, rank_of, renamed_on_loading, write_adapter
from everlearn.lm.export.card import TEMPLATE, card
from everlearn.lm.export.check import check, require_peft
from everlearn.lm.export.gguf import check_model, require_gguf, write_gguf
from everlearn.lm.export.merged import write_merged
from everlearn.lm.export.router import Adapter, write_router
from everlearn.lm.predictor import Predictor
from everlearn.methods.routed import Routed
from everlearn.models import Row
from everlearn.models.chat.portable import portable_template
from everlearn.results import Export, Status
from everlearn.store import files
from everlearn.store.records import EXPORT_FORMAT, MANIFEST, LearnerConfig

log = logging.getLogger(__name__)

_TEST_ROWS, _TEST_ROWS_COMPRESSED = 16, 200  # of each task
_MOSTLY = 0.95  # share of answers that a merge in bf16 must leave as they are
_ROUNDING = 1e-3  # of the largest logit: more than float32 can explain


def require_libraries(format: str) -> None:
    """Raise, before any model is loaded, if an extra that this format needs is missing."""
    if format == "peft":
        require_peft()
    if format == "gguf":
        require_gguf()


def export(
    config: LearnerConfig,
    summary: Status,
    learner: Predictor,
    hardware: Hardware,
    found_tests: Mapping[str, Sequence[Example]],
    out: Path,
    *,
    format: str,
    task: str | None,
    rank: int | None,
) -> Export:
    backbone = learner.backbone
    whole = format in ("merged", "gguf")
    updates = _updates(learner, config.method, "merged" if whole else format, task)
    if format == "gguf":
        check_model(backbone)
    result: dict[str, Any] = {"format": format, "rank": None, "full_rank": None, "weight_error": 0.0}
    if format == "peft":
        result["full_rank"] = max(map(rank_of, updates.values()))
        for name in updates if rank else ():
            updates[name], error = compress(updates[name], rank or 0)
            result["weight_error"] = max(result["weight_error"], error)
        result["rank"] = max(map(rank_of, updates.values()))
    names = _adapter_names(list(updates))
    newest = {owner: name for (owner, _), name in names.items()}
    result["adapters"], result["all_adapters"] = newest, list(names.values())
    result["precision"] = backbone.precision
    compressed = result["rank"] != result["full_rank"]

    tasks = [task] if task else list(learner.specs)
    size = _TEST_ROWS_COMPRESSED if compressed else _TEST_ROWS
    tests = {name: sample(found_tests[name], size) for name in tasks}
    reasoning = [learner.specs[name].thinks for name in tasks]
    thinks = all(reasoning)

    with files.drafting(out.resolve()) as draft:
        draft.mkdir()
        adapters = {name: draft / "adapters" / names[name] if name in names else draft for name in updates}
        checked = draft / "merged" if format == "gguf" else draft
        if whole:
            write_merged(checked, updates.get((None, None)), learner, config, hardware, thinks)
            adapters = {}
        elif backbone.tokens.uses_chat_template:
            template = portable_template(backbone.tokens, thinks)
            text = template if isinstance(template, str) else template.get("tool_use", template["default"])
            (draft / TEMPLATE).write_text(text, encoding="utf-8")
        for name, path in adapters.items():
            write_adapter(path, updates[name], backbone, config)
        router = learner.router if names else None
        manifest = {
            "format": EXPORT_FORMAT,
            **{key: getattr(config, key) for key in ("model", "revision", "fingerprint", "four_bit", "method")},
            **{"chat_template": config.chat_template, "today": config.today},
            "tasks": [
                asdict(learner.specs[name]) | {"max_length": learner.max_lengths[name], "adapter": newest.get(name)}
                for name in tasks
            ],
            "router": router and write_router(draft, router, names),
        }
        for folder in {draft, checked}:
            files.write_json(folder / MANIFEST, manifest)
        result["check"], largest = check(checked, adapters, learner, tests, hardware)
        found, unasked = result["check"], hardware.precision == "auto" and backbone.precision == "bf16"
        if whole and unasked and found["same_answers"] < _MOSTLY * found["prompts"]:
            raise RoundingError(
                f"In bf16, only {found['same_answers']} of {found['prompts']} answers are the learner's."
            )
        _judge(result, largest, compressed, config.four_bit)
        if format == "gguf":
            # llama.cpp turns thinking on unless it is told not to, so a default would not be enough.
            template = portable_template(backbone.tokens, thinks, forced=thinks == any(reasoning))
            write_gguf(draft, checked, backbone, template)
            shutil.rmtree(checked)
        text = card(
            config,
            manifest,
            summary,
            result,
            _auto_class(backbone.model, format == "peft" and renamed_on_loading(backbone)),
        )
        (draft / "README.md").write_text(text, encoding="utf-8")
    return cast(Export, result)


def _updates(learner: Predictor, name: str, format: str, task: str | None) -> dict[Adapter, Update]:
    """The one update, or each adapter's. Empty if the model's own weights were trained."""
    method = learner.method
    whole_model = method.traits.trains == "weights"
    if not (method.mergeable or method.traits.isolated and whole_model):
        _refuse_unless_separate(learner, name)
    if task is not None:
        learner.check_task(task)
        if method.mergeable:
            raise InputError(f"{name} has one set of weights for all its tasks. Leave out --task.")
    if whole_model and format == "peft":
        raise InputError(f"{name} trains all the weights, so it has no adapter. Use --format merged.")
    if format == "merged" and task is None and not method.mergeable:
        way = "" if whole_model else ", or use --format peft for an adapter for each"
        raise InputError(
            f"{name} has other weights for each task, so no one model equals it. "
            f"Give --task with one of {', '.join(learner.specs)}{way}."
        )
    if whole_model:
        method.condition([Row((), task=task)])
        return {}
    if not (isinstance(method, Routed) and learner.router):
        one_for_all = method.mergeable or task
        return (
            {(None, None): method.deltas(task)}
            if one_for_all
            else {(one, None): method.deltas(one) for one in learner.specs}
        )
    if task is None:
        return {
            (stage.task, stage.version): method.deltas(stage.task, stage.version)
            for stage in learner.router.active_stages
        }
    *earlier, newest = learner.router.stages_of(task)
    if absent := {label for stage in earlier for label in learner.router.labels(stage)} - set(newest.spec.labels or ()):
        raise InputError(
            f"{task} was learned in several stages, and no one adapter has all its labels: the newest lacks "
            f"{quoted(sorted(absent), 3)}. Use --format peft and no --task, for the adapters and their router."
        )
    return {(None, None): method.deltas(task, newest.version)}


def _refuse_unless_separate(learner: Predictor, name: str) -> None:
    try:
        learner.method.deltas(learner.method.tasks[-1])
        if learner.method.traits.isolated:
            return
        reason = "Its weights depend on the input."
    except InputError as error:
        reason = error.reason if isinstance(error, NotLowRankError) else str(error)
    raise InputError(
        f"{name} has no exact form as an adapter or a merged model. {reason} "
        "Serve it with `everlearn serve`, or use `Learner.model()` with Transformers."
    )


def _judge(result: dict[str, Any], largest: float, compressed: bool, four_bit: bool) -> None:
    found = result["check"]
    exact = result["precision"] == "fp32" and not (compressed or four_bit)
    if not math.isfinite(found["logit_difference"]) or (exact and found["logit_difference"] > _ROUNDING * largest):
        raise EverlearnError(
            f"The export's logits differ from the learner's by {found['logit_difference']:.2g}, so it was "
            "not kept. Serve the learner with `everlearn serve`, and please report this."
        )
    if differing := found["prompts"] - found["same_answers"]:
        rounded = result["precision"] == "bf16"
        way = " Try a higher --rank." if compressed else " --precision fp32 rounds less." * rounded
        log.warning("%d of %d answers differ from the learner's.%s", differing, found["prompts"], way)


def _adapter_names(adapters: Sequence[Adapter]) -> dict[Adapter, str]:
    """A task's newest adapter has its name, and an earlier one that and its number. PEFT takes no dot in a name."""
    newest = dict(adapters)
    return {
        (task, version): files.slug(task if version == newest[task] else f"{task} ({version})").replace(".", "-")
        for task, version in adapters
        if task is not None
    }


def _auto_class(model: Any, with_vision: bool) -> str:
    if model.config.is_encoder_decoder:
        return "AutoModelForSeq2SeqLM"
    causal = type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return "AutoModelForCausalLM" if causal and not with_vision else "AutoModelForImageTextToText"
