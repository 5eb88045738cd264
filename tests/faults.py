"""Faults to inject into a stage. A child process imports this, so it cannot live in a test module."""

import gc
import os
import signal
from importlib import import_module

import tiny
import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from everlearn import Learner
from everlearn.store import files

# Children are forked from a process that has imported this module, so none of them pays for the lazy imports.
for name in ("everlearn.lm.backend", "everlearn.classifier.backend", "sentence_transformers"):
    import_module(name)
for name in ("t5", "bert", "auto"):
    import_module(f"transformers.models.{name}.modeling_{name}")
get_checkpoint_conversion_mapping("bert")  # Transformers spends half a second on this table at its first load
gc.freeze()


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
