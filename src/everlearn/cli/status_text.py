"""Formats a learner's `Status` for the terminal. `status`, `learn`, `run`, `rollback` and `forget` all print it."""

from collections.abc import Iterator

from everlearn.cli.show import baseline_warning, show
from everlearn.console import printable, table
from everlearn.data.phrases import counted, quoted
from everlearn.results import StageSummary, Status, UndoneStage, UnfinishedStage

# With fewer test rows, the confidence interval beside a score already shows how little that score means.
_MIN_ROWS_TO_WARN = 10
_MAX_LISTED_LABELS = 5
_MAX_MATRIX_STAGES, _MAX_MATRIX_WIDTH = 15, 100
_MAX_SCORE_NOTES, _MAX_LISTED_STAGES = 4, 10
_TAUGHT_NOTE = (
    "Scores are on unseen rows. Brackets show the score on the training rows, which is what matters for facts."
)
_SKEWED_NOTE = "Some labels are much rarer than others, so judge by macro F1. The scores below count every row equally."
_PRIVATE_NOTES = {
    "unencrypted": "Hashes, vectors, sums and text are in private/, which only its owner can read.",
    "encrypted": "Hashes, vectors, sums and text are in private/, which is encrypted.",
    "unreadable": "Hashes, vectors, sums and text are in private/, which this user cannot read.",
    "absent": "This copy has no private/, so it can answer but cannot learn.",
    "not separated": "This folder has an older format, with no private/. Serve a copy from `export --format learner`.",
}


def show_status(status: Status, as_json: bool, *, full: bool = False) -> None:
    """Print the scores and any notes. `full` adds the table of stages and what the folder keeps of the data."""
    sections = [printable(f"{status['method']} on {status['model']}")]
    is_skewed = any(score.get("skewed") for score in status["scores"].values())
    if _is_matrix_too_large(status):
        sections += [_SKEWED_NOTE] * is_skewed + [_history_text(status, macro_f1_first=is_skewed)]
    elif is_skewed:
        sections += [table(_score_rows(status, macro_f1_first=True), numbers=True), _SKEWED_NOTE, matrix_text(status)]
    else:
        sections.append(matrix_text(status))
        if status["scores"]:
            sections.append(table(_score_rows(status), numbers=True))
    score_notes = list(_score_notes(status))
    if (n_hidden := len(score_notes) - _MAX_SCORE_NOTES) > 1:
        score_notes[:n_hidden] = [f"Earlier tasks have {n_hidden} more notes like these. Use --json to see them all."]
    if notes := [*score_notes, *_prediction_notes(status), *_fading_notes(status), *_stage_notes(status)]:
        sections.append("\n".join(map(printable, notes)))
    if full and status["stages"]:
        sections += [_stages_table(status), _storage_text(status)]
    show(status, as_json, "\n\n".join(sections))


def matrix_text(status: Status) -> str:
    """Format the score matrix, which has a row for each stage, with its summary metrics and a legend."""
    if not status["stages"]:
        return "No task has been learned yet."
    return _with_summary(status, _matrix_table(status))


def _is_matrix_too_large(status: Status) -> bool:
    if len(status["stages"]) > _MAX_MATRIX_STAGES:
        return True
    return len(status["tasks"]) > 4 and _matrix_table(status).index("\n") > _MAX_MATRIX_WIDTH


def _matrix_table(status: Status) -> str:
    header = ["after", *status["tasks"]]
    rows = [[_stage_name(stage), *row] for stage, row in zip(status["stages"], _matrix_cells(status), strict=True)]
    if _has_drift(status):
        header.append("(drift)")
        for row, drift in zip(rows, status["drift"], strict=True):
            row.append("" if drift is None else f"{drift:.1f}")
    return table([header, *rows], numbers=True)


def _history_text(status: Status, macro_f1_first: bool) -> str:
    """Sum up a matrix that is too large to read, with one row for each task."""
    cells, (header, *score_rows) = _matrix_cells(status), _score_rows(status, macro_f1_first)
    now, scored = header.index("score"), {row[0]: row for row in score_rows}
    rows = [[*header[:now], "at first", "previous", "now", *header[now + 1 :]]]
    for column, task in enumerate(status["tasks"]):
        learned = next(index for index, stage in enumerate(status["stages"]) if task in stage["tasks"])
        previous = cells[-2][column] if learned < len(cells) - 1 else ""
        row = scored.get(task) or [task, *[""] * (len(header) - 1)]
        rows.append([*row[:now], cells[learned][column], previous, cells[-1][column], *row[now + 1 :]])
    note = f"`previous` is before the last of {counted(len(cells), 'stage')}. `report` has the scores after each one."
    if (drift := status["drift"][-1]) is not None:
        note += f" The drift is now {drift:.1f}."
    return _with_summary(status, f"{table(rows, numbers=True)}\n\n{note}")


def _with_summary(status: Status, scores: str) -> str:
    lines = [scores, "", _summary_line(status), *_legend(status, _matrix_cells(status))]
    if any(status["general"]["stages"]):
        lines += ["", _general_ability_table(status)]
    return "\n".join(lines).rstrip()


def _matrix_cells(status: Status) -> list[list[str]]:
    cells, learned_tasks = [], set()
    for index, stage in enumerate(status["stages"]):
        learned_tasks.update(stage["tasks"])
        columns = zip(
            status["tasks"], status["matrix"][index], status["estimates"][index], status["taught"][index], strict=True
        )
        cells.append(
            [_cell(score, estimate, taught, task in learned_tasks) for task, score, estimate, taught in columns]
        )
    return cells


def _cell(score: float | None, estimate: float | None, taught_score: float | None, is_learned: bool) -> str:
    if score is not None:
        text = f"{score:.1f}"
    elif estimate is not None:
        text = f"~{estimate:.1f}"
    else:
        text = "?" if is_learned else ""
    return text if taught_score is None else f"{text} ({taught_score:.1f})"


def _has_drift(status: Status) -> bool:
    return any(drift is not None for drift in status["drift"])


def _summary_line(status: Status) -> str:
    metrics = {
        "Average score {:.1f} (FP)": status["fp"],
        "when first learned {:.1f} (AP)": status["ap"],
        "forgetting {:.1f}": status["forget"],
        "backward transfer {:.1f} (BWT)": status["bwt"] if status["run"] else None,
        "forward transfer {:.1f} (FWT)": status["fwt"],
    }
    line = ", ".join(text.format(round(value, 1) + 0) for text, value in metrics.items() if value is not None)
    return f"{line[0].upper()}{line[1:]}." if line else ""


def _legend(status: Status, cells: list[list[str]]) -> Iterator[str]:
    """Explain the marks that occur in the matrix."""
    first_characters = {cell[:1] for row in cells for cell in row}
    if status["needs_task_id"]:
        yield "Each score was measured with the task's name given."
    if any(score is not None for row in status["taught"] for score in row):
        yield _TAUGHT_NOTE
    if _has_drift(status):
        yield "drift: the % of tokens in the base model's general replies that would now differ"
    if "~" in first_characters:
        yield "~ estimated from router features or generated inputs, because test rows are gone"
    if "?" in first_characters:
        yield "? not measured: the test rows are gone, or scoring was skipped or interrupted"


def _general_ability_table(status: Status) -> str:
    general = status["general"]
    suites = sorted({suite for results in general["stages"] for suite in results})
    names = ["base model", *map(_stage_name, status["stages"])]
    rows = [["general ability", *suites]]
    for name, results in zip(names, [general["base"], *general["stages"]], strict=True):
        rows.append([name, *(f"{results[suite]['score']:.1f}" if suite in results else "" for suite in suites)])
    return table(rows, numbers=True)


def _score_rows(status: Status, macro_f1_first: bool = False) -> list[list[str]]:
    """Return a header, and a row for each task's current score. Macro F1 gets a column only if some task has it."""
    rows = [["task", "metric", "score", "95% interval", "test rows"]]
    macro_f1_column = ["macro F1"]
    for task, score in status["scores"].items():
        mark = "~" if score["estimated"] else ""
        low, high = score["interval"]
        rows.append(
            [task, score["metric"], f"{mark}{score['score']:.1f}", f"{low:.1f} to {high:.1f}", str(score["rows"])]
        )
        macro_f1_column.append(f"{mark}{score['macro_f1']:.1f}" if "macro_f1" in score else "")
    if any("macro_f1" in score for score in status["scores"].values()):
        for row, cell in zip(rows, macro_f1_column, strict=True):
            row.insert(1 if macro_f1_first else len(row), cell)
    return rows


def _score_notes(status: Status) -> Iterator[str]:
    for task, score in status["scores"].items():
        warning = baseline_warning(f"The score of {task}", score)
        if warning and (score["score"] <= score["commonest"] or score["rows"] >= _MIN_ROWS_TO_WARN):
            yield warning
        if labels := score["labels_without_test_rows"]:
            yield f"The score of {task} leaves out {quoted(labels, _MAX_LISTED_LABELS)}: no test row has them."


def _prediction_notes(status: Status) -> Iterator[str]:
    """Say when `predict` gives one input several answers."""
    for first, second in status["shared_inputs"]:
        yield f"{first} and {second} take the same inputs, so predict answers for both, unless you give --task."
    if len(status["heads"]) > 1:
        yield f"predict returns one answer for each head: {'; '.join(map(_head_name, status['heads']))}."


def _fading_notes(status: Status) -> Iterator[str]:
    for tasks in status["heads"]:
        newest = next(stage for stage in reversed(status["stages"]) if stage["tasks"][0] in tasks)
        if half_life := newest["half_life"]:
            of_head = f" of {_head_name(tasks)}" if len(status["heads"]) > 1 else ""
            yield f"Old rows{of_head} fade, with --half-life {half_life:g}. `learn --half-life inf` stops that."


def _head_name(tasks: list[str]) -> str:
    return ", ".join(tasks) if len(tasks) <= 4 else f"{tasks[0]} and {len(tasks) - 1} more tasks"


def _stage_notes(status: Status) -> Iterator[str]:
    """Describe the stages that are on disk but not in use."""
    for undone in status["undone"]:
        yield (
            f"Stage {undone['number']} ({_stage_name(undone)}) is undone. "
            f"`rollback --to {undone['number']}` brings it back, until the next learn deletes it."
        )
    for refused in status["refused"]:
        losses = " and ".join(refused["losses"])
        yield f"A stage of {_stage_name(refused)} was refused for costing {losses}. It is kept."
    for interrupted in status["interrupted"]:
        yield (
            f"A stage of {_stage_name(interrupted)} is being trained or was interrupted. "
            "Its checkpoint is kept, to resume from."
        )


def _stages_table(status: Status) -> str:
    columns = ["stage", "train rows", "test rows", "epochs", "steps", "seconds"]
    if status["heads"]:  # heads are solved in closed form
        columns = [column for column in columns if column not in ("epochs", "steps")]
    rows = [columns]
    for stage in status["stages"][-_MAX_LISTED_STAGES:]:
        values = {
            "stage": f"{stage['number']:03d} {_stage_name(stage)}",
            "train rows": stage["train_rows"],
            "test rows": stage["test_rows"],
            "epochs": stage["settings"]["epochs"],
            "steps": stage["cost"]["steps"],
            "seconds": f"{stage['cost']['seconds']:.0f}",
        }
        rows.append([str(values[column]) for column in columns])
    n_hidden = len(status["stages"]) - _MAX_LISTED_STAGES
    return table(rows, numbers=True) + (
        f"\n--json also lists {counted(n_hidden, 'earlier stage')}." if n_hidden > 0 else ""
    )


def _storage_text(status: Status) -> str:
    heading = f"{status['bytes'] / 1e6:.1f} MB on disk. Kept of the data:"
    return "\n".join([heading, *(f"  - {item}" for item in status["keeps"]), _PRIVATE_NOTES[status["private"]]])


def _stage_name(stage: StageSummary | UndoneStage | UnfinishedStage) -> str:
    return stage["tasks"][0] if len(stage["tasks"]) == 1 else "all tasks"
