"""Run by test_processes.py, alone or under torchrun: several methods each learn two toy tasks."""

import json
import os
import signal
import sys
from pathlib import Path

from everlearn.learner.backends import method_info

sys.path.insert(0, str(Path(__file__).parents[1]))

import pytest
import tiny

from everlearn import Learner, distributed
from everlearn.lm import drift
from everlearn.training import loop

OPTIONS = {
    "generative-replay": {"generative_replay": 4},
    "analytic": {"features": 64},
    "sparta": {"restore_every": 2, "restore": 0.2},
    "cp-rank": {"threshold": 0.2},
    "lfpt5": {"length": 8},
    "sapt": {"sample_tokens": 12},
}


def die_in_step(count):
    compute, calls = loop.compute_gradient, []

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == count and distributed.rank() == distributed.size() - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return compute(*arguments)

    loop.compute_gradient = counted
    os.environ["EVERLEARN_CHECKPOINT_SECONDS"] = "0"


def main(out, cases, shard=False, die=None):
    if die:
        die_in_step(die)
    for model, name in cases:
        folder, hardware = Path(out) / f"{Path(model).name}-{name}", tiny.CPU | {"shard": shard}
        if (folder / "learner.json").exists():
            learner = Learner.open(folder, **hardware)
        else:
            learner = Learner.create(folder, tiny.model_for(name, model), name, options=OPTIONS.get(name), **hardware)
        # The last step of an epoch has one row, and the second test has one: fewer than there are processes.
        for task, tested in (("fruit", 7), ("beasts", 1)):
            if task not in learner.status()["tasks"]:
                learner.learn(
                    tiny.rows(task, 9), task, test=tiny.rows(task, tested, 1), epochs=2, batch_size=4, keep_test=True
                )
        task = "fruit" if method_info(name).needs_task_id else None
        answers = learner.predict([row["text"] for row in tiny.rows("fruit", 7, seed=1)], task=task)
        predictor = learner._backend.predictor()
        state = predictor.method.state() if name in tiny.WRITERS else predictor.heads[1].to_tensors()
        report = {"answers": answers, "sums": {key: tensor.double().sum().item() for key, tensor in state.items()}}
        (folder / f"rank-{distributed.rank()}.json").write_text(json.dumps(report))
        if shard:
            weight = learner._backend.predictor().backbone.all_layers[0].module.weight
            (folder / f"rank-{distributed.rank()}.held").write_text(str(weight.to_local().numel() / weight.numel()))


if __name__ == "__main__":
    os.fsync = lambda descriptor: None  # as tiny.unflushed does
    drift.prompts = tiny.few_prompts  # as in the process that it is compared with
    tiny.shorten_general_replies(pytest.MonkeyPatch(), "drift", "rehearsal")  # likewise
    for job in json.loads(sys.argv[1]):
        main(**job)
