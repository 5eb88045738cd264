"""The method analytic on CLINC150 and NLU++: its scores month by month.

    python benchmarks/analytic.py --data DIR [--model ENCODER] [--split dev]

DIR holds clinc150/ and nlupp-banking/.
"""

import argparse
import csv
import json
import logging
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from everlearn import Learner
from everlearn.metrics.labels import auroc

Rows = list[dict[str, str]]


def read(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def months(rows: Rows, shots: int | None = None, seed: int = 0) -> dict[str, Rows]:
    """A domain of 15 labels a month, with `shots` random rows of each."""
    by_label, found, chance = defaultdict(list), defaultdict(list), random.Random(seed)
    for row in rows:
        by_label[row["domain"], row["label"]].append({"text": row["text"], "label": row["label"]})
    for (domain, _), own in by_label.items():
        found[domain] += chance.sample(own, shots) if shots else own
    return found


def scores(args: argparse.Namespace, scratch: Path) -> None:
    train, test = (read(args.data / "clinc150" / f"{name}.csv") for name in ("train", args.split))
    learner, asked = Learner.create(scratch / "all", args.model), []
    for name, rows in months(train).items():
        learner.learn(rows, name)
        result = learner.evaluate(asked := asked + months(test)[name])
        print(name, *(f"{key} {result[key]:.2f}" for key in ("score", "calibration_error", "abstained")), flush=True)
    outside = read(args.data / "clinc150" / f"{args.split}-out-of-scope.csv")
    ours, others = (learner.predict([row["text"] for row in rows]) for rows in (asked, outside))
    inside, out = (sorted(one["familiarity"] for one in side) for side in (ours, others))
    caught = 100 * fmean(value < inside[len(inside) // 20] for value in out)
    default = 100 * fmean(one["abstained"] for one in others)
    print(f"out of scope: AUROC {auroc(inside, out):.2f}, caught {caught:.1f} at 95% kept, {default:.1f} by default")
    print("heads", learner.status()["heads"], flush=True)
    for seed in range(3):
        learner = Learner.create(scratch / f"few-{seed}", args.model)
        for name, rows in months(train, 10, seed).items():
            learner.learn(rows, name)
        result = learner.evaluate(asked)
        print("10 rows a label", *(f"{key} {result[key]:.2f}" for key in ("score", "calibration_error")), flush=True)
    lines = (args.data / "nlupp-banking" / "train.jsonl").read_text(encoding="utf-8").splitlines()
    learner = Learner.create(scratch / "several", args.model)
    for month in range(3):
        learner.learn([json.loads(line) for line in lines[month::3]], f"month {month + 1}")
    print("NLU++", learner.evaluate(args.data / "nlupp-banking" / f"{args.split}.jsonl"), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    given = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        scores(given, Path(folder))
