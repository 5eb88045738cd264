"""everlearn against Trainer, TRL and PEFT, and each method against seq-lora. Run it on an idle machine.

    python benchmarks/speed.py --data DIR [training decoder trl memory scoring methods prediction]

The sides take turns on the same rows, in the precision that is fastest on this device.
A figure is the median over the repeats, and a ratio is the geometric mean over amazon, yahoo and agnews.
"""

import argparse
import contextlib
import multiprocessing
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import torch
from sides import PEERS, Ours, Stock
from torch.utils.flop_counter import FlopCounterMode

from everlearn.data.task import Task
from everlearn.lm.loading import add_task
from everlearn.models.devices import choose_device, choose_dtype
from everlearn.streams import load_stream, load_tasks

T5, DECODER = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
Side = Callable[[Task], float]


def race(title: str, sides: dict[str, Side], tasks: list[Task], repeats: int) -> list[float]:
    """Print each side's seconds, and its ratio to the first side, whose seconds are returned."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for task in tasks:
        turns = [[side(task) for side in sides.values()] for _ in range(repeats)]
        for name, own in zip(sides, zip(*turns, strict=True), strict=True):
            seconds[name].append(median(own))
    first = next(iter(seconds.values()))
    print(f"\n{title}: seconds on {', '.join(task.name for task in tasks)}")
    for name, own in seconds.items():
        ratio = geometric_mean([mine / theirs for mine, theirs in zip(own, first, strict=True)])
        print(f"  {name:34}" + "".join(f"{value:8.2f}" for value in own) + f"{ratio:8.2f}x", flush=True)
    return first


def timed(work: Callable[[Task], object]) -> Side:
    def side(task: Task) -> float:
        started = time.perf_counter()
        work(task)
        return time.perf_counter() - started

    return side


def fresh(model: str, **options: object) -> Ours:
    ours = Ours(model, **options)
    add_task(ours.method, "timed", 0)
    return ours


def stock_training(stock: Stock, ours: Ours) -> Side:
    return lambda task: stock.train(ours.rows(task, task.train))


def product_rate() -> float:
    """The best FLOP/s of a large matrix product."""
    left, right = torch.randn(
        2, 2048, 2048, device=(device := choose_device("auto")), dtype=choose_dtype("auto", device)
    )
    return max(2 * 2048**3 / timed(lambda _: (left @ right)[0, 0].item())(None) for _ in range(20))


def training(tasks: list[Task], repeats: int) -> None:
    ours = fresh(T5)
    sides = {"everlearn": ours.train}
    sides["Trainer + PEFT, dropout 0.1"] = stock_training(Stock(T5, dropout=True), ours)
    sides["Trainer + PEFT, no dropout"] = stock_training(Stock(T5, dropout=False), ours)
    sides["Trainer, grouped"] = lambda task: Stock(T5, dropout=False).train_as(
        "Trainer, grouped", ours.rows(task, task.train)
    )
    seconds = race("Training t5-small", sides, tasks, repeats)
    executed(ours, tasks, seconds)


def executed(ours: Ours, tasks: list[Task], seconds: list[float]) -> None:
    """Only the dense matrix products that ran: not what a shortcut skips, nor sparse ones, nor fused attention."""
    with FlopCounterMode(display=False) as counter:
        for task in tasks:
            ours.train(task)
    rate, best = counter.get_total_flops() / sum(seconds), product_rate()
    print(f"  executed {rate / 1e9:.0f} GFLOP/s of {best / 1e9:.0f}: {100 * rate / best:.0f}%")


def decoder(tasks: list[Task], repeats: int) -> None:
    ours = fresh(DECODER)
    sides = {"everlearn": ours.train, "Trainer + PEFT": stock_training(Stock(DECODER, dropout=False), ours)}
    race("Training SmolLM2", sides, tasks, repeats)


def trl(tasks: list[Task], repeats: int) -> None:
    """With a LoRA on all linear layers, as a chat model has by default."""

    def side(peer: str) -> Side:
        return lambda task: Stock(DECODER, dropout=False, targets="all").train_as(peer, ours.rows(task, task.train))

    ours = fresh(DECODER, targets="all")
    sides = {"everlearn": ours.train} | {peer: side(peer) for peer in PEERS}
    executed(ours, tasks, race("Training SmolLM2", sides, tasks, repeats))


def memory(tasks: list[Task], _: int) -> None:
    rows, peaks = Ours(DECODER).rows(tasks[1], tasks[1].train), []
    for work in (partial(_train_ours, DECODER, tasks[1]), partial(_train_stock, DECODER, rows)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            peaks.append(pool.submit(_peak_gigabytes, work).result())
    print(f"\nPeak memory, SmolLM2 on {tasks[1].name}: {peaks[0]:.2f} GB, Trainer + PEFT {peaks[1]:.2f} GB")


def _train_ours(model: str, task: Task) -> None:
    fresh(model).train(task)


def _train_stock(model: str, rows: list) -> None:
    Stock(model, dropout=False).train(rows)


def _peak_gigabytes(work: Callable[[], None]) -> float:
    work()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def scoring(tasks: list[Task], repeats: int) -> None:
    ours, stock, merged = Ours(T5), Stock(T5, dropout=False), Stock(T5, dropout=False)
    for task in tasks * 2:  # enough to answer with a label
        ours.learn(task, task.name, 32, 6)
    stock.copy_adapter(ours)
    merged.copy_adapter(ours)
    merged.merge()
    answers: dict[str, list[str]] = {"ours": [], "stock": []}
    sides = {
        "everlearn": timed(lambda task: answers["ours"].extend(ours.answer(task))),
        "PEFT generate": timed(
            lambda task: answers["stock"].extend(stock.answer(ours.rows(task, task.test), by_length=False))
        ),
        "merged, sorted by length": timed(lambda task: merged.answer(ours.rows(task, task.test))),
    }
    race("Scoring t5-small", sides, tasks, repeats)
    same = sum(left == right for left, right in zip(*answers.values(), strict=True))
    print(f"  {same} of {len(answers['ours'])} answers are the same")


def methods(tasks: list[Task], repeats: int) -> None:
    def at(method: str, number: int) -> Side:
        ours = Ours(T5, method)
        for earlier in range(1, number):
            ours.learn(tasks[-1], f"task {earlier}", 2, 3)
        add_task(ours.method, "timed", 0)
        return ours.train

    names = ("seq-lora", "sparta", "cp-rank", "anchored")
    race("A step of task 2", {name: at(name, 2) for name in names}, tasks, repeats)
    for name in ("sparta", "cp-rank", "anchored", "o-lora", "routed"):
        race(f"A step of {name}", {f"task {number}": at(name, number) for number in (1, 15)}, tasks[:1], repeats)


def prediction(tasks: list[Task], repeats: int) -> None:
    """Every side writes exactly four tokens, since the bare model would otherwise write far more."""
    sides = {}
    learners = {"bare model": Ours(T5), "sparta": Ours(T5, "sparta"), "routed": Ours(T5, "routed")}
    for name, ours in (learners | {"routed, blocks=1": Ours(T5, "routed", blocks=1)}).items():
        for task in tasks:
            ours.learn(task, task.name, 32, 1, lr=1e-9)
        sides[name] = timed(partial(_answer_briefly, ours, name != "bare model"))
    race("Prediction", sides, tasks, repeats)


def _answer_briefly(ours: Ours, adapted: bool, task: Task) -> None:
    predictor = ours.predictor
    predictor.tokens.stop_ids = []
    with contextlib.nullcontext() if adapted else predictor.backbone.unadapted():
        predictor.answer(predictor.requests(task.test, max_new_tokens=4))


PARTS = {part.__name__: part for part in (training, decoder, trl, memory, scoring, methods, prediction)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--stream", default="standard-1", help="its first task is left out")
    parser.add_argument("--train-rows", type=int, default=64)
    parser.add_argument("--test-rows", type=int, default=192)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--t5", default=T5, help="a model of the same shape, such as a local copy")
    parser.add_argument("--decoder", default=DECODER, help="the same for the decoder")
    args = parser.parse_args()
    T5, DECODER = args.t5, args.decoder
    sizes = {"train_size": args.train_rows, "test_size": args.test_rows}
    loaded = load_tasks(load_stream(args.stream), data=args.data, **sizes)[1:]
    for part in args.parts:
        PARTS[part](loaded, args.repeats)
