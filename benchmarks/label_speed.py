"""What a classifier costs, beside sentence-transformers. Run it on an idle machine.

    python benchmarks/label_speed.py --data DIR [--model ENCODER] [throughput startup months memory]

DIR holds clinc150/. Times are wall-clock seconds on all cores. `memory` needs Linux.
"""

import argparse
import csv
import logging
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch
from analytic import read
from sklearn.linear_model import LogisticRegression

from everlearn import Learner
from everlearn.models.devices import choose_dtype
from everlearn.models.sentence import DEFAULT_ENCODER

BATCH = 32  # the default of sentence-transformers


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def labelled(args: argparse.Namespace, split: str, column: str = "label") -> list[dict[str, str]]:
    return [{"text": row["text"], "label": row[column]} for row in read(args.data / "clinc150" / f"{split}.csv")]


class LastHiddenState(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def int8_encoder(model: Any, scratch: Path) -> Callable[[list[str]], np.ndarray]:
    """Quantise the model for ONNX Runtime with the settings that sentence-transformers has for AVX2."""
    import onnxruntime
    from onnxruntime.quantization import QuantType, quantize_dynamic

    ids, names = torch.ones(2, 8, dtype=torch.long), ["input_ids", "attention_mask"]
    axes = {name: {0: "rows", 1: "tokens"} for name in names}
    graph, paths = LastHiddenState(model.transformers_model).eval(), (scratch / "fp32.onnx", scratch / "int8.onnx")
    torch.onnx.export(graph, (ids, ids), paths[0], input_names=names, dynamic_axes=axes, dynamo=False)
    quantize_dynamic(*paths, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
    session = onnxruntime.InferenceSession(paths[1])

    def encode(texts: list[str]) -> np.ndarray:
        order, sums = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), BATCH):
            batch = model.tokenizer([texts[i] for i in order[start : start + BATCH]], padding=True, return_tensors="np")
            [states] = session.run(None, {name: batch[name] for name in names})
            sums.append((states * batch["attention_mask"][..., None]).sum(axis=1))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def throughput(args: argparse.Namespace, scratch: Path) -> None:
    """Learn 10 rows of each of 150 intents, and answer as many. The peers' head is a logistic regression."""
    from sentence_transformers import SentenceTransformer

    train, test = labelled(args, "train")[::10], labelled(args, "test")[::3]
    train_texts, test_texts = ([row["text"] for row in rows] for rows in (train, test))

    def show(name: str, learning: float, answering: float, answers: list[str]) -> None:
        accuracy = 100 * fmean(answer == row["label"] for answer, row in zip(answers, test, strict=True))
        print(f"{name}: learns in {learning:.1f} s, answers in {answering:.1f} s, accuracy {accuracy:.1f}", flush=True)

    learner = Learner.create(scratch / "throughput", args.model)
    (learning, _), (answering, answers) = timed(learner.learn, train, "all"), timed(learner.predict, test_texts)
    show("everlearn", learning, answering, [answer["prediction"] for answer in answers])
    model = SentenceTransformer(args.model, device="cpu")
    peers = {"sentence-transformers": model.encode, "int8": int8_encoder(model, scratch)}
    if choose_dtype("auto", torch.device("cpu")) == torch.bfloat16:
        peers["bf16"] = SentenceTransformer(args.model, device="cpu", model_kwargs={"dtype": torch.bfloat16}).encode
    for name, encode in peers.items():
        (learning, train_vectors), (answering, test_vectors) = timed(encode, train_texts), timed(encode, test_texts)
        head = LogisticRegression(C=100, max_iter=1000).fit(train_vectors, [row["label"] for row in train])
        show(f"{name}, encoding only", learning, answering, head.predict(test_vectors).tolist())


def startup(args: argparse.Namespace, scratch: Path) -> None:
    """Answer one text in a new process."""
    Learner.create(scratch / "startup", args.model).learn(labelled(args, "train", "domain")[::100], "all")
    peer = (
        f"import sentence_transformers as s; s.SentenceTransformer({args.model!r}, local_files_only=True).encode('a')"
    )
    commands = {
        "import torch": ["-c", "import torch"],
        "everlearn predict": ["-m", "everlearn", "predict", scratch / "startup", "where is my card"],
        "sentence-transformers": ["-c", peer],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    turns = [[timed(run, [sys.executable, *command])[0] for command in commands.values()] for _ in range(5)]
    for name, seconds in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"{name}: {median(seconds):.2f} s", flush=True)


def months(args: argparse.Namespace, scratch: Path) -> None:
    """Learn 100 months of 50 rows and 10 labels, and erase a row of the first month and of the last."""
    rows, folder = labelled(args, "train", "domain"), scratch / "months"
    random.Random(0).shuffle(rows)
    learner = Learner.create(folder, args.model)
    for month in range(1, 101):
        seconds, _ = timed(learner.learn, rows[50 * (month - 1) : 50 * month], f"month {month}")
        if month in (10, 100):
            size = sum(path.stat().st_size for path in folder.rglob("*")) / 1e6
            copy = Learner.open(shutil.copytree(folder, scratch / f"copy-{month}"))
            copy.predict("loads the encoder")
            newest, oldest = (timed(partial(copy.forget, rows=[rows[index]]))[0] for index in (50 * month - 1, 0))
            print(
                f"Month {month}: learns in {seconds:.1f} s, {size / month:.1f} MB a month, "
                f"erases a new row in {newest:.1f} s and an old one in {oldest:.1f} s",
                flush=True,
            )


def memory(args: argparse.Namespace, scratch: Path) -> None:
    """Find the peak of `everlearn learn` on 10,000 rows and on 100,000."""
    train = labelled(args, "train")
    rows = [[f"{row['text']} {letter}", row["label"]] for letter in "abcdefg" for row in train]
    code = "from everlearn.cli import main; assert not main(); print(open('/proc/self/status').read())"
    for count in (10_000, 100_000):
        with (path := scratch / f"{count}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["text", "label"], *rows[:count]])
        command = [sys.executable, "-c", code, "learn", scratch / f"rows-{count}", path, "--name", "all"]
        status = subprocess.run([*command, "--model", args.model], capture_output=True, check=True, text=True).stdout
        print(f"{count} rows: {int(status.partition('VmHWM:')[2].split()[0]) / 1024:.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (throughput, startup, months, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=DEFAULT_ENCODER)
    given = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as temporary:
        for name in given.parts:
            parts[name](given, Path(temporary))
