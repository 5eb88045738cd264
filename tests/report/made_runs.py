"""Learner folders with made-up scores, written through the store as a real run would write them."""

import hashlib
import math
import random
from statistics import fmean

from everlearn.data.task import TaskSpec
from everlearn.store.records import Cost, LearnerConfig, Score, Stage, TaskRecord
from everlearn.store.writer import FolderWriter

TASKS = ("dbpedia", "amazon", "yahoo", "agnews")


def make_run(
    path,
    method="seq-lora",
    *,
    tasks=TASKS,
    stream="standard-1",
    seed=0,
    learned=80,
    loss_a_stage=10,
    rows=100,
    train_rows=1000,
    noise=0,
    stop_after=None,
    estimated=False,
    test_set="",
    settings=None,
    run=None,
    **config,
):
    """Task j scores `learned - loss_a_stage * (i - j)` after stage i, give or take `noise`."""
    folder, rng = FolderWriter(path), random.Random(f"{method}{stream}{seed}")
    planned = {"stream": stream, "tasks": list(tasks), "task_names": True, "dev": False, "sha256": "0"}
    defaults = {"model": "google/flan-t5-small", "revision": None, "fingerprint": "f", "four_bit": False}
    defaults |= {"options": {"rank": 8}, "needs_task_id": False, "keeps_examples": False, "settings": {}}
    folder.save_config(LearnerConfig(method=method, run=stream and planned | (run or {}), **defaults | config))

    def sha(name):
        return hashlib.sha256((name + test_set).encode()).hexdigest()

    def score(name, level, is_estimate=False):
        level += random.Random(name).uniform(-6, 6) * noise + rng.gauss(0, noise)
        right = [100.0 * (100 * (row + 0.5) / rows < level + rng.gauss(0, 4 * noise)) for row in range(rows)]
        return Score(
            task=name,
            metric="exact_match",
            score=fmean(right),
            row_scores=[] if is_estimate else right,
            test_sha256=sha(name),
            estimated=is_estimate,
            ms_per_row=4.0,
            predictions=["a private answer"],
        )

    for name in tasks:
        folder.write_score(0, score(name, 30))
    steps = [tasks] if method == "mtl" else [[name] for name in tasks]
    for index, names in enumerate(steps[:stop_after]):
        records = [
            TaskRecord(
                spec=TaskSpec(name=name, labels=("a private label",), instruction="a private instruction"),
                train_rows=train_rows,
                train_sha256="0",
                test_rows=rows,
                test_sha256=sha(name),
            )
            for name in names
        ]
        losses = [{"step": k, "loss": 0.3 + math.exp(-k / 20) + rng.random() / 9} for k in range(1, 126)]
        stage = Stage(
            number=index + 1,
            tasks=records,
            settings={"seed": seed, "lr": 1e-3, "batch_size": 8} | (settings or {}),
            cost=Cost(steps=125, flops=2e13, seconds=45, trainable_parameters=3, model_parameters=1000, device="cpu"),
            losses=losses,
            details={},
            keeps=[],
        )
        folder.add_stage(stage, {})
        for earlier, known in enumerate(steps[: index + 1]):
            for name in known:
                level = learned - loss_a_stage * (index - earlier)
                folder.write_score(index + 1, score(name, level, estimated and earlier < index))
    return folder
