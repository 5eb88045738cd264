"""Saves and restores the state in the middle of a task, so that interrupted training can resume."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from everlearn.errors import InputError
from everlearn.methods.base import Method
from everlearn.store.private import PrivateFolder
from everlearn.store.tensors import metadata_of, tensor_bytes

log = logging.getLogger(__name__)


@dataclass
class TrainingProgress:
    """Counts the steps and seconds trained so far. `log` has the loss and gradient norms of each step."""

    step: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    """Keeps the method's state, the optimizer's state and the progress in one file, which each save replaces."""

    path: Path
    private: PrivateFolder

    def save(self, method: Method, optimizer: torch.optim.Optimizer | None, progress: TrainingProgress) -> None:
        """Write the checkpoint. Pass None for the optimizer after the last step, when its state is no longer needed."""
        tensors = {f"method/{name}": tensor for name, tensor in method.state().items()}
        if optimizer is not None:
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        progress_json = json.dumps(asdict(progress))
        metadata = {"progress": progress_json, "sha256": _digest(tensors, progress_json)}
        self.private.write(self.path, tensor_bytes(tensors, metadata))

    def load(self, method: Method, optimizer: torch.optim.Optimizer) -> TrainingProgress:
        """Restore the method and the optimizer. If the file is missing or damaged, training starts from step 0."""
        if not self.path.exists():
            return TrainingProgress()
        try:
            content = self.private.read(self.path)
            tensors = {name: tensor.clone() for name, tensor in load(content).items()}
            metadata = metadata_of(content)
            intact = metadata["sha256"] == _digest(tensors, metadata["progress"])
        except (SafetensorError, InputError, KeyError, TypeError):
            intact = False
        if not intact:
            log.warning("%s is damaged, so training of this task starts again from the beginning.", self.path)
            return TrainingProgress()
        method_state: dict[str, Tensor] = {}
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            owner, name = key.split("/", 1)
            if owner == "method":
                method_state[name] = tensor
            else:
                index, name = name.split("/")
                optimizer_state.setdefault(int(index), {})[name] = tensor
        method.restore(method_state)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": optimizer_state})
        progress = TrainingProgress(**json.loads(metadata["progress"]))
        log.info("Resuming after step %d.", progress.step)
        return progress


def _digest(tensors: Mapping[str, Tensor], progress_json: str) -> str:
    hasher = hashlib.sha256(progress_json.encode())
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def checkpoint_seconds() -> float:
    """Return the seconds of training between two checkpoints."""
    value = os.environ.get("EVERLEARN_CHECKPOINT_SECONDS", "60")
    try:
        return float(value)
    except ValueError:
        raise InputError(f"EVERLEARN_CHECKPOINT_SECONDS is {value!r}. Give it a number, or unset it.") from None
