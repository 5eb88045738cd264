"""Collective operations over the processes that `torchrun` started. They also work in a single process.

The trainable parameters are small and replicated, so the training loop sums the gradients itself, once a step. DDP
would add nothing, and it silently skips parameters that are created after it wraps a model.
"""

import atexit
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from everlearn import errors


def size() -> int:
    """Return the number of processes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def start(device: str) -> None:
    """Join the process group. Calling it again does nothing."""
    if size() == 1:
        return
    import torch
    from accelerate import PartialState

    already_initialized = torch.distributed.is_initialized()
    PartialState(cpu=device == "cpu" or not torch.cuda.is_available())
    if not already_initialized:
        atexit.register(_stop)


def _stop() -> None:
    """Destroy the process group. If its threads outlive the interpreter, they can abort a finished process."""
    import torch

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def add_up(tensors: Sequence[Any]) -> None:
    """Replace each tensor, in place, by its sum over the processes (an all-reduce)."""
    if size() == 1 or not tensors:
        return
    import torch

    flat = torch.cat([tensor.flatten() for tensor in tensors]).to(_device())
    torch.distributed.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor))


def broadcast(tensors: Sequence[Any]) -> None:
    """Overwrite each tensor with rank 0's value. Use it after a computation that machines may round differently."""
    if rank() != 0:
        for tensor in tensors:
            tensor.zero_()
    add_up(tensors)


def gather(value: Any) -> list[Any]:
    """Return every process's value, in order of rank. Values travel as JSON, so that nothing is unpickled."""
    if size() == 1:
        return [value]
    import torch

    payload = json.dumps(value).encode()
    lengths = torch.zeros(size(), dtype=torch.long)
    lengths[rank()] = len(payload)
    add_up([lengths])
    payloads = torch.zeros(size(), int(lengths.max()), dtype=torch.uint8)
    payloads[rank(), : len(payload)] = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
    add_up([payloads])
    return [json.loads(row[:length].numpy().tobytes()) for row, length in zip(payloads, lengths, strict=True)]


def on_rank_zero(action: Callable[[], object]) -> None:
    """Run `action`, which writes to the disk, on rank 0 while the others wait. If it fails, all processes raise."""
    if size() == 1:
        action()
        return
    gather(None)  # a barrier: the others may still be reading what is about to change
    failure: dict[str, Any] | None = None
    try:
        if rank() == 0:
            action()
    except (errors.EverlearnError, OSError) as error:
        failure = {"is_input_error": isinstance(error, errors.InputError), "message": str(error)}
    failure = gather(failure)[0]
    if failure:
        error_class = errors.InputError if failure["is_input_error"] else errors.EverlearnError
        raise error_class(failure["message"])


def _device() -> Any:
    from accelerate import PartialState

    return PartialState().device
