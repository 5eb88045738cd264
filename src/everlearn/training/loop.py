"""The training loop, which is the same for every method, model family and number of processes."""

import math
import random
import time
from collections.abc import Sequence
from statistics import fmean

import torch

from everlearn import distributed
from everlearn.caller import argument
from everlearn.config import Settings
from everlearn.console import progress as progress_bar
from everlearn.errors import DivergedError
from everlearn.methods.base import Method
from everlearn.models.tokens import Row
from everlearn.training.checkpoint import Checkpoint, TrainingProgress, checkpoint_seconds
from everlearn.training.gradient import compute_gradient
from everlearn.training.seeds import seed_of, seeded
from everlearn.training.tracking import LogMetrics

MAX_GRADIENT_NORM = 1.0


def plan_steps(rows: Sequence[Row], epochs: int, batch_size: int, *seed: object) -> list[list[Row]]:
    """Shuffle the rows for each epoch and return one batch for each step. The order depends only on `seed`."""
    steps = []
    for epoch in range(epochs):
        order = random.Random(seed_of(*seed, "order", epoch)).sample(rows, len(rows))
        steps += [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    return steps


def train(
    method: Method,
    steps: Sequence[Sequence[Row]],
    settings: Settings,
    checkpoint: Checkpoint | None = None,
    track: LogMetrics | None = None,
) -> TrainingProgress:
    """Train the newest task with AdamW, on one batch from `steps` at a time, resuming from `checkpoint` if it exists.

    The caller must have resolved `settings.lr`, including the method's default and `lr_scale`.
    """
    assert settings.lr is not None
    backbone, task = method.backbone, method.tasks[-1]
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay, fused=True)
    progress = checkpoint.load(method, optimizer) if checkpoint else TrainingProgress()
    save_every = checkpoint_seconds()
    saved_at = progress.seconds
    method.train()
    backbone.set_training(True, settings.model_dropout)
    try:
        with progress_bar(f"learning {task}", len(steps), "step", progress.step) as bar:
            for step in range(progress.step + 1, len(steps) + 1):
                started = time.perf_counter()
                lr_factor = 1 - (step - 1) / len(steps) if settings.schedule == "linear" else 1
                optimizer.param_groups[0]["lr"] = settings.lr * lr_factor
                with seeded(backbone.device, settings.seed, task, step, "dropout", distributed.rank()):
                    metrics = compute_gradient(method, parameters, steps[step - 1])
                metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
                values = dict(zip(metrics, torch.stack(list(metrics.values())).tolist(), strict=True))
                if not all(map(math.isfinite, values.values())):
                    raise DivergedError(
                        f"The loss or its gradient is not finite at step {step} of {task}. The learner's finished "
                        f"stages are unchanged. Try a lower {argument('lr')}, or {argument('precision', 'fp32')}."
                    )
                with torch.no_grad():
                    method.before_step()
                optimizer.step()
                with torch.no_grad(), seeded(backbone.device, settings.seed, task, step):
                    method.after_step(step, len(steps))
                progress.step = step
                progress.seconds += time.perf_counter() - started
                progress.log.append(values)
                if track:
                    track(values, step)
                bar.set_postfix_str(f"loss {values['loss']:.3f}", refresh=False)
                bar.update()
                # Every process holds the same state, so rank 0's checkpoint can resume on any number of them.
                if checkpoint and distributed.rank() == 0 and progress.seconds - saved_at >= save_every:
                    checkpoint.save(method, optimizer, progress)
                    saved_at = progress.seconds
    finally:
        optimizer.zero_grad()
        method.eval()
        backbone.set_training(False)
    return progress


def downsample_log(log: Sequence[dict[str, float]], max_points: int = 200) -> list[dict[str, float]]:
    """Average consecutive steps' metrics into at most `max_points` entries, each with the number of its last step."""
    window_size = max(1, math.ceil(len(log) / max_points))
    points = []
    for start in range(0, len(log), window_size):
        window = log[start : start + window_size]
        means = {name: float(f"{fmean(entry[name] for entry in window):.5g}") for name in log[0]}
        points.append({"step": start + len(window)} | means)
    return points
