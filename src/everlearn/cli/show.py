"""Printing a learner's status."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from everlearn import distributed
from everlearn.console import printable, table
from everlearn.data.phrases import quoted
from everlearn.results import Status

_ENOUGH_ROWS = 10  # under which the interval, shown beside the score, says all that there is to say
_PRIVATE = {
    "unencrypted": "Hashes, vectors, sums and text are in private/, which only its owner can read.",
    "encrypted": "Hashes, vectors, sums and text are in private/, which is encrypted.",
    "unreadable": "Hashes, vectors, sums and text are in private/, which this user cannot read.",
    "absent": "This copy has no private/, so it can answer but cannot learn.",
    "not separated": "This folder has an older format, with no private/. Serve a copy from `export --format learner`.",
}
_SKEWED = "Some labels are much rarer than others, so judge by macro F1. The scores below count every row equally."
_TAUGHT = "Scores are on rows not yet seen. In brackets is the score on taught rows, the one that matters for facts."
_SUMMARY = {"fp": "FP", "ap": "AP", "forget": "Forget", "bwt": "BWT", "fwt": "FWT"}


def show(result: Any, as_json: bool, text: str) -> None:
    if distributed.rank() == 0:
        print(json.dumps(result) if as_json else text)


def show_status(status: Status, as_json: bool, *, full: bool = False) -> None:
    lines = [printable(f"{status['method']} on {status['model']}"), ""]
    if any(score.get("skewed") for score in status["scores"].values()):
        lines += [_scores_text(status, macro_f1_first=True), "", _SKEWED, "", matrix_text(status)]
    else:
        lines += [matrix_text(status), *(["", _scores_text(status)] * bool(status["scores"]))]
    if notes := list(map(printable, _notes(status))):
        lines += ["", *notes]
    if full and status["stages"]:
        lines += ["", _stages_text(status), "", f"{status['bytes'] / 1e6:.1f} MB on disk. Kept of the data:"]
        lines += [f"  - {kept}" for kept in status["keeps"]]
        lines.append(_PRIVATE[status["private"]])
    show(status, as_json, "\n".join(lines))


def matrix_text(status: Status) -> str:
    if not status["stages"]:
        return "No task has been learned yet."
    rows, learned = [["after", *status["tasks"]]], set()
    matrices = status["matrix"], status["estimates"], status["taught"]
    for stage, scores, estimates, taught in zip(status["stages"], *matrices, strict=True):
        learned.update(stage["tasks"])
        cells = [
            f"{score:.1f}" if score is not None else f"~{guess:.1f}" if guess is not None else "?" * (task in learned)
            for task, score, guess in zip(status["tasks"], scores, estimates, strict=True)
        ]
        cells = [cell if value is None else f"{cell} ({value:.1f})" for cell, value in zip(cells, taught, strict=True)]
        rows.append([_name(stage), *cells])
    marks = {cell[:1] for row in rows[1:] for cell in row[1:]}
    if drifted := any(drift is not None for drift in status["drift"]):
        for row, drift in zip(
            rows, ["(drift)", *("" if one is None else f"{one:.1f}" for one in status["drift"])], strict=True
        ):
            row.append(drift)
    lines = [table(rows, numbers=True), ""]
    lines.append(
        "   ".join(
            f"{_SUMMARY[key]} {value:.1f}" for key, value in status.items() if key in _SUMMARY and value is not None
        )
    )
    lines += ["Each score was measured with the task's name given."] * status["needs_task_id"]
    lines += [_TAUGHT] * any(value is not None for row in status["taught"] for value in row)
    lines += ["drift: the % of tokens in the base model's general replies that would now differ"] * drifted
    lines += ["~ estimated from kept router features, because test rows are gone"] * ("~" in marks)
    lines += ["? not measured: the test rows are gone, or scoring was skipped or interrupted"] * ("?" in marks)
    if suites := sorted({suite for found in status["general"]["stages"] for suite in found}):
        named = [("base model", status["general"]["base"])]
        named += zip(map(_name, status["stages"]), status["general"]["stages"], strict=True)
        body = [[name, *(f"{found[s]['score']:.1f}" if s in found else "" for s in suites)] for name, found in named]
        lines += ["", table([["general ability", *suites], *body], numbers=True)]
    return "\n".join(lines).rstrip()


def _scores_text(status: Status, macro_f1_first: bool = False) -> str:
    rows = [["task", "metric", "score", "95% interval", "test rows", "macro F1"]]
    for name, one in status["scores"].items():
        mark, (low, high) = "~" * one["estimated"], one["interval"]
        f1 = f"{mark}{one['macro_f1']:.1f}" if "macro_f1" in one else ""
        rows.append(
            [name, one["metric"], f"{mark}{one['score']:.1f}", f"{low:.1f} to {high:.1f}", str(one["rows"]), f1]
        )
    if macro_f1_first:
        return table([[row[0], row[-1], *row[1:-1]] for row in rows], numbers=True)
    return table(rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows], numbers=True)


def _notes(status: Status) -> Iterator[str]:
    for name, one in status["scores"].items():
        if (trivial := _trivial(one)) and (one["score"] <= one["commonest"] or one["rows"] >= _ENOUGH_ROWS):
            yield f"The score of {name} {trivial}"
        if labels := one["labels_without_test_rows"]:
            yield f"The score of {name} leaves out {quoted(labels, 5)}: no test row has them."
    for first, second in status["shared_inputs"]:
        yield f"{first} and {second} take the same inputs, so predict answers for each, unless --task names one."
    if status["heads"][1:]:
        yield f"predict answers for each head: {'; '.join(', '.join(tasks) for tasks in status['heads'])}."
    for stage in status["undone"]:
        yield (
            f"Stage {stage['number']} ({_name(stage)}) is undone. "
            f"`rollback --to {stage['number']}` brings it back, until the next learn deletes it."
        )
    for refused in status["refused"]:
        yield f"A stage of {_name(refused)} was refused for costing {' and '.join(refused['losses'])}. It is kept."
    for unfinished in status["interrupted"]:
        yield (
            f"A stage of {_name(unfinished)} is being trained or was interrupted. "
            "Its checkpoint is kept, to resume from."
        )


def _trivial(score: Mapping[str, Any]) -> str:
    if "commonest" not in score or score["interval"][0] > score["commonest"]:
        return ""
    # Finding a rare label costs accuracy. Guessing gives two labels a macro F1 of at most 50, and more labels less.
    if score.get("skewed") and score["macro_f1"] > 50:
        return ""
    surely = "" if score["score"] <= score["commonest"] else ", within its interval,"
    return f"is{surely} no better than always giving the commonest label ({score['commonest']:.1f})."


def evaluation_text(result: Mapping[str, Any]) -> str:
    lines = _score_lines(result) if result["rows"] else []
    if outside := result.get("out_of_scope"):
        auroc = f" AUROC {outside['auroc']:.1f}." if "auroc" in outside else ""
        lines.append(f"Out of scope: it abstained on {outside['caught']:.1f}% of {outside['rows']} rows.{auroc}")
    if labels := result.get("labels"):
        weakest = sorted(labels.items(), key=lambda pair: pair[1]["f1"])
        rows = [
            [label, *(f"{one[key]:.1f}" for key in ("precision", "recall", "f1")), str(one["rows"])]
            for label, one in weakest
        ]
        lines += ["", table([["label", "precision", "recall", "F1", "rows"], *rows], numbers=True)]
    return "\n".join(lines)


def _score_lines(result: Mapping[str, Any]) -> list[str]:
    low, high = result["interval"]
    line = f"{result['metric']} {result['score']:.1f} on {result['rows']} rows (95% interval {low:.1f} to {high:.1f})"
    if result.get("skewed"):
        line = f"macro F1 {result['macro_f1']:.1f}, {line}, abstained on {result['abstained']:.1f}%"
    elif "macro_f1" in result:
        line += f", macro F1 {result['macro_f1']:.1f}, abstained on {result['abstained']:.1f}%"
    lines = [line, *([f"That {trivial}"] if (trivial := _trivial(result)) else [])]
    if parts := result.get(result["metric"]):
        lines.append(", ".join(f"{name.replace('_f1', ' F1')} {value:.1f}" for name, value in parts.items()))
    if count := result.get("trained_rows"):
        rest = "" if result["fresh_score"] is None else f" The other rows score {result['fresh_score']:.1f}."
        lines.append(f"{count} of the rows were trained on, which flatters that score.{rest}")
    return lines


def _name(stage: Mapping[str, Any]) -> str:
    return stage["tasks"][0] if len(stage["tasks"]) == 1 else "all tasks"


def _stages_text(status: Status) -> str:
    rows = [["stage", "train rows", "test rows", "epochs", "steps", "seconds"]]
    for stage in status["stages"]:
        counts = [stage["train_rows"], stage["test_rows"], stage["settings"]["epochs"], stage["cost"]["steps"]]
        rows.append([f"{stage['number']:03d} {_name(stage)}", *map(str, counts), f"{stage['cost']['seconds']:.0f}"])
    return table([row[:3] + row[5:] for row in rows] if status["heads"] else rows, numbers=True)
