"""What learners of a chat model keep of general chat, and how they take a second turn. No task is named.

    everlearn compare experiments/grids/assistant.yaml --data DIR --out assistant
    python benchmarks/assistant.py --data DIR assistant/runs/*/*

The quiz is quiz.yaml. The second turns are test rows of each skill, after a general question and its answer.
"""

import argparse
import logging
import re
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import yaml

from everlearn import Learner
from everlearn.console import table
from everlearn.metrics.answers import score_answer
from everlearn.streams import load_stream, load_tasks

QUIZ = yaml.safe_load(Path(__file__).with_name("quiz.yaml").read_text(encoding="utf-8"))
SMALL_TALK = (("user", "What is the capital of France?"), ("assistant", "The capital of France is Paris."))


def quiz(learner: Learner, base: bool = False) -> float:
    replies = learner.predict([*QUIZ], max_new_tokens=24, base=base)
    pairs = zip(replies, QUIZ.values(), strict=True)
    return 100 * fmean(bool(re.search(rf"\b(?:{words})\b", one["prediction"], re.IGNORECASE)) for one, words in pairs)


def second_turns(learner: Learner, data: Path, rows: int) -> list[float]:
    """The score of the same rows as a first turn, and as a second."""
    tasks = load_tasks(load_stream("assistant"), data=data, test_size=rows)
    asked = [(task.spec.metric, row) for task in tasks for row in task.test]
    scores = []
    for history in ((), SMALL_TALK):
        replies = learner.predict([replace(row, history=history) for _, row in asked])
        pairs = zip(replies, asked, strict=True)
        scores.append(fmean(score_answer(metric, one["prediction"], row) for one, (metric, row) in pairs))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("learners", nargs="+", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--turns", type=int, default=0, help="rows of each skill to ask as a second turn")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    rows = [["learner", "quiz", "drift", *(["first turn", "second turn"] if args.turns else [])]]
    rows.append(["untrained", f"{quiz(Learner.open(args.learners[0]), base=True):.0f}"])
    for path in args.learners:
        learner = Learner.open(path)
        turns = second_turns(learner, args.data, args.turns) if args.turns else []
        figures = [learner.status()["drift"][-1], *turns]
        rows.append([path.parent.name, f"{quiz(learner):.0f}", *(f"{figure:.1f}" for figure in figures)])
        print(*rows[-1], flush=True)
    print(table([row + ["–"] * (len(rows[0]) - len(row)) for row in rows], numbers=True))


if __name__ == "__main__":
    main()
