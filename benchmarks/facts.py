"""How many facts a chat model learns from months of 40 zsRE questions, and how many it keeps.

python benchmarks/facts.py --data DIR [--months 3] [--new-names]
"""

import argparse
import json
import tempfile
from pathlib import Path

from everlearn import Learner

MODEL, ROWS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40


def right(learner: Learner, rows: list[dict[str, str]], wording: str) -> int:
    answers = learner.predict([row[wording] for row in rows])
    return sum(answer["prediction"] == row["answer"] for answer, row in zip(answers, rows, strict=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds facts/zsre.jsonl")
    parser.add_argument("--months", type=int, default=2)
    parser.add_argument("--new-names", action="store_true", help="learn each month under a name of its own")
    args = parser.parse_args()
    facts = [*map(json.loads, (args.data / "facts" / "zsre.jsonl").read_text(encoding="utf-8").splitlines())]
    months = [facts[month * ROWS : (month + 1) * ROWS] for month in range(args.months)]
    with tempfile.TemporaryDirectory() as folder:
        learner = Learner.create(folder, MODEL)
        for number, month in enumerate(months, 1):
            rows = [{"question": row["question"], "answer": row["answer"]} for row in month]
            learner.learn(rows, f"month-{number}" if args.new_names else "facts")
            for wording in ("question", "reworded"):
                print(f"After month {number}, {wording}:", *(right(learner, old, wording) for old in months[:number]))
