"""`everlearn serve` under load: lost or mixed-up answers, memory, and throughput against one at a time.

Run: python benchmarks/serving.py LEARNER [--input FILE] [--clients 32] [--requests 2000]
It exits with 1 if any answer is lost or is not `predict`'s.
"""

import argparse
import http.client
import json
import math
import os
import secrets
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from everlearn import Learner
from everlearn.data.reading import read_examples

KEY = secrets.token_hex(16)


@dataclass
class Outcome:
    seconds: float
    megabytes: float
    """The server's resident memory just after."""
    answer: dict | None


class Clients:
    """Each thread keeps one connection. Plain http.client leaves the cores to the server."""

    def __init__(self, url: str, pid: int, model: str | None) -> None:
        self.address, self.server, self.model = urlsplit(url).netloc, psutil.Process(pid), model
        self.own = threading.local()

    def post(self, route: str, body: dict) -> dict:
        if not hasattr(self.own, "connection"):
            self.own.connection = http.client.HTTPConnection(self.address, timeout=600)
        self.own.connection.request("POST", f"/v1/{route}", json.dumps(body), {"Authorization": f"Bearer {KEY}"})
        return json.load(self.own.connection.getresponse())

    def ask(self, text: str) -> Outcome:
        started, answer = time.perf_counter(), None
        try:
            reply = self.post(
                "chat/completions", {"model": self.model, "messages": [{"role": "user", "content": text}]}
            )
            # An abstention's content is a question mark, and its best label is among the facts.
            answer = {"prediction": reply["choices"][0]["message"]["content"]} | reply["everlearn"]
        except (OSError, http.client.HTTPException, KeyError, ValueError):
            self.own.connection.close()
        return Outcome(time.perf_counter() - started, self.server.memory_info().rss / 1e6, answer)

    def run(self, texts: list[str], clients: int) -> tuple[list[Outcome], float]:
        """The outcomes, and requests a second."""
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            outcomes = list(pool.map(self.ask, texts))
        return outcomes, len(texts) / (time.perf_counter() - started)


@contextmanager
def served(learner: str | Path, *flags: str) -> Iterator[tuple[str, int]]:
    """The URL and the process of a server."""
    command = [sys.executable, "-m", "everlearn", "serve", Path(learner).resolve(), "--port", "0", *flags]
    environment = os.environ | {"EVERLEARN_API_KEY": KEY}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield server.stdout.readline().strip() or sys.exit(1), server.pid
        finally:
            server.send_signal(signal.SIGINT)


def agrees(found: dict, expected: dict, tolerance: float) -> bool:
    """The confidence tells apart two inputs that have the same label."""
    same = all(found[key] == expected[key] for key in ("prediction", "task"))
    return same and math.isclose(found["confidence"] or 0, expected["confidence"] or 0, abs_tol=tolerance)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner")
    parser.add_argument("--input", nargs="+", help="data files (default: the demo's test rows)")
    parser.add_argument("--task", help="for a method that must be told it")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--alone", type=int, default=240, help="requests to send one at a time")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="fp32", help="in bf16 a batch's rounding can flip a near tie")
    return parser.parse_args()


def main(args: argparse.Namespace) -> int:
    demo = [files("everlearn") / f"data/demo/{task}-test.csv" for task in ("billing", "shipping", "account")]
    sets = [read_examples(path, need_answers=False).examples for path in args.input or demo]
    # Dealt from the files in turn, so that every batch mixes the routes.
    dealt = sorted(((place, row.prompt) for rows in sets for place, row in enumerate(rows)))
    texts = [text for _, text in dealt][: args.requests]
    learner = Learner.open(args.learner, device=args.device, precision=args.precision)
    expected = dict(zip(texts, learner.predict(texts, task=args.task), strict=True))
    del learner

    with served(args.learner, "--device", args.device, "--precision", args.precision) as (url, pid):
        clients = Clients(url, pid, args.task and f"{Path(args.learner).resolve().name}:{args.task}")
        clients.run(texts[: args.clients], args.clients)  # to warm up
        runs = []
        for at_once, count in ((1, args.alone), (args.clients, args.requests)):
            sent = [texts[index % len(texts)] for index in range(count)]
            runs.append((at_once, sent, *clients.run(sent, at_once)))

    print("| Clients | Requests | Lost | Unlike predict | Requests/s | Median, ms | 99%, ms |\n|" + "--:|" * 7)
    tolerance, faults = 1e-4 if args.precision == "fp32" else 0.05, 0
    for at_once, sent, outcomes, rate in runs:
        answered = [(text, one.answer) for text, one in zip(sent, outcomes, strict=True) if one.answer]
        lost = len(sent) - len(answered)
        unlike = sum(not agrees(answer, expected[text], tolerance) for text, answer in answered)
        cuts = statistics.quantiles([1000 * one.seconds for one in outcomes], n=100, method="inclusive")
        print(f"| {at_once} | {len(sent)} | {lost} | {unlike} | {rate:.1f} | {cuts[49]:.0f} | {cuts[98]:.0f} |")
        faults += lost + unlike
    print(f"\nThroughput with {args.clients} clients: {runs[1][3] / runs[0][3]:.1f} times that of one.")
    loaded = runs[1][2]
    tenths = [loaded[(len(loaded) - 1) * tenth // 10].megabytes for tenth in range(1, 11)]
    print("The server's memory after each tenth of them, MB:", ", ".join(f"{size:.0f}" for size in tenths))
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(arguments()))
