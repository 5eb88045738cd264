"""Four months of a support desk: HWU64's intents, cut by scenario, each file deleted after use.

    python benchmarks/months.py --data DIR

It uses the default settings and no task name. The final rows are set aside first and never reach `learn`.
"""

import argparse
import csv
import logging
import tempfile
from pathlib import Path
from statistics import fmean

from everlearn import Learner
from everlearn.data.reading import read_examples, read_records
from everlearn.data.task import Example, hold_out

MONTHS = 4


def by_month(examples: list[Example], cut: str) -> list[list[Example]]:
    scenarios = sorted({example.answer.split("_")[0] for example in examples})
    month = {
        scenario: index % MONTHS if cut == "dealt" else index * MONTHS // len(scenarios)
        for index, scenario in enumerate(scenarios)
    }
    return [[row for row in examples if month[row.answer.split("_")[0]] == m] for m in range(MONTHS)]


def main(data: Path, model: str, cut: str, folder: Path) -> None:
    months = by_month(read_examples(data / "support" / "hwu64.csv").examples, cut)
    learner, finals = Learner.create(folder / "desk", model), {}
    for number, rows in enumerate(months, 1):
        train, finals[f"month{number}"] = hold_out(rows, len(rows) // 5, seed=1)
        path = folder / "tickets.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((row.text, row.answer) for row in train)])
        status = learner.learn(path, f"month{number}")
        path.unlink()
    blind, told, routes = [], [], []
    for task, rows in finals.items():
        for scores, name in ((told, task), (blind, None)):
            answers = learner.predict(rows, task=name)
            scores += [one["prediction"] == row.answer for one, row in zip(answers, rows, strict=True)]
        routes += [(one["task"], task) for one in answers]
    questions = [row["question"] for row in read_records(data / "math" / "gsm8k" / "test.jsonl")]
    strangers = [one["task"] is None for one in learner.predict(questions, max_new_tokens=1)]
    print(f"{len(blind)} final rows: accuracy {100 * fmean(blind):.1f}, told the task {100 * fmean(told):.1f}")
    print(f"routed to their own task: {100 * fmean(found == own for found, own in routes):.1f}%")
    print(f"routed to some task: {100 * fmean(found is not None for found, _ in routes):.1f}%")
    print(f"{len(strangers)} GSM8K questions sent to the base model: {100 * fmean(strangers):.1f}%")
    print("the learner's own last row:", status["estimates"][-1][:-1], status["matrix"][-1][-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--cut", choices=("dealt", "runs"), default="dealt", help="of the scenarios, A to Z")
    args = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as place:
        main(args.data, args.model, args.cut, Path(place))
