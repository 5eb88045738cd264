"""Five months of a support desk: CLINC150, two domains a month, each file deleted after use.

    python benchmarks/months.py --data DIR --out desk

It uses the default settings and no task name, and the same command resumes it. The wrappings are model-written.
A sixth month then adds one intent, which was left out of the first, to the first month's task.
"""

import argparse
import csv
import logging
import shutil
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from everlearn import Learner

LATE = "pay_bill"


def chat(*turns: str, system: str | None = None) -> list[dict[str, str]]:
    said = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *said] if system else said


WRAPPINGS = {
    "every third row, as written": str,
    "upper case": str.upper,
    "a greeting and a signature": lambda text: f"Hello team,\n\n{text}\n\nKind regards,\nMaria Lopez\nAcme Ltd",
    "the same on one line": lambda text: f"Hi there, {text} Thanks, Sam",
    "an opening that no rule knows": lambda text: f"Me again, still on the train. {text}",
    "a footer that no rule knows": lambda text: f"{text}\n\nMaria Lopez | Acme Ltd | This e-mail is confidential.",
    "a system prompt": lambda text: chat(text, system="You are Acme's assistant. Be brief and polite."),
    "earlier turns": lambda text: chat("Hi!", "Hello! How can I help?", "What is 2 + 2?", "4.", text),
}


def read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def learn(learner: Learner, rows: list[dict[str, str]], name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as place:
        with (path := Path(place, "tickets.csv")).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in rows)])
        return learner.learn(path, name)


def percent(flags: Any) -> str:
    return f"{100 * fmean(flags):.1f}"


def main(data: Path, model: str, split: str, out: Path) -> None:
    train, test, strangers = (read(data / f"{name}.csv") for name in ("train", split, f"{split}-out-of-scope"))
    month = {domain: f"month{index // 2 + 1}" for index, domain in enumerate(sorted({row["domain"] for row in train}))}
    learner = Learner.open(out) if out.exists() else Learner.create(out, model)
    for name in sorted(set(month.values())):
        status = learn(learner, [row for row in train if month[row["domain"]] == name and row["label"] != LATE], name)
    late = [row for row in test if row["label"] == LATE]
    test = [row for row in test if row["label"] != LATE]
    shown = fmean(one["score"] for one in status["scores"].values())
    print(f"{len(test)} {split} rows; status shows a mean of {shown:.1f}\n")
    print("| Input | Accuracy | Right and answered | Abstained | Own month |\n|---|--:|--:|--:|--:|")
    for name, wrap, rows in [("all rows", str, test), *((*pair, test[::3]) for pair in WRAPPINGS.items())]:
        pairs = list(zip(learner.predict([wrap(row["text"]) for row in rows]), rows, strict=True))
        columns = [
            percent(one["prediction"] == row["label"] for one, row in pairs),
            percent(one["prediction"] == row["label"] and not one["abstained"] for one, row in pairs),
            percent(one["abstained"] for one, _ in pairs),
            percent(one["task"] == month[row["domain"]] for one, row in pairs if not one["abstained"]),
        ]
        print(f"| {name} | {' | '.join(columns)} |", flush=True)
    caught = percent(one["abstained"] for one in learner.predict([row["text"] for row in strangers]))
    print(f"\nOf {len(strangers)} out-of-scope rows, {caught}% are abstained on.")

    with tempfile.TemporaryDirectory() as place:
        again, owner = Learner.open(shutil.copytree(out, Path(place, "desk"))), month[late[0]["domain"]]
        old = [row for row in test if month[row["domain"]] == owner]
        before = again.evaluate(old)["score"]
        learn(again, [row for row in train if row["label"] == LATE], owner)
        after, new = again.evaluate(old)["score"], again.evaluate(late)["score"]
        print(f"With {LATE} added to {owner}: its old intents {before:.1f} to {after:.1f}, the new one {new:.1f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds support/clinc150")
    parser.add_argument("--out", type=Path, required=True, help="the learner's folder")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    main(args.data / "support" / "clinc150", args.model, args.split, args.out)
