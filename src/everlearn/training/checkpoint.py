"""The state in the middle of a task, as one file that is replaced whole."""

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
class Progress:
    step: int = 0
    seconds: float = 0.0
    log: list[dict[str, float]] = field(default_factory=list)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    private: PrivateFolder

    def save(self, method: Method, optimizer: torch.optim.Optimizer | None, progress: Progress) -> None:
        """After the last step there is no need of the optimizer."""
        tensors = {f"method/{name}": tensor for name, tensor in method.state().items()}
        for index, state in optimizer.state_dict()["state"].items() if optimizer else ():
            tensors |= {f"optimizer/{index}/{name}": tensor for name, tensor in state.items()}
        record = json.dumps(asdict(progress))
        metadata = {"progress": record, "sha256": _digest(tensors, record)}
        self.private.write(self.path, tensor_bytes(tensors, metadata))

    def load(self, method: Method, optimizer: torch.optim.Optimizer) -> Progress:
        if not self.path.exists():
            return Progress()
        try:
            content = self.private.read(self.path)
            tensors = {name: tensor.clone() for name, tensor in load(content).items()}
            metadata = metadata_of(content)
            whole = metadata["sha256"] == _digest(tensors, metadata["progress"])
        except (SafetensorError, InputError, KeyError, TypeError):
            whole = False
        if not whole:
            log.warning("%s is damaged, so this task starts from its beginning.", self.path)
            return Progress()
        own: dict[str, Tensor] = {}
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            owner, name = key.split("/", 1)
            if owner == "method":
                own[name] = tensor
            else:
                index, name = name.split("/")
                moments.setdefault(int(index), {})[name] = tensor
        method.restore(own)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        progress = Progress(**json.loads(metadata["progress"]))
        log.info("Resuming after step %d.", progress.step)
        return progress


def _digest(tensors: Mapping[str, Tensor], record: str) -> str:
    hasher = hashlib.sha256(record.encode())
    for name in sorted(tensors):
        hasher.update(name.encode())
        hasher.update(tensors[name].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def checkpoint_seconds() -> float:
    given = os.environ.get("EVERLEARN_CHECKPOINT_SECONDS", "60")
    try:
        return float(given)
    except ValueError:
        raise InputError(f"EVERLEARN_CHECKPOINT_SECONDS is {given!r}. Give it a number, or unset it.") from None
