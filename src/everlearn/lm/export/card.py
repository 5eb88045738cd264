"""Describes an export: its model card, and the summary that the command line prints."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import transformers
import yaml

from everlearn.console import printable
from everlearn.lm.export.adapter import is_renamed_on_loading
from everlearn.models.generator import Generator
from everlearn.results import Export, Status
from everlearn.store.records import LearnerConfig

TEMPLATE_FILE = "chat_template.jinja"
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM's --max-lora-rank accepts
_LOADING_CODE = {
    "merged": "from transformers import {auto_class}\n\nmodel = {auto_class}.from_pretrained(FOLDER)",
    "gguf": "llama-server --model model.gguf --jinja --temp 0",
    "peft": (
        "from peft import PeftModel\nfrom transformers import {auto_class}\n\n"
        "model = PeftModel.from_pretrained({auto_class}.from_pretrained(BASE_MODEL), FOLDER{subfolder})"
    ),
}


def summary_lines(result: Export) -> list[str]:
    """Describe the rank and the result of the check. The sentences contain no user's text, so need no escaping."""
    lines, check = [], result["check"]
    if (rank := result["rank"]) is not None:
        vllm_rank = next((allowed for allowed in _VLLM_RANKS if allowed >= rank), None)
        vllm_note = f"vLLM needs --max-lora-rank {vllm_rank} or more" if vllm_rank else "that is more than vLLM takes"
        per_adapter = " an adapter" if len(result["all_adapters"]) > 1 else ""
        lines.append(f"Total rank {rank}{per_adapter}; {vllm_note}.")
    if rank != result["full_rank"]:
        lines.append(
            f"Compressed from rank {result['full_rank']}, which loses {result['weight_error']:.1%} "
            "of the update by Frobenius norm."
        )
    routes = "" if check["same_routes"] is None else f" and {check['same_routes']} routes"
    library = "stock PEFT" if result["format"] == "peft" else "plain Transformers"
    reloaded = "Before conversion, reloaded" if result["format"] == "gguf" else "Reloaded"
    lines.append(
        f"{reloaded} with {library} in {result['precision']}: on {check['prompts']} prompts, "
        f"{check['same_answers']} answers{routes} equal the learner's, "
        f"and logits differ by at most {check['logit_difference']:.2g}."
    )
    return lines


def score_table(result: Export) -> list[list[str]]:
    """Return a header and a row of test scores for each task, or nothing if no test rows were available."""
    rows = [
        [task, str(scores["rows"]), f"{scores['learner']:.1f}", f"{scores['export']:.1f}"]
        for task, scores in result["check"]["scores"].items()
    ]
    return [["task", "test rows", "learner", "export"], *rows] if rows else []


def model_card(
    config: LearnerConfig, manifest: Mapping[str, Any], status: Status, result: Export, backbone: Generator
) -> str:
    """Return the export's README.md. A local base model is named without its path."""
    is_local = Path(config.model).is_absolute()
    base_model = Path(config.model).name if is_local else config.model
    library = "transformers" if result["format"] == "merged" else result["format"]
    metadata: dict[str, Any] = {"library_name": library, "tags": ["everlearn"]}
    if not is_local:
        metadata["base_model"] = base_model
        metadata["base_model_relation"] = "adapter" if result["format"] == "peft" else "finetune"
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {_escape(base_model)}, taught with {_escape(config.method)}",
        "everlearn taught it these tasks, in this order. Scores are the learner's, on its test rows.",
        _markdown_table(_task_table(manifest, status, with_adapters=bool(result["adapters"]))),
        _markdown_table(_general_ability_table(manifest, status)),
        "## Use",
        _loading_code(manifest, result, backbone),
        *_usage_notes(manifest, result, backbone),
        "## Checked on export",
        " ".join(summary_lines(result)),
        _markdown_table(score_table(result)),
        "The base model's licence applies, as do the terms of the training data.",
    ]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def _task_table(manifest: Mapping[str, Any], status: Status, with_adapters: bool) -> list[list[str]]:
    latest_scores = map(_format_score, status["matrix"][-1], status["estimates"][-1])
    scores = dict(zip(status["tasks"], latest_scores, strict=True))
    rows = [["task", "metric", "score", "instruction", "adapter"]]
    for task in manifest["tasks"]:
        name = task["name"]
        rows.append([name, task["metric"], scores[name], task["instruction"] or "", task["adapter"] or ""])
    return rows if with_adapters else [row[:-1] for row in rows]


def _format_score(measured: float | None, estimated: float | None) -> str:
    if measured is not None:
        return f"{measured:.1f}"
    return "not measured" if estimated is None else f"{estimated:.1f}, estimated"


def _general_ability_table(manifest: Mapping[str, Any], status: Status) -> list[list[str]]:
    if len(manifest["tasks"]) != len(status["tasks"]):
        return []  # the scores are the whole learner's, and this export has only one task's weights
    before, after = status["general"]["base"], status["general"]["stages"][-1]
    rows = [
        [suite, str(after[suite]["rows"]), f"{before[suite]['score']:.1f}", f"{after[suite]['score']:.1f}"]
        for suite in after
        if suite in before
    ]
    return [["general ability", "rows", "base model", "learner"], *rows] if rows else []


def _loading_code(manifest: Mapping[str, Any], result: Export, backbone: Generator) -> str:
    subfolder = ', subfolder="adapters/NAME"' if result["adapters"] else ""
    auto_class = _auto_class(backbone, result["format"])
    code = _LOADING_CODE[result["format"]].format(auto_class=auto_class, subfolder=subfolder)
    if manifest["router"]:
        code += '\n\nfrom everlearn import load_router\n\nload_router(FOLDER).route("a text")'
    language = "sh" if result["format"] == "gguf" else "python"
    return f"```{language}\n{code}\n```"


def _auto_class(backbone: Generator, format: str) -> str:
    """Return the name of the Transformers class under which the export's layer names are right."""
    config = backbone.model.config
    if config.is_encoder_decoder:
        return "AutoModelForSeq2SeqLM"
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    needs_vision_tower = format == "peft" and is_renamed_on_loading(backbone)
    return "AutoModelForCausalLM" if is_causal and not needs_vision_tower else "AutoModelForImageTextToText"


def _usage_notes(manifest: Mapping[str, Any], result: Export, backbone: Generator) -> list[str]:
    notes = [
        "Put a task's instruction and a new line before the text. With a chat template, send both as one user's "
        "turn. The learner restricts its answers to a task's labels, but this model can generate any text. "
        "`everlearn.json` lists the instructions and labels."
    ]
    is_peft = result["format"] == "peft"
    if is_peft and manifest["chat_template"] and not backbone.encoder_decoder:
        notes.append(
            f"Use `{TEMPLATE_FILE}` in place of the base model's template: it writes prompts as they were trained."
        )
    thinking_tasks = [_escape(task["name"]) for task in manifest["tasks"] if task["thinks"]]
    if 0 < len(thinking_tasks) < len(manifest["tasks"]):  # otherwise the template's default suits every task
        notes.append(
            f"Set the template's `enable_thinking` to true for {', '.join(thinking_tasks)}, "
            "and to false for other tasks."
        )
    if is_peft and manifest["four_bit"]:
        notes.append("The adapter was trained on a 4-bit (NF4) base model, so load the base model in the same way.")
    if manifest["router"]:
        notes.append("`router.safetensors` holds the router's weights, and the mean features of each task's inputs.")
    return notes


def _markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. No rows give an empty string."""
    if not rows:
        return ""
    header, *body = (f"| {' | '.join(map(_escape, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def _escape(text: str) -> str:
    """Escape a text so that Markdown shows it literally, with no markup, link or HTML."""
    return re.sub(r"[\\`*_{}\[\]()<>#!|~&$:@]|(?<=www)\.", r"\\\g<0>", printable(text))
