"""An export's model card, and its summary for a terminal."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from everlearn.console import printable
from everlearn.store.records import LearnerConfig

TEMPLATE = "chat_template.jinja"
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LOAD = {
    "merged": "from transformers import {auto}\n\nmodel = {auto}.from_pretrained(FOLDER)",
    "gguf": "llama-server --model model.gguf --jinja --temp 0",
    "peft": (
        "from peft import PeftModel\nfrom transformers import {auto}\n\n"
        "model = PeftModel.from_pretrained({auto}.from_pretrained(BASE_MODEL), FOLDER{within})"
    ),
}


def findings(result: Mapping[str, Any]) -> list[str]:
    """What was written and how it checked, in sentences that hold no user's text."""
    lines, check = [], result["check"]
    if (rank := result["rank"]) is not None:
        room = next((size for size in _VLLM_RANKS if size >= rank), None)
        server = f"vLLM needs --max-lora-rank {room} or more" if room else "that is more than vLLM takes"
        lines.append(f"Total rank {rank}{' an adapter' * (len(result['all_adapters']) > 1)}; {server}.")
    if rank != result["full_rank"]:
        lines.append(
            f"Compressed from rank {result['full_rank']}, which loses {result['weight_error']:.1%} "
            "of the update by Frobenius norm."
        )
    routes = "" if check["same_routes"] is None else f" and {check['same_routes']} routes"
    reader = "stock PEFT" if result["format"] == "peft" else "plain Transformers"
    when = "Before conversion, reloaded" if result["format"] == "gguf" else "Reloaded"
    lines.append(
        f"{when} with {reader} in {result['precision']}: on {check['prompts']} prompts, "
        f"{check['same_answers']} answers{routes} equal the learner's, "
        f"and logits differ by at most {check['logit_difference']:.2g}."
    )
    return lines


def score_rows(result: Mapping[str, Any]) -> list[list[str]]:
    """With a heading. Empty if no test rows were found."""
    rows = [
        [name, str(one["rows"]), f"{one['learner']:.1f}", f"{one['export']:.1f}"]
        for name, one in result["check"]["scores"].items()
    ]
    return rows and [["task", "test rows", "learner", "export"], *rows]


def card(
    config: LearnerConfig, manifest: dict[str, Any], status: Mapping[str, Any], result: Mapping[str, Any], auto: str
) -> str:
    local, peft = Path(config.model).is_absolute(), result["format"] == "peft"
    base, per_task = Path(config.model).name if local else config.model, bool(result["adapters"])
    library = "transformers" if result["format"] == "merged" else result["format"]
    front: dict[str, Any] = {"library_name": library, "tags": ["everlearn"]}
    if not local:
        front |= {"base_model": base, "base_model_relation": "adapter" if peft else "finetune"}
    scores = dict(zip(status["tasks"], map(_score, status["matrix"][-1], status["estimates"][-1]), strict=True))
    tasks = [["task", "metric", "score", "instruction", "adapter"]] + [
        [
            task["name"],
            task["metric"],
            scores[task["name"]],
            task["instruction"] or "",
            task["adapter"] or "",
        ]
        for task in manifest["tasks"]
    ]
    usage = _LOAD[result["format"]].format(auto=auto, within=', subfolder="adapters/NAME"' * per_task)
    if manifest["router"]:
        usage += '\n\nfrom everlearn import load_router\n\nload_router(FOLDER).route("a text")'
    parts = [
        f"---\n{yaml.safe_dump(front)}---",
        f"# {_text(base)}, taught with {_text(config.method)}",
        "everlearn taught it these tasks, in this order. Scores are the learner's, on its test rows.",
        _table([row if per_task else row[:-1] for row in tasks]),
        *_general(status, manifest),
        "## Use",
        f"```{'sh' if library == 'gguf' else 'python'}\n{usage}\n```",
        "Put a task's instruction and a new line before the text. With a chat template, send both "
        "as one user's turn. The learner chose among a task's labels, and this model writes freely. "
        "`everlearn.json` lists the instructions and labels.",
        *[f"Use `{TEMPLATE}` in place of the base model's template: it writes prompts as they were trained."]
        * bool(peft and manifest["chat_template"] and auto != "AutoModelForSeq2SeqLM"),
        *_reasoning(manifest["tasks"]),
        *["The base model was held in 4 bits (NF4): load it so."] * (config.four_bit and peft),
        *["`router.safetensors` holds means and covariances of features of the training inputs."]
        * bool(manifest["router"]),
        "## Checked on export",
        " ".join(findings(result)),
        *([_table(rows)] if (rows := score_rows(result)) else []),
        "The base model's licence applies, as do the terms of the training data.",
    ]
    return "\n\n".join(parts) + "\n"


def _reasoning(tasks: Sequence[dict[str, Any]]) -> list[str]:
    """The template has the right default, unless the tasks differ."""
    reasoning = [_text(task["name"]) for task in tasks if task["thinks"]]
    if len(reasoning) in (0, len(tasks)):
        return []
    return [f"Set the template's `enable_thinking` to true for {', '.join(reasoning)}, and to false for other tasks."]


def _score(measured: float | None, estimated: float | None) -> str:
    if measured is not None:
        return f"{measured:.1f}"
    return "not measured" if estimated is None else f"{estimated:.1f}, estimated"


def _general(status: Mapping[str, Any], manifest: dict[str, Any]) -> list[str]:
    """Of the whole learner, so it is left out where one task's weights were taken from several."""
    before, after = status["general"]["base"], status["general"]["stages"][-1]
    rows = [
        [name, str(one["rows"]), f"{before[name]['score']:.1f}", f"{one['score']:.1f}"]
        for name, one in after.items()
        if name in before and len(manifest["tasks"]) == len(status["tasks"])
    ]
    return [_table([["general ability", "rows", "base model", "learner"], *rows])] if rows else []


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(map(_text, row))} |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])


def _text(given: str) -> str:
    """Markdown that shows `given` as it is: no markup, link or HTML can come of it."""
    return re.sub(r"[\\`*_{}\[\]()<>#!|~&$:@]|(?<=www)\.", r"\\\g<0>", printable(given))
