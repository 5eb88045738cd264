"""Faults to inject into a stage. A child process imports this, so it cannot live in a test module."""

import os
import signal

import tiny
import torch

from everlearn import Learner
from everlearn.store import files


def second_task(folder):
    return Learner.open(folder, **tiny.CPU).learn(
        tiny.rows("beasts", 10), "beasts", test=tiny.rows("beasts", 4, seed=1), epochs=2, batch_size=4
    )


def fail_at_write(count, fail):
    """Stands in for fsync, which every write passes through before and after it is renamed into place."""
    calls = []

    def sync(_):
        calls.append(None)
        if len(calls) == count:
            fail()

    return sync


def interrupt(*_):
    raise KeyboardInterrupt


def forget_first(folder):
    return Learner.open(folder, **tiny.CPU).forget("fruit")


def forget_rows(folder):
    return Learner.open(folder, **tiny.CPU).forget(rows=tiny.rows("fruit", 6))


def killed_at_write(folder, count, command=second_task):
    torch.set_num_threads(1)
    os.environ["EVERLEARN_CHECKPOINT_SECONDS"] = "0"
    files._sync = fail_at_write(count, lambda: os.kill(os.getpid(), signal.SIGKILL))
    command(folder)
