"""`everlearn evaluate` scores a learner on a labelled file, or on suites of general ability."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from everlearn.caller import argument
from everlearn.cli import flags
from everlearn.cli.show import baseline_warning, show
from everlearn.config import Hardware
from everlearn.console import table
from everlearn.data.options import ReadOptions
from everlearn.data.phrases import counted
from everlearn.errors import InputError, ScoreError
from everlearn.results import Evaluation, LabelScore, SuiteScore

_MANY_ABSTAINED = 20  # percent, which is four times the default share
_FILE_KEYWORDS = ("task", "metric", "abstain", "by_label", "errors", "min_score", "out_of_scope", "threshold")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_folder(parser)
    parser.add_argument("file", nargs="?", metavar="FILE", help="a file of labelled rows")
    parser.add_argument("--task", help="the task that the rows belong to")
    parser.add_argument("--metric", help="the metric to score with (default: the task's)")
    parser.add_argument(
        "--by-label", action="store_true", default=None, help="show each label's precision, recall and F1"
    )
    parser.add_argument("--errors", metavar="FILE", help="write the wrongly answered rows to a .csv or .jsonl file")
    parser.add_argument("--min-score", type=float, metavar="S", help="exit with status 3 if the score is below this")
    parser.add_argument(
        "--out-of-scope", metavar="LABEL", help="the label that marks rows on which the learner should abstain"
    )
    flags.add_abstain(parser)
    flags.add_threshold(parser)
    flags.add_json(parser)
    general = parser.add_argument_group("general ability, in place of FILE")
    general.add_argument(
        "--suite", metavar="NAME,...", help="mmlu, bbh, gsm8k, agieval, or any task of lm-evaluation-harness"
    )
    general.add_argument("--suite-data", type=Path, metavar="DIR", help="the suites' files (default: the hub's)")
    general.add_argument("--suite-size", type=int, metavar="N", help="rows of each suite (default: all)")
    flags.add_fields(parser, ReadOptions, "reading files")
    flags.add_hardware(parser)


def main(args: argparse.Namespace) -> None:
    flags.check_folder(args)
    _check_flags(args)
    from everlearn.learner import Learner

    learner = Learner.open(args.folder, **flags.values(args, Hardware))
    if args.suite is not None:
        scores = learner.evaluate_suite(args.suite, data=args.suite_data, size=args.suite_size)
        show(scores, args.json, _suites_table(scores))
        return
    keywords = {name: getattr(args, name) for name in _FILE_KEYWORDS} | flags.values(args, ReadOptions)
    try:
        result = learner.evaluate(args.file, **keywords)
    except ScoreError as error:  # a score below --min-score is still printed
        show(error.result, args.json, _evaluation_text(error.result))
        raise
    show(result, args.json, _evaluation_text(result))


def _check_flags(args: argparse.Namespace) -> None:
    """Require either FILE or `--suite`, and reject the flags that belong to the other."""
    if (args.file is None) == (args.suite is None):
        raise InputError("Give either a FILE of labelled rows, or --suite for general ability.")
    if args.file is None:
        inapplicable, missing = [*_FILE_KEYWORDS, *flags.values(args, ReadOptions)], "a FILE"
    else:
        inapplicable, missing = ["suite_data", "suite_size"], "--suite"
    for name in inapplicable:
        if getattr(args, name) is not None:
            raise InputError(f"{argument(name)} goes only with {missing}. Leave it out.", argument=name)


def _evaluation_text(result: Evaluation) -> str:
    lines = list(_score_lines(result)) if result["rows"] else []
    if out_of_scope := result.get("out_of_scope"):
        line = f"Out of scope: it abstained on {out_of_scope['caught']:.1f}% of {counted(out_of_scope['rows'], 'row')}."
        if "auroc" in out_of_scope:
            line += f" AUROC {out_of_scope['auroc']:.1f}."
        lines.append(line)
    if labels := result.get("labels"):
        lines += ["", _labels_table(labels)]
    return "\n".join(lines)


def _score_lines(result: Evaluation) -> Iterator[str]:
    low, high = result["interval"]
    rows = counted(result["rows"], "row")
    score = f"{result['metric']} {result['score']:.1f} on {rows} (95% interval {low:.1f} to {high:.1f})"
    if "macro_f1" in result:
        macro_f1 = f"macro F1 {result['macro_f1']:.1f}"
        both = f"{macro_f1}, {score}" if result.get("skewed") else f"{score}, {macro_f1}"
        yield f"{both}, abstained on {result['abstained']:.1f}%"
        if result["abstained"] > _MANY_ABSTAINED:
            yield (
                "The scores count the likeliest label of every row, but `predict` prints ? where it abstains. "
                f"Teach it more inputs like these, or give {argument('abstain', 0)} to always get a label."
            )
    else:
        yield score
    if warning := baseline_warning("That", result):
        yield warning
    if breakdown := result.get("json") or result.get("tool_call"):
        yield ", ".join(f"{name.replace('_f1', ' F1')} {value:.1f}" for name, value in breakdown.items())
    if n_trained := result.get("trained_rows"):
        others = "" if result["fresh_score"] is None else f" The other rows score {result['fresh_score']:.1f}."
        yield f"{n_trained} of the rows were trained on, which inflates that score.{others}"


def _labels_table(scores: dict[str, LabelScore]) -> str:
    """Format each label's scores, with the lowest F1 first."""
    rows = [["label", "precision", "recall", "F1", "rows"]]
    for label, score in sorted(scores.items(), key=lambda item: item[1]["f1"]):
        percentages = (score["precision"], score["recall"], score["f1"])
        rows.append([label, *(f"{value:.1f}" for value in percentages), str(score["rows"])])
    return table(rows, numbers=True)


def _suites_table(scores: dict[str, SuiteScore]) -> str:
    rows = [["suite", "metric", "rows", "base model", "learner", "change"]]
    for suite, result in scores.items():
        base, score = result["base"], result["score"]
        rows.append(
            [suite, result["metric"], str(result["rows"]), f"{base:.1f}", f"{score:.1f}", f"{score - base:+.1f}"]
        )
    return table(rows, numbers=True)
