"""The steps of an export. It is written to a draft folder, which takes the place of `out` only if its check passes."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from everlearn.caller import argument
from everlearn.config import Hardware
from everlearn.data.task import Example, sample
from everlearn.errors import EverlearnError, RoundingError
from everlearn.lm.export.adapter import NO_TASK, AdapterKey, Update, compress, max_rank, write_adapter
from everlearn.lm.export.card import TEMPLATE_FILE, model_card
from everlearn.lm.export.check import compare_with_learner, require_peft
from everlearn.lm.export.gguf import check_convertible, require_gguf, write_gguf
from everlearn.lm.export.merged import write_merged
from everlearn.lm.export.ollama import USAGE_WITH_OLLAMA, write_modelfile
from everlearn.lm.export.router import write_router
from everlearn.lm.export.selection import adapter_names, select_updates
from everlearn.lm.predictor import Predictor
from everlearn.models.chat.portable import portable_template
from everlearn.models.generator import Generator
from everlearn.results import Export, Status
from everlearn.store import files
from everlearn.store.records import EXPORT_FORMAT, MANIFEST, LearnerConfig

log = logging.getLogger(__name__)

_TEST_ROWS = 16  # per task
_TEST_ROWS_IF_COMPRESSED = 200
_MIN_BF16_AGREEMENT = 0.95  # the share of answers that a merge in bf16 must leave unchanged
_FP32_TOLERANCE = 1e-3  # relative to the largest logit; rounding in float32 cannot explain more


def require_libraries(format: str) -> None:
    """Raise, before any model is loaded, if an extra that this format needs is missing."""
    if format == "peft":
        require_peft()
    if format == "gguf":
        require_gguf()


def export(
    config: LearnerConfig,
    status: Status,
    predictor: Predictor,
    hardware: Hardware,
    test_sets: Mapping[str, Sequence[Example]],
    out: Path,
    *,
    format: str,
    task: str | None,
    rank: int | None,
) -> Export:
    """Write the export, load it again to compare it with the learner, and return what was written and measured."""
    backbone, merge = predictor.backbone, format != "peft"
    updates = select_updates(predictor, config.method, task, merge=merge)
    if format == "gguf":
        check_convertible(backbone)
    full_rank = None if merge else max(map(max_rank, updates.values()))
    updates, weight_error = _compress_all(updates, rank) if rank else (updates, 0.0)
    final_rank = None if merge else max(map(max_rank, updates.values()))

    names = adapter_names(list(updates))
    tasks = [task] if task else list(predictor.specs)
    thinks = [predictor.specs[name].thinks for name in tasks]
    n_test_rows = _TEST_ROWS if final_rank == full_rank else _TEST_ROWS_IF_COMPRESSED
    tests = {name: sample(test_sets[name], n_test_rows) for name in tasks}

    with files.drafting(out.resolve()) as draft:
        draft.mkdir()
        model_folder = draft / "merged" if format == "gguf" else draft  # GGUF is converted from a merged model
        if merge:
            write_merged(model_folder, updates.get(NO_TASK), predictor, config, hardware, all(thinks))
            adapter_folders = {}
        else:
            _write_template(draft, backbone, all(thinks))
            adapter_folders = _write_adapters(draft, updates, names, backbone, config)
        manifest = _manifest(config, predictor, tasks, names)
        if names and predictor.router:
            manifest["router"] = write_router(draft, predictor.router, names)
        for folder in {draft, model_folder}:
            files.write_json(folder / MANIFEST, manifest)

        check, largest_logit = compare_with_learner(model_folder, adapter_folders, predictor, tests, hardware)
        result = Export(
            format=format,
            rank=final_rank,
            full_rank=full_rank,
            weight_error=weight_error,
            adapters=_newest_adapters(names),
            all_adapters=list(names.values()),
            precision=backbone.precision,
            check=check,
        )
        if merge and hardware.precision == "auto" and backbone.precision == "bf16":
            _check_bf16_agreement(check)
        _check_logits(result, largest_logit, config.four_bit)
        _warn_if_answers_differ(result)

        card = model_card(config, manifest, status, result, backbone)
        if format == "gguf":
            # llama.cpp turns thinking on unless it is told not to, so where the tasks agree, a default is not enough.
            template = portable_template(backbone.tokens, all(thinks), forced=len(set(thinks)) == 1)
            write_gguf(draft, model_folder, backbone, template)
            if write_modelfile(draft, backbone.tokens, template):
                card += USAGE_WITH_OLLAMA
            shutil.rmtree(model_folder)
        (draft / "README.md").write_text(card, encoding="utf-8")
    return result


def _compress_all(updates: Mapping[AdapterKey, Update], rank: int) -> tuple[dict[AdapterKey, Update], float]:
    """Return the compressed updates, and the largest of their relative errors."""
    compressed, max_error = {}, 0.0
    for key, update in updates.items():
        compressed[key], error = compress(update, rank)
        max_error = max(max_error, error)
    return compressed, max_error


def _write_template(folder: Path, backbone: Generator, thinks: bool) -> None:
    if backbone.tokens.uses_chat_template:
        template = portable_template(backbone.tokens, thinks)
        text = template if isinstance(template, str) else template.get("tool_use", template["default"])
        (folder / TEMPLATE_FILE).write_text(text, encoding="utf-8")


def _write_adapters(
    folder: Path,
    updates: Mapping[AdapterKey, Update],
    names: Mapping[AdapterKey, str],
    backbone: Generator,
    config: LearnerConfig,
) -> dict[AdapterKey, Path]:
    """Write a single adapter into `folder`, or each task's into `adapters/NAME`. Return where each one is."""
    paths = {key: folder / "adapters" / names[key] if key in names else folder for key in updates}
    for key, path in paths.items():
        write_adapter(path, updates[key], backbone, config)
    return paths


def _newest_adapters(names: Mapping[AdapterKey, str]) -> dict[str, str]:
    """Return the name of each task's newest adapter. `names` lists the oldest first."""
    return {task: name for (task, _), name in names.items() if task is not None}


def _manifest(
    config: LearnerConfig, predictor: Predictor, tasks: Sequence[str], names: Mapping[AdapterKey, str]
) -> dict[str, Any]:
    newest = _newest_adapters(names)
    return {
        "format": EXPORT_FORMAT,
        "model": config.model,
        "revision": config.revision,
        "fingerprint": config.fingerprint,
        "four_bit": config.four_bit,
        "method": config.method,
        "chat_template": config.chat_template,
        "today": config.today,
        "tasks": [
            asdict(predictor.specs[task]) | {"max_length": predictor.max_lengths[task], "adapter": newest.get(task)}
            for task in tasks
        ],
        "router": None,
    }


def _check_bf16_agreement(check: Mapping[str, Any]) -> None:
    """Raise if rounding a merge changed too many answers. The backend then exports again in fp32."""
    if check["same_answers"] < _MIN_BF16_AGREEMENT * check["prompts"]:
        raise RoundingError(f"In bf16, only {check['same_answers']} of {check['prompts']} answers match the learner's.")


def _check_logits(result: Export, largest_logit: float, four_bit: bool) -> None:
    """Raise if the logits are not finite, or if they differ in an export that should be exact."""
    difference = result["check"]["logit_difference"]
    should_be_exact = result["precision"] == "fp32" and result["rank"] == result["full_rank"] and not four_bit
    if not math.isfinite(difference) or (should_be_exact and difference > _FP32_TOLERANCE * largest_logit):
        raise EverlearnError(
            f"The export's logits differ from the learner's by {difference:.2g}, so it was not kept. "
            "Serve the learner with `everlearn serve`, and please report this."
        )


def _warn_if_answers_differ(result: Export) -> None:
    n_prompts, n_same = result["check"]["prompts"], result["check"]["same_answers"]
    if n_same == n_prompts:
        return
    advice = ""
    if result["rank"] != result["full_rank"]:
        advice = f" Try a higher {argument('rank')}."
    elif result["precision"] == "bf16":
        advice = f" {argument('precision', 'fp32')} rounds less."
    log.warning("%d of %d answers differ from the learner's.%s", n_prompts - n_same, n_prompts, advice)
