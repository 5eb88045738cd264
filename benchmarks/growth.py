"""How a learner grows over 30 small tasks: step time, prediction time, memory and disk. Run it on an idle machine.

    python benchmarks/growth.py --data DIR --method routed

Each task is two of HWU64's intents, and its file is gone by the next.
"""

import argparse
import logging
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path

from everlearn import Learner
from everlearn.data.reading import read_examples

TASKS, ROWS = 30, 24


def main(data: Path, model: str, method: str, folder: Path) -> None:
    examples = read_examples(data / "support" / "hwu64.csv").examples
    labels = sorted(label for label, _ in Counter(row.answer for row in examples).most_common(2 * TASKS))
    learner, asked = Learner.create(folder, model, method), []
    print("task  step ms  prediction ms a row  peak MB  disk MB")
    for number in range(1, TASKS + 1):
        rows = [row for row in examples if row.answer in labels[2 * number - 2 : 2 * number]]
        status = learner.learn(rows[:ROWS], f"task{number}", test=rows[ROWS : ROWS + 2], epochs=1, max_forget=100)
        learner._backend._tests.clear()  # as if each task were taught by a process of its own
        asked = asked or [row.text for row in rows[:32]]
        times = []
        for _ in range(2):  # the first call also solves the router
            started = time.perf_counter()
            learner.predict(asked)
            times.append(1000 * (time.perf_counter() - started) / len(asked))
        cost, peak = status["stages"][-1]["cost"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        step = 1000 * cost["seconds"] / cost["steps"]
        print(f"{number:4}{step:9.0f}{min(times):21.1f}{peak:9.0f}{status['bytes'] / 1e6:9.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--method", default="routed")
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as place:
        main(args.data, args.model, args.method, Path(place))
