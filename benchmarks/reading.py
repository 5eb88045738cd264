"""CPU time and peak memory of `everlearn check --json`, by format and number of rows. Linux only.

Run, with the `dev` extra installed: python benchmarks/reading.py [ROWS ...]
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas

REPEATS = 3
# VmHWM, because a child's ru_maxrss starts from its parent's.
MEASURED = """
import sys, time
from everlearn.cli import main
assert main(["check", sys.argv[1], "--json"]) == 0
print(time.process_time(), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def write_files(folder: Path, rows: int) -> list[Path]:
    """The same rows in each format: 30 made-up words and one of 20 labels."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnoprstué", k=rng.randint(2, 9))) for _ in range(5000)]
    texts = [" ".join(rng.choices(words, k=30)) for _ in range(rows)]
    frame = pandas.DataFrame({"text": texts, "label": rng.choices(words[:20], k=rows)})
    frame.to_csv(folder / "data.csv", index=False)
    frame.to_json(folder / "data.json", orient="records", force_ascii=False)
    frame.to_json(folder / "data.jsonl", orient="records", force_ascii=False, lines=True)
    frame.to_parquet(folder / "data.parquet")
    frame.to_excel(folder / "data.xlsx", index=False)
    return sorted(folder.iterdir())


def measure(path: Path) -> tuple[float, float]:
    """Seconds and megabytes of a fresh process, its start included."""
    done = subprocess.run([sys.executable, "-c", MEASURED, path], capture_output=True, text=True, check=True)
    seconds, kibibytes = done.stdout.split()[-2:]
    return float(seconds), int(kibibytes) * 1024 / 1e6


if __name__ == "__main__":
    print("| Format | Rows | File, MB | CPU, s | Peak memory, MB |\n|---|--:|--:|--:|--:|")
    for rows in [int(count) for count in sys.argv[1:]] or [10_000, 100_000]:
        with tempfile.TemporaryDirectory() as folder:
            for path in write_files(Path(folder), rows):
                seconds, peak = min(measure(path) for _ in range(REPEATS))
                size = path.stat().st_size / 1e6
                print(f"| {path.suffix[1:]} | {rows:,} | {size:.1f} | {seconds:.2f} | {peak:.0f} |")
