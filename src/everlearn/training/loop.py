"""The training loop of every method, model family and process count."""

import math
import random
import time
from collections.abc import Sequence
from statistics import fmean

import torch

from everlearn import distributed
from everlearn.config import Settings
from everlearn.console import progress as progress_bar
from everlearn.errors import DivergedError
from everlearn.methods.base import Method
from everlearn.models import Row
from everlearn.training.checkpoint import Checkpoint, Progress, checkpoint_seconds
from everlearn.training.gradient import compute_gradient
from everlearn.training.seeds import seed_of, seeded
from everlearn.training.tracking import Track

MAX_GRADIENT_NORM = 1.0


def plan_steps(rows: Sequence[Row], epochs: int, batch_size: int, *seed: object) -> list[list[Row]]:
    """Each step's rows. They depend on neither the number of processes nor an interruption."""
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
    track: Track | None = None,
) -> Progress:
    """Train the newest task. `settings.lr` is the final rate, with any default already filled in."""
    assert settings.lr is not None
    backbone, task = method.backbone, method.tasks[-1]
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.lr, weight_decay=settings.weight_decay, fused=True)
    progress = checkpoint.load(method, optimizer) if checkpoint else Progress()
    save_every = checkpoint_seconds()
    saved_at = progress.seconds
    method.train()
    backbone.set_training(True, settings.model_dropout)
    try:
        with progress_bar(f"learning {task}", len(steps), "step", progress.step) as bar:
            for step in range(progress.step + 1, len(steps) + 1):
                started = time.perf_counter()
                remaining = 1 - (step - 1) / len(steps) if settings.schedule == "linear" else 1
                optimizer.param_groups[0]["lr"] = settings.lr * remaining
                with seeded(backbone.device, settings.seed, task, step, "dropout", distributed.rank()):
                    measured = compute_gradient(method, parameters, steps[step - 1])
                measured["grad_norm"] = torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM)
                values = dict(zip(measured, torch.stack(list(measured.values())).tolist(), strict=True))
                if not all(map(math.isfinite, values.values())):
                    raise DivergedError(
                        f"The loss or its gradient is not finite at step {step} of {task}. "
                        "The last good stage is unchanged. Try a lower --lr, or --precision fp32."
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
                # Every process holds the same state, so the first one's copy resumes any number of them.
                if checkpoint and distributed.rank() == 0 and progress.seconds - saved_at >= save_every:
                    checkpoint.save(method, optimizer, progress)
                    saved_at = progress.seconds
    finally:
        optimizer.zero_grad()
        method.eval()
        backbone.set_training(False)
    return progress


def thin(log: Sequence[dict[str, float]], points: int = 200) -> list[dict[str, float]]:
    """At most `points` means of consecutive steps, each with the number of its last step."""
    width = max(1, math.ceil(len(log) / points))
    return [
        {"step": min(len(log), start + width)}
        | {name: float(f"{fmean(entry[name] for entry in log[start : start + width]):.5g}") for name in log[0]}
        for start in range(0, len(log), width)
    ]
