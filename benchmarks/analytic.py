"""The method analytic on CLINC150 and NLU++: its scores month by month, and what it costs.

    python benchmarks/analytic.py scores --data DIR [--model ENCODER] [--split dev]
    python benchmarks/analytic.py speed|growth|memory --data DIR [--model ENCODER]

DIR holds clinc150/ and nlupp-banking/. `speed` needs sentence-transformers. Times are CPU seconds, once it is loaded.
"""

import argparse
import csv
import json
import logging
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median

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


def seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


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


def speed(args: argparse.Namespace, scratch: Path) -> None:
    from sentence_transformers import SentenceTransformer

    train = read(args.data / "clinc150" / "train.csv")
    learner = Learner.create(scratch / "speed", args.model)
    theirs, ratios = SentenceTransformer(learner._backend.config.model, device="cpu"), []
    for name, rows in list(months(train).items())[: args.repeats]:
        texts = [row["text"] for row in rows]
        steps = (lambda: learner.learn(rows, name), lambda: learner.predict(texts), lambda: theirs.encode(texts))  # noqa: B023
        ratios.append([seconds(step) for step in steps])
    learn, predict, encode = map(median, zip(*ratios, strict=True))
    print(f"1,500 rows: learn {learn:.1f} s, predict {predict:.1f} s, sentence-transformers {encode:.1f} s")


def growth(args: argparse.Namespace, scratch: Path) -> None:
    train = read(args.data / "clinc150" / "train.csv")
    learner, size, times = Learner.create(scratch / "months", args.model), 0, []
    random.Random(0).shuffle(train)
    for month in range(30):
        rows = [{"text": row["text"], "label": row["label"]} for row in train[month::30]]
        times.append(seconds(lambda: learner.learn(rows, f"month {month + 1}")))  # noqa: B023
        before, size = size, sum(path.stat().st_size for path in (scratch / "months").rglob("*"))
    print(
        "30 months of 500 rows, seconds:",
        *(f"{one:.1f}" for one in times),
        f"The last adds {(size - before) / 1e6:.1f} MB",
    )


def memory(args: argparse.Namespace, scratch: Path) -> None:
    train = read(args.data / "clinc150" / "train.csv")
    for count in args.rows:
        path = scratch / f"{count}.csv"
        pairs = zip(train * (1 + count // len(train)), range(count), strict=False)
        with path.open("w", encoding="utf-8", newline="") as file:
            rows = [[f"{row['text']} {'abcdefghij'[index // len(train)]}", row["label"]] for row, index in pairs]
            csv.writer(file).writerows([["text", "label"], *rows])
        command = ["learn", scratch / f"rows-{count}", path, "--name", "all"]
        command += ["--model", args.model] if args.model else []
        peak = subprocess.run(
            [sys.executable, "-c", _PEAK, *map(str, command)], capture_output=True, check=True, text=True
        )
        print(f"{count} rows: {int(peak.stdout.split()[-1]) / 1024:.0f} MB at the peak", flush=True)


_PEAK = (
    "import re, pathlib; from everlearn.cli import main; assert not main(); "
    r"print(re.search(r'VmHWM:\s*(\d+)', pathlib.Path('/proc/self/status').read_text())[1])"
)

PARTS = {part.__name__: part for part in (scores, speed, growth, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    parser.add_argument("--rows", type=int, nargs="*", default=[10_000, 100_000], help="for the peak memory, on Linux")
    parser.add_argument("--repeats", type=int, default=3, help="months that speed takes the median of")
    given = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        PARTS[given.part](given, Path(folder))
