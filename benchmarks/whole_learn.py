"""A chat model's whole `learn` with no flags, against TRL or Trainer with PEFT. Run it on an idle machine.

    python benchmarks/whole_learn.py --data DIR [--tasks intent passive]

Each side loads the model, trains, saves, and answers the test rows. The peer gets the same adapter, the learning rate,
batch size and epochs that everlearn chose, and rows that are already tokenised. `speed.py trl` finds the fastest peer.

Only everlearn fits a router, measures drift and scores 50 training rows. Its cache starts empty, so the first task also
pays for the base model's general replies. On a task with labels, it can answer only with a label.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, NamedTuple

from sides import PEERS, Ours, Stock

from everlearn import Learner
from everlearn.data.task import Task
from everlearn.metrics.answers import score_answer
from everlearn.streams import load_stream, load_tasks

DEFAULT_PEERS = ["TRL, grouped by length", "Trainer, grouped, autocast"]


class Result(NamedTuple):
    seconds: float
    training_seconds: float
    score: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, of which {self.training_seconds:.1f} s train, and a score of {self.score:.1f}"


def with_everlearn(model: str, task: Task, encoder: str) -> tuple[Result, dict[str, Any]]:
    """Also return the settings that it chose."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        learner = Learner.create(folder, model, options={"encoder": encoder})
        status = learner.learn(task.train, task.name, test=task.test, metric=task.spec.metric)
        seconds, stage = time.perf_counter() - started, learner._backend.stages()[-1]
    return Result(seconds, stage.cost.seconds, status["matrix"][-1][-1]), dict(stage.settings)


def with_peer(peer: str, model: str, task: Task, settings: dict[str, Any]) -> Result:
    tokenising = Ours(model)
    train_rows, test_rows = tokenising.rows(task, task.train), tokenising.rows(task, task.test)
    Stock(model, dropout=False).train_as(peer, train_rows[:1])  # so that the peer's imports are not timed
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        stock = Stock(model, dropout=False, targets="all")
        training_seconds = stock.train_as(
            peer,
            train_rows,
            learning_rate=settings["lr"],
            num_train_epochs=settings["epochs"],
            per_device_train_batch_size=settings["batch_size"],
            gradient_accumulation_steps=1,
        )
        stock.model.save_pretrained(folder)
        stock.merge()
        answers = stock.answer(test_rows)
        seconds = time.perf_counter() - started
    scores = [score_answer(task.spec.metric, *pair) for pair in zip(answers, task.test, strict=True)]
    return Result(seconds, training_seconds, fmean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--stream", default="assistant")
    parser.add_argument("--tasks", nargs="+", help="default: all of the stream's")
    parser.add_argument("--train-rows", type=int, default=64)
    parser.add_argument("--test-rows", type=int, default=100)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--encoder", default="auto", help="the router's; none needs no download")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=DEFAULT_PEERS)
    args = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    tasks = load_tasks(load_stream(args.stream), data=args.data, train_size=args.train_rows, test_size=args.test_rows)
    ratios: dict[str, list[float]] = {peer: [] for peer in args.peers}
    for task in tasks:
        if args.tasks and task.name not in args.tasks:
            continue
        ours, settings = with_everlearn(args.model, task, args.encoder)
        print(f"{task.name}, everlearn: {ours}", flush=True)
        for peer in args.peers:
            theirs = with_peer(peer, args.model, task, settings)
            print(f"{task.name}, {peer}: {theirs}", flush=True)
            ratios[peer].append(theirs.seconds / ours.seconds)
    for peer, by_task in ratios.items():
        print(f"everlearn is {geometric_mean(by_task):.1f} times as fast as {peer}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["EVERLEARN_CACHE"]:
        main()
