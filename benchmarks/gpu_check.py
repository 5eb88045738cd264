"""Everything that can only be checked on a CUDA card. It needs no network and no data.

    make gpu-check
    python benchmarks/gpu_check.py t5-large llama-3.1-8b-4bit

The models have the shapes of published ones and random weights, so the checks cover errors, memory and speed, and not
scores. llama-3.1-8b needs 16 GB of temporary disk space and a 24 GB card. The script prints a table to paste into a
report, and exits with 1 if a check fails.
"""

import argparse
import copy
import gc
import re
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
import transformers
from random_models import SHAPES, save_random_model
from tabulate import tabulate

from everlearn import Learner
from everlearn.streams import load_stream, load_tasks

ROOT = Path(__file__).parent.parent
PAPERS_METHODS = ("o-lora", "sparta", "cp-rank")
OFFLINE_OPTIONS = {"routed": {"encoder": "none"}}  # the default router would download a sentence encoder
_TIME_LIMIT = 300  # seconds, for a check that runs in another process
_MEMORY_MARGIN = 1.1


class CheckFailedError(Exception):
    pass


class Workspace:
    """A temporary folder, in which each model is saved when a check first needs it."""

    def __init__(self, folder: Path, blocks: int | None) -> None:
        self.folder, self.blocks = folder, blocks

    def model(self, shape: str) -> Path:
        if not (path := self.folder / shape).exists():
            config = copy.deepcopy(SHAPES[shape])
            if self.blocks:
                config.num_hidden_layers = config.num_decoder_layers = self.blocks
            save_random_model(config, path, chat=shape == "smollm2-135m")  # the papers' decoders are base models
        return path


def run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=_TIME_LIMIT)
    if process.returncode:
        raise CheckFailedError(f"exit status {process.returncode}\n{(process.stdout + process.stderr)[-4000:]}")
    return process.stdout


def check_tests(_: Workspace) -> str:
    return run_python("-m", "pytest", "-q", "-n", "4", "-m", "cuda").splitlines()[-1]


def check_learning(shape: str, methods: Sequence[str], workspace: Workspace, four_bit: bool = False) -> str:
    """Each method learns two tasks with a falling loss, and gives the same answer after it is opened again."""
    model, tasks = workspace.model(shape), load_tasks(load_stream("demo"), train_size=32, test_size=4)[:2]
    for method in methods:
        free_memory()
        folder = Path(tempfile.mkdtemp(dir=workspace.folder))
        learner = Learner.create(folder, model, method, options=OFFLINE_OPTIONS.get(method), four_bit=four_bit)
        for task in tasks:
            learner.learn(task.train, task.name, test=task.test, answers="labels", epochs=3, max_forget=100)
            losses = [point["loss"] for point in learner._backend.stages()[-1].losses]
            if not fmean(losses[-4:]) < fmean(losses[:4]):
                raise CheckFailedError(f"the loss of {method} did not fall on {task.name}\n{losses}")
        answer = learner.predict(tasks[0].test[0].text)[0]["prediction"]
        del learner
        free_memory()
        if Learner.open(folder).predict(tasks[0].test[0].text)[0]["prediction"] != answer:
            raise CheckFailedError(f"{method} answers differently after it is opened again")
    peak = f", in at most {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if torch.cuda.is_available() else ""
    return f"{', '.join(methods)} learned{peak}"


def check_memory(_: Workspace) -> str:
    lines = run_python("benchmarks/memory.py", "1024x8").splitlines()[2:]
    rows = [[*map(float, line.split()[-4:])] for line in lines]
    shares = [(weights + rest) / sum(estimated) for *estimated, weights, rest in rows]
    summary = f"{min(shares):.0%} to {max(shares):.0%} of the estimate"
    if max(shares) > _MEMORY_MARGIN:
        raise CheckFailedError(summary)
    return summary


def check_speed(workspace: Workspace) -> str:
    models = "--t5", workspace.model("t5-small"), "--decoder", workspace.model("smollm2-135m")
    output = run_python("benchmarks/speed.py", "--stream", "demo", *models, "training", "decoder")
    t5, decoder = re.findall(r"Trainer \+ PEFT(?:, no dropout)? +[\d. ]+ ([\d.]+x)", output)
    return f"{t5} as fast as Trainer + PEFT on t5-small, and {decoder} on smollm2-135m"


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


CHECKS: dict[str, Callable[[Workspace], str]] = {
    "tests": check_tests,
    "smollm2-135m": partial(check_learning, "smollm2-135m", ("routed", "generative-replay")),
    "t5-large": partial(check_learning, "t5-large", PAPERS_METHODS),
    "llama-3.1-8b": partial(check_learning, "llama-3.1-8b", PAPERS_METHODS),
    "llama-3.1-8b-4bit": partial(check_learning, "llama-3.1-8b", ("routed",), four_bit=True),
    "memory": check_memory,
    "speed": check_speed,
}


def run_check(name: str, workspace: Workspace) -> list[object]:
    print(f"Checking {name}...", file=sys.stderr)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    started = time.monotonic()
    try:
        result, details = "pass", CHECKS[name](workspace)
    except Exception as error:  # the other checks still run
        traceback.print_exc()
        result, details = "FAIL", (str(error) or type(error).__name__).splitlines()[0][:120]
    free_memory()
    return [name, result, details, round(time.monotonic() - started)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
    parser.add_argument("--cpu", action="store_true", help="try this script without a card, on models of one block")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"There is no check {min(unknown)}. Choose from {', '.join(CHECKS)}.")
    if not (args.cpu or torch.cuda.is_available()):
        sys.exit(f"PyTorch {torch.__version__} finds no CUDA device. Install its CUDA build into .venv.")
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder), 1 if args.cpu else None)
        rows = [run_check(name, workspace) for name in args.checks or CHECKS]
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No card"
    print(f"{card}, PyTorch {torch.__version__}, Transformers {transformers.__version__}\n")
    print(tabulate(rows, ["Check", "Result", "Details", "Seconds"], "github"))
    return int(any(row[1] != "pass" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
