"""The soft-prompt methods on two tasks of short texts, where some hundreds of steps are cheap.

    python benchmarks/prompts.py --data DIR

Each task is three of HWU64's scenarios. Scores are on held-out rows, told the task, just after it is learned.
"""

import argparse
import logging
import tempfile
from pathlib import Path

from everlearn import Learner
from everlearn.data.reading import read_examples
from everlearn.data.task import Example, hold_out

TASKS = {"first": {"general", "qa", "calendar"}, "second": {"play", "iot", "lists"}}
SIDES = {
    "untrained": ("seq-lora", {}, {"epochs": 1, "lr": 1e-12}),
    "prog-prompt": ("prog-prompt", {}, {}),
    "l2p": ("l2p", {}, {}),
    "lfpt5": ("lfpt5", {"length": 20, "attempts": 4}, {}),
}


def main(data: Path, model: str, folder: Path) -> None:
    intents = read_examples(data / "support" / "hwu64.csv").examples
    examples = [Example(row.text, row.answer.split("_")[0]) for row in intents]
    for side, (method, options, settings) in SIDES.items():
        learner, scores = Learner.create(folder / side, model, method, options=options), []
        for task, scenarios in TASKS.items():
            train, test = hold_out([row for row in examples if row.answer in scenarios], 100, seed=1)
            learner.learn(train, task, test=test, **{"train_size": 200, "epochs": 5} | settings)
            scores.append(learner.evaluate(test, task=task)["score"])
        print(side, *(f"{score:.1f}" for score in scores), learner._backend.stages()[-1].details or "", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="google/flan-t5-small")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as place:
        main(args.data, args.model, Path(place))
