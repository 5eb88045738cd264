"""All that can only be checked on a CUDA card, in under ten minutes once the models are downloaded.

    make gpu-check

It needs no data, prints a table to paste into a report, and exits with 1 if a check fails.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tabulate import tabulate

ROOT = Path(__file__).parent.parent
T5, DECODER = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
_LEAST_SCORE = 60  # guessing gets under 10


def scored(output: str) -> tuple[bool, str]:
    score = json.loads(output)["fp"]
    return score >= _LEAST_SCORE, f"FP {score:.1f}"


def within_estimate(output: str) -> tuple[bool, str]:
    rows = [[*map(float, line.split()[-4:])] for line in output.splitlines()[2:]]
    shares = [(weights + rest) / sum(estimated) for *estimated, weights, rest in rows]
    return max(shares) <= 1.1, f"{min(shares):.0%} to {max(shares):.0%} of the estimate"


def faster(output: str) -> tuple[bool, str]:
    ratios = re.findall(r"(Trainer \+ PEFT.*?) +[\d. ]+ ([\d.]+x)", output)
    return bool(ratios), "; ".join(f"{ratio} as fast as {side}" for side, ratio in ratios)


def checks(folder: str) -> list[tuple[str, int, list[str], Callable[[str], tuple[bool, str]]]]:
    """Each with its limit in seconds. Those add up to ten minutes."""
    run = f"-m everlearn run demo --model {DECODER} --epochs 3 --json".split()
    speed = ["benchmarks/speed.py", "--stream", "demo", "--repeats", "3"]
    return [
        ("CUDA tests", 200, ["-m", "pytest", "-q", "-n", "4", "-m", "cuda"], lambda out: (True, out.splitlines()[-1])),
        ("A stream, routed", 100, [*run, "--out", f"{folder}/whole"], scored),
        ("The same in 4 bits", 120, [*run, "--four-bit", "--out", f"{folder}/small"], scored),
        ("Peak memory", 80, ["benchmarks/memory.py", "1024x8"], within_estimate),
        ("Training t5-small", 50, [*speed, "training"], faster),
        ("Training SmolLM2", 50, [*speed, "decoder"], faster),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true", help="try this script itself without a card, with no time limits")
    trying = parser.parse_args().cpu
    if not (trying or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device. Install its CUDA build into .venv.")
    for name in (T5, DECODER):
        transformers.AutoModel.from_pretrained(name, use_kernels=False)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name, limit, command, read in checks(folder):
            print(f"{name}...", file=sys.stderr)
            started, waits = time.monotonic(), None if trying else limit
            try:
                done = subprocess.run(
                    [sys.executable, *command], cwd=ROOT, capture_output=True, text=True, timeout=waits
                )
                passed, found = read(done.stdout) if done.returncode == 0 else (False, f"exit status {done.returncode}")
                print("" if passed else (done.stdout + done.stderr)[-4000:], end="", file=sys.stderr)
            except subprocess.TimeoutExpired:
                passed, found = False, "out of time"
            rows.append([name, "pass" if passed else "FAIL", found, round(time.monotonic() - started)])
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No card"
    print(f"{card}, PyTorch {torch.__version__}, Transformers {transformers.__version__}\n")
    print(tabulate(rows, ["Check", "Result", "Found", "Seconds"], "github"))
    return int(any(row[1] != "pass" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
