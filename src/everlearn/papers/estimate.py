"""A rough estimate of how long some runs will take, from their tokens and this machine's speed at matrix products."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from everlearn.config import RECIPES, Hardware, Settings
from everlearn.data.task import Example, Task
from everlearn.models.devices import choose_device, choose_dtype
from everlearn.models.loading import empty_model
from everlearn.papers.jobs import Job, Plan
from everlearn.streams import load_stream, load_tasks

_CHARACTERS_PER_TOKEN = 4
_EFFICIENCY = 0.5  # the share of the matrix-product rate that a whole run reaches: 0.3 to 0.7 at small scale
_DECODING_COST = 4  # a generated token against a token of a prompt


def estimate_seconds(plan: Plan, jobs: Sequence[Job], hardware: Hardware) -> float:
    """Reads every job's data and its model's configuration, so that a missing one is found before any training."""
    weights = {model: _weights_per_token(model, hardware) for model in dict.fromkeys(job.model for job in jobs)}
    tasks: dict[tuple[str, int | None, int | None], list[Task]] = {}
    flops = 0.0
    for job in jobs:
        stream, train_size, test_size = job.stream_source, job.settings.get("train_size"), job.settings.get("test_size")
        if (key := (stream, train_size, test_size)) not in tasks:
            tasks[key] = load_tasks(load_stream(stream), data=plan.data, train_size=train_size, test_size=test_size)
        flops += 2 * weights[job.model] * sum(_forward_tokens(job, task) for task in tasks[key])
    return flops / (_EFFICIENCY * _flops_per_second(hardware))


def _forward_tokens(job: Job, task: Task) -> float:
    """Return the task's work, as a number of tokens in a forward pass."""
    settings: dict[str, Any] = task.settings | (RECIPES[job.recipe].settings if job.recipe else {}) | job.settings
    max_length = settings.get("max_length") or Settings.max_length

    def count(examples: Sequence[Example], answer_cost: int) -> float:
        prompts = sum(min(len(example.prompt) / _CHARACTERS_PER_TOKEN, max_length) for example in examples)
        return prompts + answer_cost * sum(len(example.answer) / _CHARACTERS_PER_TOKEN for example in examples)

    # Frozen weights get no gradient, so a training pass costs two forward passes. Each task is scored twice.
    return 2 * (settings.get("epochs") or 1) * count(task.train, 1) + 2 * count(task.test, _DECODING_COST)


def _weights_per_token(name: str, hardware: Hardware) -> float:
    """Count the weights in a model's blocks. In an encoder-decoder, a token passes through about half."""
    model = empty_model(name, hardware)
    layers = [module for module in model.modules() if module is not model.get_output_embeddings()]
    count = sum(
        weight.numel()
        for module in layers
        if not isinstance(module, torch.nn.Embedding)
        for weight in module.parameters(recurse=False)
    )
    return count / 2 if model.config.is_encoder_decoder else count


def _flops_per_second(hardware: Hardware) -> float:
    device = choose_device(hardware.device)
    size = 1024 if device.type == "cpu" else 4096
    matrix, seconds = torch.ones(size, size, device=device, dtype=choose_dtype(hardware.precision, device)), []
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for a GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
